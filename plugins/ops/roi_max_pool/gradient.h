#pragma once

#include "ops/roi_max_pool/roi_max_pool.h"

namespace trt_plugins::roi_max_pool {

// Finds each bin's maximum again, so the forward pass never writes an argmax. An item is one bin of
// a few channels.
template <class T, class Offset>
struct BinGradient : Geometry {
  static constexpr int64_t kChannels = 8;
  Map<const T> x, grad;
  Map<Sum<T>> result;
  int64_t items_per_run, count;

  explicit BinGradient(const Call& call)
      : Geometry(call),
        x(call.inputs[0]),
        grad(call.inputs[2]),
        result(call.outputs[0]),
        items_per_run(int64_t{box_count} * bins()),
        count(items_per_run * ceil_div(channels, kChannels)) {}

  HOST_DEVICE void operator()(int64_t index) const {
    const int bin = take(index, bins());
    const int64_t box = take(index, box_count), first = index * kChannels, sample = sample_of(box);
    if (sample < 0) return;
    const int64_t taken = channels - first;
    const Maxima<T, kChannels, Offset> maxima(*this, &x(sample, first, 0), x.channel_step,
                                              x.pixel_step, taken, box, bin);
    for (int c = 0; c < kChannels; ++c)
      if (c < taken && maxima.offsets[c] >= 0)
        accumulate(&result(sample, first + c, maxima.offsets[c]), widen(grad(box, first + c, bin)));
  }
};

template <class T>
using Gradient = BinGradient<T, int64_t>;
template <class T>
using NarrowGradient = BinGradient<T, int>;

extern const Kernel kCudaSums, kCudaSumsLast, kCudaNarrowGradient, kCudaGradient;

}  // namespace trt_plugins::roi_max_pool
