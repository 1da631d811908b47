// Non-maximum suppression: the call, and the arithmetic on boxes and scores that all kernels share.
// A candidate is a box with its score and group. A kept box lowers or removes the scores of the
// candidates of its group that it overlaps.
#pragma once

#include <cstring>

#include "ops/common/boxes.h"

namespace trt_plugins::nms {

enum class Method { Hard, Linear, Gaussian, Naive };

// The score of a box that takes no part, or no longer does.
constexpr float kGone = -INFINITY;

struct Box {
  float x1, y1, x2, y2;
};

// A candidate as one number. The larger key has the higher score, or on a tie the lower index.
using Key = unsigned long long;
constexpr Key kNoKey = 0;

HOST_DEVICE Key key_of(float score, int64_t index) {
  if (!(score > kGone)) return kNoKey;
  // Adding 0 makes -0 equal to 0.
  const float canonical = score + 0.0f;
  uint32_t bits;
  memcpy(&bits, &canonical, sizeof bits);
  const uint32_t rising = bits >> 31 ? ~bits : bits | 0x80000000u;
  return Key{rising} << 32 | ~uint32_t(index);
}

HOST_DEVICE int index_of(Key key) { return ~uint32_t(key); }

// A call's tensors and settings. Candidates are numbered within their image.
struct Problem {
  const float *boxes, *scores;
  const int64_t* groups;
  float* kept_scores;
  int64_t* indices;
  int64_t images, candidates;
  int max_count;
  Method method;
  float threshold, offset, sigma, min_score;

  explicit Problem(const Call& call)
      : boxes(call.inputs[0].as<float>()),
        scores(call.inputs[1].as<float>()),
        groups(call.inputs.size() > 2 ? call.inputs[2].as<int64_t>() : nullptr),
        kept_scores(call.outputs[0].as<float>()),
        indices(call.outputs[1].as<int64_t>()),
        images(call.inputs[1][0]),
        candidates(call.inputs[1][1]),
        max_count(call.outputs[0][1]),
        method(call.attributes.choice<Method>("method")),
        threshold(call.attributes.real("iou_threshold")),
        offset(call.attributes.integer("offset")),
        sigma(call.attributes.real("sigma")),
        min_score(call.attributes.real("min_score")) {}

  // The same problem, with the pointers at one image.
  HOST_DEVICE Problem of_image(int64_t image) const {
    Problem one = *this;
    one.boxes += image * candidates * 4;
    one.scores += image * candidates;
    if (groups) one.groups += image * candidates;
    one.kept_scores += image * max_count;
    one.indices += image * max_count;
    return one;
  }

  HOST_DEVICE Box box(int64_t index) const {
    const float* fields = boxes + index * 4;
    return {fields[0], fields[1], fields[2], fields[3]};
  }
  HOST_DEVICE int64_t group(int64_t index) const { return groups ? groups[index] : 0; }

  HOST_DEVICE void write(int place, float score, int64_t index) const {
    kept_scores[place] = score;
    indices[place] = index;
  }

  HOST_DEVICE float area(const Box& box) const {
    return rounded_product(box.x2 - box.x1 + offset, box.y2 - box.y1 + offset);
  }

  HOST_DEVICE float intersection(const Box& a, const Box& b) const {
    const float width = lesser(a.x2, b.x2) - greater(a.x1, b.x1) + offset;
    const float height = lesser(a.y2, b.y2) - greater(a.y1, b.y1) + offset;
    return rounded_product(greater(width, 0), greater(height, 0));
  }

  // 0 where it is undefined: for empty boxes, and for those with NaN.
  HOST_DEVICE float iou(const Box& a, const Box& b) const {
    const float shared = intersection(a, b);
    if (!(shared > 0)) return 0;
    const float ratio = shared / (area(a) + area(b) - shared);
    return ratio > 0 ? ratio : 0;
  }

  // Whether hard suppression applies. Few pairs come near the threshold, and only those divide.
  HOST_DEVICE bool overlaps_too_much(const Box& a, float area_of_a, const Box& b,
                                     float area_of_b) const {
    const float shared = intersection(a, b);
    const float limit = threshold * (area_of_a + area_of_b - shared);
    if (!(shared > 0.999f * limit && shared > 0)) return false;
    return shared > 1.001f * limit || iou(a, b) > threshold;
  }

  // What is left of a score once a box of its group, which overlaps it by `iou`, is kept.
  HOST_DEVICE float suppressed(float score, float iou) const {
    if (method == Method::Hard) return iou > threshold ? kGone : score;
    if (method == Method::Gaussian) return iou > 0 ? score * expf(-(iou * iou) / sigma) : score;
    return iou < threshold ? score : score * (method == Method::Linear ? 1 - iou : 0);
  }

  // After each step, the soft methods drop the low scores of every group.
  HOST_DEVICE float unless_too_low(float score) const {
    return method == Method::Hard || score >= min_score ? score : kGone;
  }

  // The score of a candidate after the step that keeps `winner`.
  HOST_DEVICE float after_step(float score, int64_t index, int64_t winner) const {
    if (index == winner || !(score > kGone)) return kGone;
    if (group(index) == group(winner)) score = suppressed(score, iou(box(winner), box(index)));
    return unless_too_low(score);
  }

 private:
  // One instruction on each device. They differ only on NaN, where iou() gives 0 anyway.
#ifdef __CUDA_ARCH__
  HOST_DEVICE static float lesser(float a, float b) { return fminf(a, b); }
  HOST_DEVICE static float greater(float a, float b) { return fmaxf(a, b); }
#else
  HOST_DEVICE static float lesser(float a, float b) { return a < b ? a : b; }
  HOST_DEVICE static float greater(float a, float b) { return a > b ? a : b; }
#endif
};

extern const Kernel kCpuLazy, kCpuPlain, kCudaAllPairs, kCudaBatches, kCudaSoft, kCudaPlain;

}  // namespace trt_plugins::nms
