// The best scores of each row, in order, on the GPU. A key's place in the result is the number of
// keys above it. The plain kernel counts those for every score. The tuned one first cuts each row
// down to a shortlist, with many blocks to a row. It takes calls that want up to kLargestCount
// scores.
#include "ops/common/lanes.cuh"
#include "ops/top_scores/top_scores.h"

namespace trt_plugins::top_scores {
namespace {

// Rows of keys: a shortlist in the workspace or, without one, the scores themselves.
struct Rows {
  Problem problem;
  const Key* shortlist;
  int64_t length;

  __device__ Key key(int64_t row, int64_t at) const {
    if (at >= length) return kNoKey;
    return shortlist ? shortlist[row * length + at] : problem.key(row, at);
  }
};

constexpr int kPlacingThreads = 256, kKeysPerPlacingBlock = kPlacingThreads / kWarp;

// A warp takes one key.
__global__ void __launch_bounds__(kPlacingThreads) place_keys(const Rows rows) {
  constexpr int kLoads = 8;
  const int64_t warp = thread_index() / kWarp, row = warp / rows.length;
  if (row >= rows.problem.rows) return;
  const int lane = threadIdx.x % kWarp;
  const Key key = rows.key(row, warp % rows.length);
  if (key == kNoKey) return;
  int place = 0;
  for (int64_t first = 0; first < rows.length; first += kLoads * kWarp) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load)
      place += __popc(__ballot_sync(kWholeWarp, rows.key(row, first + load * kWarp + lane) > key));
    if (place >= rows.problem.count) return;
  }
  if (lane == 0) rows.problem.write(row, place, key);
}

void place(const Call& call, const Rows& rows) {
  launch(place_keys, call,
         {ceil_div(rows.problem.rows * rows.length, kKeysPerPlacingBlock), kPlacingThreads}, rows);
}

// A block shortens one chunk of a row. It counts keys by a digit, with a thread for each value.
constexpr int kDigitBits = 10, kThreads = 1 << kDigitBits, kKeysPerThread = 16;
constexpr int kChunk = kThreads * kKeysPerThread;
// Up to this length, placing every key is quicker than shortening the row first.
constexpr int kShortEnough = 2048;
// Each round must shorten a long row by more than half, for the shortlists to fit the workspace.
constexpr int kLargestCount = 3 * kChunk / 8;

__device__ int sum_up_to_thread(int value) {
  __shared__ int warp_totals[kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int within_warp = sum_up_to_lane(value);
  if (lane == kWarp - 1) warp_totals[warp] = within_warp;
  __syncthreads();
  const int of_earlier_warps = sum_up_to_lane(lane < warp ? warp_totals[lane] : 0);
  return within_warp + __shfl_sync(kWholeWarp, of_earlier_warps, kWarp - 1);
}

// A bound that exactly `count` of the block's keys reach, or all of them if there are fewer.
// Each pass raises it by one digit, from the highest.
__device__ Key lower_bound_of_best(const Key (&keys)[kKeysPerThread], int count) {
  __shared__ int keys_with_digit[kThreads], chosen_digit, keys_from_chosen_digit;
  constexpr Key kHighestDigit = kThreads - 1;
  const int digit = kHighestDigit - threadIdx.x;
  Key bound = kNoKey + 1;
  for (int shift = 64 - kDigitBits;; shift = max(shift - kDigitBits, 0)) {
    keys_with_digit[digit] = 0;
    __syncthreads();
#pragma unroll
    for (const Key key : keys)
      if (key >= bound) atomicAdd(&keys_with_digit[min((key - bound) >> shift, kHighestDigit)], 1);
    __syncthreads();
    const int own = keys_with_digit[digit], from_digit = sum_up_to_thread(own);
    const bool is_chosen = from_digit >= count && from_digit - own < count;
    if (is_chosen) {
      chosen_digit = digit;
      keys_from_chosen_digit = from_digit;
    }
    if (!__syncthreads_or(is_chosen)) return bound;
    bound += Key(chosen_digit) << shift;
    if (keys_from_chosen_digit == count) return bound;
  }
}

// Writes the best `count` keys of each chunk, in any order.
__global__ void __launch_bounds__(kThreads)
    shorten_chunks(const Rows rows, int chunks_per_row, Key* shortlist) {
  __shared__ int written;
  const int count = rows.problem.count, row = blockIdx.x / chunks_per_row;
  const int64_t first = int64_t{kChunk} * (blockIdx.x % chunks_per_row) + threadIdx.x;
  Key keys[kKeysPerThread];
#pragma unroll
  for (int at = 0; at < kKeysPerThread; ++at) keys[at] = rows.key(row, first + at * kThreads);
  if (threadIdx.x == 0) written = 0;
  const Key bound = lower_bound_of_best(keys, count);
  Key* best = shortlist + int64_t{count} * blockIdx.x;
#pragma unroll
  for (const Key key : keys)
    if (key >= bound) best[atomicAdd(&written, 1)] = key;
  __syncthreads();
  for (int at = written + threadIdx.x; at < count; at += kThreads) best[at] = kNoKey;
}

int64_t shortened(int64_t length, int64_t count) { return ceil_div(length, kChunk) * count; }

// Room for two shortlists, which the rounds write in turn.
size_t workspace(const Call& call) {
  const int64_t rows = call.inputs[0][0], count = call.outputs[0][1];
  const int64_t first = shortened(call.inputs[0][1], count);
  return count > kLargestCount ? 0 : rows * (first + shortened(first, count)) * sizeof(Key);
}

void run_with_shortlists(const Call& call) {
  const Problem problem(call);
  Key* next = static_cast<Key*>(call.launch.workspace);
  Key* spare = next + problem.rows * shortened(problem.length, problem.count);
  Rows rows{problem, nullptr, problem.length};
  while (rows.length > std::max<int64_t>(problem.count, kShortEnough)) {
    const int chunks = ceil_div(rows.length, kChunk);
    launch(shorten_chunks, call, {problem.rows * chunks, kThreads}, rows, chunks, next);
    rows = {problem, next, chunks * problem.count};
    std::swap(next, spare);
  }
  place(call, rows);
}

void run_plainly(const Call& call) { place(call, {Problem(call), nullptr, call.inputs[0][1]}); }

}  // namespace

const Kernel kCudaShortlists{"shortlists", run_with_shortlists,
                             [](const Call& call) { return call.outputs[0][1] <= kLargestCount; },
                             workspace};
const Kernel kCudaPlain{"plain", run_plainly};

}  // namespace trt_plugins::top_scores
