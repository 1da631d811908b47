// Each gradient op takes the forward inputs, then the output's gradient.
#pragma once

#include "ops/carafe/carafe.h"

namespace trt_plugins::carafe {

template <class T>
struct Gradient : Geometry {
  Map<const T> features, masks, grad;
  Map<T> result;

  explicit Gradient(const Call& call)
      : Geometry(call),
        features(call.inputs[0]),
        masks(call.inputs[1]),
        grad(call.inputs[2]),
        result(call.outputs[0]) {}
};

// An item is one feature pixel of a few channels. It gathers from every output that read it.
// `masks` are always normalised here: NormalizedMasks turns logits into them first.
template <class T>
struct FeaturesGradient : Gradient<T> {
  static constexpr int64_t kChannels = 16;
  int64_t count;

  explicit FeaturesGradient(const Call& call)
      : Gradient<T>(call),
        count(this->plane() * this->batch * this->groups * ceil_div(this->channels, kChannels)) {}

  HOST_DEVICE void operator()(int64_t sample_group) const {
    const Geometry& shape = *this;
    const int x = take(sample_group, shape.width), y = take(sample_group, shape.height);
    const int first = take(sample_group, ceil_div(shape.channels, kChannels)) * kChannels;
    const int group = take(sample_group, shape.groups);
    compute<kChannels>(sample_group, group, first, y, x);
  }

  // Up to kCount channels of a group, from its `first`.
  template <int kCount>
  HOST_DEVICE void compute(int64_t sample, int64_t group, int first, int y, int x) const {
    const Geometry& shape = *this;
    const int64_t channel = group * shape.channels + first, channels = shape.channels - first;
    Sum<T> sums[kCount] = {};
    for (int i = 0; i < shape.kernel; ++i)
      for (int j = 0; j < shape.kernel; ++j) {
        const int64_t row = int64_t{y} - i + shape.kernel / 2,
                      column = int64_t{x} - j + shape.kernel / 2;
        if (!within(row, shape.height) || !within(column, shape.width)) continue;
        const int64_t tap = (group * shape.kernel + i) * shape.kernel + j;
        for (int a = 0; a < shape.scale; ++a) NO_UNROLL
        for (int b = 0; b < shape.scale; ++b) {
          const int64_t pixel = ((row * shape.scale + a) * shape.width + column) * shape.scale + b;
          const Sum<T> weight = widen(this->masks(sample, tap, pixel));
          for (int c = 0; c < kCount; ++c)
            if (c < channels) sums[c] += weight * widen(this->grad(sample, channel + c, pixel));
        }
      }
    for (int c = 0; c < kCount; ++c)
      if (c < channels)
        this->result(sample, channel + c, int64_t{y} * shape.width + x) = T(sums[c]);
  }
};

// An item is one output pixel under a few taps of one kernel row.
template <class T>
struct MasksGradient : Gradient<T> {
  static constexpr int kTaps = 5;
  int64_t count;

  explicit MasksGradient(const Call& call)
      : Gradient<T>(call),
        count(this->output_plane() * this->batch * this->groups * this->kernel *
              ceil_div(this->kernel, kTaps)) {}

  HOST_DEVICE void operator()(int64_t sample_group) const {
    const Geometry& shape = *this;
    const int x = take(sample_group, shape.width * shape.scale);
    const int first = take(sample_group, ceil_div(shape.kernel, kTaps)) * kTaps,
              i = take(sample_group, shape.kernel);
    const int y = take(sample_group, shape.height * shape.scale),
              group = take(sample_group, shape.groups);
    compute<kTaps>(sample_group, group, i, first, y, x);
  }

  // Up to kCount taps of the kernel's row i, from its `first`.
  template <int kCount>
  HOST_DEVICE void compute(int64_t sample, int64_t group, int i, int first, int y, int x) const {
    const Geometry& shape = *this;
    const int64_t row = int64_t{y / shape.scale} + i - shape.kernel / 2;
    const int64_t left = int64_t{x / shape.scale} + first - shape.kernel / 2;
    const int64_t pixel = int64_t{y} * shape.width * shape.scale + x;
    Sum<T> sums[kCount] = {};
    const int64_t end = within(row, shape.height) ? (group + 1) * shape.channels : 0;
    for (int64_t c = group * shape.channels; c < end; ++c) {
      const Sum<T> incoming = widen(this->grad(sample, c, pixel));
      for (int j = 0; j < kCount; ++j)
        if (within(left + j, shape.width))
          sums[j] += incoming * widen(this->features(sample, c, row * shape.width + left + j));
    }
    const int64_t tap = (group * shape.kernel + i) * shape.kernel + first;
    for (int j = 0; j < kCount; ++j)
      if (first + j < shape.kernel) this->result(sample, tap + j, pixel) = T(sums[j]);
  }
};

// The masks that logits stand for. An item is one output pixel.
template <class T>
struct NormalizedMasks : Geometry {
  const T* logits;
  T* result;
  int64_t count;

  explicit NormalizedMasks(const Call& call)
      : Geometry(call),
        logits(call.inputs[1].as<T>()),
        result(call.outputs[0].as<T>()),
        count(output_plane() * batch * groups) {}

  HOST_DEVICE void operator()(int64_t sample_group) const {
    const int x = take(sample_group, width * scale), y = take(sample_group, height * scale),
              taps = kernel * kernel;
    const Weights<T> weights(*this, logits, sample_group, y, x);
    for (int tap = 0; tap < taps; ++tap)
      result[(sample_group * taps + tap) * output_plane() + int64_t{y} * width * scale + x] =
          T(weights[tap]);
  }
};

// From the gradient of those masks back to the logits.
template <class T>
struct LogitsGradient : Gradient<T> {
  int64_t count;

  explicit LogitsGradient(const Call& call)
      : Gradient<T>(call), count(this->output_plane() * this->batch * this->groups) {}

  HOST_DEVICE void operator()(int64_t sample_group) const {
    const Geometry& shape = *this;
    const int x = take(sample_group, shape.width * shape.scale),
              y = take(sample_group, shape.height * shape.scale);
    const int taps = shape.kernel * shape.kernel;
    const int64_t step = shape.output_plane();
    const Weights<T> weights(shape, this->masks.data, sample_group, y, x);
    const T* incoming =
        this->grad.data + sample_group * taps * step + int64_t{y} * shape.width * shape.scale + x;
    T* outgoing = this->result.data + shape.mask_offset(sample_group, y, x);
    Sum<T> mean = 0;
    for (int tap = 0; tap < taps; ++tap) mean += weights[tap] * widen(incoming[tap * step]);
    for (int tap = 0; tap < taps; ++tap)
      outgoing[tap * step] = T(weights[tap] * (widen(incoming[tap * step]) - mean));
  }
};

extern const Kernel kCudaOfFeatureProducts, kCudaOfFeatureProductsLast, kCudaOfMaskProducts,
    kCudaOfMaskProductsLast, kCudaOfFeaturePixels, kCudaOfMaskPixels, kCudaFeaturesGradient,
    kCudaMasksGradient, kCudaNormalizedMasks, kCudaLogitsGradient;

}  // namespace trt_plugins::carafe
