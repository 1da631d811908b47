#pragma once

#include <cfloat>

#include "ops/common/map.h"

namespace trt_plugins::roi_max_pool {

enum class Convention { Torchvision, Mmcv, CntkRelative };
constexpr int kBoxFields = 5;

// Bin edges are defined by float32 arithmetic, so a product must not fuse with the next addition.
HOST_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  volatile float product = a * b;
  return product;
#endif
}

struct Span {
  int begin = 0, end = 0;
  HOST_DEVICE bool empty() const { return end <= begin; }
};

struct Geometry {
  int batch, channels, height, width, box_count, bins_y, bins_x;
  float scale;
  Convention convention;
  const float* boxes;

  explicit Geometry(const Call& call)
      : batch(call.inputs[0][0]),
        channels(call.inputs[0][1]),
        height(call.inputs[0][2]),
        width(call.inputs[0][3]),
        box_count(call.inputs[1][0]),
        bins_y(call.attributes.list("pooled_shape", 2)[0]),
        bins_x(call.attributes.list("pooled_shape", 2)[1]),
        scale(call.attributes.real("spatial_scale")),
        convention(call.attributes.choice<Convention>("convention")),
        boxes(call.inputs[1].as<float>()) {}

  HOST_DEVICE int64_t plane() const { return int64_t{height} * width; }
  HOST_DEVICE int bins() const { return bins_y * bins_x; }

  // The box's image, or -1 if its batch index names none.
  HOST_DEVICE int sample_of(int64_t box) const {
    const float index = boxes[box * kBoxFields];
    return index >= 0 && is_usable(index) && int(index) < batch ? int(index) : -1;
  }
  HOST_DEVICE Span rows(int64_t box, int bin) const { return span(box, 2, bin, bins_y, height); }
  HOST_DEVICE Span columns(int64_t box, int bin) const { return span(box, 1, bin, bins_x, width); }

  HOST_DEVICE Span span(int64_t box, int field, int bin, int bin_count, int size) const {
    const float* fields = boxes + box * kBoxFields + field;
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
};

// The first maximum of one bin in each of `taken` channels, at most kCount, and the pixel that has
// it. As in torchvision, NaN is skipped and the search starts at -FLT_MAX.
template <class T, int kCount, class Offset = int64_t>
struct Maxima {
  Sum<T> values[kCount];
  Offset offsets[kCount];

  HOST_DEVICE Maxima(const Geometry& shape, const T* first, int64_t channel_step, Offset pixel_step,
                     int64_t taken, int64_t box, int bin) {
    const Span rows = shape.rows(box, bin / shape.bins_x),
               columns = shape.columns(box, bin % shape.bins_x);
    for (int c = 0; c < kCount; ++c) {
      values[c] = rows.empty() || columns.empty() ? 0 : -FLT_MAX;
      offsets[c] = -1;
    }
    const T* channel_planes[kCount];
    for (int c = 0; c < kCount; ++c) channel_planes[c] = first + (c < taken ? c : 0) * channel_step;
    for (Offset y = rows.begin; y < rows.end; ++y) {
      NO_UNROLL
      for (Offset at = y * shape.width + columns.begin; at < y * shape.width + columns.end; ++at)
        for (int c = 0; c < kCount; ++c) {
          const Sum<T> value = widen(channel_planes[c][at * pixel_step]);
          offsets[c] = value > values[c] ? at : offsets[c];
          values[c] = value > values[c] ? value : values[c];
        }
    }
  }
};

// An item is one bin of a few channels, which share its edges.
template <class T>
struct Plain : Geometry {
  static constexpr int64_t kChannels = 8;
  Map<const T> x;
  Map<T> output;
  int64_t count;

  explicit Plain(const Call& call)
      : Geometry(call),
        x(call.inputs[0]),
        output(call.outputs[0]),
        count(ceil_div(channels, kChannels) * box_count * bins()) {}

  HOST_DEVICE void operator()(int64_t box) const {
    const int bin = take(box, bins());
    const int64_t first = take(box, ceil_div(channels, kChannels)) * kChannels;
    const int64_t sample = sample_of(box);
    const int64_t taken = channels - first;
    if (sample < 0) {
      for (int c = 0; c < kChannels && c < taken; ++c) output(box, first + c, bin) = T(0.0f);
      return;
    }
    const Maxima<T, kChannels> maxima(*this, x.data + x.offset(sample, first, 0), x.channel_step,
                                      x.pixel_step, taken, box, bin);
    for (int c = 0; c < kChannels; ++c)
      if (c < taken) output(box, first + c, bin) = T(maxima.values[c]);
  }
};

extern const Kernel kCpuStaged, kCudaStaged, kCudaPlain;

}  // namespace trt_plugins::roi_max_pool
