#pragma once

#include "ops/correlation/correlation.h"

namespace trt_plugins::correlation {

// The gradient of a or of b. An item is one pixel of a few channels, and gathers from every output
// that read it.
template <class T, bool kOfB>
struct Gradient : Geometry {
  static constexpr int64_t kChannels = 8;
  const T *own, *other, *grad;
  T* result;
  int64_t count;

  explicit Gradient(const Call& call)
      : Geometry(call.geometry<Geometry>()),
        own(call.inputs[kOfB].as<T>()),
        other(call.inputs[!kOfB].as<T>()),
        grad(call.inputs[2].as<T>()),
        result(call.outputs[0].as<T>()),
        count(slabs * plane() * ceil_div(channels, kChannels)) {}

  // The output whose tap reads this position of a, or -1.
  static HOST_DEVICE int output_of(const Axis& axis, int64_t position, int tap) {
    int64_t output = position + axis.pad - tap * axis.dilation;
    if (output < 0 || (axis.stride > 1 && take(output, axis.stride) != 0)) return -1;
    return output < axis.output ? output : -1;
  }

  HOST_DEVICE void operator()(int64_t slab) const {
    const int64_t column = take(slab, x.input), row = take(slab, y.input),
                  place = row * x.input + column;
    const int first = take(slab, ceil_div(channels, kChannels)) * kChannels,
              taken = channels - first;
    const int64_t start = (slab * channels + first) * plane();
    Sum<T> sums[kChannels] = {};
    for (int u = 0; u < y.shifts; ++u)
      for (int i = 0; i < y.kernel; ++i) {
        const int64_t other_row = row + (kOfB ? -1 : 1) * (y.first + u * y.step);
        const int64_t out_y = output_of(y, kOfB ? other_row : row, i);
        if (out_y < 0 || (metric == Metric::Product && !within(other_row, y.input))) continue;
        for (int j = 0; j < x.kernel; ++j)
          for (int v = 0; v < x.shifts; ++v) {
            const int64_t other_column = column + (kOfB ? -1 : 1) * (x.first + v * x.step);
            const int out_x = output_of(x, kOfB ? other_column : column, j);
            if (out_x >= 0)
              add(widen(grad[output_offset(slab, u, v) + out_y * x.output + out_x]), start, place,
                  pixel(other_row, other_column), taken, sums);
          }
      }
    for (int c = 0; c < kChannels; ++c)
      if (c < taken) result[start + c * plane() + place] = T(sums[c] * Sum<T>(scale));
  }

  HOST_DEVICE void add(Sum<T> incoming, int64_t start, int64_t place, int64_t other_place,
                       int taken, Sum<T>* sums) const {
    if (metric == Metric::Product) {
      if (other_place < 0) return;
      for (int c = 0; c < kChannels; ++c)
        if (c < taken) sums[c] += incoming * widen(other[start + other_place + c * plane()]);
      return;
    }
    for (int c = 0; c < kChannels; ++c) {
      if (c >= taken) continue;
      const Sum<T> difference =
          widen(own[start + place + c * plane()]) -
          (other_place < 0 ? 0 : widen(other[start + other_place + c * plane()]));
      sums[c] += difference > 0 ? incoming : difference < 0 ? -incoming : 0;
    }
  }
};

template <class T>
using GradientOfA = Gradient<T, false>;
template <class T>
using GradientOfB = Gradient<T, true>;

extern const Kernel kCudaQuadsOfA, kCudaQuadsOfB, kCudaGradientOfA, kCudaGradientOfB;

}  // namespace trt_plugins::correlation
