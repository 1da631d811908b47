#pragma once

#include "ops/roi_max_pool/roi_max_pool.h"

namespace trt_plugins::roi_max_pool {

// Finds each bin's maximum again, so the forward pass never writes an argmax. An item is one bin of
// a few channels.
template <class T, class Offset>
struct BinGradient : Geometry {
  static constexpr int64_t kChannels = 8;
  const T *x, *grad;
  Sum<T>* result;
  int64_t items_per_run, count;

  explicit BinGradient(const Call& call)
      : Geometry(call),
        x(call.inputs[0].as<T>()),
        grad(call.inputs[2].as<T>()),
        result(call.outputs[0].as<Sum<T>>()),
        items_per_run(int64_t{box_count} * bins()),
        count(items_per_run * ceil_div(channels, kChannels)) {}

  HOST_DEVICE void operator()(int64_t index) const {
    const int bin = take(index, bins());
    const int64_t box = take(index, box_count), first = index * kChannels, sample = sample_of(box);
    if (sample < 0) return;
    const int64_t start = (sample * channels + first) * plane(), taken = channels - first;
    const Maxima<T, kChannels, Offset> maxima(*this, x + start, plane(), 1, taken, box, bin);
    for (int c = 0; c < kChannels; ++c)
      if (c < taken && maxima.offsets[c] >= 0)
        accumulate(result + start + c * plane() + maxima.offsets[c],
                   widen(grad[(box * channels + first + c) * bins() + bin]));
  }
};

template <class T>
using Gradient = BinGradient<T, int64_t>;
template <class T>
using NarrowGradient = BinGradient<T, int>;

extern const Kernel kCudaNarrowGradient, kCudaGradient;

}  // namespace trt_plugins::roi_max_pool
