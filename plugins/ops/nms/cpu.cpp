// The CPU kernels, with a task per image: the definition, and a faster form that is always chosen.
#include <algorithm>
#include <unordered_map>

#include "ops/nms/nms.h"

namespace trt_plugins::nms {
namespace {

// The definition: each step keeps the best candidate, and then visits all the others.
int keep_step_by_step(const Problem& image) {
  std::vector<float> scores(image.scores, image.scores + image.candidates);
  for (int count = 0; count < image.max_count; ++count) {
    Key best = kNoKey;
    for (int64_t at = 0; at < image.candidates; ++at) best = std::max(best, key_of(scores[at], at));
    if (best == kNoKey) return count;
    const int winner = index_of(best);
    image.write(count, scores[winner], winner);
    for (int64_t at = 0; at < image.candidates; ++at)
      scores[at] = image.after_step(scores[at], at, winner);
  }
  return image.max_count;
}

// Scores only fall, so a candidate need not be compared with the kept boxes until it comes to the
// top of a heap. If its score then falls, it goes back in.
int keep_lazily(const Problem& image) {
  struct Candidate {
    Key key;
    float score;
    // How many of its group's kept boxes its score accounts for.
    uint32_t applied;
    bool operator<(const Candidate& other) const { return key < other.key; }
  };
  std::vector<Candidate> heap;
  for (int64_t at = 0; at < image.candidates; ++at)
    if (const Key key = key_of(image.scores[at], at)) heap.push_back({key, image.scores[at], 0});
  std::make_heap(heap.begin(), heap.end());

  std::unordered_map<int64_t, std::vector<Box>> kept_by_group;
  const bool can_suppress = image.method != Method::Hard || image.threshold < 1;
  int count = 0;
  while (count < image.max_count && !heap.empty()) {
    std::pop_heap(heap.begin(), heap.end());
    auto [key, score, applied] = heap.back();
    heap.pop_back();
    const int index = index_of(key);
    const Box box = image.box(index);
    std::vector<Box>& kept = kept_by_group[image.group(index)];
    if (count > 0) score = image.unless_too_low(score);
    for (; applied < kept.size() && score > kGone; ++applied)
      score = image.unless_too_low(image.suppressed(score, image.iou(kept[applied], box)));

    const Key new_key = key_of(score, index);
    if (new_key == key) {
      image.write(count++, score, index);
      if (can_suppress) kept.push_back(box);
    } else if (new_key != kNoKey) {
      heap.push_back({new_key, score, applied});
      std::push_heap(heap.begin(), heap.end());
    }
  }
  return count;
}

template <auto kKeep>
void run(const Call& call) {
  const Problem problem(call);
  call.parallel_for(problem.images, [&](int64_t number) {
    const Problem image = problem.of_image(number);
    for (int place = kKeep(image); place < image.max_count; ++place) image.write(place, kGone, -1);
  });
}

}  // namespace

const Kernel kCpuLazy{"lazy", run<keep_lazily>, [](const Call&) { return true; }};
const Kernel kCpuPlain{"plain", run<keep_step_by_step>};

}  // namespace trt_plugins::nms
