// The input as tensor cores want it: channels-last, with each group of each pixel starting a chunk
// of 16 bytes. That is x itself where it already lies so, and otherwise a copy in the workspace.
#pragma once

#include "ops/common/cuda.cuh"
#include "ops/convolution/convolution.h"

namespace trt_plugins {

// What a kernel does about the rest of a group's last chunk, which in x itself may hold anything.
enum class Remainder { IsMasked, MustBeZero };

class ChunkedInput {
 public:
  ChunkedInput(const Call& call, Remainder remainder);

  // In elements, from one pixel to the next and from one group to the next.
  int64_t pitch, group_stride;
  // 0 if x is read where it lies. It may exceed any integer.
  double copied_bytes = 0;

  // Whether x is aligned enough, or else its copy is small enough.
  bool is_possible() const;
  // Makes the copy at `memory`, if one is needed, and returns where to read. It comes after the
  // kernel that packs the weights, with which it overlaps.
  const void* prepare(void* memory) const;

 private:
  const Call& call_;
};

}  // namespace trt_plugins
