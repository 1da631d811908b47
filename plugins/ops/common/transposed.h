// The kernel "transposed" runs a channels-last call on row-major copies of its maps. An op lists it
// after its own channels-last kernels, so that a call which none of them takes still reaches the
// tuned row-major ones.
#pragma once

#include "core/op.h"

namespace trt_plugins {

// A channels-last call's tensors, with row-major copies that lie one after the other from `memory`.
struct RowMajorCopies {
  std::vector<Tensor> inputs, outputs;
  size_t bytes = 0;

  RowMajorCopies(const Call& call, void* memory);

  // The call on the copies. They take up to two thirds of the workspace that it is allowed.
  Call call_like(const Call& original, const Launch& launch) const;

  // Runs `kernel` on the copies. copy(from, to) moves a map from one layout to the other.
  void run(const Call& call, const Kernel& kernel, const Launch& launch,
           void (*copy)(const Call&, const Tensor& from, const Tensor& to)) const;
};

// Moves a float32 or int64 map from one layout to the other.
void copy_on_cpu(const Call& call, const Tensor& from, const Tensor& to);

extern const Kernel kCpuTransposed, kCudaTransposed;

}  // namespace trt_plugins
