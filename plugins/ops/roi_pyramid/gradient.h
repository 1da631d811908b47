#pragma once

#include "ops/roi_pyramid/roi_pyramid.h"

namespace trt_plugins::roi_pyramid {

// Calls visit(cell, weight) for a bin along one axis. Samples between the same two cells count
// together: thousands of tiny additions to one sum would be slow, and would round badly.
template <class Real, class Visit>
HOST_DEVICE void for_each_weight(const Axis& axis, int bin, Visit visit) {
  const Span samples = axis.worth_visiting(bin);
  for (int number = samples.begin; number < samples.end;) {
    const Neighbours first = axis.sample(bin, number++, axis.samples);
    if (!first.is_inside) continue;
    Real of_low = 1 - first.high_weight, of_high = first.high_weight;
    for (; number < samples.end; ++number) {
      const Neighbours next = axis.sample(bin, number, axis.samples);
      if (!next.is_inside || next.low != first.low) break;
      of_low += 1 - next.high_weight;
      of_high += next.high_weight;
    }
    visit(first.low, of_low);
    visit(first.high, of_high);
  }
}

// Of one level, to which the boxes of the other levels add nothing. An item is one bin of a few
// channels.
template <class T>
struct Gradient : Geometry {
  static constexpr int64_t kChannels = 8;
  Map<const T> grad;
  Map<Sum<T>> result;
  int64_t items_per_run, count;

  explicit Gradient(const Call& call)
      : Geometry(call, call.attributes.integer("level"), 1),
        grad(call.inputs[2]),
        result(call.outputs[0]),
        items_per_run(int64_t{box_count} * bins()),
        count(items_per_run * ceil_div(channels, kChannels)) {}

  HOST_DEVICE void operator()(int64_t index) const {
    const int bin = take(index, bins()), bin_y = bin / bins_x, bin_x = bin % bins_x;
    const int64_t box = take(index, box_count), first = index * kChannels;
    const Region where = region(box);
    if (where.sample < 0) return;
    const int taken = clamp(channels - first, 0, kChannels);
    const auto add = [&](int c, int64_t pixel, Sum<T> weight) {
      accumulate(&result(where.sample, first + c, pixel),
                 widen(grad(box, first + c, bin)) * weight);
    };

    if (mode == Mode::Average) {
      const Sum<T> share = Sum<T>{1} / where.divisor();
      for_each_weight<Sum<T>>(where.y, bin_y, [&](int64_t y, Sum<T> of_row) {
        for_each_weight<Sum<T>>(where.x, bin_x, [&](int x, Sum<T> of_column) {
          for (int c = 0; c < taken; ++c)
            add(c, y * where.level.width + x, of_row * of_column * share);
        });
      });
      return;
    }
    for (int c = 0; c < taken; ++c) {
      const T* x =
          static_cast<const T*>(where.level.data) + strides.offset(where.sample, first + c, 0);
      Sum<T> largest = -FLT_MAX;
      int64_t found = -1;
      for_each_cell(where, bin_y, bin_x, [&](int64_t pixel) {
        const Sum<T> value = widen(x[pixel * strides.pixel_step]);
        if (!(value > largest)) return;
        largest = value;
        found = pixel;
      });
      if (found >= 0) add(c, found, 1);
    }
  }
};

extern const Kernel kCudaGradientTiles, kCudaGradientTilesLast, kCudaGradient;

}  // namespace trt_plugins::roi_pyramid
