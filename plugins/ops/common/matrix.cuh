// Asynchronous copies to shared memory, and tensor-core products, with Turing's equivalents.
#pragma once

#include "ops/common/vector.cuh"

namespace trt_plugins {

#if __CUDA_ARCH__ >= 800
constexpr bool kHasAmpere = true;
#else
constexpr bool kHasAmpere = false;
#endif

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Writes zeros, and reads nothing, unless `inside`.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool inside = true) {
  const int read = inside ? kBytes : 0;
  if constexpr (!kHasAmpere)
    *static_cast<Word<kBytes>*>(shared) =
        inside ? *static_cast<const Word<kBytes>*>(global) : Word<kBytes>{};
  else if constexpr (kBytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(read));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(read), "n"(kBytes));
}

// Runs consume(buffer) for each of `steps`, while fetch(step, buffer) fills the buffers of the next
// ones. The whole block calls it, and may reuse the buffers afterwards.
template <int kBuffers, class Fetch, class Consume>
__device__ __forceinline__ void run_pipeline(int steps, Fetch fetch, Consume consume) {
  int fetched = 0, filling = 0;
  const auto fetch_next = [&] {
    if (fetched < steps) fetch(fetched++, filling);
    filling = filling + 1 == kBuffers ? 0 : filling + 1;
    if constexpr (kHasAmpere) asm volatile("cp.async.commit_group;");
  };
#pragma unroll 1
  for (int step = 0; step < kBuffers - 1; ++step) fetch_next();
#pragma unroll 1
  for (int step = 0, buffer = 0; step < steps; ++step) {
    if constexpr (kHasAmpere)
      asm volatile("cp.async.wait_group %0;" ::"n"(kBuffers - 2) : "memory");
    __syncthreads();
    fetch_next();
    consume(buffer);
    buffer = buffer + 1 == kBuffers ? 0 : buffer + 1;
  }
  __syncthreads();
}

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
__device__ __forceinline__ float round_to_tf32(float value) {
  if constexpr (!kHasAmpere) return value;
  const float rounded = __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fffu);
  return fabsf(value) < 0x1p127f ? rounded : value;
}

}  // namespace trt_plugins
