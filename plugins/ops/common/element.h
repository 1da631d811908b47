// A plain kernel is written once, for the CPU and the GPU, as a class template over the feature
// type. It is built from a Call, has `count` independent items, and computes one per operator().
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/op.h"

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#else
#define HOST_DEVICE inline
#define UNROLL
#define NO_UNROLL
#endif

namespace trt_plugins {

// The type that T is summed in.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
HOST_DEVICE Sum<T> widen(T value) {
  return static_cast<Sum<T>>(value);
}

// Splits the fastest axis off a flat index: returns index % size, and leaves index / size in
// `index`. The variable is often named for what is left at the end:
//
//   int sample = blockIdx.x;
//   const int x = take(sample, width), y = take(sample, height);
template <class Index>
HOST_DEVICE int take(Index& index, int size) {
  const Index rest = index / size;
  const int position = index - rest * size;
  index = rest;
  return position;
}

template <class A, class B>
HOST_DEVICE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
HOST_DEVICE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class A, class B>
HOST_DEVICE constexpr auto floor_div(A value, B divisor) {
  return value / divisor - (value % divisor < 0);
}

template <class T>
HOST_DEVICE constexpr T clamp(T value, std::type_identity_t<T> low, std::type_identity_t<T> high) {
  return value < low ? low : value > high ? high : value;
}

template <class A>
HOST_DEVICE constexpr bool within(A position, std::type_identity_t<A> size) {
  return static_cast<std::make_unsigned_t<A>>(position) <
         static_cast<std::make_unsigned_t<A>>(size);
}

// Whether a coordinate read from a tensor can be used: false for NaN, and for values so large that
// float32 no longer holds every integer.
HOST_DEVICE bool is_usable(float coordinate) { return fabsf(coordinate) <= 0x1p24f; }

// Adds to a sum that other GPU threads add to as well. On the CPU each sum has one thread.
template <class Real>
HOST_DEVICE void accumulate(Real* sum, Real value) {
#ifdef __CUDA_ARCH__
  atomicAdd(sum, value);
#else
  *sum += value;
#endif
}

// Tuned kernels do their arithmetic inside one plane, or one sample, in 32 bits.
constexpr int64_t kMaxTunedOffset = 1 << 30;

}  // namespace trt_plugins
