// A network's last layer has too few outputs to pay for repacking its input. Here the vertical taps
// add to the depth of a matrix product over pixels as they lie in memory, and the horizontal taps
// to its lines:
//
//   products[output x vertical phase x horizontal tap, pixel] = Σ weight * x[channel, row + tap]
//
// A block multiplies a tile of pixels, and then adds up the products that land on each output.
// This file has the tiles and the order of the weights, for the kernels of both layouts.
#pragma once

#include "ops/common/tiles.cuh"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv::few_outputs {

// A tile's pixels. A warp takes runs of adjacent ones.
constexpr int kPixels = 256, kRunPixels = 2 * kTileLines;
// The lines of the products come in bands, each one RowTile high.
constexpr int kBandLines = 2 * kTileLines, kMostBands = 2;
// Per output and axis.
constexpr int kMostTaps = 5;

// What depends on the weight and the attributes alone.
inline bool has_few_outputs(const Convolution& shape) {
  const Axis &y = shape.window.y(), &x = shape.window.x();
  return shape.window.rank <= 2 && shape.groups == 1 && y.dilation == 1 && x.dilation == 1 &&
         double(shape.out_channels) * y.stride * x.kernel <= kMostBands * kBandLines &&
         ceil_div(x.kernel, x.stride) <= kMostTaps && ceil_div(y.kernel, y.stride) <= kMostTaps &&
         shape.in_channels <= kMaxExtent;
}

inline bool can_tile(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const Axis &y = shape.window.y(), &x = shape.window.x();
  return has_tensor_cores(call) && has_few_outputs(shape) && y.pad >= 0 && x.pad >= 0 &&
         double(shape.batch) * (y.output + 2.0 * y.stride + y.input + y.pad) *
                 (x.output + double(x.input) * x.stride + x.pad + kRunPixels) <
             kMaxTunedOffset;
}

// A slice is the channels of one product. A channels-last pixel is read two slices at a time.
inline int count_slices(const Call& call) {
  const int slices = ceil_div(call.geometry<Convolution>().in_channels, 32 / size_of(call.type()));
  return call.layout() == Layout::ChannelsLast ? round_up(slices, 2) : slices;
}

inline double packed_bytes(const Call& call) {
  const Axis& y = call.geometry<Convolution>().window.y();
  return 1.0 * count_slices(call) * ceil_div(y.kernel, y.stride) * kMostBands * kWarp *
         sizeof(RowTile);
}

struct Pixel {
  int sample, row, x;
};

struct Plan : Convolution {
  // Row q of the tiles reads the input row q - rows_above + tap. Its outputs start at the row q *
  // stride - crop.
  int taps, rows_above, crop;
  int bands, slices;
  bool channels_last;
  // Tiles overlap, since outputs need products of pixels to their left.
  int overlap, width_bits;
  Divisor across = 1, down = 1, stride_x;
  // Between a warp's runs. They lie below each other and share inputs, unless there is one row.
  int run_step_bits;

  // Tiles are a single row or up to `widest` wide, and start at multiples of `alignment`.
  Plan(const Call& call, int widest, int alignment)
      : Convolution(call.geometry<Convolution>()),
        slices(count_slices(call)),
        channels_last(call.layout() == Layout::ChannelsLast),
        stride_x(window.x().stride) {
    const Axis &y = window.y(), &x = window.x();
    taps = ceil_div(y.kernel, y.stride);
    rows_above = taps - 1 - y.pad / y.stride;
    crop = y.pad % y.stride;
    bands = ceil_div(out_channels * y.stride * x.kernel, kBandLines);
    overlap = round_up((x.kernel - 1) / x.stride, alignment);
    const bool is_one_row = taps == 1 && y.input == 1;
    const unsigned width = is_one_row
                               ? kPixels
                               : std::min(std::bit_floor<unsigned>(widest),
                                          std::bit_ceil<unsigned>(std::max(x.input, kRunPixels)));
    width_bits = std::countr_zero(width);
    run_step_bits = std::countr_zero<unsigned>(is_one_row ? kRunPixels : width);
    across = std::max(1, ceil_div(x.input - overlap, int(width) - overlap));
    down = ceil_div(y.output + crop, y.stride * height());
  }

  int64_t tiles() const { return int64_t{batch} * down.value * across.value; }
  HOST_DEVICE int width() const { return 1 << width_bits; }
  HOST_DEVICE int height() const { return kPixels >> width_bits; }
  // The packed weights lie as [slice][tap][band][lane].
  HOST_DEVICE int slice_tiles() const { return taps * bands * kWarp; }

  __device__ Pixel corner_of(int tile) const {
    const int x = take(tile, across) * (width() - overlap);
    const int row = take(tile, down) * height();
    return {tile, row, x};
  }

  // The input under the first tap of a pixel. A tile's pixels are numbered row by row.
  __device__ Pixel input_at(const Pixel& corner, int tile_pixel) const {
    return {corner.sample, corner.row - rows_above + (tile_pixel >> width_bits),
            corner.x + (tile_pixel & (width() - 1))};
  }

  // The number, within the tile, of the first pixel of this warp's `runs`.
  __device__ int first_pixel(int runs) const {
    const int in_order = threadIdx.x / kWarp * kRunPixels;
    const int row_start = (in_order >> run_step_bits << run_step_bits) * runs;
    const int column = in_order & ((1 << run_step_bits) - 1);
    return row_start + column;
  }
};

// An item is a lane's part of one RowTile.
template <class T>
struct PackWeights {
  static constexpr int kPerWord = sizeof(unsigned) / sizeof(T);
  Plan plan;
  const T* weight;
  uint4* packed;
  int64_t count = plan.slices * plan.slice_tiles();

  // The first channel in the lane's word of one of a slice's two chunks.
  __device__ int first_channel(int slice, int chunk) const {
    const int word = plan.channels_last
                         ? (slice / 2 * kLanesPerLine + place_in_line()) * 4 + slice % 2 * 2 + chunk
                         : (slice * 2 + chunk) * kLanesPerLine + place_in_line();
    return word * kPerWord;
  }

  __device__ void operator()(int index) const {
    let_next_kernel_start();
    const Axis &y = plan.window.y(), &x = plan.window.x();
    int slice = index / kWarp;
    const int band = take(slice, plan.bands), tap = take(slice, plan.taps);
    T values[2][2][kPerWord];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int out = band * kBandLines + half * kTileLines + own_line();
      const int tap_x = take(out, x.kernel);
      const int tap_y = take(out, y.stride) + (plan.taps - 1 - tap) * y.stride;
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk)
#pragma unroll
        for (int element = 0; element < kPerWord; ++element) {
          const int in = first_channel(slice, chunk) + element;
          values[chunk][half][element] =
              out < plan.out_channels && tap_y < y.kernel && in < plan.in_channels
                  ? weight[plan.kernel_offset(0, out, in) + tap_y * x.kernel + tap_x]
                  : T(0.0f);
        }
    }
    packed[index] = as_operand<T>(bits_as<uint4>(values));
  }
};

}  // namespace trt_plugins::deconv::few_outputs
