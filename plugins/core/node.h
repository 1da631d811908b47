#pragma once

#include "core/op.h"

namespace trt_plugins {

// An op with its attributes. It is immutable, so threads may share it. Every method throws Error,
// with the op's name in front, on bad input. Shapes are the host's, so with the attribute
// channels_last a map's is [N, spatial..., C].
class Node {
 public:
  // `given` may hold plugin_version and plugin_namespace beside the op's own attributes. Without a
  // version, the node has the op's latest.
  Node(const Op& op, std::vector<NamedAttribute> given);

  const Op& op() const { return *op_; }
  const Attributes& attributes() const { return attributes_; }
  int output_count() const;
  bool has_channels_last_shapes() const { return has_channels_last_shapes_; }

  int version() const { return version_; }
  // The lowest version that can run it, which is the one that a file should state.
  int lowest_version(size_t input_count) const;

  // Checks the inputs, and gives the outputs' types.
  std::vector<Type> output_types(std::span<const Type> inputs) const;
  std::vector<TensorType> infer(std::span<const TensorType> inputs) const;
  // The outputs for these inputs, row-major and without memory.
  std::vector<Tensor> outputs_for(std::span<const Tensor> inputs) const;
  // The host's tensor as kernels see it.
  Tensor for_kernels(const Tensor& tensor, const Port& port) const;

 private:
  const Op* op_;
  int version_;
  Attributes attributes_;
  bool has_channels_last_shapes_;
};

// Throws if the rank is over the limit. The sizes are checked when a node is given the tensor.
Tensor make_tensor(Type type, std::span<const int64_t> sizes);
Shape shape_of(const Tensor& tensor);

}  // namespace trt_plugins
