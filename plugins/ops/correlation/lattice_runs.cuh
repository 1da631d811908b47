// The work of the channels-last kernels that read straight from global memory. An item is a run of
// lattice pixels in one row, under a few horizontal shifts. Items follow the order of the output.
#pragma once

#include "ops/common/map.h"
#include "ops/correlation/lattice.cuh"

namespace trt_plugins::correlation {

inline int64_t count_runs(const Pointwise& shape, int length, int shifts) {
  return shape.sample_groups * shape.y.input * Pieces(shape.x, length).count() * shape.y.shifts *
         ceil_div(shape.x.shifts, shifts);
}

template <class T>
struct RunCall {
  Pointwise shape;
  PixelMaps<T> maps;
  Map<T> output;
  Epilogue epilogue;
  Divisor chunks, vertical_shifts, groups, rows;
  Pieces runs;
  int count;

  RunCall(const Call& call, const Pointwise& of_call, const PixelMaps<T>& pixels, int length,
          int shifts)
      : shape(of_call),
        maps(pixels),
        output(call.outputs[0]),
        epilogue(shape.whole_epilogue()),
        chunks(ceil_div(shape.x.shifts, shifts)),
        vertical_shifts(shape.y.shifts),
        groups(shape.groups),
        rows(shape.y.input),
        runs(shape.x, length),
        count(count_runs(shape, length, shifts)) {}
};

// A thread's item, whose channels it shares with the adjacent `lanes`, a power of two.
template <class T>
struct Run {
  bool exists, has_b_row;
  int sample, y, x, b_column;
  // The first horizontal shift, and its channel of the output.
  int first_v, channel;
  // The thread's first vector of the first pixels, which may lie outside the map.
  const T *a, *b;

  __device__ Run(const RunCall<T>& call, int lanes, int shifts) {
    sample = thread_index() >> (__ffs(lanes) - 1);
    const Pointwise& shape = call.shape;
    const PixelMaps<T>& maps = call.maps;
    exists = sample < call.count;
    first_v = take(sample, call.chunks) * shifts;
    const int u = take(sample, call.vertical_shifts), group = take(sample, call.groups);
    x = call.runs.take_first_pixel(sample);
    y = take(sample, call.rows);
    channel = (group * shape.y.shifts + u) * shape.x.shifts + first_v;
    const int b_row = y + shape.y.first + u * shape.y.step;
    has_b_row = exists && within(b_row, shape.y.input);
    b_column = x + shape.x.first + first_v * shape.x.step;
    const int64_t start = sample * maps.sample_step + group * maps.group_step +
                          (threadIdx.x & (lanes - 1)) * kPerVector<T>;
    a = maps.a + start + (int64_t{y} * maps.row_step + int64_t{x} * maps.pixel_step);
    b = maps.b + start + (int64_t{b_row} * maps.row_step + int64_t{b_column} * maps.pixel_step);
  }

  __device__ T* output_pixel(const RunCall<T>& call, int column) const {
    return &call.output(sample, 0, y * call.shape.x.input + column);
  }
};

// Clears a pixel's spare channels and padding, if they start at the channel `end`.
template <class T>
__device__ __forceinline__ void clear_rest_of_pixel(const RunCall<T>& call, T* pixel, int end) {
  if (end + call.shape.spare_channels != call.output.channels) return;
#pragma unroll 1
  for (int spare = end; spare < call.output.pixel_step; ++spare) pixel[spare] = T(0.0f);
}

}  // namespace trt_plugins::correlation
