// CARAFE upsampling: its geometry and its plain kernel. Each output pixel is a weighted sum of a
// window of kernel x kernel feature pixels. The weights, its masks, are shared by a group's
// channels.
//
// A `sample_group` numbers the groups of all samples: sample * groups + group. A phase is one of
// the scale x scale outputs of a feature pixel.
#pragma once

#include "ops/common/map.h"

namespace trt_plugins::carafe {

struct Geometry {
  int batch, groups, channels;  // channels per group
  int height, width;            // of the features
  int kernel, scale;
  bool from_logits;

  explicit Geometry(const Call& call)
      : batch(call.inputs[0][0]),
        groups(call.attributes.integer("group")),
        channels(call.inputs[0][1] / groups),
        height(call.inputs[0][2]),
        width(call.inputs[0][3]),
        kernel(call.attributes.integer("kernel_size")),
        scale(call.attributes.integer("scale")),
        from_logits(call.attributes.integer("from_logits")) {}

  HOST_DEVICE int64_t plane() const { return int64_t{height} * width; }
  // Also the distance between two taps of one output pixel, in masks and in logits.
  HOST_DEVICE int64_t output_plane() const { return plane() * scale * scale; }

  // The first tap of an output pixel in row-major masks.
  HOST_DEVICE int64_t mask_offset(int64_t sample_group, int y, int x) const {
    const int64_t pixel = from_logits ? (y % scale * scale + x % scale) * plane() +
                                            int64_t{y / scale} * width + x / scale
                                      : int64_t{y} * width * scale + x;
    return sample_group * kernel * kernel * output_plane() + pixel;
  }
};

// One output pixel's weights: its masks, or the softmax of its logits.
template <class T>
struct Weights {
  const T* first;
  int64_t step;
  bool from_logits;
  Sum<T> largest = -INFINITY, total = 0;

  // In row-major masks.
  HOST_DEVICE Weights(const Geometry& shape, const T* masks, int64_t sample_group, int y, int x)
      : Weights(shape, masks + shape.mask_offset(sample_group, y, x), shape.output_plane()) {}

  HOST_DEVICE Weights(const Geometry& shape, const T* first_tap, int64_t tap_step)
      : first(first_tap), step(tap_step), from_logits(shape.from_logits) {
    if (!from_logits) return;
    const int taps = shape.kernel * shape.kernel;
    for (int tap = 0; tap < taps; ++tap) largest = std::fmax(largest, widen(first[tap * step]));
    for (int tap = 0; tap < taps; ++tap) total += std::exp(widen(first[tap * step]) - largest);
  }

  HOST_DEVICE Sum<T> operator[](int tap) const {
    const Sum<T> value = widen(first[tap * step]);
    return from_logits ? std::exp(value - largest) / total : value;
  }
};

// An item is one output pixel of a few channels, which share its weights.
template <class T>
struct Plain : Geometry {
  static constexpr int kChannels = 8;
  Map<const T> features, masks;
  Map<T> output;
  // Null, or indexed as the output is.
  const T* residual;
  // A residual may crop the output.
  int output_height, output_width;
  int64_t count;

  explicit Plain(const Call& call)
      : Geometry(call),
        features(call.inputs[0]),
        masks(call.inputs[1]),
        output(call.outputs[0]),
        residual(call.inputs.size() > 2 ? call.inputs[2].as<T>() : nullptr),
        output_height(call.outputs[0][2]),
        output_width(call.outputs[0][3]),
        count(output.pixels * batch * groups * ceil_div(int64_t{channels}, kChannels)) {}

  HOST_DEVICE void operator()(int64_t index) const {
    const int x = take(index, output_width), y = take(index, output_height);
    const int first = take(index, ceil_div(int64_t{channels}, kChannels)) * kChannels;
    compute<kChannels>(index, first, y, x);
  }

  HOST_DEVICE Weights<T> weights_of(int64_t sample, int64_t group, int y, int x) const {
    const int64_t first_tap = group * kernel * kernel, phases = scale * scale;
    if (!from_logits)
      return {*this, &masks(sample, first_tap, int64_t{y} * width * scale + x), masks.channel_step};
    const int64_t channel = first_tap * phases + y % scale * scale + x % scale;
    return {*this, &masks(sample, channel, int64_t{y / scale} * width + x / scale),
            phases * masks.channel_step};
  }

  // Up to kCount channels of a group, from its `first`.
  template <int kCount>
  HOST_DEVICE void compute(int64_t sample_group, int first, int y, int x) const {
    int64_t sample = sample_group;
    const int group = take(sample, groups), first_channel = group * channels + first;
    const Weights<T> weights = weights_of(sample, group, y, x);
    Sum<T> sums[kCount] = {};
    for (int tap = 0; tap < kernel * kernel; ++tap) {
      const int64_t row = int64_t{y / scale} + tap / kernel - kernel / 2;
      const int64_t column = int64_t{x / scale} + tap % kernel - kernel / 2;
      const bool inside = within(row, height) && within(column, width);
      const Sum<T> weight = weights[tap];
      for (int c = 0; c < kCount; ++c)
        if (c < channels - first)
          sums[c] +=
              weight *
              (inside ? widen(features(sample, first_channel + c, row * width + column)) : 0);
    }
    for (int c = 0; c < kCount; ++c)
      if (c < channels - first) {
        const int64_t at = output.offset(sample, first_channel + c, int64_t{y} * output_width + x);
        output.data[at] = T(residual ? sums[c] + widen(residual[at]) : sums[c]);
      }
  }
};

extern const Kernel kCpuRows, kCudaRuns, kCudaRunsLast, kCudaMma, kCudaTiled, kCudaVectorsMma,
    kCudaVectors, kCudaPlain;

}  // namespace trt_plugins::carafe
