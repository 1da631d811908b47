// Maxima of a few channels that stay packed in their own type. Like fmaxf, they skip NaN.
#pragma once

#include <cfloat>

#include "ops/common/channel_runs.cuh"

namespace trt_plugins::roi_max_pool {

template <class T>
__device__ unsigned short maximum(unsigned short a, unsigned short b) {
  return bits_as<unsigned short>(__hmax(bits_as<T>(a), bits_as<T>(b)));
}

template <class T>
__device__ unsigned maximum(unsigned a, unsigned b) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(fmaxf(__uint_as_float(a), __uint_as_float(b)));
  } else {
    return bits_as<unsigned>(__hmax2(bits_as<PairOf<T>>(a), bits_as<PairOf<T>>(b)));
  }
}

template <class T>
__device__ uint2 maximum(uint2 a, uint2 b) {
  return {maximum<T>(a.x, b.x), maximum<T>(a.y, b.y)};
}

template <class T>
__device__ uint4 maximum(uint4 a, uint4 b) {
  return {maximum<T>(a.x, b.x), maximum<T>(a.y, b.y), maximum<T>(a.z, b.z), maximum<T>(a.w, b.w)};
}

// Where a search starts.
template <class T, int kCount>
__device__ Word<kCount * sizeof(T)> lowest() {
  return repeated<T, kCount>(-FLT_MAX);
}

}  // namespace trt_plugins::roi_max_pool
