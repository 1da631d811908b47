// Finds and sorts the next batch of an image's best candidates. It lives in shared memory, and all
// kBatch threads of a block call its functions together.
#pragma once

#include "ops/common/lanes.cuh"
#include "ops/nms/nms.h"

namespace trt_plugins::nms {

constexpr int kBatch = kWarp * kWarp;
constexpr Key kAboveAllKeys = ~kNoKey;

// The keys of an image's scores, or of one of `parts` shares, which take turns a warp at a time.
struct KeysOfScores {
  const float* scores;
  int candidates, part = 0, parts = 1;

  __device__ int count() const { return ceil_div(candidates, parts * kWarp) * kWarp; }
  __device__ Key operator[](unsigned at) const {
    const int index = (at / kWarp * parts + part) * kWarp + at % kWarp;
    return key_of(index < candidates ? scores[index] : kGone, index);
  }
};

class Selection {
 public:
  // Of the last batch.
  int size;

  // Takes the best of the keys from `low` up to `high`: at most `capacity`, and all or at least
  // half so many. The result, `least`, is such that it took those from `least` up to `high`.
  template <class Keys>
  __device__ Key take(const Keys& keys, Key low, Key high, int capacity) {
    const Key least = keys.count() <= capacity ? low : least_that_fits(keys, low, high, capacity);
    __syncthreads();
    keys_[threadIdx.x] = kNoKey;
    if (threadIdx.x == 0) size = 0;
    __syncthreads();
    for_each_key(keys, least, high, [&](Key key) { keys_[atomicAdd(&size, 1)] = key; });
    __syncthreads();
    return least;
  }

  // A key of the batch for each of the first `size` threads, and kNoKey for the others.
  __device__ Key any_key() const { return keys_[threadIdx.x]; }

  // The same, with the largest first. A bitonic sort.
  __device__ Key sorted_key() {
    Key key = any_key();
    for (int run = 2; run < 2 * size; run *= 2)
      for (int distance = run / 2; distance > 0; distance /= 2) {
        const Key other = exchange(key, distance);
        const bool takes_larger = !(threadIdx.x & distance) == !(threadIdx.x & run);
        key = takes_larger == (other > key) ? other : key;
      }
    return key;
  }

  // The same, but interleaved over the warps, so that each has one of the best 32.
  __device__ Key interleaved_key() {
    const Key key = sorted_key();
    __syncthreads();
    keys_[threadIdx.x] = key;
    __syncthreads();
    const unsigned warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    return keys_[lane * kWarp + warp];
  }

 private:
  static constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
  static_assert(kDigits == 2 * kBatch);

  // Each pass counts one more digit of the keys that are still in question.
  template <class Keys>
  __device__ Key least_that_fits(const Keys& keys, Key low, Key high, int capacity) {
    // Keys from `low` up to `high` are in question, and `taken` lie above them.
    for (int shift = 64 - kDigitBits, taken = 0;; shift = max(shift - kDigitBits, 0)) {
      counts_[threadIdx.x] = counts_[threadIdx.x + kBatch] = 0;
      __syncthreads();
      for_each_key(keys, low, high, [&](Key key) { atomicAdd(&counts_[(key - low) >> shift], 1); });
      __syncthreads();
      if (!find_overflow(taken, capacity)) return low;
      low += Key(digit_) << shift;
      taken = taken_;
      high = low + min(high - low, Key{1} << shift);
      if (2 * taken >= capacity) return high;
    }
  }

  // Calls visit(key) on this thread's share of the keys from `low` up to `high`.
  template <class Keys, class Visit>
  __device__ static void for_each_key(const Keys& keys, Key low, Key high, Visit visit) {
    // One block must keep many loads in flight to read at any speed.
    constexpr int kLoads = 4;
    const int count = keys.count();
    for (int first = threadIdx.x; first < count; first += kLoads * kBatch) {
      Key loaded[kLoads];
#pragma unroll
      for (int at = 0; at < kLoads; ++at) loaded[at] = keys[first + at * kBatch];
#pragma unroll
      for (const Key key : loaded)
        if (key != kNoKey && key >= low && key < high) visit(key);
    }
  }

  // Adds the counts to `taken`, from the highest digit down. If they come to more than `capacity`,
  // notes the digit at which they do, and the total before it.
  __device__ bool find_overflow(int taken, int capacity) {
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    const int digit = kDigits - 1 - 2 * threadIdx.x;
    const int upper = counts_[digit], both = upper + counts_[digit - 1];
    const int within_warp = sum_up_to_lane(both);
    if (lane == kWarp - 1) warp_totals_[warp] = within_warp;
    __syncthreads();
    const int of_earlier_warps = sum_up_to_lane(lane < warp ? warp_totals_[lane] : 0);
    const int before =
        taken + __shfl_sync(kWholeWarp, of_earlier_warps, kWarp - 1) + within_warp - both;
    const bool overflows = before <= capacity && before + both > capacity;
    if (overflows) {
      const bool upper_fits = before + upper <= capacity;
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
