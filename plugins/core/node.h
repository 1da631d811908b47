#pragma once

#include "core/op.h"

namespace trt_plugins {

// An op with its attributes: all that a host needs. It is immutable, so threads may share it.
// Every method throws Error, with the op's name in front, on bad input.
class Node {
 public:
  // `given` may hold plugin_version and plugin_namespace beside the op's own attributes.
  Node(const Op& op, std::vector<NamedAttribute> given);

  const Op& op() const { return *op_; }
  const Attributes& attributes() const { return attributes_; }
  int output_count() const;

  void check_types(std::span<const Type> inputs) const;
  std::vector<TensorType> infer(std::span<const TensorType> inputs) const;
  // The outputs for these inputs, without memory.
  std::vector<Tensor> outputs_for(std::span<const Tensor> inputs) const;
  // Enough for these inputs and all smaller ones. It checks nothing and needs no GPU.
  size_t cuda_workspace(std::span<const Tensor> inputs, std::span<const Tensor> outputs) const;
  // Checks the call and runs it. Returns the name of the kernel taken, or "" for empty outputs.
  const char* run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                  const Launch& launch) const;

 private:
  const Op* op_;
  Attributes attributes_;
};

// Throws if the rank is over the limit. The sizes are checked when a node is given the tensor.
Tensor make_tensor(Type type, std::span<const int64_t> sizes, const void* data = nullptr);

}  // namespace trt_plugins
