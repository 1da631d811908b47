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

extern const Kernel kCudaDoubling, kCudaChannels, kCudaPlain;

}  // namespace trt_plugins::unpool
