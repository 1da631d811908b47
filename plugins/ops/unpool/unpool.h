// Max unpooling of any rank. Each element of x, a source, goes to the element of y that its index
// names, its target. All other elements of y are zero.
#pragma once

#include "ops/common/index_scope.h"
#include "ops/common/window.h"

namespace trt_plugins::unpool {

// A region is what an index counts within: one plane, or the whole tensor. An index outside its
// region is ignored. Of several values with one target, the last in row-major order wins.
struct Geometry {
  int64_t regions, sources, targets;  // the last two per region

  explicit Geometry(const Call& call) {
    const Tensor &x = call.inputs[0], &y = call.outputs[0];
    const bool whole = call.attributes.choice<IndexScope>("index_scope") == IndexScope::Tensor;
    regions = whole ? 1 : x[0] * x[1];
    sources = x.count(whole ? 0 : 2);
    targets = y.count(whole ? 0 : 2);
  }
};

// A transposed window from x to y. Its sizes must fit an int.
inline Window window_of(const Call& call) {
  const Tensor &x = call.inputs[0], &y = call.outputs[0];
  Window window{.rank = x.rank - 2};
  const IntList kernel = call.attributes.list("kernel_shape", window.rank),
                strides = call.attributes.list("strides", window.rank),
                pads = call.attributes.list("pads", 2 * window.rank);
  // The gap between two windows counts as part of the first.
  for (int at = 0; at < window.rank; ++at)
    window.axes[kMaxAxes - window.rank + at] = {.input = int(x[2 + at]),
                                                .output = int(y[2 + at]),
                                                .kernel = int(std::max(kernel[at], strides[at])),
                                                .stride = int(strides[at]),
                                                .pad = int(pads[at])};
  return window;
}

extern const Kernel kCudaDoubling, kCudaTiles, kCudaScatter, kCudaChannels, kCudaPlain;

}  // namespace trt_plugins::unpool
