// One step of a gathered convolution: a block's staged rows times its staged weights. A warp holds
// the sums of 16 rows in all columns.
#pragma once

#include "ops/common/barrier.cuh"
#include "ops/common/warpgroup.cuh"
#include "ops/convolution/gathered_plan.cuh"

namespace trt_plugins::gathered {

constexpr int kRows = 128, kWarpRows = 2 * kTileLines, kWarpgroupRows = 4 * kWarpRows;
// The threads that multiply, which are the block's first.
constexpr int kMultipliers = kRows / kWarpRows * kWarp;

__device__ __forceinline__ int first_row_of_warp() { return threadIdx.x / kWarp * kWarpRows; }

template <int kColumns>
struct Stage {
  Line rows[kRows], weights[kColumns];
};

template <int kColumns>
using Sums = SumTile[kColumns / kTileLines];

// Rounds a warp's float32 rows in place.
template <int kColumns>
__device__ __forceinline__ void round_rows(Stage<kColumns>& stage) {
  uint4* chunks = stage.rows[first_row_of_warp()] + lane_number();
#pragma unroll
  for (int at = 0; at < kWarpRows * kStepChunks; at += kWarp)
    chunks[at] = as_operand<float>(chunks[at]);
  __syncwarp();
}

// With warpgroups this only starts the products.
template <class T, int kColumns>
__device__ __forceinline__ void multiply(Stage<kColumns>& stage, Sums<kColumns>& sums,
                                         int warpgroup) {
  constexpr bool kIsFloat = std::is_same_v<T, float>;
  const int first_row = first_row_of_warp();
  if constexpr (kIsFloat) round_rows(stage);
  if constexpr (kHasWarpgroups) {
    publish_shared();
    if constexpr (kIsFloat) synchronize_team<4 * kWarp>(warpgroup);
    const uint64_t rows = describe_swizzled_operand(stage.rows[warpgroup * kWarpgroupRows]);
    const uint64_t weights = describe_swizzled_operand(stage.weights[0]);
    begin_products();
#pragma unroll
    for (int chunk = 0; chunk < kStepChunks; chunk += 2)
      start_product<T>(sums, rows + chunk, weights + chunk);
    commit_products();
  } else {
#pragma unroll 1
    for (int first = 0; first < kStepChunks; first += 2) {
      const RowTile rows = RowTile::load([&](int half, int line, int chunk) {
        return &chunk_of(stage.rows, first_row + half * kTileLines + line, first + chunk);
      });
#pragma unroll
      for (int pair = 0; pair < kColumns / kTileLines; pair += 2) {
        ColumnTile columns[2];
        ColumnTile::load_pair(
            [&](int tile, int line, int chunk) {
              return &chunk_of(stage.weights, (pair + tile) * kTileLines + line, first + chunk);
            },
            columns);
        sums[pair].template add_product<T>(rows, columns[0]);
        sums[pair + 1].template add_product<T>(rows, columns[1]);
      }
    }
  }
}

}  // namespace trt_plugins::gathered
