// A tile's products, from the tensor cores through shared memory to the outputs.
#pragma once

#include "ops/deconv/few_outputs_plan.cuh"

namespace trt_plugins::deconv::few_outputs {

// In floats. The gap spreads the lines over the banks.
constexpr int kProductPitch = kPixels + 8;

// In shared memory.
template <int kBands>
struct Products {
  float lines[kBands * kBandLines][kProductPitch];
  float biases[kBands * kBandLines];
};

// kSlices slices of a run's pixels, each slice in two tiles.
template <int kSlices>
struct Run {
  ColumnTile tiles[kSlices][2];

  template <class T>
  __device__ __forceinline__ void make_operand() {
#pragma unroll
    for (auto& slice : tiles) {
      const uint4 words = as_operand<T>(bits_as<uint4>(slice));
      ColumnTile::from_chunks(words, slice);
    }
  }
};

// The products of a warp's runs.
template <class T, int kRuns, int kBands>
struct WarpSums {
  SumTile tiles[kRuns][kBands][2];

  // load_run(number) gives a Run, and also the ones below the warp's own that the taps reach.
  // load_weights(slice, tap, band) gives a RowTile.
  template <int kSlices, class LoadRun, class LoadWeights>
  __device__ __forceinline__ void add_slices(int taps, LoadRun load_run, LoadWeights load_weights) {
    Run<kSlices> runs[kRuns + kMostTaps];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) runs[run] = load_run(run);
#pragma unroll
    for (int tap = 0; tap < kMostTaps; ++tap) {
      const bool is_last = tap + 1 == kMostTaps || tap + 1 >= taps;
      if (!is_last) runs[kRuns + tap] = load_run(kRuns + tap);
#pragma unroll
      for (int run = tap ? kRuns - 1 : 0; run < kRuns; ++run)
        runs[run + tap].template make_operand<T>();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          const RowTile weights = load_weights(slice, tap, band);
#pragma unroll
          for (int run = 0; run < kRuns; ++run)
#pragma unroll
            for (int side = 0; side < 2; ++side)
              tiles[run][band][side].template add_product<T>(weights,
                                                             runs[run + tap].tiles[slice][side]);
        }
      if (is_last) return;
    }
  }

  // A run's two tiles are its left and right half, or with kInterleaved its even and odd pixels.
  template <bool kInterleaved>
  __device__ __forceinline__ void store(const Plan& plan, Products<kBands>& products) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
#pragma unroll
      for (int band = 0; band < kBands; ++band)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto& [first, second] = tiles[run][band];
          float* line = products.lines[band * kBandLines + half * kTileLines + own_line()] +
                        plan.first_pixel(kRuns) + (run << plan.run_step_bits);
          if constexpr (kInterleaved) {
            reinterpret_cast<float4*>(line)[place_in_line()] = {
                first.at(half, 0), second.at(half, 0), first.at(half, 1), second.at(half, 1)};
          } else {
            float2* pairs = reinterpret_cast<float2*>(line) + place_in_line();
            pairs[0] = {first.at(half, 0), first.at(half, 1)};
            pairs[kLanesPerLine] = {second.at(half, 0), second.at(half, 1)};
          }
        }
  }
};

// One output's sum in the plain way.
template <class T>
__device__ float plain_sum(const Plan& plan, const ConvolutionBuffers<T>& buffers, int sample,
                           int out, int row, int column) {
  const Axis &y = plan.window.y(), &x = plan.window.x();
  float sum = buffers.bias_of(out);
#pragma unroll 1
  for (int tap = 0; tap < y.kernel * x.kernel; ++tap) {
    int input_y = row + y.pad - tap / x.kernel, input_x = column + x.pad - tap % x.kernel;
    if (take(input_y, y.stride) || take(input_x, x.stride) || !within(input_y, y.input) ||
        !within(input_x, x.input))
      continue;
#pragma unroll 1
    for (int in = 0; in < plan.in_channels; ++in)
      sum += float(buffers.x[buffers.x_strides.offset(sample, in, input_y * x.input + input_x)]) *
             float(buffers.weight[plan.kernel_offset(0, out, in) + tap]);
  }
  return sum;
}

