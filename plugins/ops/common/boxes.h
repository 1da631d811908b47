// What the ops that read boxes share.
#pragma once

#include "ops/common/element.h"

namespace trt_plugins {

// A region of interest: its image's index in the batch, then x1, y1, x2 and y2.
constexpr int kBoxFields = 5;

// Edges and overlaps are defined by float32 arithmetic, so a product must not fuse with the next
// addition.
HOST_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  volatile float product = a * b;
  return product;
#endif
}

// The image that a box's batch index names, or -1 if it names none.
HOST_DEVICE int sample_named(float index, int batch) {
  return index >= 0 && is_usable(index) && int(index) < batch ? int(index) : -1;
}

// How ROI pooling rounds a box.
enum class Convention { Torchvision, Mmcv, CntkRelative };

struct Span {
  int begin = 0, end = 0;
  HOST_DEVICE bool empty() const { return end <= begin; }
};

// The cells of one bin along one axis, on which the box has fields[0] and fields[2].
HOST_DEVICE Span bin_span(const float* fields, float scale, Convention convention, int bin,
                          int bin_count, int size) {
  const bool relative = convention == Convention::CntkRelative;
  const bool rounds = convention != Convention::Mmcv;
  const float factor = relative ? size : scale;
  const float start = rounded_product(fields[0], factor);
  const float stop = rounded_product(rounds ? fields[2] : fields[2] + 1, factor);
  if (!is_usable(start) || !is_usable(stop)) return {};
  const int origin = rounds ? int(roundf(start)) : 0;
  const int cells = int(roundf(stop)) + (relative ? 0 : 1 - origin);
  const float extent = rounds ? float(cells < 1 ? 1 : cells) : stop - start;
  if (extent <= 0) return {};
  const float step = extent / float(bin_count), offset = rounds ? 0 : start;
  return {clamp(origin + int(floorf(rounded_product(bin, step) + offset)), 0, size),
          clamp(origin + int(ceilf(rounded_product(bin + 1, step) + offset)), 0, size)};
}

}  // namespace trt_plugins
