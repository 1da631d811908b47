// One step of a flat convolution in one warp: a tap's staged weights times 64 staged positions.
#pragma once

#include "ops/common/tiles.cuh"

namespace trt_plugins::flat {

// A warp's sums are one or more patches, each a row of tiles.
constexpr int kPatchRows = 2 * kTileLines, kPatchTiles = 8;
constexpr int kPatchPositions = kPatchTiles * kTileLines;

template <int kPatches>
using Sums = SumTile[kPatches * kPatchTiles];

// Both operands lie as [chunk][row or position].
template <int kPatches>
struct Operands {
  const uint4 *weights, *input;
  // From one chunk of the input to the next.
  int run;

  __device__ const uint4* of_row(int patch, int half, int line, int chunk) const {
    return weights + (chunk * kPatches + patch) * kPatchRows + half * kTileLines + line;
  }
  __device__ const uint4* of_position(int tile, int line, int chunk) const {
    return input + chunk * run + tile * kTileLines + line;
  }
};

template <class T, int kPatches>
__device__ __forceinline__ void multiply_on_tensor_cores(const Operands<kPatches>& operands,
                                                         Sums<kPatches>& sums) {
  RowTile rows[kPatches];
#pragma unroll
  for (int patch = 0; patch < kPatches; ++patch)
    rows[patch] = RowTile::load(
        [&](int half, int line, int chunk) { return operands.of_row(patch, half, line, chunk); });
#pragma unroll
  for (int first = 0; first < kPatchTiles; first += 2) {
    ColumnTile positions[2];
    ColumnTile::load_pair(
        [&](int tile, int line, int chunk) {
          return operands.of_position(first + tile, line, chunk);
        },
        positions);
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      SumTile* pair = sums + patch * kPatchTiles + first;
      pair[0].add_product<T>(rows[patch], positions[0]);
      pair[1].add_product<T>(rows[patch], positions[1]);
    }
  }
}

// The same sums in the same lanes, for exact float32 and for types that Turing cannot multiply.
template <class T, int kPatches>
__device__ __forceinline__ void multiply_on_cuda_cores(const Operands<kPatches>& operands,
                                                       Sums<kPatches>& sums) {
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int depth = 0; depth < kProductDepth<T>; depth += kAtOnce) {
    const int chunk = depth / kPerVector<T>;
    const auto load = [&](const uint4* from, float* to) {
      load_aligned<kAtOnce>(reinterpret_cast<const T*>(from) + depth % kPerVector<T>, to);
    };
    float weights[kPatches][2][kAtOnce];
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        load(operands.of_row(patch, half, own_line(), chunk), weights[patch][half]);
#pragma unroll
    for (int position = 0; position < 2 * kPatchTiles; ++position) {
      const int tile = position / 2, which = position % 2;
      float features[kAtOnce];
      load(operands.of_position(tile, SumTile::column(which), chunk), features);
#pragma unroll
      for (int c = 0; c < kAtOnce; ++c)
#pragma unroll
        for (int patch = 0; patch < kPatches; ++patch)
#pragma unroll
          for (int half = 0; half < 2; ++half)
            sums[patch * kPatchTiles + tile].add(half, which,
                                                 weights[patch][half][c] * features[c]);
    }
  }
}

}  // namespace trt_plugins::flat
