// One block is slow to read many scores. So several first list the best of a share each, and
// batches come from those lists for as long as no better candidate can be missing from them.
#pragma once

#include "ops/nms/selection.cuh"

namespace trt_plugins::nms {

struct Shortlists {
  static constexpr int kLists = kWarp, kLength = 128;

  struct OfImage {
    // Padded with kNoKey.
    Key keys[kLists * kLength];
    // Each list has all the keys of its share from this one up.
    Key least[kLists];

    __device__ int count() const { return kLists * kLength; }
    __device__ Key operator[](int at) const { return at < count() ? keys[at] : kNoKey; }
  };

  // Null if the candidates are too few to need lists.
  OfImage* images;
};

// The lists come first in the workspace.
size_t shortlist_bytes(const Call& call);
Shortlists make_shortlists(const Call& call);

template <class T>
T* after_shortlists(const Call& call) {
  return reinterpret_cast<T*>(static_cast<char*>(call.launch.workspace) + shortlist_bytes(call));
}

// Takes a batch of the keys under `bound` of this block's image, and gives the next bound.
__device__ inline Key take_batch(Selection& selection, const Problem& image, Shortlists shortlists,
                                 Key bound, int capacity) {
  if (shortlists.images) {
    const Shortlists::OfImage& lists = shortlists.images[blockIdx.x];
    const Key complete_from = warp_max(lists.least[threadIdx.x % kWarp]);
    if (complete_from < bound) return selection.take(lists, complete_from, bound, capacity);
  }
  return selection.take(KeysOfScores{image.scores, int(image.candidates)}, kNoKey, bound, capacity);
}

}  // namespace trt_plugins::nms
