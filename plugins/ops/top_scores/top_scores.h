#pragma once

#include <cstring>

#include "ops/common/element.h"

namespace trt_plugins::top_scores {

// A score and its index as one number. The larger key has the higher score, or on a tie the lower
// index, so no two keys of a row are equal.
using Key = unsigned long long;
// Below the key of every score. It pads a list.
constexpr Key kNoKey = 0;

HOST_DEVICE Key key_of(float score, int index) {
  // Adding 0 makes -0 equal to 0.
  const float canonical = score + 0.0f;
  uint32_t bits;
  memcpy(&bits, &canonical, sizeof bits);
  const uint32_t rising = score != score ? UINT32_MAX : bits >> 31 ? ~bits : bits | 0x80000000u;
  return Key{rising} << 32 | ~uint32_t(index);
}

// A call's tensors. Each of the rows has `length` scores, of which the best `count` are wanted.
struct Problem {
  const float* scores;
  float* top;
  int64_t* indices;
  int64_t length, count, rows;

  explicit Problem(const Call& call)
      : scores(call.inputs[0].as<float>()),
        top(call.outputs[0].as<float>()),
        indices(call.outputs[1].as<int64_t>()),
        length(call.inputs[0][1]),
        count(call.outputs[0][1]),
        rows(call.inputs[0][0]) {}

  HOST_DEVICE Key key(int64_t row, int64_t index) const {
    return key_of(scores[row * length + index], index);
  }

  HOST_DEVICE void write(int64_t row, int64_t place, Key key) const {
    const int64_t index = ~uint32_t(key);
    top[row * count + place] = scores[row * length + index];
    indices[row * count + place] = index;
  }
};

extern const Kernel kCpuPlain, kCudaShortlists, kCudaPlain;

}  // namespace trt_plugins::top_scores
