// The tuned row-major kernels read their maps in quads, which are four adjacent, aligned pixels.
#pragma once

#include "ops/common/vector.cuh"
#include "ops/correlation/pointwise.h"

namespace trt_plugins::correlation {

constexpr int kQuad = 4;

template <class T>
using Quad = Word<kQuad * sizeof(T)>;

struct QuadMaps : Pointwise {
  // The width in memory. Pixels past the map's own width are 0.
  int pitch;
  // Kernels start this many shifts early along x, which makes their first shift a multiple of 4.
  int extra_shifts;
  const void *a, *b;
  void* output;
  Epilogue finish;

  __device__ int pitched_plane() const { return y.input * pitch; }

  // kCount pixels of a row from `column` on, which is where `from` points. Those outside are 0.
  template <int kCount, class T>
  __device__ __forceinline__ void load_window(const T* from, int column, float* window) const {
#pragma unroll
    for (int at = 0; at < kCount; at += kQuad)
      unpack<kQuad, T>(within(column + at, pitch)
                           ? __ldg(reinterpret_cast<const Quad<T>*>(from + at))
                           : Quad<T>{},
                       window + at);
  }
};

// In these three, `run` is a multiple of 4: the pixels that a kernel reads at once.
// The call's shape if it can be read so, whatever its step along x.
std::optional<Pointwise> quad_shape(const Call& call, int run = kQuad);
// The inputs themselves where they are aligned, else copies made in the workspace. It also clears
// the output's spare channels.
QuadMaps prepare_quads(const Call& call, int run = kQuad);
size_t padded_bytes(const Call& call, int run);

inline size_t quads_workspace(const Call& call) { return padded_bytes(call, kQuad); }

}  // namespace trt_plugins::correlation
