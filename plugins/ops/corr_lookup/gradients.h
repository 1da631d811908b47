// Gradients are taken one level at a time: the inputs are fmap1, coords, that level, and the
// gradient of its planes of the output. The caller has scaled coords to the level.
#pragma once

#include "ops/corr_lookup/corr_lookup.h"

namespace trt_plugins::corr_lookup {

template <class T>
struct Gradient : Geometry {
  static constexpr int64_t kChannels = 16;
  const T *fmap1, *level, *grad;
  Sum<T>* result;
  Sum<T> norm;

  explicit Gradient(const Call& call)
      : Geometry(call, 1),
        fmap1(call.inputs[0].as<T>()),
        level(call.inputs[kFirstLevel].as<T>()),
        grad(call.inputs[kFirstLevel + 1].as<T>()),
        result(call.outputs[0].as<Sum<T>>()),
        norm(1 / std::sqrt(Sum<T>(channels))) {}

  // Calls visit(position in the level, gradient of the product there). With `axis` 0 or 1, the
  // blend is replaced by its derivative along x or y.
  template <class Visit>
  HOST_DEVICE void for_each_cell(int64_t sample, int64_t pixel, int axis, Visit visit) const {
    const Target at = target(sample, 0, pixel);
    if (!at.usable) return;
    const T* planes = grad + sample * span_x() * span_y() * plane() + pixel;
    const auto incoming = [&](int i, int j) -> Sum<T> {
      return within(i, span_x()) && within(j, span_y())
                 ? widen(planes[(i * span_y() + j) * plane()])
                 : 0;
    };
    const auto blend = [](Sum<T> own, Sum<T> previous, float fraction, bool derivative) {
      return derivative ? previous - own : own * (1 - fraction) + previous * fraction;
    };
    for (int j = 0; j < span_y() + !along_x; ++j)
      for (int i = 0; i <= span_x(); ++i) {
        const int row = at.top + j, column = at.left + i;
        if (!within(row, level_heights[0]) || !within(column, level_widths[0])) continue;
        const Sum<T> here = blend(incoming(i, j), incoming(i - 1, j), at.right, axis == 0);
        const Sum<T> above = blend(incoming(i, j - 1), incoming(i - 1, j - 1), at.right, axis == 0);
        visit(int64_t{row} * level_widths[0] + column,
              norm * blend(here, above, at.down, axis == 1));
      }
  }
};

// Of fmap1, which gathers, or of the level, which scatters. An item is one pixel of a few channels.
template <class T, bool kOfLevel>
struct MapGradient : Gradient<T> {
  using Gradient<T>::kChannels;
  int64_t items_per_run, count;

  explicit MapGradient(const Call& call)
      : Gradient<T>(call),
        items_per_run(this->plane()),
        count(items_per_run * this->batch * ceil_div(this->channels, kChannels)) {}

  HOST_DEVICE void operator()(int64_t index) const {
    const int64_t plane = this->plane(), level_plane = this->level_plane(0), pixel = index % plane;
    int64_t sample = index / plane;
    const int first = take(sample, ceil_div(this->channels, kChannels)) * kChannels,
              taken = this->channels - first;
    const int64_t first_plane = sample * this->channels + first;
    Sum<T> values[kChannels] = {};
    for (int c = 0; kOfLevel && c < kChannels; ++c)
      if (c < taken) values[c] = widen(this->fmap1[(first_plane + c) * plane + pixel]);
    this->for_each_cell(sample, pixel, -1, [&](int64_t position, Sum<T> incoming) {
      for (int c = 0; c < kChannels; ++c) {
        const int64_t at = (first_plane + c) * level_plane + position;
        if (c < taken && kOfLevel) accumulate(this->result + at, incoming * values[c]);
        if (c < taken && !kOfLevel) values[c] += incoming * widen(this->level[at]);
      }
    });
    for (int c = 0; !kOfLevel && c < kChannels; ++c)
      if (c < taken) this->result[(first_plane + c) * plane + pixel] = values[c];
  }
};

template <class T>
using Fmap1Gradient = MapGradient<T, false>;
template <class T>
using LevelGradient = MapGradient<T, true>;

template <class T>
struct CoordsGradient : Gradient<T> {
  int64_t count;

  explicit CoordsGradient(const Call& call) : Gradient<T>(call), count(call.outputs[0].count()) {}

  HOST_DEVICE void operator()(int64_t index) const {
    const int64_t plane = this->plane(), pixel = index % plane;
    int64_t sample = index / plane;
    const int axis = take(sample, this->along_x ? 1 : 2);
    Sum<T> sum = 0;
    this->for_each_cell(sample, pixel, axis, [&](int64_t position, Sum<T> incoming) {
      for (int64_t c = sample * this->channels; c < (sample + 1) * this->channels; ++c)
        sum += incoming * widen(this->fmap1[c * plane + pixel]) *
               widen(this->level[c * this->level_plane(0) + position]);
    });
    this->result[index] = sum;
  }
};

extern const Kernel kCudaFmap1Gradient, kCudaLevelGradient, kCudaCoordsGradient;

}  // namespace trt_plugins::corr_lookup
