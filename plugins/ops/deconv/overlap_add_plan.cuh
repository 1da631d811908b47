// The tiles of overlap_add.cu, and the layout of its shared memory.
#pragma once

#include "ops/common/tiles.cuh"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv::overlap_add {

constexpr int kWarps = 8, kTeamThreads = kWarps * kWarp, kMostTeams = 3;
constexpr int kTileHeight = kTileLines, kTileWidth = 2 * kWarps;
constexpr int kPixels = kTileHeight * kTileWidth;
// In floats, between the products of adjacent rows of pixels and of adjacent columns of the weight.
// With these a warp's accesses share no bank.
constexpr int kRowPitch = kTileWidth + 1, kColumnPitch = 140;
// Per output and axis.
constexpr int kMostTaps = 4;
// The weight's columns are the rows of the products, and are taken in whole groups of tiles.
constexpr int kTileColumns = 2 * kTileLines, kTilesPerGroup = 2, kMostGroups = 3;
constexpr int kGroupColumns = kTilesPerGroup * kTileColumns;

// The widest float32 sums need the registers of a third team.
HOST_DEVICE constexpr int most_teams(int groups, int element_size) {
  return groups == kMostGroups && element_size == 4 ? 2 : kMostTeams;
}

// Lanes read rows of the staged weight that lie a chunk of channels apart. With these gaps, they
// share no bank.
HOST_DEVICE constexpr int row_offset(int row, int groups, int element_size) {
  const int row_bytes = groups * kGroupColumns * element_size + (element_size == 2 ? 16 : 0);
  return row * row_bytes + row / (16 / element_size) * 32;
}

// Pixel p gives the outputs from p * stride - pad on, with the `halo` pixels before it.
struct TileAxis : Axis {
  int halo, first, advance;
  Divisor tiles;

  TileAxis(const Axis& axis, int tile_size)
      : Axis(axis),
        halo((kernel - 1) / stride),
        first(pad / stride - halo),
        advance(tile_size - halo),
        tiles(ceil_div((output - 1 + pad) / stride + 1 - pad / stride, advance)) {}
};

struct Plan {
  TileAxis y, x;
  Divisor stride_y;
  Epilogue epilogue;
  int in_channels, out_channels, x_pitch, y_pitch, x_count;
  int tiles, columns, groups;
  // A step is a chunk of each pixel for each of the lanes that share it.
  int steps;
  // The staged weight has zeros before its first row and after its last.
  int weight_rows, weight_bytes, product_bytes, teams;
  bool has_partial_chunks;
  // With fewer tiles than multiprocessors, a block's teams each take some steps of the same tile.
  bool shares_tiles;
  int steps_per_team;
  // Per row, the chunks if they are aligned, else the elements.
  bool has_weight_chunks;
  Divisor weight_pieces = 1;

  Plan(const Call& call, const Convolution& shape)
      : y(shape.window.y(), kTileHeight),
        x(shape.window.x(), kTileWidth),
        stride_y(y.stride),
        epilogue(shape.epilogue),
        in_channels(shape.in_channels),
        out_channels(shape.out_channels),
        x_pitch(call.inputs[0].pitch()),
        y_pitch(call.outputs[0].pitch()),
        x_count(call.inputs[0].stored_count()),
        tiles(shape.batch * y.tiles.value * x.tiles.value),
        columns(call.inputs[1].count(1)),
        groups(ceil_div(columns, kGroupColumns)) {
    const int size = size_of(call.type()), per_vector = 16 / size;
    const int most_shift = x_pitch % per_vector ? per_vector - 1 : 0;
    has_partial_chunks = most_shift > 0 || in_channels % per_vector != 0;
    steps = ceil_div(in_channels + most_shift, kLanesPerLine * per_vector);
    weight_rows = (steps * kLanesPerLine + 1) * per_vector;
    weight_bytes = row_offset(weight_rows, groups, size);
    product_bytes = columns * kColumnPitch * sizeof(float);
    teams = clamp((int(device_limits().shared_bytes) - fixed_bytes()) / product_bytes, 0,
                  most_teams(groups, size));
    shares_tiles = teams > 1 && steps > 2 * teams && tiles <= device_limits().multiprocessors;
    steps_per_team = shares_tiles ? ceil_div(steps, teams) : steps;
    has_weight_chunks = columns % per_vector == 0 && call.inputs[1].aligned(16);
    weight_pieces = has_weight_chunks ? columns / per_vector : columns;
  }

  // The weight is followed by x's last chunk, and by each team's products.
  HOST_DEVICE int fixed_bytes() const { return weight_bytes + sizeof(uint4); }
};

}  // namespace trt_plugins::deconv::overlap_add
