// What the kernels for windows of any rank share: a window's taps, and the three reductions.
#pragma once

#include "ops/common/vector.cuh"
#include "ops/pool/pool.h"

namespace trt_plugins::pool {

// The taps of a window that lie inside the map, along one axis.
struct Inside {
  int first_input = 0, count = 1;
};

struct PoolAxis : Axis {
  Divisor outputs = 1, by_dilation = 1;
  // The input's size with its padding, for an average that counts the padding.
  int padded_input = 1;

  __device__ int taps_before(int distance) const {
    int taps = max(distance, 0) + dilation - 1;
    take(taps, by_dilation);
    return min(taps, kernel);
  }

  __device__ Inside inside(int position) const {
    const int start = position * stride - pad, skipped = taps_before(-start);
    return {start + skipped * dilation, max(taps_before(input - start) - skipped, 0)};
  }

  __device__ int padded_taps(int position) const {
    return taps_before(padded_input - position * stride);
  }
};

// A row-major map counts as one sample, with all planes as its channels.
struct Windows {
  PoolAxis axes[kMaxAxes];
  int rank, samples, channels;
  // From one plane's indices to the next one's.
  int64_t index_step;
  float divisor;
  bool counts_padding;

  explicit Windows(const Call& call) {
    const auto& shape = call.geometry<Geometry>();
    for (int at = 0; at < kMaxAxes; ++at) {
      const Axis& axis = shape.window.axes[at];
      axes[at] = {axis, axis.output, axis.dilation,
                  std::min<int>(shape.padded[at].input, kMaxTunedOffset)};
    }
    rank = shape.window.rank;
    samples = call.inputs[0].is_channels_last() ? call.inputs[0][0] : 1;
    channels = shape.planes / samples;
    index_step = shape.index_base(1);
    divisor = shape.divisor;
    counts_padding = shape.mode == Mode::Average && shape.count_include_pad;
  }

  // Whether every position that a window reaches, and every offset within a plane, fits an int.
  static bool fit(const Call& call) {
    const auto& shape = call.geometry<Geometry>();
    const Tensor &x = call.inputs[0], &y = call.outputs[0];
    const auto fits_32_bits = [](const Axis& axis) {
      return 1.0 * axis.kernel * axis.dilation + 1.0 * axis.output * axis.stride +
                 std::abs(axis.pad) <
             kMaxTunedOffset;
    };
    const int64_t pixel_step = x.is_channels_last() ? x.pitch() : 1;
    return std::ranges::all_of(shape.window.axes, fits_32_bits) && shape.planes < kMaxTunedOffset &&
           std::max(x.count(2), y.count(2)) * pixel_step < kMaxTunedOffset &&
           (x.is_channels_last() || !call.outputs.back().is_channels_last());
  }
};

// One window, along its axes up to kLast.
template <int kLast>
struct WindowTaps {
  const Windows& windows;
  Inside along[kMaxAxes];
  // The taps inside the map, and those that an average counts.
  float cells = 1, counted = 1;
  // The first of them, in the numbering of for_each_line().
  int first = 0;

  // Takes the window's position along those axes off `number`.
  __device__ WindowTaps(const Windows& windows, int& number) : windows(windows) {
    int step = 1;
#pragma unroll
    for (int at = kLast; at >= 0; --at) {
      if (at < kMaxAxes - windows.rank) break;
      const PoolAxis& axis = windows.axes[at];
      const int position = take(number, axis.outputs);
      along[at] = axis.inside(position);
      cells *= along[at].count;
      counted *= windows.counts_padding ? axis.padded_taps(position) : along[at].count;
      first += along[at].count ? along[at].first_input * step : 0;
      step *= axis.input;
    }
  }

  // Calls visit(first input, count, step) for each line of taps along the last of those axes, in
  // row-major order. The inputs are numbered along the same axes.
  template <int kAxis = 0, class Visit>
  __device__ __forceinline__ void for_each_line(Visit visit, int outer = 0) const {
    const PoolAxis& axis = windows.axes[kAxis];
    int position = outer * axis.input + along[kAxis].first_input;
    if constexpr (kAxis == kLast) {
      visit(position, along[kAxis].count, axis.dilation);
    } else {
#pragma unroll 1
      for (int left = along[kAxis].count; left > 0; --left, position += axis.dilation)
        for_each_line<kAxis + 1>(visit, position);
    }
  }
};

// A reduction starts at its first pixel, and adds the pixels in order. It merges in any order.
struct Average {
  float sum = 0;

  __device__ void start(int) {}
  __device__ void add(float value, int) { sum += value; }
  __device__ void merge(Average other) { sum += other.sum; }
  __device__ float result(float share) const { return sum * share; }
};

struct Maximum {
  float best = -INFINITY;

  __device__ void start(int) {}
  __device__ void add(float value, int) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(best) : "f"(value));
#else
    best = replaces(value, best) ? value : best;
#endif
  }
  __device__ void merge(Maximum other) { add(other.best, 0); }
  __device__ float result(float) const { return best; }
};

struct alignas(8) IndexedMaximum {
  float best = -INFINITY;
  int where = INT32_MAX;

  // If every value is -infinity, the first wins.
  __device__ void start(int first_pixel) { where = first_pixel; }
  __device__ void add(float value, int pixel) {
    const bool wins = replaces(value, best);
    best = wins ? value : best;
    where = wins ? pixel : where;
  }
  __device__ void merge(IndexedMaximum other) {
    if (other.where > where ? replaces(other.best, best) : !replaces(best, other.best))
      *this = other;
  }
  __device__ float result(float) const { return best; }
};

}  // namespace trt_plugins::pool
