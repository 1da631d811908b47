// ROI max pooling: its geometry and its plain kernel. Each box is cut into a grid of bins, and each
// bin gives the maximum of its pixels in every channel.
#pragma once

#include <cfloat>

#include "ops/common/boxes.h"
#include "ops/common/map.h"

namespace trt_plugins::roi_max_pool {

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
    return sample_named(boxes[box * kBoxFields], batch);
  }
  HOST_DEVICE Span rows(int64_t box, int bin) const { return span(box, 2, bin, bins_y, height); }
  HOST_DEVICE Span columns(int64_t box, int bin) const { return span(box, 1, bin, bins_x, width); }

  HOST_DEVICE Span span(int64_t box, int field, int bin, int bin_count, int size) const {
    return bin_span(boxes + box * kBoxFields + field, scale, convention, bin, bin_count, size);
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

extern const Kernel kCpuStaged, kCpuChannels, kCudaCopied, kCudaStaged, kCudaChannels, kCudaPlain;

}  // namespace trt_plugins::roi_max_pool