// Writes the outputs that kRows rows of the tile give to one column, a row's side by side with the
// others', so that their reads overlap. Each output has up to kTaps products.
template <int kRows, int kTaps, class T, int kBands>
__device__ __forceinline__ void write_column(const Plan& plan, const ConvolutionBuffers<T>& buffers,
                                             const Pixel& corner, const Products<kBands>& products,
                                             int tile_row, int column) {
  const Axis &y = plan.window.y(), &x = plan.window.x();
  // The last pixel that reaches the column, and the tap with which it does.
  int pixel = column + x.pad;
  take(pixel, plan.stride_x);
  pixel = min(pixel, x.input - 1);
  const int tap = column + x.pad - pixel * x.stride;
  bool has_product[kTaps];
#pragma unroll
  for (int back = 0; back < kTaps; ++back)
    has_product[back] = back <= pixel && tap + back * x.stride < x.kernel;

  const int rows = plan.height() == 1 ? 1 : kRows;
  const int top = (corner.row + tile_row) * y.stride - plan.crop;
  const int begin = max(top, 0), end = clamp(top + rows * y.stride, 0, y.output);
  const int pixel_step = buffers.y_strides.pixel_step, row_step = x.output * pixel_step;
  const int to_next_tap = x.stride * kProductPitch - 1, to_next_row = rows > 1 ? plan.width() : 0;
  const float* product =
      products.lines[0] + tap * kProductPitch + tile_row * plan.width() + (pixel - corner.x);
  T* first = buffers.y + corner.sample * buffers.y_strides.sample_step + column * pixel_step;
  // NaN if any output is.
  float total = 0;
#pragma unroll 1
  for (int out = 0; out < plan.out_channels; ++out) {
    T* channel = advanced(first, out, buffers.y_strides.channel_step);
#pragma unroll 1
    for (int phase = 0; phase < y.stride; ++phase, product += x.kernel * kProductPitch) {
      float sums[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        sums[row] = products.biases[out];
#pragma unroll
        for (int back = 0; back < kTaps; ++back)
          if (has_product[back]) sums[row] += product[row * to_next_row + back * to_next_tap];
        total += sums[row];
      }
      plan.epilogue.make_leaky(sums);
#pragma unroll
      for (int row = 0, at = top + phase; row < kRows; ++row, at += y.stride)
        if (within(at, end))
          *advanced(channel, 1, at * row_step) = T(plan.epilogue.clamped(sums[row]));
    }
  }
#pragma unroll 1
  for (int padding = plan.out_channels; padding < pixel_step; ++padding)
#pragma unroll 1
    for (int row = begin; row < end; ++row) first[row * row_step + padding] = T(0.0f);

  // A zero weight for a tap that a phase lacks turns an infinite feature into NaN.
  if (!isnan(total) || plan.taps * y.stride == y.kernel) return;
#pragma unroll 1
  for (int out = 0; out < plan.out_channels; ++out)
#pragma unroll 1
    for (int row = begin; row < end; ++row)
      first[out * buffers.y_strides.channel_step + row * row_step] =
          T(plan.epilogue.activate(plain_sum(plan, buffers, corner.sample, out, row, column)));
}

// The whole block calls this once its warps have stored their products.
template <int kRows, class T, int kBands>
__device__ __forceinline__ void write_outputs(const Plan& plan,
                                              const ConvolutionBuffers<T>& buffers,
                                              const Pixel& corner,
                                              const Products<kBands>& products) {
  // A tile has the columns that the first taps of its pixels land on, but for those of the overlap.
  // The last tile has the rest as well.
  const Axis& x = plan.window.x();
  const int right = corner.x + plan.width();
  const int begin = corner.x ? max((corner.x + plan.overlap) * x.stride - x.pad, 0) : 0;
  const int end = right >= x.input ? x.output : min(right * x.stride - x.pad, x.output);
  if (end <= begin) return;
#pragma unroll 1
  for (int row = 0, column = begin + threadIdx.x;; column += blockDim.x) {
#pragma unroll 1
    for (; column >= end; column -= end - begin) row += kRows;
    if (row >= plan.height()) return;
    if (x.kernel <= 3 * x.stride)
      write_column<kRows, 3>(plan, buffers, corner, products, row, column);
    else
      write_column<kRows, kMostTaps>(plan, buffers, corner, products, row, column);
  }
}

}  // namespace trt_plugins::deconv::few_outputs
