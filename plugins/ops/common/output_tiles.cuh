// Tiles of the row-major output of a transposed window, and the inputs that reach each tile.
//
// A tile is whole along the last axes, cut along one, and one output thick along those before. So
// it is contiguous in memory. Planes count as the axis before the first.
#pragma once

#include "ops/common/vector.cuh"
#include "ops/common/window.h"

namespace trt_plugins {

constexpr int kLastAxis = kMaxAxes - 1;

struct TiledAxis : Axis {
  // From the first tap to the last, in outputs.
  int span = 0;
  // The inputs from (o + shift) / stride + input_offset on reach the tile that starts at output o.
  int input_offset = 0, shift = 0;
  Divisor by_stride = 1;
  // A tile's outputs, the most inputs that reach it, and the number of tiles.
  Divisor outputs = 1, inputs = 1, tiles = 1;

  TiledAxis() = default;
  explicit TiledAxis(const Axis& axis)
      : Axis(axis),
        span((kernel - 1) * dilation),
        input_offset(floor_div(pad - span + stride - 1, stride)),
        shift(pad - span + stride - 1 - input_offset * stride),
        by_stride(stride) {}

  // Into tiles of nearly equal size, with at most `most` units of outputs each.
  void cut(int most, int unit) {
    const int units = ceil_div(output, unit);
    outputs = std::min(ceil_div(units, ceil_div(units, most)) * unit, output);
    tiles = ceil_div(output, outputs.value);
    const int largest_shift = tiles.value == 1 || outputs.value % stride == 0 ? shift : stride - 1;
    inputs = std::max(ceil_div(outputs.value + reach(largest_shift), stride), 1);
  }

  // How far a tile's first output lies past the first tap of its first input.
  HOST_DEVICE int reach(int remainder) const { return remainder + span - (stride - 1); }
};

struct OutputTiles {
  TiledAxis axes[kMaxAxes];
  int planes, tile_planes = 1;
  // Of a tile in one plane.
  int64_t output_rows = 1, input_rows = 1;
  int64_t count = 0;

  OutputTiles(const Axis (&window)[kMaxAxes], int planes) : planes(planes) {
    for (int at = 0; at < kMaxAxes; ++at) axes[at] = TiledAxis(window[at]);
  }

  // Cuts the other axes, after the last.
  void cut_rows(int most_rows) {
    output_rows = input_rows = 1;
    count = axes[kLastAxis].tiles.value;
    const auto room = [&] { return count > 1 ? 1 : std::max<int>(most_rows / output_rows, 1); };
    for (int at = kLastAxis - 1; at >= 0; --at) {
      TiledAxis& axis = axes[at];
      const int unit = room() < axis.output && room() >= axis.stride ? axis.stride : 1;
      axis.cut(room() / unit, unit);
      output_rows *= axis.outputs.value;
      input_rows = std::min(input_rows * axis.inputs.value, kMaxTunedOffset);
      count *= axis.tiles.value;
    }
    tile_planes = std::min(room(), planes);
    count *= ceil_div(planes, tile_planes);
  }
};

// A block's tile, along the axes from kFirst on. The others must be trivial.
template <int kFirst>
struct OutputTile {
  int first_plane, planes;
  // How many rows and columns of it lie inside the output, and where it starts there.
  int rows = 1, columns;
  int64_t offset;
  // Per axis: its first input, which may lie outside the map, and TiledAxis::reach().
  int first_input[kMaxAxes], first_reach[kMaxAxes];

  __device__ explicit OutputTile(const OutputTiles& tiles) {
    int number = blockIdx.x, in_plane = 0, step = 1;
#pragma unroll
    for (int at = kLastAxis; at >= kFirst; --at) {
      const TiledAxis& axis = tiles.axes[at];
      const int origin = take(number, axis.tiles) * axis.outputs.value;
      const int inside = min(axis.outputs.value, axis.output - origin);
      if (at == kLastAxis)
        columns = inside;
      else
        rows *= inside;
      in_plane += origin * step;
      step *= axis.output;
      int strides = origin + axis.shift;
      first_reach[at] = axis.reach(take(strides, axis.by_stride));
      first_input[at] = strides + axis.input_offset;
    }
    first_plane = number * tiles.tile_planes;
    planes = min(tiles.tile_planes, tiles.planes - first_plane);
    rows *= planes;
    offset = int64_t{first_plane} * step + in_plane;
  }
};

// A tile's outputs, numbered from the aligned address at or before the first.
template <class T>
struct AlignedOutputs {
  static constexpr int kCount = kPerVector<T>;
  int begin, end;
  T* aligned;

  __device__ AlignedOutputs(T* first, int count)
      : begin(reinterpret_cast<uintptr_t>(first) / sizeof(T) % kCount),
        end(begin + count),
        aligned(first - begin) {}

  // By the whole block: vector_at(number) wherever whole vectors fit, and element_at(number) at
  // the two ends.
  template <int kThreads, class VectorAt, class ElementAt>
  __device__ __forceinline__ void write(VectorAt vector_at, ElementAt element_at) const {
    const int whole_begin = round_up(begin, kCount), whole_end = max(end & -kCount, whole_begin);
#pragma unroll 1
    for (int at = whole_begin + threadIdx.x * kCount; at < whole_end; at += kThreads * kCount)
      __stcs(reinterpret_cast<uint4*>(aligned + at), vector_at(at));
    if (threadIdx.x >= 2 * kCount) return;
    const bool is_head = threadIdx.x < kCount;
    const int at = (is_head ? begin : whole_end) + threadIdx.x % kCount;
    if (at < (is_head ? min(whole_begin, end) : end)) aligned[at] = element_at(at);
  }
};

}  // namespace trt_plugins
