// A block takes an image. Each step is one pass over the candidates, which applies the last winner
// and finds the next. A thread reads and writes only its own candidates' scores.
#include "ops/common/lanes.cuh"
#include "ops/nms/nms.h"

namespace trt_plugins::nms {
namespace {

constexpr int kThreads = kWarp * kWarp;

__device__ Key largest_in_block(Key key) {
  __shared__ Key of_warp[kWarp];
  key = warp_max(key);
  __syncthreads();
  const unsigned warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (lane == 0) of_warp[warp] = key;
  __syncthreads();
  return warp_max(of_warp[lane]);
}

__global__ void __launch_bounds__(kThreads)
    keep_step_by_step(const Problem problem, float* all_scores) {
  const Problem image = problem.of_image(blockIdx.x);
  float* scores = all_scores + blockIdx.x * image.candidates;
  int count = 0;
  for (int winner = -1; count < image.max_count; ++count) {
    Key best = kNoKey;
    for (int64_t at = threadIdx.x; at < image.candidates; at += kThreads) {
      scores[at] = winner < 0 ? image.scores[at] : image.after_step(scores[at], at, winner);
      best = max(best, key_of(scores[at], at));
    }
    best = largest_in_block(best);
    if (best == kNoKey) break;
    winner = index_of(best);
    if (winner % kThreads == threadIdx.x) image.write(count, scores[winner], winner);
  }
  for (int place = count + threadIdx.x; place < image.max_count; place += kThreads)
    image.write(place, kGone, -1);
}

void run(const Call& call) {
  const Problem problem(call);
  launch(keep_step_by_step, call, {problem.images, kThreads}, problem,
         static_cast<float*>(call.launch.workspace));
}

}  // namespace

const Kernel kCudaPlain{"plain", run, nullptr,
                        [](const Call& call) -> size_t { return call.inputs[1].bytes(); }};

}  // namespace trt_plugins::nms
