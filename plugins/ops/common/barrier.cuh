// Barriers for only some of a block's threads.
#pragma once

#include "ops/common/pipeline.cuh"

namespace trt_plugins {

// As __syncthreads(), for one team only. A team is kThreads consecutive threads of a block.
template <int kThreads>
__device__ __forceinline__ void synchronize_team(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(kThreads) : "memory");
}

// Lies in shared memory. Some threads or copies arrive at it and other threads wait, round after
// round. Not for Turing.
class Barrier {
 public:
  // By one thread, before a __syncthreads().
  __device__ void initialize(int arrivals_per_round) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals_per_round)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(address())
                 : "memory");
  }

  // Arrives once this thread's asynchronous copies so far have.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Starts a copy of whole chunks that this round also waits for. Only with kHasBulkCopies, and
  // before this thread arrives.
  __device__ void load_bulk(uint4* shared, const uint4* global, int bytes) {
    asm volatile(
        "mbarrier.expect_tx.shared.b64 [%3], %2;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(shared)),
        "l"(global), "r"(bytes), "r"(address())
        : "memory");
  }

  // Until the round with this number, modulo 2, is over. Round -1 is over from the start.
  __device__ void wait(int round) {
#if __CUDA_ARCH__ >= 900
#define WAIT "try_wait"
#else
#define WAIT "test_wait"
#endif
    for (unsigned is_over = 0; !is_over;)
      asm volatile("{.reg .pred over; mbarrier." WAIT
                   ".parity.shared.b64 over, [%1], %2; selp.u32 %0, 1, 0, over;}"
                   : "=r"(is_over)
                   : "r"(address()), "r"(round & 1)
                   : "memory");
#undef WAIT
  }

 private:
  __device__ unsigned address() const { return shared_address(&state_); }

  uint64_t state_;
};

}  // namespace trt_plugins
