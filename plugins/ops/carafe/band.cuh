// What the tensor-core kernels share. At scale 2, a quad of four feature pixels gives 8 outputs per
// row, whose windows span at most 8 columns. Their masks then form a banded matrix for each row of
// the window.
#pragma once

#include "ops/carafe/carafe.h"
#include "ops/carafe/softmax.cuh"
#include "ops/common/matrix.cuh"

namespace trt_plugins::carafe {

constexpr int kScale = 2, kQuad = 4;

inline bool fits_bands(const Call& call) {
  const Geometry shape(call);
  return is_half(call.type()) && device_limits().architecture >= 80 && shape.scale == kScale &&
         (shape.kernel == 3 || shape.kernel == 5);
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

// One row of an output's masks, moved `offset` columns along the 8 that its quad reads.
template <int kKernel, class T>
__device__ __forceinline__ uint4 band_row(const T* masks, int offset) {
  unsigned pairs[3] = {};
#pragma unroll
  for (int j = 0; j < kKernel; ++j) pairs[j / 2] |= bits_as<unsigned short>(masks[j]) << j % 2 * 16;
  const int shift = offset % 2 * 16;
  const unsigned first = pairs[0] << shift, second = __funnelshift_l(pairs[0], pairs[1], shift),
                 third = __funnelshift_l(pairs[1], pairs[2], shift);
  return offset < 2 ? uint4{first, second, third, 0} : uint4{0, first, second, third};
}

}  // namespace trt_plugins::carafe
