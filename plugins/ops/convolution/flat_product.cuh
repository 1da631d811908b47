// One step of a flat convolution in one warp: a tap's staged weights times 64 staged positions.
#pragma once

#include "ops/common/matrix.cuh"

namespace trt_plugins {

constexpr int kWarpPositions = 64, kMatrixRows = 16, kMatrixPositions = 8;
constexpr int kPositionTiles = kWarpPositions / kMatrixPositions;

template <class T, int kRowTiles>
using Sums = float[kRowTiles][kPositionTiles][4];

template <class T, int kRowTiles>
__device__ __forceinline__ void multiply_on_tensor_cores(const uint4* weights, const uint4* frame,
                                                         int run, Sums<T, kRowTiles>& sums) {
  const int lane = threadIdx.x % kWarp;
  unsigned a[kRowTiles][4];
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile)
    load_matrices(weights + (lane / 16 * kRowTiles + tile) * kMatrixRows + lane % 16, a[tile]);
#pragma unroll
  for (int pair = 0; pair < kPositionTiles; pair += 2) {
    unsigned b[4];
    load_matrices(frame + lane / 8 % 2 * run + (pair + lane / 16) * kMatrixPositions + lane % 8, b);
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      multiply_add<T>(sums[tile][pair], a[tile], b);
      multiply_add<T>(sums[tile][pair + 1], a[tile], b + 2);
    }
  }
}

// The same sums in the same lanes, for exact float32 and for types that Turing cannot multiply.
template <class T, int kRowTiles>
__device__ __forceinline__ void multiply_on_cuda_cores(const uint4* weights, const uint4* frame,
                                                       int run, Sums<T, kRowTiles>& sums) {
  constexpr int kDepth = 4;
  const int lane = threadIdx.x % kWarp;
#pragma unroll 1
  for (int first = 0; first < 2 * kPerVector<T>; first += kDepth) {
    const int chunk = first / kPerVector<T>, start = first % kPerVector<T>;
    float a[2 * kRowTiles][kDepth];
#pragma unroll
    for (int row = 0; row < 2 * kRowTiles; ++row)
      load_aligned<kDepth>(reinterpret_cast<const T*>(weights + chunk * kRowTiles * kMatrixRows +
                                                      row * 8 + lane / 4) +
                               start,
                           a[row]);
#pragma unroll
    for (int at = 0; at < 2 * kPositionTiles; ++at) {
      float b[kDepth];
      load_aligned<kDepth>(
          reinterpret_cast<const T*>(frame + chunk * run + at / 2 * kMatrixPositions +
                                     lane % 4 * 2 + at % 2) +
              start,
          b);
#pragma unroll
      for (int c = 0; c < kDepth; ++c)
#pragma unroll
        for (int row = 0; row < 2 * kRowTiles; ++row)
          sums[row / 2][at / 2][row % 2 * 2 + at % 2] += a[row][c] * b[c];
    }
  }
}

}  // namespace trt_plugins
