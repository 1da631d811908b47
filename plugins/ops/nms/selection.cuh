// Finds and sorts the next batch of an image's best candidates. It lives in shared memory, and all
// kBatch threads of a block call its functions together.
#pragma once

#include "ops/common/cuda.cuh"
#include "ops/nms/nms.h"

namespace trt_plugins::nms {

constexpr int kBatch = kWarp * kWarp;

class Selection {
 public:
  // Of the last sorted batch.
  int size;

  // A key such that at most kBatch keys lie from it up to `bound`, and nearly so many. It is kNoKey
  // if all that remain fit. Each pass counts one more digit of the keys that are still in question.
  __device__ Key least_of_batch(const Problem& image, Key bound) {
    constexpr int kEnough = 3 * kBatch / 4;
    if (image.candidates <= kBatch) return kNoKey;
    // Keys from `low` up to `high` are in question, and `taken` lie between those and the bound.
    Key low = kNoKey, high = bound;
    for (int shift = 64 - kDigitBits, taken = 0;; shift = max(shift - kDigitBits, 0)) {
      counts_[threadIdx.x] = counts_[threadIdx.x + kBatch] = 0;
      __syncthreads();
      for_each_key(image, low, high,
                   [&](Key key) { atomicAdd(&counts_[(key - low) >> shift], 1); });
      __syncthreads();
      if (!find_overflow(taken)) return kNoKey;
      low += Key(digit_) << shift;
      taken = taken_;
      high = low + min(high - low, Key{1} << shift);
      if (taken >= kEnough) return high;
    }
  }

  // Gives thread t the t-th largest key from `least` up to `bound`, or kNoKey.
  __device__ Key sorted_batch(const Problem& image, Key least, Key bound) {
    __syncthreads();
    keys_[threadIdx.x] = kNoKey;
    if (threadIdx.x == 0) size = 0;
    __syncthreads();
    for_each_key(image, least, bound, [&](Key key) { keys_[atomicAdd(&size, 1)] = key; });
    __syncthreads();

    // A bitonic sort.
    Key key = keys_[threadIdx.x];
    for (int run = 2; run <= kBatch; run *= 2)
      for (int distance = run / 2; distance > 0; distance /= 2) {
        const Key other = exchange(key, distance);
        const bool takes_larger = !(threadIdx.x & distance) == !(threadIdx.x & run);
        key = takes_larger == (other > key) ? other : key;
      }
    return key;
  }

 private:
  static constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
  static_assert(kDigits == 2 * kBatch);

  // Calls visit(key) on this thread's share of the keys from `low` up to `high`.
  template <class Visit>
  __device__ static void for_each_key(const Problem& image, Key low, Key high, Visit visit) {
    // One block must keep many loads in flight to read at any speed.
    constexpr int kLoads = 8;
    const int count = image.candidates;
    for (int first = threadIdx.x; first < count; first += kLoads * kBatch) {
      float scores[kLoads];
#pragma unroll
      for (int at = 0; at < kLoads; ++at)
        scores[at] =
            first + at * kBatch < count ? __ldg(image.scores + first + at * kBatch) : kGone;
#pragma unroll
      for (int at = 0; at < kLoads; ++at) {
        const Key key = key_of(scores[at], first + at * kBatch);
        if (key != kNoKey && key >= low && key < high) visit(key);
      }
    }
  }

  __device__ static int sum_up_to_lane(int value) {
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
      if (threadIdx.x % kWarp >= distance) value += earlier;
    }
    return value;
  }

  // Adds the counts to `taken`, from the highest digit down. If they come to more than a batch,
  // notes the digit at which they do, and the total before it.
  __device__ bool find_overflow(int taken) {
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    const int digit = kDigits - 1 - 2 * threadIdx.x;
    const int upper = counts_[digit], both = upper + counts_[digit - 1];
    const int within_warp = sum_up_to_lane(both);
    if (lane == kWarp - 1) warp_totals_[warp] = within_warp;
    __syncthreads();
    const int of_earlier_warps = sum_up_to_lane(lane < warp ? warp_totals_[lane] : 0);
    const int before =
        taken + __shfl_sync(kWholeWarp, of_earlier_warps, kWarp - 1) + within_warp - both;
    const bool overflows = before <= kBatch && before + both > kBatch;
    if (overflows) {
      const bool upper_fits = before + upper <= kBatch;
      digit_ = digit - upper_fits;
      taken_ = before + (upper_fits ? upper : 0);
    }
    return __syncthreads_or(overflows);
  }

  // The key of the thread whose number differs from this one's in the bit `distance`.
  __device__ Key exchange(Key key, int distance) {
    if (distance < kWarp) return __shfl_xor_sync(kWholeWarp, key, distance);
    __syncthreads();
    keys_[threadIdx.x] = key;
    __syncthreads();
    return keys_[threadIdx.x ^ distance];
  }

  Key keys_[kBatch];
  int counts_[kDigits], warp_totals_[kWarp];
  int digit_, taken_;
};

}  // namespace trt_plugins::nms
