// The plain kernels of both gradients, and what the tuned ones need to serve either.
#pragma once

#include "ops/correlation/pointwise.h"

namespace trt_plugins::correlation {

constexpr const char *kGradientOfA = "CorrelationAGradient", *kGradientOfB = "CorrelationBGradient";

// The output whose tap reads this position of a, or -1.
HOST_DEVICE int output_of(const Axis& axis, int64_t position, int tap) {
  int64_t output = position + axis.pad - tap * axis.dilation;
  if (output < 0 || (axis.stride > 1 && take(output, axis.stride) != 0)) return -1;
  return output < axis.output ? output : -1;
}

// An item is one pixel of a few channels, and gathers from every output that read it.
template <class T, bool kOfB>
struct Gradient : Geometry {
  static constexpr int64_t kChannels = 8;
  Map<const T> own, other, grad;
  Map<T> result;
  int64_t count;

  explicit Gradient(const Call& call)
      : Geometry(call.geometry<Geometry>()),
        own(call.inputs[kOfB]),
        other(call.inputs[!kOfB]),
        grad(call.inputs[2]),
        result(call.outputs[0]),
        count(sample_groups * plane() * ceil_div(channels, kChannels)) {}

  HOST_DEVICE void operator()(int64_t sample) const {
    const int64_t column = take(sample, x.input), row = take(sample, y.input);
    const int first = take(sample, ceil_div(channels, kChannels)) * kChannels,
              taken = channels - first;
    const int64_t group = take(sample, groups);
    const Cell start{sample, group * channels + first, row * x.input + column};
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
              add(widen(grad(sample, (group * y.shifts + u) * x.shifts + v,
                             out_y * x.output + out_x)),
                  start, pixel(other_row, other_column), taken, sums);
          }
      }
    for (int c = 0; c < kChannels; ++c)
      if (c < taken) result(sample, start.channel + c, start.pixel) = T(sums[c] * Sum<T>(scale));
  }

  HOST_DEVICE void add(Sum<T> incoming, const Cell& start, int64_t other_pixel, int taken,
                       Sum<T>* sums) const {
    const int64_t step = other.channel_step;
    const T* of_other = &other(start.sample, start.channel, other_pixel < 0 ? 0 : other_pixel);
    if (metric == Metric::Product) {
      if (other_pixel < 0) return;
      for (int c = 0; c < kChannels; ++c)
        if (c < taken) sums[c] += incoming * widen(of_other[c * step]);
      return;
    }
    for (int c = 0; c < kChannels; ++c) {
      if (c >= taken) continue;
      const Sum<T> difference =
          widen((&own[start])[c * step]) - (other_pixel < 0 ? 0 : widen(of_other[c * step]));
      sums[c] += difference > 0 ? incoming : difference < 0 ? -incoming : 0;
    }
  }
};

template <class T>
using GradientOfA = Gradient<T, false>;
template <class T>
using GradientOfB = Gradient<T, true>;

// A tuned kernel serves both gradient ops, and asks which one it is running.
inline bool is_of_b(const Call& call) { return std::string_view(call.op.name) == kGradientOfB; }

// The search as the map whose gradient is wanted sees it: for b, every shift is reversed.
inline Pointwise own_search(const Call& call, Pointwise shape) {
  if (is_of_b(call))
    for (ShiftedAxis* axis : {&shape.y, &shape.x}) {
      axis->first = -axis->first;
      axis->step = -axis->step;
    }
  return shape;
}

extern const Kernel kCudaGradientOfA, kCudaGradientOfB;
// Row-major.
extern const Kernel kCudaGatherMma, kCudaGatherFma, kCudaQuads, kCudaGatherRuns, kCudaSpread;
// Channels-last.
extern const Kernel kCudaLatticeGatherMma, kCudaLatticeGatherFma, kCudaLatticeGatherRuns,
    kCudaLatticeSpread;

}  // namespace trt_plugins::correlation
