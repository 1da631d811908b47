// Tensor-core products and their operands, with Turing's equivalents.
#pragma once

#include "ops/common/pipeline.cuh"

namespace trt_plugins {

// Four matrices of 8 rows of 16 bytes. Lane l names row l % 8 of matrix l / 8.
template <bool kTransposed = false>
__device__ __forceinline__ void load_matrices(const void* row, unsigned* to) {
  if constexpr (kTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

template <class T>
constexpr bool kHasTensorCores = kHasAmpere || std::is_same_v<T, __half>;

// Of a convolution, which may allow TF32.
inline bool has_tensor_cores(const Call& call) {
  return device_limits().architecture >= 80 &&
         (is_half(call.type()) || call.attributes.integer("allow_tf32"));
}

// As multiply_add below, over 8 half-precision elements.
template <class T>
__device__ __forceinline__ void multiply_add_half_depth(float* sums, const unsigned* a,
                                                        unsigned b) {
#define MMA(types)                                                                              \
  asm("mma.sync.aligned.m16n8k8.row.col." types " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
      : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (!kHasTensorCores<T>)
    __trap();
  else if constexpr (std::is_same_v<T, __half>)
    MMA("f32.f16.f16.f32");
  else
    MMA("f32.bf16.bf16.f32");
#undef MMA
}

// sums[16 x 8] += a[16 x 32 bytes] * b[32 bytes x 8], with float read as TF32. Lane l holds rows
// l / 4 (sums 0 and 1) and l / 4 + 8 (2 and 3), at columns 2 * (l % 4) and the next.
template <class T>
__device__ __forceinline__ void multiply_add(float* sums, const unsigned* a, const unsigned* b) {
#define MMA(shape_and_types)                                                                       \
  asm("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (!kHasTensorCores<T>) {
    __trap();
  } else if constexpr (!kHasAmpere) {
    multiply_add_half_depth<T>(sums, a, b[0]);
    multiply_add_half_depth<T>(sums, a + 2, b[1]);
  } else if constexpr (std::is_same_v<T, __half>) {
    MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
#undef MMA
}

// Tensor cores drop a float's low bits, which would bias every sum towards zero.
__device__ __forceinline__ unsigned round_to_tf32(unsigned bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// A chunk as tensor cores are to read it.
template <class T>
__device__ __forceinline__ uint4 as_operand(uint4 bits) {
  if constexpr (!std::is_same_v<T, float>) return bits;
  return {round_to_tf32(bits.x), round_to_tf32(bits.y), round_to_tf32(bits.z),
          round_to_tf32(bits.w)};
}

// The depth that one product consumes.
template <class T>
constexpr int kProductDepth = 2 * kPerVector<T>;

// One lane's part of a product's operand, for one row of a or one column of b.
using Fragment = unsigned[2];

// Fragments of kCount adjacent columns of a row-major [depth, column] tile, such as pixels under
// channels. Lane l starts at row l % 4, and takes every fourth row. Rows that lie 32 bytes past a
// multiple of 128 apart share no bank.
template <int kCount, class T>
__device__ __forceinline__ void load_columns(const T* first, int pitch, Fragment* to) {
  constexpr int kRows = kProductDepth<T> / 4, kBytes = kCount * sizeof(T);
  static_assert(kBytes == 4 || kBytes == 8);
  unsigned rows[kRows][kBytes / 4];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const auto word = *reinterpret_cast<const Word<kBytes>*>(first + 4 * row * pitch);
    if constexpr (kBytes == 4)
      rows[row][0] = word;
    else
      rows[row][0] = word.x, rows[row][1] = word.y;
  }
#pragma unroll
  for (int column = 0; column < kCount; ++column)
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if constexpr (std::is_same_v<T, float>)
        to[column][half] = round_to_tf32(rows[half][column]);
      else
        to[column][half] = __byte_perm(rows[2 * half][column / 2], rows[2 * half + 1][column / 2],
                                       column % 2 ? 0x7632 : 0x5410);
}

}  // namespace trt_plugins
