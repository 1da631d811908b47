#pragma once

#include <cmath>

namespace trt_plugins::carafe {

// __expf spends three more instructions on subnormal results, which a softmax cannot tell from 0.
__device__ inline float exponential(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * float(M_LOG2E)));
  return value;
}

// Of each column.
template <int kTaps, int kColumns>
__device__ __forceinline__ void softmax(float (&weights)[kTaps][kColumns]) {
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    float largest = -INFINITY, total = 0;
#pragma unroll
    for (auto& tap : weights) largest = fmaxf(largest, tap[column]);
#pragma unroll
    for (auto& tap : weights) total += tap[column] = exponential(tap[column] - largest);
    const float factor = __fdividef(1, total);
#pragma unroll
    for (auto& tap : weights) tap[column] *= factor;
  }
}

}  // namespace trt_plugins::carafe
