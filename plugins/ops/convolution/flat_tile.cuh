// What happens to one tile of a flat convolution, besides its products: its operands are copied in
// stages, and its results are stored. Those pass through shared memory, where a transposed
// convolution's phases are interleaved again, so that a warp's stores are contiguous.
#pragma once

#include "ops/convolution/flat_packing.cuh"
#include "ops/convolution/flat_product.cuh"

namespace trt_plugins::flat {

constexpr int kWarps = 4, kThreads = kWarps * kWarp, kPositions = kWarps * kPatchPositions;
constexpr int kTallRows = 64, kMostInnerTaps = 32;

struct Tile {
  int row_tile;
  // Among the positions of this pass.
  int64_t first_slot, group;

  __device__ Tile(const Packing& packing, int number) {
    row_tile = take(number, packing.row_tiles);
    first_slot = int64_t{take(number, packing.computed / kPositions)} * kPositions;
    group = number;
  }
};

// What a block works out once.
struct alignas(16) Tables {
  OffsetPart positions[kPositions], rows[kTallRows];
  float biases[kTallRows];
  int tap_offsets[kMostInnerTaps];

  template <class T>
  __device__ __forceinline__ void fill(const FlatConvolution& shape, const Packing& packing,
                                       const Tile& tile, const ConvolutionBuffers<T>& buffers) {
    for (int at = threadIdx.x; at < kPositions; at += kThreads)
      positions[at] = shape.position_part(packing.first_position + tile.first_slot + at);
    if (const int at = threadIdx.x; at < packing.tile_rows) {
      const int row = tile.row_tile * packing.tile_rows + at;
      const int64_t channel = tile.group * shape.out_channels + shape.split_row(row).out;
      rows[at] = shape.row_part(tile.group, row);
      biases[at] = row < shape.rows ? buffers.bias_of(channel) : 0;
    } else if (const int tap = kThreads - 1 - threadIdx.x; tap < packing.inner_taps) {
      tap_offsets[tap] = shape.tap_offset(tap);
    }
  }
};

// A stage holds a run of the input for each chunk of a few steps, and then those steps' weights
// under every inner tap.
struct Staging {
  int steps, run;
  int input_chunks, weight_chunks;

  Staging(int stage_steps, int span, int inner_taps, int tile_rows)
      : steps(stage_steps),
        run(kPositions + round_up(span, kTileLines)),
        input_chunks(kStepChunks * steps * run),
        weight_chunks(kStepChunks * steps * inner_taps * tile_rows) {}

  HOST_DEVICE int chunks() const { return input_chunks + weight_chunks; }
};

// Copies a tile's stages in order: the whole depth of one outer tap, then that of the next.
class StageCopier {
 public:
  __device__ StageCopier(const Packing& packing, const Staging& staging, const Tile& tile)
      : tile_input_(packing.input + tile.group * packing.depth_chunks() * packing.positions +
                    tile.first_slot),
        input_(tile_input_),
        weights_(packing.weights +
                 (tile.group * packing.row_tiles + tile.row_tile) * packing.weight_chunks()),
        stages_per_tap_(packing.steps / staging.steps),
        stages_left_(stages_per_tap_) {}

  __device__ int stages_per_tap() const { return stages_per_tap_; }

  __device__ __forceinline__ void copy_next(const FlatConvolution& shape, const Packing& packing,
                                            const Staging& staging, uint4* to) {
    if (stages_left_-- == 0) {
      stages_left_ = stages_per_tap_ - 1;
      input_ = tile_input_ + shape.tap_offset(++outer_tap_ * packing.inner_taps);
    }
#pragma unroll 1
    for (int chunk = 0; chunk < kStepChunks * staging.steps; ++chunk) {
#pragma unroll
      for (int at = 0; at < kPositions; at += kThreads)
        copy_async<16>(to + at + threadIdx.x, input_ + at + threadIdx.x);
#pragma unroll 1
      for (int at = kPositions + threadIdx.x; at < staging.run; at += kThreads)
        copy_async<16>(to + at, input_ + at);
      input_ += packing.positions;
      to += staging.run;
    }
#pragma unroll 2
    for (int at = threadIdx.x; at < staging.weight_chunks; at += kThreads)
      copy_async<16>(to + at, weights_ + at);
    weights_ += staging.weight_chunks;
  }

