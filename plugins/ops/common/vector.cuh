// Wide loads and stores of a few consecutive elements, converted to and from float.
#pragma once

#include "ops/common/cuda.cuh"

namespace trt_plugins {

template <int kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, unsigned, unsigned short>>>;

template <class T>
constexpr int kPerVector = 16 / sizeof(T);

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <int kCount, class T>
__device__ __forceinline__ bool is_aligned(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % (kCount * sizeof(T)) == 0;
}

template <int kCount, class T>
__device__ __forceinline__ void unpack(Word<kCount * sizeof(T)> word, float* values) {
  struct Elements {
    T at[kCount];
  };
  const auto elements = bits_as<Elements>(word);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = float(elements.at[i]);
}

template <int kCount, class T>
__device__ __forceinline__ Word<kCount * sizeof(T)> pack(const float* values) {
  if constexpr (kCount == 1) {
    return bits_as<Word<sizeof(T)>>(T(values[0]));
  } else {
    Word<2 * sizeof(T)> pairs[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float2 pair{values[2 * i], values[2 * i + 1]};
      if constexpr (std::is_same_v<T, __half>)
        pairs[i] = bits_as<unsigned>(__float22half2_rn(pair));
      else if constexpr (std::is_same_v<T, __nv_bfloat16>)
        pairs[i] = bits_as<unsigned>(__float22bfloat162_rn(pair));
      else
        pairs[i] = bits_as<uint2>(pair);
    }
    return bits_as<Word<kCount * sizeof(T)>>(pairs);
  }
}

template <int kCount, class T>
__device__ __forceinline__ void load_aligned(const T* from, float* values) {
  unpack<kCount, T>(*reinterpret_cast<const Word<kCount * sizeof(T)>*>(from), values);
}

// Any address. Elements from `valid` on are not read, and take the value `fill`.
template <int kCount, class T>
__device__ __forceinline__ void load_run(const T* from, int valid, float* values, float fill = 0) {
  if constexpr ((kCount & (kCount - 1)) == 0)
    if (valid >= kCount && is_aligned<kCount>(from)) return load_aligned<kCount>(from, values);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = i < valid ? float(from[i]) : fill;
}

// Marked as streaming, so that an output does not evict inputs still in use.
template <int kCount, class T>
__device__ __forceinline__ void store_aligned(T* to, const float* values) {
  if constexpr ((kCount & (kCount - 1)) == 0)
    __stcs(reinterpret_cast<Word<kCount * sizeof(T)>*>(to), pack<kCount, T>(values));
  else
    __trap();
}

// Any address, in the widest pieces that it allows. Elements from `valid` on are not written.
template <int kCount, class T>
__device__ __forceinline__ void store_run(T* to, int valid, const float* values) {
  if constexpr ((kCount & (kCount - 1)) == 0)
    if (valid >= kCount && (kCount == 1 || is_aligned<kCount>(to)))
      return store_aligned<kCount>(to, values);
  if constexpr (kCount > 1) {
    constexpr int kHalf = kCount / 2;
    store_run<kHalf>(to, valid, values);
    store_run<kCount - kHalf>(to + kHalf, valid - kHalf, values + kHalf);
  }
}

// Two lanes, which differ in `bit`, each have two lists. The one with the bit set ends with the sum
// of both second lists, and the other with that of the first ones, in `first`.
template <int kCount>
__device__ __forceinline__ void add_across_lanes(float* first, const float* second, int bit) {
  const bool upper = threadIdx.x & bit;
#pragma unroll
  for (int at = 0; at < kCount; ++at) {
    const float of_first = first[at], of_second = second[at];
    first[at] = (upper ? of_second : of_first) +
                __shfl_xor_sync(kWholeWarp, upper ? of_first : of_second, bit);
  }
}

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

// Of packed half-precision elements.
template <class T, class Bits>
__device__ __forceinline__ bool has_nan(Bits packed) {
  struct Pairs {
    PairOf<T> at[sizeof(Bits) / 4];
  };
  const auto pairs = bits_as<Pairs>(packed);
  PairOf<T> largest = pairs.at[0];
#pragma unroll
  for (int i = 1; i < sizeof(Bits) / 4; ++i) largest = __hmax2_nan(largest, pairs.at[i]);
  return !__hbeq2(largest, largest);
}

template <class T, class Bits>
__device__ __forceinline__ Bits add_packed(Bits first, Bits second) {
  constexpr int kCount = sizeof(Bits) / sizeof(T);
  float sums[kCount], addends[kCount];
  unpack<kCount, T>(first, sums);
  unpack<kCount, T>(second, addends);
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] += addends[i];
  return pack<kCount, T>(sums);
}

}  // namespace trt_plugins
