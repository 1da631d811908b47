// Indexing a map, [N, C, spatial...], whatever its layout. Its spatial axes count as one.
#pragma once

#include "ops/common/element.h"

namespace trt_plugins {

struct Cell {
  int64_t sample, channel, pixel;
};

// In elements.
struct Strides {
  int64_t sample_step = 0, channel_step = 0, pixel_step = 0;
  int64_t channels = 0, pixels = 0;
  bool channels_last = false;

  Strides() = default;
  explicit Strides(const Tensor& map)
      : channels(map[1]), pixels(map.count(2)), channels_last(map.is_channels_last()) {
    sample_step = map.pitch() * pixels;
    channel_step = channels_last ? 1 : pixels;
    pixel_step = channels_last ? map.pitch() : 1;
  }

  HOST_DEVICE int64_t offset(int64_t sample, int64_t channel, int64_t pixel) const {
    return sample * sample_step + channel * channel_step + pixel * pixel_step;
  }

  // Of a map that differs only in its spatial sizes.
  HOST_DEVICE Strides with_pixels(int64_t count) const {
    Strides other = *this;
    other.pixels = count;
    other.sample_step = (channels_last ? pixel_step : channels) * count;
    other.channel_step = channels_last ? 1 : count;
    return other;
  }

  // The cells, without any padding, are numbered in the order of memory.
  HOST_DEVICE Cell cell(int64_t number) const {
    const int64_t inner = channels_last ? channels : pixels,
                  outer = channels_last ? pixels : channels;
    const int64_t line = number / inner, sample = line / outer;
    const int64_t fast = number - line * inner, slow = line - sample * outer;
    return {sample, channels_last ? fast : slow, channels_last ? slow : fast};
  }

  // The offset of the element that has this offset in a row-major map.
  HOST_DEVICE int64_t offset_of_row_major(int64_t index) const {
    if (!channels_last) return index;
    const int64_t plane = index / pixels, sample = plane / channels;
    return offset(sample, plane - sample * channels, index - plane * pixels);
  }
};

template <class T>
struct Map : Strides {
  T* data = nullptr;

  Map() = default;
  explicit Map(const Tensor& map) : Strides(map), data(map.as<T>()) {}

  HOST_DEVICE T& operator()(int64_t sample, int64_t channel, int64_t pixel) const {
    return data[offset(sample, channel, pixel)];
  }
  HOST_DEVICE T& operator[](const Cell& at) const {
    return (*this)(at.sample, at.channel, at.pixel);
  }
  HOST_DEVICE T& row_major(int64_t index) const { return data[offset_of_row_major(index)]; }
};

// Zeroes a map's channels from `first` on, padding included. An item is one of those elements.
template <class T>
struct ClearChannels {
  Map<T> rest;
  int64_t count;

  ClearChannels(const Tensor& map, int64_t first) : rest(map) {
    rest.data += first * rest.channel_step;
    rest.channels = map.pitch() - first;
    count = map[0] * rest.channels * rest.pixels;
  }

  HOST_DEVICE void operator()(int64_t number) const { rest[rest.cell(number)] = T(0.0f); }
};

}  // namespace trt_plugins
