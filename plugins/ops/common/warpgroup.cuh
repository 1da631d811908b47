// Hopper's products of two operands in shared memory, which four warps compute together. They exist
// only in code built for `90a`.
#pragma once

#include "ops/common/pipeline.cuh"

namespace trt_plugins {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpgroups = true;
#else
constexpr bool kHasWarpgroups = false;
#endif

// An operand whose rows are consecutive 16-byte chunks, with the second half of its depth `apart`
// chunks further on.
__device__ __forceinline__ uint64_t describe_operand(const uint4* first, unsigned apart) {
  constexpr uint64_t kChunksPerEightRows = 8;
  return (shared_address(first) / sizeof(uint4) & 0x3fff | apart << 16) | kChunksPerEightRows << 32;
}

// Starts sums[64 x 256] += a[64 x 32 bytes] * b[256 x 32 bytes]ᵀ. Warp w holds the rows from 16 * w
// on, as 32 tiles that are each laid out like those of multiply_add.
template <class T>
__device__ __forceinline__ void start_product(float (&sums)[4][8][4], uint64_t a, uint64_t b) {
#define TILE(i, j) \
  "+f"(sums[i][j][0]), "+f"(sums[i][j][1]), "+f"(sums[i][j][2]), "+f"(sums[i][j][3])
#define TILES(i) \
  TILE(i, 0), TILE(i, 1), TILE(i, 2), TILE(i, 3), TILE(i, 4), TILE(i, 5), TILE(i, 6), TILE(i, 7)
#define TEN(n) \
  "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
#define PRODUCT(depth_and_types, transposes)                                                     \
  asm volatile(                                                                                  \
      "wgmma.mma_async.sync.aligned.m64n256" depth_and_types                                     \
      " {" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10)          \
          TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, 1, 1, 1" transposes ";" \
      : TILES(0), TILES(1), TILES(2), TILES(3)                                                   \
      : "l"(a), "l"(b))
  asm volatile("wgmma.fence.sync.aligned;");
  if constexpr (std::is_same_v<T, __half>)
    PRODUCT("k16.f32.f16.f16", ", 0, 0");
  else if constexpr (std::is_same_v<T, __nv_bfloat16>)
    PRODUCT("k16.f32.bf16.bf16", ", 0, 0");
  else
    PRODUCT("k8.f32.tf32.tf32", "");
#undef PRODUCT
#undef TEN
}

template <class = void>
__device__ __forceinline__ void finish_products(float (&sums)[4][8][4]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
               : TILES(0), TILES(1), TILES(2), TILES(3)::"memory");
#undef TILES
#undef TILE
}

}  // namespace trt_plugins
