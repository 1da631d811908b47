// Reductions over a whole warp, whose result every lane gets, and a running sum.
#pragma once

#include "ops/common/cuda.cuh"

namespace trt_plugins {

template <class T, class Combine>
__device__ __forceinline__ T combined_over_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

__device__ __forceinline__ unsigned warp_or(unsigned bits) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(kWholeWarp, bits);
#else
  return combined_over_warp(bits, [](unsigned a, unsigned b) { return a | b; });
#endif
}

__device__ __forceinline__ unsigned warp_sum(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kWholeWarp, value);
#else
  return combined_over_warp(value, [](unsigned a, unsigned b) { return a + b; });
#endif
}

__device__ __forceinline__ unsigned warp_max(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kWholeWarp, value);
#else
  return combined_over_warp(value, [](unsigned a, unsigned b) { return max(a, b); });
#endif
}

__device__ __forceinline__ unsigned long long warp_max(unsigned long long value) {
  const unsigned own_high = value >> 32, high = warp_max(own_high);
  const unsigned low = warp_max(own_high == high ? unsigned(value) : 0u);
  return static_cast<unsigned long long>(high) << 32 | low;
}

// The sum over this lane and those before it.
__device__ inline int sum_up_to_lane(int value) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % kWarp >= distance) value += earlier;
  }
  return value;
}

// A bit for each lane before this one.
__device__ __forceinline__ unsigned earlier_lanes() { return (1u << threadIdx.x % kWarp) - 1; }

}  // namespace trt_plugins
