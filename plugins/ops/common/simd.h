// Vectors for the CPU kernels, in the widest instruction set that the processor has.
#pragma once

#include <cstring>

#include "ops/common/cpu.h"

namespace trt_plugins {

// Scratch rows are padded by this much, so that a whole vector may be read at any element.
constexpr int kMostLanes = 16;

template <int kCount>
struct VectorOf {
  typedef float Type __attribute__((vector_size(kCount * sizeof(float))));
};

template <int kCount>
struct Simd {
  static constexpr int kLanes = kCount;
  using Vector = typename VectorOf<kCount>::Type;

  static Vector load(const float* from) {
    Vector value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }
  // Reads the first `valid` lanes. The others are 0.
  static Vector load(const float* from, int64_t valid) {
    if (valid >= kCount) return load(from);
    Vector value = {};
    for (int lane = 0; lane < valid; ++lane) value[lane] = from[lane];
    return value;
  }
  // Writes the first `valid` lanes.
  static void store(float* to, Vector value, int64_t valid = kCount) {
    if (valid >= kCount)
      std::memcpy(to, &value, sizeof value);
    else
      for (int lane = 0; lane < valid; ++lane) to[lane] = value[lane];
  }
};

// Floats per vector. TRT_PLUGINS_MAX_LANES lowers it, to mimic older processors.
int simd_lanes();

#if defined(__x86_64__)
template <class Body>
[[gnu::target("avx512f,avx512vl,avx512dq,avx512bw,avx2,fma"),
  gnu::flatten]] void with_avx512(Body& body) {
  body(Simd<16>{});
}
template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void with_avx2(Body& body) {
  body(Simd<8>{});
}
#endif

// Calls body(Simd<lanes>{}), inlined into a function compiled for that instruction set.
template <class Body>
void with_simd(Body body) {
#if defined(__x86_64__)
  if (simd_lanes() == 16) return with_avx512(body);
  if (simd_lanes() == 8) return with_avx2(body);
#endif
  body(Simd<4>{});
}

// parallel_ranges, calling body(simd, begin, end).
template <class Body>
void simd_ranges(const Call& call, int64_t count, int64_t item_cost, Body body) {
  parallel_ranges(call, count, item_cost / 4, [&](int64_t begin, int64_t end) {
    with_simd([&](auto simd) { body(simd, begin, end); });
  });
}

}  // namespace trt_plugins
