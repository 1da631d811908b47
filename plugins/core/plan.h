#pragma once

#include "core/node.h"

namespace trt_plugins {

// A node at fixed types, sizes and layouts: checked once, with its kernel, geometry and workspace.
// Hosts keep one until a shape changes. It is immutable, and its node must outlive it.
class Plan {
 public:
  // The tensors have no memory. A CUDA plan is for the current device. An empty `kernel` takes the
  // first that applies.
  Plan(const Node& node, std::vector<Tensor> inputs, std::vector<Tensor> outputs, Device device,
       std::string_view kernel = {});

  // As the host gave them.
  const std::vector<Tensor>& inputs() const { return inputs_; }
  const std::vector<Tensor>& outputs() const { return outputs_; }
  // Empty if there is nothing to compute.
  const char* kernel_name() const { return kernel_ ? kernel_->name : ""; }
  // Enough at any address. Where a buffer is not aligned to 16 bytes, another kernel may have to
  // run: the first that fits the workspace.
  size_t workspace_bytes() const { return workspace_bytes_; }
  // Enough for that other kernel to be the fastest one.
  size_t workspace_bytes_if_unaligned() const;

  // Returns the name of the kernel taken.
  const char* run(const void* const* inputs, void* const* outputs, const Launch& launch) const;

 private:
  Kernels kernels() const { return device_ == Device::Cuda ? node_->op().cuda : node_->op().cpu; }
  Call call_on(std::span<const Tensor> tensors, const Launch& launch) const;
  const Kernel& choose(const Call& call, size_t room = SIZE_MAX) const;

  const Node* node_;
  std::vector<Tensor> inputs_, outputs_;
  // The inputs, then the outputs, as kernels see them.
  std::vector<Tensor> tensors_;
  Device device_;
  std::string forced_kernel_;
  std::any geometry_;
  const Kernel* kernel_ = nullptr;
  size_t workspace_bytes_ = 0;
};

// Enough for a CUDA plan on any GPU, at these sizes and all smaller ones. It needs no GPU, and does
// not check the tensors against each other.
size_t workspace_bound(const Node& node, std::span<const Tensor> inputs,
                       std::span<const Tensor> outputs);

}  // namespace trt_plugins
