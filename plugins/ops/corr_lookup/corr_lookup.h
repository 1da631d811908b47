// CorrLookup: its geometry and its plain kernel. Each pixel of fmap1 is multiplied with a window of
// each pyramid level around its coordinates, and the products are interpolated bilinearly, or
// "blended". No correlation volume is stored.
#pragma once

#include "ops/common/map.h"

namespace trt_plugins::corr_lookup {

constexpr int kFirstLevel = 2, kMaxLevels = kMaxInputs - kFirstLevel;

// Where one pixel looks in one level: the first integer position of its window, and the blend.
struct Target {
  bool usable;
  int top, left;
  float down, right;
};

struct Geometry {
  int batch, channels, height, width, levels;
  int radius_y, radius_x;
  // One coordinate per pixel, which searches its own row.
  bool along_x;
  int level_heights[kMaxLevels], level_widths[kMaxLevels];
  Map<const float> coords;

  Geometry(const Call& call, int level_count);
  explicit Geometry(const Call& call) : Geometry(call, call.inputs.size() - kFirstLevel) {}

  HOST_DEVICE int64_t plane() const { return int64_t{height} * width; }
  HOST_DEVICE int64_t level_plane(int level) const {
    return int64_t{level_heights[level]} * level_widths[level];
  }
  HOST_DEVICE int span_y() const { return 2 * radius_y + 1; }
  HOST_DEVICE int span_x() const { return 2 * radius_x + 1; }

  HOST_DEVICE Target target(int64_t sample, int level, int64_t pixel) const {
    const float shrink = 1.0f / (1 << level);
    const float x = coords(sample, 0, pixel) * shrink,
                y = along_x ? 0 : coords(sample, 1, pixel) * shrink;
    if (!is_usable(x) || !is_usable(y)) return {};
    const int top = along_x ? pixel / width : int(floorf(y)) - radius_y;
    return {true, top, int(floorf(x)) - radius_x, y - floorf(y), x - floorf(x)};
  }
};

template <class T>
struct Buffers {
  const T* fmap1;
  const T* pyramid[kMaxLevels] = {};

  Buffers(const Call& call, int levels) : fmap1(call.inputs[0].as<T>()) {
    const auto last = call.inputs.last(levels);
    for (int level = 0; level < levels; ++level) pyramid[level] = last[level].as<T>();
  }
};

template <class T>
struct Plain : Geometry, Buffers<T> {
  // Every level has the layout and the channels of fmap1.
  Strides of_fmap1;
  Map<T> output;
  int64_t count;

  explicit Plain(const Call& call)
      : Geometry(call),
        Buffers<T>(call, levels),
        of_fmap1(call.inputs[0]),
        output(call.outputs[0]),
        count(call.outputs[0].count()) {}

  HOST_DEVICE void operator()(int64_t number) const {
    const auto [sample, channel, pixel] = output.cell(number);
    int level = channel;
    const int j = take(level, span_y()), i = take(level, span_x());
    const Strides of_level = of_fmap1.with_pixels(level_plane(level));
    const Target at = target(sample, level, pixel);
    Sum<T> sum = 0;
    for (int corner = 0; at.usable && corner < (along_x ? 2 : 4); ++corner) {
      const int row = at.top + j + corner / 2, column = at.left + i + corner % 2;
      if (!within(row, level_heights[level]) || !within(column, level_widths[level])) continue;
      const int64_t position = int64_t{row} * level_widths[level] + column;
      Sum<T> product = 0;
      for (int c = 0; c < channels; ++c)
        product += widen(this->fmap1[of_fmap1.offset(sample, c, pixel)]) *
                   widen(this->pyramid[level][of_level.offset(sample, c, position)]);
      sum +=
          product * (corner / 2 ? at.down : 1 - at.down) * (corner % 2 ? at.right : 1 - at.right);
    }
    output(sample, channel, pixel) = T(sum / std::sqrt(Sum<T>(channels)));
  }
};

extern const Kernel kCpuChannelsLast, kCudaTiledMma, kCudaTiled, kCudaChannelsLastMma,
    kCudaChannelsLast, kCudaPlain;

}  // namespace trt_plugins::corr_lookup
