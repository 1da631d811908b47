// The tiles of few_outputs.cu, and the order of its weights.
#pragma once

#include "ops/common/matrix.cuh"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv::few_outputs {

// A tile's pixels, and those that are staged for it, which add a row for each tap after the first.
constexpr int kPixels = 256, kStagedPixels = 384;
// Columns come in pairs of 8-column tiles.
constexpr int kPairColumns = 16, kMostPairs = 2;
// Per output and axis. Tiles overlap, since outputs need products of pixels to their left.
constexpr int kMostTaps = 5, kOverlap = 8;

struct Plan : Convolution {
  // Row q of the frame meets input row q - lead + tap, and gives output rows from q * stride - crop
  // on.
  int taps, lead, crop;
  int pitch, pairs, slices;
  int width_bits, across, down;

  Plan(const Convolution& shape, int element_size) : Convolution(shape) {
    const Axis &y = window.y(), &x = window.x();
    const int first = y.pad / y.stride;
    taps = ceil_div(y.kernel, y.stride);
    lead = taps - 1 - first;
    crop = y.pad - first * y.stride;
    pitch = round_up(x.input, 16 / element_size);
    pairs = ceil_div(out_channels * y.stride * x.kernel, kPairColumns);
    slices = ceil_div(in_channels, 32 / element_size);
    const unsigned widest =
        taps == 1 ? kPixels : std::bit_floor<unsigned>((kStagedPixels - kPixels) / (taps - 1));
    const int width = std::min(widest, std::bit_ceil<unsigned>(std::max(x.input, 2 * kOverlap)));
    width_bits = std::countr_zero<unsigned>(width);
    across = std::max(1, ceil_div(x.input - kOverlap, width - kOverlap));
    down = ceil_div(y.output + crop, y.stride * (kPixels / width));
  }

  // A slice is the channels of one product. The weights' fragments lie as [slice][tap][pair][lane].
  HOST_DEVICE int slice_fragments() const { return taps * pairs * kWarp; }
};

template <class T>
struct PackWeights {
  Plan plan;
  const T* weight;
  uint4* fragments;
  int64_t count = plan.slices * plan.slice_fragments();

  __device__ void operator()(int index) const {
    constexpr int kRows = kProductDepth<T> / 4;
    let_next_kernel_start();
    const Axis &y = plan.window.y(), &x = plan.window.x();
    int slice = index;
    const int lane = take(slice, kWarp), pair = take(slice, plan.pairs),
              tap = take(slice, plan.taps);
    T values[2][kRows];
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      int out = pair * kPairColumns + tile * 8 + lane / 4;
      const int kx = take(out, x.kernel),
                ky = take(out, y.stride) + (plan.taps - 1 - tap) * y.stride;
#pragma unroll
      for (int row = 0, in = slice * kProductDepth<T> + lane % 4; row < kRows; ++row, in += 4)
        values[tile][row] = out < plan.out_channels && ky < y.kernel && in < plan.in_channels
                                ? weight[plan.kernel_offset(0, out, in) + ky * x.kernel + kx]
                                : T(0.0f);
    }
    fragments[index] = as_operand<T>(bits_as<uint4>(values));
  }
};

}  // namespace trt_plugins::deconv::few_outputs
