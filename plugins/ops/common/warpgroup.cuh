// Hopper's products of two operands in shared memory, which four warps compute together. They exist
// only in code built for `90a`.
#pragma once

#include "ops/common/tiles.cuh"

namespace trt_plugins {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpgroups = true;
#else
constexpr bool kHasWarpgroups = false;
#endif

// These move registers between a block's warpgroups. The counts are per thread.
template <int kCount>
__device__ __forceinline__ void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// An operand whose rows are consecutive 16-byte chunks, with the second half of its depth `apart`
// chunks further on.
__device__ __forceinline__ uint64_t describe_operand(const uint4* first, unsigned apart) {
  constexpr uint64_t kChunksPerEightRows = 8;
  return (shared_address(first) / sizeof(uint4) & 0x3fff | apart << 16) | kChunksPerEightRows << 32;
}

// An operand whose rows are 8 chunks long, with chunk c of row r in place c ^ r % 8. It starts at a
// multiple of kSwizzleBytes. Adding n to either kind of description moves it on by n chunks.
constexpr int kSwizzleBytes = 1024;

__device__ __forceinline__ uint64_t describe_swizzled_operand(const uint4* first) {
  constexpr uint64_t kChunksPerEightRows = 64, kSwizzled = uint64_t{1} << 62;
  return (shared_address(first) / sizeof(uint4) & 0x3fff | 1 << 16) | kChunksPerEightRows << 32 |
         kSwizzled;
}

// Comes before start_product.
template <class = void>
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Starts sums[64 x 8 * kTiles] += a[64 x 32 bytes] * b[8 * kTiles x 32 bytes]ᵀ. Warp w holds the
// rows from 16 * w on.
template <class T, int kTiles>
__device__ __forceinline__ void start_product(SumTile (&sums)[kTiles], uint64_t a, uint64_t b) {
#define TILE(i) \
  "+f"(sums[i].cells[0]), "+f"(sums[i].cells[1]), "+f"(sums[i].cells[2]), "+f"(sums[i].cells[3])
#define TILES(i) \
  TILE(i), TILE(i + 1), TILE(i + 2), TILE(i + 3), TILE(i + 4), TILE(i + 5), TILE(i + 6), TILE(i + 7)
#define TEN(n) \
  "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
#define PRODUCT(shape_and_types, operands, ...)                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64" shape_and_types operands ";" \
               : __VA_ARGS__                                                   \
               : "l"(a), "l"(b))
#define PRODUCT_OF_TYPE(columns, operands, ...)                                    \
  if constexpr (std::is_same_v<T, __half>)                                         \
    PRODUCT(columns "k16.f32.f16.f16", operands ", 1, 1, 1, 0, 0", __VA_ARGS__);   \
  else if constexpr (std::is_same_v<T, __nv_bfloat16>)                             \
    PRODUCT(columns "k16.f32.bf16.bf16", operands ", 1, 1, 1, 0, 0", __VA_ARGS__); \
  else                                                                             \
    PRODUCT(columns "k8.f32.tf32.tf32", operands ", 1, 1, 1", __VA_ARGS__)
#define THIRTY " {" TEN() TEN(1) TEN(2)
#define SIXTY THIRTY TEN(3) TEN(4) TEN(5)
  if constexpr (kTiles == 8) {
    PRODUCT_OF_TYPE("n64", THIRTY "%30,%31}, %32, %33", TILES(0));
  } else if constexpr (kTiles == 16) {
    PRODUCT_OF_TYPE("n128", SIXTY "%60,%61,%62,%63}, %64, %65", TILES(0), TILES(8));
  } else {
    static_assert(kTiles == 32);
    PRODUCT_OF_TYPE("n256",
                    SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10)
                        TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129",
                    TILES(0), TILES(8), TILES(16), TILES(24));
  }
#undef SIXTY
#undef THIRTY
#undef PRODUCT_OF_TYPE
#undef PRODUCT
#undef TEN
#undef TILES
}

// Ends a group of products.
template <class = void>
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until all but the last kPending groups have read their operands.
template <int kPending>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Until the sums of all groups may be read.
template <int kTiles>
__device__ __forceinline__ void finish_products(SumTile (&sums)[kTiles]) {
  await_products<0>();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) asm volatile("" : TILE(tile)::"memory");
#undef TILE
}

}  // namespace trt_plugins
