// The tuned CUDA kernels read their maps in aligned quads of four pixels.
#pragma once

#include "ops/common/vector.cuh"
#include "ops/correlation/pointwise.h"

namespace trt_plugins::correlation {

constexpr int kQuad = 4;

struct QuadMaps : Pointwise {
  // The width in memory. Pixels past the map's own width are 0.
  int pitch;
  // Kernels start this many shifts early along x, which makes their first shift a multiple of 4.
  int lead;
  const void *a, *b;
  void* output;
  float float_scale;

  __device__ int pitched_plane() const { return y.input * pitch; }
};

// The call's shape if it can be read in quads, whatever its step along x.
std::optional<Pointwise> quad_shape(const Call& call);
// The inputs themselves where they are aligned, else copies made in the workspace.
QuadMaps prepare_quads(const Call& call);
size_t quads_workspace(const Call& call);

}  // namespace trt_plugins::correlation
