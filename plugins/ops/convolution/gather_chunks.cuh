#pragma once

#include "ops/common/vector.cuh"

namespace trt_plugins {

// Fills chunks of 16 bytes from scattered elements in global memory. Element `at` is *locate(at) if
// is_wanted(at), and otherwise zero. All the loads start before any result is used. Written
// plainly, the compiler waits for each pair of halves, to join them in one register.
template <class T, int kChunks, class IsWanted, class Locate>
__device__ __forceinline__ void gather_chunks(uint4 (&chunks)[kChunks], IsWanted is_wanted,
                                              Locate locate) {
  constexpr int kCount = kChunks * kPerVector<T>;
  unsigned elements[kCount] = {};
#pragma unroll
  for (int at = 0; at < kCount; ++at) {
    const T* from = locate(at);
    asm volatile(
        "{.reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted ld.global.nc.u%3 %0, [%1];}"
        : "+r"(elements[at])
        : "l"(from), "r"(unsigned(is_wanted(at))), "n"(8 * sizeof(T)));
  }
  unsigned words[kChunks * 4];
#pragma unroll
  for (int at = 0; at < kChunks * 4; ++at)
    if constexpr (sizeof(T) == 4)
      words[at] = elements[at];
    else
      words[at] = __byte_perm(elements[2 * at], elements[2 * at + 1], 0x5410);
  memcpy(chunks, words, sizeof words);
}

// The same, of `count` elements that lie `step` apart, and then zeros.
template <class T, int kChunks>
__device__ __forceinline__ void gather_chunks(uint4 (&chunks)[kChunks], const T* first, int step,
                                              int count) {
  gather_chunks<T>(
      chunks, [&](int at) { return at < count; },
      [&](int at) { return advanced(first, at, step); });
}

}  // namespace trt_plugins
