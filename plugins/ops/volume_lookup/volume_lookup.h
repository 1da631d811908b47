// VolumeLookup: its geometry and its plain kernel. In a stored correlation volume, each pixel has
// one plane per level and channel, and reads a window of it. A stereo volume's planes are one row
// high.
#pragma once

#include "ops/common/map.h"

namespace trt_plugins::volume_lookup {

constexpr int kFirstLevel = 1, kMaxLevels = kMaxInputs - kFirstLevel;

struct Level {
  const void* data;
  int height, width;
};

// A pixel's position in the first level.
struct Centre {
  float x, y;
};

// One pixel's window in one plane. It has a column more than the output, and a row more too, unless
// the search is along x.
template <class T>
struct alignas(16) Window {
  const T* plane;
  // The sizes are 0 if the position is unusable.
  int height, width, top, left;
  // The weights of the next row and of the next column.
  float down, right;

  HOST_DEVICE bool holds(int row, int column) const {
    return within(top + row, height) && within(left + column, width);
  }
  HOST_DEVICE int64_t offset(int row, int column) const {
    return int64_t{top + row} * width + left + column;
  }
  HOST_DEVICE Sum<T> operator()(int row, int column) const {
    return holds(row, column) ? widen(plane[offset(row, column)]) : 0;
  }
  HOST_DEVICE Sum<T> along_row(int row, int column) const {
    return (*this)(row, column) * (1 - right) + (*this)(row, column + 1) * right;
  }
};

struct Geometry {
  int level_count, channels, radius_y, radius_x;
  // One coordinate per pixel.
  bool along_x;
  Level levels[kMaxLevels] = {};
  Map<const float> coords;

  Geometry(const Call& call, int level_count);
  explicit Geometry(const Call& call) : Geometry(call, call.inputs.size() - kFirstLevel) {}

  HOST_DEVICE int span_y() const { return 2 * radius_y + 1; }
  HOST_DEVICE int span_x() const { return 2 * radius_x + 1; }
  // The output channels that one window gives.
  HOST_DEVICE int taps() const { return span_y() * span_x(); }

  HOST_DEVICE Centre centre(int64_t sample, int64_t pixel) const {
    return {coords(sample, 0, pixel), along_x ? 0 : coords(sample, 1, pixel)};
  }

  // `batch_pixel` counts the pixels of all samples.
  template <class T>
  HOST_DEVICE Window<T> window(Centre centre, int64_t batch_pixel, int level, int channel) const {
    const auto [data, height, width] = levels[level];
    const T* plane =
        static_cast<const T*>(data) + (batch_pixel * channels + channel) * height * width;
    const float shrink = 1.0f / (1 << level), x = centre.x * shrink, y = centre.y * shrink;
    if (!is_usable(x) || !is_usable(y)) return {plane};
    const float top = floorf(y), left = floorf(x);
    return {plane, height, width, int(top) - radius_y, int(left) - radius_x, y - top, x - left};
  }
};

template <class T>
struct Plain : Geometry {
  Map<T> output;
  int64_t count;

  explicit Plain(const Call& call)
      : Geometry(call), output(call.outputs[0]), count(call.outputs[0].count()) {}

  HOST_DEVICE void operator()(int64_t number) const {
    const auto [sample, output_channel, pixel] = output.cell(number);
    int level = output_channel;
    const int row = take(level, span_y()), column = take(level, span_x()),
              channel = take(level, channels);
    const Window<T> cells =
        window<T>(centre(sample, pixel), sample * output.pixels + pixel, level, channel);
    output(sample, output_channel, pixel) = T(cells.along_row(row, column) * (1 - cells.down) +
                                              cells.along_row(row + 1, column) * cells.down);
  }
};

extern const Kernel kCpuWindows, kCpuChannelsLast, kCudaColumns, kCudaChannelsLast, kCudaPlain;

}  // namespace trt_plugins::volume_lookup
