#pragma once

#include <cmath>

namespace trt_plugins::carafe {

// __expf spends three more instructions on subnormal results, which a softmax cannot tell from 0.
__device__ inline float exponential(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * float(M_LOG2E)));
  return value;
}

}  // namespace trt_plugins::carafe
