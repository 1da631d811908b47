// Packs a flat convolution's frame and weights into the workspace, as 16-byte chunks of depth:
//
//   frame   [group][chunk][position]
//   weights [group][row tile][outer tap][step][inner tap][2 chunks][row]
//
// A step is the two chunks that one tensor-core product consumes. Everything that a block needs
// for a stage is then a few contiguous runs, and a tap is an offset into them.
#pragma once

#include "ops/common/matrix.cuh"
#include "ops/convolution/flat_convolution.h"

namespace trt_plugins {

struct Packing {
  int steps, tile_rows, row_tiles;
  // Inner taps are those of the last axes, close enough together to share one staged run.
  int inner_taps, outer_taps;
  // The frame is packed and multiplied in passes, each of as many positions as the workspace holds.
  int64_t first_position, computed, positions;
  bool tf32;
  uint4 *frame, *weights;

  HOST_DEVICE int64_t weight_chunks() const {
    return int64_t{2} * steps * inner_taps * outer_taps * tile_rows;
  }
};

constexpr int kPackThreads = 256, kPackChunks = 4;

// The threads that pack one position of the frame, or one row and tap of the weights.
HOST_DEVICE int threads_per_depth(const Packing& packing) {
  return ceil_div(2 * packing.steps, kPackChunks);
}

// Calls store(number, chunk) for a thread's chunks. Channels lie `step` apart, from the offset that
// locate(phase) gives, or are all zero if that is negative.
template <class T, class Locate, class Load, class Store>
__device__ __forceinline__ void pack_chunks(const FlatConvolution& shape, const Packing& packing,
                                            int first_chunk, const T* operand, int64_t step,
                                            Locate locate, Load load, Store store) {
  constexpr int kDepth = kPerVector<T>;
  const int chunks = min(kPackChunks, 2 * packing.steps - first_chunk);
  const auto finish = [&](int chunk, float (&values)[kDepth]) {
#pragma unroll
    for (float& value : values)
      if (std::is_same_v<T, float> && packing.tf32)
        value = __uint_as_float(round_to_tf32(__float_as_uint(value)));
    store(chunk, pack<kDepth, T>(values));
  };
  if (shape.in_phases == 1) {
    const int64_t source = locate(0);
    const int channels = source < 0 ? 0 : shape.in_channels - first_chunk * kDepth;
    const T* from = operand + source + first_chunk * kDepth * step;
    float values[kPackChunks][kDepth];
#pragma unroll
    for (int c = 0; c < kPackChunks * kDepth; ++c, from += step)
      values[c / kDepth][c % kDepth] = c < channels ? float(load(from)) : 0;
#pragma unroll
    for (int chunk = 0; chunk < kPackChunks; ++chunk)
      if (chunk < chunks) finish(chunk, values[chunk]);
    return;
  }
  int phase = first_chunk * kDepth, channel = take(phase, shape.in_channels);
  int64_t source = phase < shape.in_phases ? locate(phase) : -1;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    float values[kDepth];
#pragma unroll
    for (float& value : values) {
      value = source < 0 ? 0 : float(operand[source + channel * step]);
      if (++channel < shape.in_channels) continue;
      channel = 0;
      source = ++phase < shape.in_phases ? locate(phase) : -1;
    }
    finish(chunk, values);
  }
}

template <class T>
__device__ void pack_frame(const FlatConvolution& shape, const Packing& packing, const T* x,
                           int block) {
  const int64_t slot =
      int64_t{take(block, ceil_div(packing.positions, kPackThreads))} * kPackThreads + threadIdx.x;
  const int first_chunk = take(block, threads_per_depth(packing)) * kPackChunks;
  const int64_t group = block, plane = shape.window.inputs;
  if (slot >= packing.positions) return;
  uint4* to = packing.frame + (group * 2 * packing.steps + first_chunk) * packing.positions + slot;
  pack_chunks(
      shape, packing, first_chunk, x + group * shape.in_channels * plane, plane,
      [&](int phase) { return shape.input_offset(packing.first_position + slot, phase); },
      [](const T* from) { return __ldcs(from); },
      [&](int number, uint4 chunk) { to[number * packing.positions] = chunk; });
}

template <class T>
__device__ void pack_weights(const FlatConvolution& shape, const Packing& packing, const T* weight,
                             int index) {
  int group = index;
  const int row = take(group, packing.tile_rows), inner = take(group, packing.inner_taps);
  const int first_chunk = take(group, threads_per_depth(packing)) * kPackChunks;
  const int first_step = group * packing.steps + first_chunk / 2;
  const int tap = take(group, packing.outer_taps) * packing.inner_taps + inner;
  int out = take(group, packing.row_tiles) * packing.tile_rows + row;
  if (group >= shape.groups) return;
  const int out_phase = take(out, shape.out_phases);
  uint4* to =
      packing.weights + (first_step * packing.inner_taps + inner) * 2 * packing.tile_rows + row;
  pack_chunks(
      shape, packing, first_chunk, weight + shape.kernel_offset(group, out, 0),
      shape.kernel_offset(0, 0, 1),
      [&](int phase) {
        return out < shape.out_channels ? shape.weight_tap(tap, phase, out_phase) : -1;
      },
      [](const T* from) { return __ldg(from); },
      [&](int number, uint4 chunk) {
        to[(number / 2 * 2 * packing.inner_taps + number % 2) * packing.tile_rows] = chunk;
      });
}

template <class T>
__global__ void __launch_bounds__(kPackThreads)
    pack_operands(const __grid_constant__ FlatConvolution shape,
                  const __grid_constant__ Packing packing, ConvolutionBuffers<T> buffers,
                  int weight_blocks) {
  let_next_kernel_start();
  if (blockIdx.x < weight_blocks)
    pack_weights(shape, packing, buffers.weight, thread_index());
  else
    pack_frame(shape, packing, buffers.x, blockIdx.x - weight_blocks);
}

template <class T>
void launch_packing(const Call& call, const FlatConvolution& shape, const Packing& packing) {
  const int64_t parts = int64_t{threads_per_depth(packing)} * shape.groups;
  const int64_t weight_threads = parts * shape.taps * packing.row_tiles * packing.tile_rows;
  const int64_t weight_blocks =
      packing.first_position > 0 ? 0 : ceil_div(weight_threads, kPackThreads);
  const int64_t frame_blocks = parts * ceil_div(packing.positions, kPackThreads);
  launch(pack_operands<T>, call, {weight_blocks + frame_blocks, kPackThreads}, shape, packing,
         ConvolutionBuffers<T>(call), weight_blocks);
}

}  // namespace trt_plugins
