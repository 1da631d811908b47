// What happens to a sum before it is rounded and stored:
//
//   y = clamp(leaky_relu(sum * scale + addend, slope), low, high)
//
// The addend is a bias or a residual. NaN passes through every step, as in PyTorch.
#pragma once

#include "ops/common/element.h"

namespace trt_plugins {

inline AttributeSpec negative_slope_attribute() {
  return since_version(2, float_attribute("negative_slope", 1, 0, 1e9));
}

struct Epilogue {
  float scale = 1, slope = 1, low = -INFINITY, high = INFINITY;

  template <class Real>
  HOST_DEVICE Real operator()(Real sum, Real addend = 0) const {
    return activate(sum * scale + addend);
  }

  // Its steps, for tuned kernels whose op has only some of them.
  template <class Real>
  HOST_DEVICE Real leaky(Real value) const {
    return value < 0 ? value * slope : value;
  }

  template <class Real>
  HOST_DEVICE Real clamped(Real value) const {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;\nmin.NaN.f32 %0, %0, %2;" : "+f"(value) : "f"(low), "f"(high));
    return value;
#else
    return value < low ? low : value > high ? high : value;
#endif
  }

  template <class Real>
  HOST_DEVICE Real activate(Real value) const {
    return clamped(leaky(value));
  }

  // Of an array of any rank at once, so that a slope of 1 costs one test. The scale is positive, so
  // it may come before or after.
  template <class Array>
  HOST_DEVICE void make_leaky(Array& values) const {
    if (slope != 1) make_each_leaky(values);
  }

  template <int kCount>
  HOST_DEVICE void scale_and_make_leaky(float (&sums)[kCount]) const {
    UNROLL
    for (float& sum : sums) sum *= scale;
    make_leaky(sums);
  }

  template <class Array>
  HOST_DEVICE void make_each_leaky(Array& values) const {
    if constexpr (std::is_array_v<Array>) {
      UNROLL
      for (auto& part : values) make_each_leaky(part);
    } else {
      values = leaky(values);
    }
  }
};

}  // namespace trt_plugins
