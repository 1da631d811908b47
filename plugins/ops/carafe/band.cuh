// What the tensor-core kernels share. A patch is a few adjacent feature pixels of a row, whose
// windows together span at most 8 columns. At scale 2, and for one row of the window, the masks of
// 8 of its outputs form an 8 x 8 matrix that is zero off a diagonal band. That matrix is called a
// band.
#pragma once

#include "ops/carafe/carafe.h"
#include "ops/carafe/softmax.cuh"
#include "ops/common/tiles.cuh"

namespace trt_plugins::carafe {

// A quad is 4 adjacent feature pixels of a row.
constexpr int kScale = 2, kQuad = 4;

template <int kKernel>
struct Patch {
  static constexpr int kPixels = kKernel <= 5 ? kQuad : 2;
  // The outputs that are the columns of one matrix.
  static constexpr int kWidth = kPixels * kScale, kHeight = kTileLines / kWidth;

  // The column of an output, where the matrices of a row of patches lie side by side.
  static __device__ __forceinline__ int column_of(int y, int x) {
    const int patch = x / kWidth;
    return patch * kTileLines + y % kHeight * kWidth + x % kWidth;
  }
  // Where the first of a lane's two sums lies among those outputs.
  static __device__ __forceinline__ int own_y() {
    return kHeight > 1 ? SumTile::column(0) / kWidth : 0;
  }
  static __device__ __forceinline__ int own_x() { return SumTile::column(0) % kWidth; }
};

inline bool fits_bands(const Call& call) {
  const Geometry shape(call);
  return is_half(call.type()) && device_limits().architecture >= 80 && shape.scale == kScale &&
         shape.kernel >= 3 && shape.kernel <= 7;
}

template <class T, int kTaps>
__device__ __forceinline__ void normalize(T (&masks)[kTaps]) {
  float weights[kTaps][1];
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) weights[tap][0] = float(masks[tap]);
  softmax(weights);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) masks[tap] = T(weights[tap][0]);
}

// One row of the masks of an output in column x, placed among the 8 columns that its patch reads.
template <int kKernel, class T>
__device__ __forceinline__ uint4 band_row(const T* masks, int x) {
  const int offset = x / kScale % Patch<kKernel>::kPixels;
  unsigned pairs[4] = {};
#pragma unroll
  for (int j = 0; j < kKernel; ++j) pairs[j / 2] |= bits_as<unsigned short>(masks[j]) << j % 2 * 16;
  const int shift = offset % 2 * 16;
  const unsigned first = pairs[0] << shift, second = __funnelshift_l(pairs[0], pairs[1], shift),
                 third = __funnelshift_l(pairs[1], pairs[2], shift);
  if (kKernel == 7) return {first, second, third, __funnelshift_l(pairs[2], pairs[3], shift)};
  return offset < 2 ? uint4{first, second, third, 0} : uint4{0, first, second, third};
}

}  // namespace trt_plugins::carafe
