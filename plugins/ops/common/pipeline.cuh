// Streaming tiles into shared memory ahead of their use. Turing copies them at once instead.
#pragma once

#include "ops/common/vector.cuh"

namespace trt_plugins {

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Starts to bring the address into the L2 cache.
__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Copies kBytes of each of kRows. Rows from `inside` on are not read, and are filled with zeros.
// Copies of under 16 bytes always pass through the L1 cache.
template <int kBytes, int kRows = 1, bool kThroughL1 = false, class T>
__device__ __forceinline__ void copy_async(T* shared, const T* global, int inside = kRows,
                                           int shared_pitch = 0, int global_pitch = 0) {
#define COPY(cache)                                                           \
  asm volatile(                                                               \
      "{.reg .pred outside; setp.le.s32 outside, %2, %3;\n"                   \
      "cp.async." cache ".shared.global [%0], [%1], %4, outside;}" ::"r"(to), \
      "l"(from), "r"(inside), "r"(row), "n"(kBytes))
  unsigned to = shared_address(shared);
#pragma unroll
  for (int row = 0; row < kRows; ++row, to += shared_pitch * sizeof(T)) {
    const T* from = row ? advanced(global, row, global_pitch) : global;
    if constexpr (!kHasAmpere)
      *reinterpret_cast<Word<kBytes>*>(shared + row * shared_pitch) =
          row < inside ? *reinterpret_cast<const Word<kBytes>*>(from) : Word<kBytes>{};
    else if constexpr (kBytes == 16 && !kThroughL1)
      COPY("cg");
    else
      COPY("ca");
  }
#undef COPY
}

// Copies the first `bytes` of a chunk, and fills the rest with zeros. Not for Turing.
__device__ __forceinline__ void copy_start_async(uint4* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes));
}

// Copies a chunk, or zeros if any bit of `skip` is set. Not for Turing.
__device__ __forceinline__ void copy_chunk_async(uint4* shared, const void* global, unsigned skip) {
  asm volatile(
      "{.reg .pred skip; setp.ne.u32 skip, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, skip;}" ::"r"(shared_address(shared)),
      "l"(global), "r"(skip));
}

// Ends a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
  if constexpr (kHasAmpere) asm volatile("cp.async.commit_group;");
}

// Until all but the last kPending groups have arrived.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  if constexpr (kHasAmpere) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#if __CUDA_ARCH__ >= 900
constexpr bool kHasBulkCopies = true;
#else
constexpr bool kHasBulkCopies = false;
#endif

// Between a thread's writes to shared memory and the barrier after which bulk copies or warpgroup
// products read them.
template <class = void>
__device__ __forceinline__ void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts to copy whole vectors out of shared memory.
template <class T>
__device__ __forceinline__ void store_bulk(T* global, const void* shared, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::
          "l"(global),
      "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

// Until the sources of this thread's bulk stores may be overwritten.
template <class = void>
__device__ __forceinline__ void await_bulk_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Runs consume(buffer) for each of `steps`, while fetch(step, buffer) fills the buffers of the next
// ones. publish(buffer) comes after a thread's own copies have arrived, and before others read
// them. kConsumeFirst suits a consumer that only starts its work. The whole block calls this, and
// may reuse the buffers afterwards.
template <int kBuffers, bool kConsumeFirst = false, class Fetch, class Publish, class Consume>
__device__ __forceinline__ void run_pipeline(int steps, Fetch fetch, Publish publish,
                                             Consume consume) {
  int fetched = 0, filling = 0;
  const auto fetch_next = [&] {
    if (fetched < steps) fetch(fetched++, filling);
    filling = filling + 1 == kBuffers ? 0 : filling + 1;
    commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kBuffers - 1; ++step) fetch_next();
#pragma unroll 1
  for (int step = 0, buffer = 0; step < steps; ++step) {
    await_copies<kBuffers - 2>();
    publish(buffer);
    __syncthreads();
    if constexpr (kConsumeFirst) consume(buffer);
    fetch_next();
    if constexpr (!kConsumeFirst) consume(buffer);
    buffer = buffer + 1 == kBuffers ? 0 : buffer + 1;
  }
  __syncthreads();
}

template <int kBuffers, class Fetch, class Consume>
__device__ __forceinline__ void run_pipeline(int steps, Fetch fetch, Consume consume) {
  run_pipeline<kBuffers>(steps, fetch, [](int) {}, consume);
}

}  // namespace trt_plugins