 private:
  const uint4 *tile_input_, *input_, *weights_;
  int stages_per_tap_, stages_left_, outer_tap_ = 0;
};

// Where a patch lies in its tile's tables.
struct PatchOffsets {
  const OffsetPart *rows, *positions;
  const float* biases;

  __device__ PatchOffsets(const Tables& tables, int down, int across)
      : rows(tables.rows + down * kPatchRows),
        positions(tables.positions + across * kPatchPositions),
        biases(tables.biases + down * kPatchRows) {}
};

// A patch's results in shared memory. The gap after each row spreads the rows over the banks.
template <class T>
using Results = T[kPatchRows][kPatchPositions + 8];

// Returns whether any of this lane's results is NaN.
template <class T>
__device__ __forceinline__ bool activate_patch(const SumTile* sums, const float* biases,
                                               const Epilogue& epilogue, Results<T>& results) {
  bool has_nan = false;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = half * kTileLines + own_line();
    const float bias = biases[row];
#pragma unroll
    for (int tile = 0; tile < kPatchTiles; ++tile) {
      const float values[] = {epilogue.activate(sums[tile].at(half, 0) + bias),
                              epilogue.activate(sums[tile].at(half, 1) + bias)};
      has_nan |= isnan(values[0]) || isnan(values[1]);
      T* pair = &results[row][tile * kTileLines + SumTile::column(0)];
      *reinterpret_cast<Word<2 * sizeof(T)>*>(pair) = pack<2, T>(values);
    }
  }
  return has_nan;
}

// Adjacent lanes take kAdjacent rows of one position, which lie side by side in y.
template <int kAdjacent, class T>
__device__ __forceinline__ void write_patch(const Results<T>& results, const PatchOffsets& offsets,
                                            T* y) {
  constexpr int kOwnRows = kPatchRows / kAdjacent;
  const auto own_row = [](int at) { return at * kAdjacent + lane_number() % kAdjacent; };
  OffsetPart rows[kOwnRows];
#pragma unroll
  for (int at = 0; at < kOwnRows; ++at) rows[at] = offsets.rows[own_row(at)];
#pragma unroll(kOwnRows == 1 ? 8 : 1)
  for (int first = 0; first < kPatchPositions; first += kWarp / kAdjacent) {
    const int position = first + lane_number() / kAdjacent;
    const OffsetPart part = offsets.positions[position];
#pragma unroll
    for (int at = 0; at < kOwnRows; ++at) {
      const T value = results[own_row(at)][position];
      if (part.has_output_with(rows[at])) y[part.offset + rows[at].offset] = value;
    }
  }
}

template <class T>
__device__ __forceinline__ void write_patch(const FlatConvolution& shape, const Results<T>& results,
                                            const PatchOffsets& offsets, T* y) {
  if (shape.y_strides.channels_last)
    write_patch<kPatchRows>(results, offsets, y);
  else if (shape.flat[kMaxAxes - 1].out_phases % 2 == 0)
    write_patch<2>(results, offsets, y);
  else
    write_patch<1>(results, offsets, y);
}

// See FlatConvolution::has_zero_taps.
template <class T>
__device__ __noinline__ void recompute_nans(const FlatConvolution& shape,
                                            const ConvolutionBuffers<T>& buffers,
                                            const PatchOffsets offsets) {
  for (int at = lane_number(); at < kPatchPositions * kPatchRows; at += kWarp) {
    const OffsetPart position = offsets.positions[at % kPatchPositions];
    const OffsetPart row = offsets.rows[at / kPatchPositions];
    const int64_t offset = position.offset + row.offset;
    if (position.has_output_with(row) && isnan(float(buffers.y[offset])))
      shape.recompute(buffers, offset);
  }
}

}  // namespace trt_plugins::flat
