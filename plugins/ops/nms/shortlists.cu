#include "ops/nms/shortlists.cuh"

namespace trt_plugins::nms {
namespace {

constexpr int kLeastCandidates = 12 * kBatch;

__global__ void __launch_bounds__(kBatch)
    list_best_of_share(const Problem problem, const Shortlists shortlists) {
  constexpr int kLists = Shortlists::kLists, kLength = Shortlists::kLength;
  __shared__ Selection selection;
  const int image = blockIdx.x / kLists, list = blockIdx.x % kLists;
  const KeysOfScores share{problem.of_image(image).scores, int(problem.candidates), list, kLists};
  const Key least = selection.take(share, kNoKey, kAboveAllKeys, kLength);
  Shortlists::OfImage& lists = shortlists.images[image];
  if (threadIdx.x < kLength) lists.keys[list * kLength + threadIdx.x] = selection.any_key();
  if (threadIdx.x == 0) lists.least[list] = least;
}

}  // namespace

size_t shortlist_bytes(const Call& call) {
  const bool has_lists = call.inputs[1][1] >= kLeastCandidates;
  return has_lists ? call.inputs[1][0] * sizeof(Shortlists::OfImage) : 0;
}

Shortlists make_shortlists(const Call& call) {
  if (shortlist_bytes(call) == 0) return {};
  const Problem problem(call);
  const Shortlists shortlists{static_cast<Shortlists::OfImage*>(call.launch.workspace)};
  launch(list_best_of_share, call, {problem.images * Shortlists::kLists, kBatch}, problem,
         shortlists);
  return shortlists;
}

}  // namespace trt_plugins::nms
