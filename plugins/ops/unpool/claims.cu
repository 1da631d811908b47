// The plain CUDA kernel of unpooling, which claims.cuh describes. One launch clears the claims,
// makes them and writes the winners, so that a tuned kernel needs only one more launch to fall back
// on it.
#include "ops/unpool/claims.cuh"

namespace trt_plugins::unpool {
namespace {

constexpr int kThreads = 1024, kMostBlocks = 256;
// Sources are numbered in 32 bits, so more than this many are taken in batches.
constexpr int64_t kBatch = UINT32_MAX;
// Half of the output is claimed at a time, which keeps the workspace no larger than the output.
constexpr int kRounds = 2;

enum Step { kClear, kClaim, kWrite, kSteps };

int64_t targets_per_round(const Call& call) {
  return ceil_div(call.outputs[0].stored_count(), kRounds);
}

size_t flag_bytes(const Call& call) { return round_up(most_flags(call), sizeof(unsigned)); }

// Each batch of each round takes three steps, and each step has a task for every block.
template <class T>
struct Claims : Geometry {
  Map<const T> x;
  Map<const int64_t> indices;
  Map<T> y;
  Workspace memory;
  int64_t all_sources, all_targets, round_size;
  int batches;

  explicit Claims(const Call& call)
      : Geometry(call),
        x(call.inputs[0]),
        indices(call.inputs[1]),
        y(call.outputs[0]),
        memory(call),
        all_sources(call.inputs[0].count()),
        all_targets(call.outputs[0].stored_count()),
        round_size(targets_per_round(call)),
        batches(ceil_div(all_sources, kBatch)) {}

  __device__ int tasks() const { return kRounds * batches * kSteps * gridDim.x; }

  __device__ void run_task(int task) const {
    const int64_t start = take(task, gridDim.x) * kThreads + threadIdx.x;
    const int64_t stride = gridDim.x * kThreads;
    const int step = take(task, kSteps), batch = take(task, batches), round = task;
    const int64_t first_source = batch * kBatch, first_target = round * round_size;
    const int64_t count = min(round_size, all_targets - first_target);
    if (step == kClear)
      for (int64_t at = start; at < count; at += stride) memory.claims[at] = 0;
    if (step == kClaim)
      for (int64_t at = start; at < all_sources; at += stride)
        claim(at, first_source, first_target, count);
    if (step == kWrite)
      for (int64_t at = start; at < count; at += stride)
        if (const unsigned winner = __ldcg(memory.claims + at); winner || batch == 0)
          y.data[first_target + at] = winner ? x.row_major(first_source + winner - 1) : T(0.0f);
  }

  // By the index at this offset, if its source is in the batch and its target in the round.
  __device__ void claim(int64_t offset, int64_t first_source, int64_t first_target,
                        int64_t count) const {
    const int64_t index = indices.data[offset];
    if (!within(index, targets)) return;
    const Cell cell = indices.cell(offset);
    const int64_t source = (cell.sample * x.channels + cell.channel) * x.pixels + cell.pixel;
    const int64_t target =
        regions == 1 ? y.offset_of_row_major(index) : y.offset(cell.sample, cell.channel, index);
    if (within(source - first_source, kBatch) && within(target - first_target, count))
      atomicMax(memory.claims + (target - first_target), source - first_source + 1);
  }
};

// Blocks take the tasks in order, and wait until those of the earlier steps are finished. Running
// blocks hold all of these, so the wait ends however few blocks fit on the device.
template <class T>
__global__ void __launch_bounds__(kThreads)
    resolve(const __grid_constant__ Claims<T> claims, int flags) {
  if (flags) {
    await_previous_kernel();
    bool any = false;
#pragma unroll
    for (int at = threadIdx.x; at < kMostFlags; at += kThreads)
      any |= at < flags && claims.memory.flags[at];
    if (!__syncthreads_or(any)) return;
  }
  Progress* progress = claims.memory.progress;
  __shared__ int shared_task;
  for (;;) {
    if (threadIdx.x == 0) {
      const int task = shared_task = atomicAdd(&progress->taken, 1);
      const unsigned earlier = min(task - task % gridDim.x, claims.tasks());
      while (*static_cast<volatile unsigned*>(&progress->finished) < earlier) __nanosleep(100);
      __threadfence();
    }
    __syncthreads();
    const int task = shared_task;
    if (task >= claims.tasks()) return;
    claims.run_task(task);
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(&progress->finished, 1);
    }
  }
}

// Without flags, it always runs.
void launch_resolve(const Call& call, int flags) {
  const int64_t items = std::max(call.inputs[0].count(), targets_per_round(call));
  const int64_t blocks = std::min<int64_t>(ceil_div(items, kThreads), kMostBlocks);
  with_feature_type(call, [&]<class T>(T) {
    launch(resolve<T>, call,
           {.blocks = blocks,
            .threads = kThreads,
            .starts_early = flags > 0,
            .fills_multiprocessors = true},
           Claims<T>(call), flags);
  });
}

void run(const Call& call) {
  if (call.inputs[0].count() == 0)
    return clear(call, call.outputs[0].data, call.outputs[0].bytes());
  reset(call);
  launch_resolve(call, 0);
}

}  // namespace

Workspace::Workspace(const Call& call)
    : progress(static_cast<Progress*>(call.launch.workspace)),
      flags(reinterpret_cast<bool*>(progress + 1)),
      claims(reinterpret_cast<unsigned*>(flags + flag_bytes(call))) {}

size_t workspace(const Call& call) {
  if (call.inputs[0].count() == 0) return 0;
  return sizeof(Progress) + flag_bytes(call) + targets_per_round(call) * sizeof(unsigned);
}

int most_flags(const Call& call) {
  return std::min<int64_t>(ceil_div(call.outputs[0].count(), kElementThreads), kMostFlags);
}

void reset(const Call& call) {
  clear(call, call.launch.workspace, sizeof(Progress) + sizeof(unsigned));
}

void redo_if_flagged(const Call& call, int flags) { launch_resolve(call, flags); }

const Kernel kCudaPlain{"plain", run, nullptr, workspace};

}  // namespace trt_plugins::unpool
