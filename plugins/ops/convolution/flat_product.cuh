// One step of a flat convolution in one warp: a tap's staged weights times 64 staged positions.
#pragma once

#include "ops/common/tiles.cuh"

namespace trt_plugins {

constexpr int kWarpPositions = 64, kMatrixRows = 16, kMatrixPositions = 8;
constexpr int kPositionTiles = kWarpPositions / kMatrixPositions;

template <class T, int kRowTiles>
using Sums = SumTile[kRowTiles * kPositionTiles];

template <class T, int kRowTiles>
__device__ __forceinline__ void multiply_on_tensor_cores(const uint4* weights, const uint4* frame,
                                                         int run, Sums<T, kRowTiles>& sums) {
  RowTile rows[kRowTiles];
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile)
    rows[tile] = RowTile::load([&](int half, int line, int chunk) {
      return weights + (chunk * kRowTiles + tile) * kMatrixRows + half * kTileLines + line;
    });
#pragma unroll
  for (int pair = 0; pair < kPositionTiles; pair += 2) {
    ColumnTile positions[2];
    ColumnTile::load_pair(
        [&](int tile, int line, int chunk) {
          return frame + chunk * run + (pair + tile) * kMatrixPositions + line;
        },
        positions);
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      sums[tile * kPositionTiles + pair].template add_product<T>(rows[tile], positions[0]);
      sums[tile * kPositionTiles + pair + 1].template add_product<T>(rows[tile], positions[1]);
    }
  }
}

// The same sums in the same lanes, for exact float32 and for types that Turing cannot multiply.
template <class T, int kRowTiles>
__device__ __forceinline__ void multiply_on_cuda_cores(const uint4* weights, const uint4* frame,
                                                       int run, Sums<T, kRowTiles>& sums) {
  constexpr int kDepth = 4;
#pragma unroll 1
  for (int first = 0; first < 2 * kPerVector<T>; first += kDepth) {
    const int chunk = first / kPerVector<T>, start = first % kPerVector<T>;
    float a[2 * kRowTiles][kDepth];
#pragma unroll
    for (int row = 0; row < 2 * kRowTiles; ++row)
      load_aligned<kDepth>(reinterpret_cast<const T*>(weights + chunk * kRowTiles * kMatrixRows +
                                                      row * kTileLines + own_line()) +
                               start,
                           a[row]);
#pragma unroll
    for (int at = 0; at < 2 * kPositionTiles; ++at) {
      float b[kDepth];
      load_aligned<kDepth>(
          reinterpret_cast<const T*>(frame + chunk * run + at / 2 * kMatrixPositions +
                                     SumTile::column(at % 2)) +
              start,
          b);
#pragma unroll
      for (int c = 0; c < kDepth; ++c)
#pragma unroll
        for (int row = 0; row < 2 * kRowTiles; ++row)
          sums[row / 2 * kPositionTiles + at / 2].cells[row % 2 * 2 + at % 2] += a[row][c] * b[c];
    }
  }
}

}  // namespace trt_plugins
