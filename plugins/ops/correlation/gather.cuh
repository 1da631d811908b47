// What the gradients' tuned kernels share. The "own" map is the one whose gradient is wanted. The
// gradient of an own pixel is a weighted sum of the other map's pixels that it meets, and the
// weights are the output's gradient. The kernels read the other map in vectors of channels, from a
// packed copy if need be. They move weights and results one at a time, so those may have either
// layout and any alignment.
#pragma once

#include "ops/correlation/gradients.h"
#include "ops/correlation/lattice.cuh"

namespace trt_plugins::correlation {

// The lattice pixels of a row that a kernel takes at once: one for each lane.
constexpr int kGatherWidth = kWarp;

// Which weight, of a patch of kGatherWidth pixels by kShifts, a thread moves.
struct WeightIndex {
  int pixel, shift;
};

template <class T>
struct GatherCall {
  Pointwise shape;
  bool of_b;
  // Both its `a` and its `b` are the other map.
  PixelMaps<T> other;
  Map<const T> grad;
  Map<T> result;
  int chunks;
  float scale;
  // Between the weights of adjacent lattice pixels, and those of adjacent shifts along x and y.
  int weight_pixel_step, weight_v_step, weight_u_step;
  Pieces across, down;

  // This also packs the other map if need be, and clears what a kernel will not write.
  GatherCall(const Call& call, int rows)
      : shape(own_search(call, *lattice_shape(call))),
        of_b(is_of_b(call)),
        other(maps_of_whole_vectors<T>(call, shape, call.inputs[!of_b], call.inputs[!of_b])),
        grad(call.inputs[2]),
        result(call.outputs[0]),
        chunks(chunks_of(call)),
        scale(shape.scale),
        weight_pixel_step(shape.x.step * grad.pixel_step),
        weight_v_step(grad.channel_step + of_b * weight_pixel_step),
        weight_u_step(shape.x.shifts * grad.channel_step +
                      of_b * shape.y.step * grad.pixel_step * shape.x.input),
        across(shape.x, kGatherWidth),
        down(shape.y, rows) {
    const bool skips_pixels = shape.plane() < shape.source_plane;
    if (skips_pixels)
      clear(call, result.data, call.outputs[0].bytes());
    else
      clear_padding(call);
  }

  // A pixel's weight under the first shifts. The output's pixel is a's: the own pixel, or the other
  // one.
  __device__ const T* first_weight(int sample, int group, int y, int x) const {
    const int64_t row = of_b ? y + shape.y.first : y, column = of_b ? x + shape.x.first : x;
    return &grad(sample, group * shape.y.shifts * shape.x.shifts, row * shape.x.input + column);
  }

  __device__ const T* other_pixel(int sample, int group, int y, int x) const {
    return other.a + sample * other.sample_step + int64_t{y} * other.row_step +
           int64_t{x} * other.pixel_step + group * other.group_step;
  }

  // Adjacent items are adjacent in memory: pixels, or with channels last, the shifts of one of the
  // output's pixels.
  template <int kShifts>
  __device__ WeightIndex weight_index(unsigned item) const {
    if (!grad.channels_last) return {int(item % kGatherWidth), int(item / kGatherWidth)};
    const unsigned shift = item % kShifts, pixel = item / kShifts - (of_b ? shift : 0);
    return {int(pixel % kGatherWidth), int(shift)};
  }

  // A warp writes a square of results, [pixel][channel], with `pitch` elements between its pixels.
  // Each lane names one pixel's column and one channel, or gives -1.
  __device__ __forceinline__ void write_square(const T* square, int pitch, int sample, int y, int x,
                                               int channel) const {
    const int of_pixel = x < 0 ? -1 : x * shape.x.stride * int(result.pixel_step),
              of_channel = channel < 0 ? -1 : channel * int(result.channel_step);
    // The lanes lie along the side that is contiguous in memory, and step along the other.
    const bool by_channel = result.channels_last;
    const int own = by_channel ? of_channel : of_pixel,
              offered = by_channel ? of_pixel : of_channel;
    const int lane = threadIdx.x % kWarp, step = by_channel ? pitch : 1;
    const T* from = square + lane * (by_channel ? 1 : pitch);
    T* to = &result(sample, 0, y * shape.y.stride * shape.source_width) + own;
#pragma unroll 8
    for (int at = 0; at < kWarp; ++at) {
      const T value = from[at * step];
      const int offset = __shfl_sync(kWholeWarp, offered, at);
      store_if((own | offset) >= 0, advanced(to, 1, offset), value);
    }
  }
};

}  // namespace trt_plugins::correlation
