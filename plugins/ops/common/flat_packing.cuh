// Packs a flat convolution's frame and weights into the workspace, as 16-byte chunks of depth:
//
//   frame   [group][chunk][position]
//   weights [group][row tile][outer tap][step][inner tap][2 chunks][row]
//
// A step is the two chunks that one tensor-core product consumes. Everything that a block needs
// for a stage is then a few contiguous runs, and a tap is an offset into them.
#pragma once

#include "ops/common/flat_convolution.h"
#include "ops/common/matrix.cuh"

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

template <class T>
__device__ uint4 pack_chunk(float (&values)[kPerVector<T>], bool tf32) {
#pragma unroll
  for (float& value : values)
    if (std::is_same_v<T, float> && tf32)
      value = __uint_as_float(round_to_tf32(__float_as_uint(value)));
  return pack<kPerVector<T>, T>(values);
}

template <class T>
__device__ void pack_frame(const FlatConvolution& shape, const Packing& packing, const T* x,
                           int block) {
  constexpr int kDepth = kPerVector<T>;
  const int64_t slot =
      int64_t{take(block, ceil_div(packing.positions, kPackThreads))} * kPackThreads + threadIdx.x;
  const int64_t position = packing.first_position + slot;
  const int first_chunk = take(block, ceil_div(2 * packing.steps, kPackChunks)) * kPackChunks;
  const int64_t group = block, plane = shape.window.inputs;
  if (slot >= packing.positions) return;
  x += group * shape.in_channels * plane;
  uint4* to = packing.frame + (group * 2 * packing.steps + first_chunk) * packing.positions + slot;
  const int chunks = min(kPackChunks, 2 * packing.steps - first_chunk);

  if (shape.in_phases == 1) {
    const int64_t source = shape.input_offset(position, 0);
    const int channels = source < 0 ? 0 : shape.in_channels - first_chunk * kDepth;
    const T* from = x + source + first_chunk * kDepth * plane;
    float values[kPackChunks][kDepth];
#pragma unroll
    for (int c = 0; c < kPackChunks * kDepth; ++c, from += plane)
      values[c / kDepth][c % kDepth] = c < channels ? float(__ldcs(from)) : 0;
#pragma unroll
    for (int chunk = 0; chunk < kPackChunks; ++chunk)
      if (chunk < chunks)
        to[chunk * packing.positions] = pack_chunk<T>(values[chunk], packing.tf32);
    return;
  }
  int phase = first_chunk * kDepth, channel = take(phase, shape.in_channels);
  const auto locate = [&] {
    return phase < shape.in_phases ? shape.input_offset(position, phase) : -1;
  };
  int64_t source = locate();
  for (int chunk = 0; chunk < chunks; ++chunk) {
    float values[kDepth];
#pragma unroll
    for (float& value : values) {
      value = source < 0 ? 0 : float(x[source + channel * plane]);
      if (++channel < shape.in_channels) continue;
      channel = 0;
      ++phase;
      source = locate();
    }
    to[chunk * packing.positions] = pack_chunk<T>(values, packing.tf32);
  }
}

template <class T>
__device__ void pack_weights(const FlatConvolution& shape, const Packing& packing, const T* weight,
                             int index) {
  int group = index;
  int out = take(group, packing.tile_rows), chunk = take(group, 2),
      tap = take(group, packing.inner_taps);
  chunk += 2 * take(group, packing.steps);
  tap += take(group, packing.outer_taps) * packing.inner_taps;
  out += take(group, packing.row_tiles) * packing.tile_rows;
  if (group >= shape.groups) return;
  const int out_phase = take(out, shape.out_phases);
  int phase = chunk * kPerVector<T>, channel = take(phase, shape.in_channels);
  const auto locate = [&] {
    return out < shape.out_channels && phase < shape.in_phases
               ? shape.weight_tap(tap, phase, out_phase)
               : -1;
  };
  // Offsets come first, so that the loads are in flight together.
  int64_t offsets[kPerVector<T>];
  int source = locate();
#pragma unroll
  for (int64_t& offset : offsets) {
    offset = source < 0 ? -1 : shape.kernel_offset(group, out, channel) + source;
    if (++channel < shape.in_channels) continue;
    channel = 0;
    ++phase;
    source = locate();
  }
  float values[kPerVector<T>];
#pragma unroll
  for (int at = 0; at < kPerVector<T>; ++at)
    values[at] = float(offsets[at] < 0 ? T(0.0f) : __ldg(weight + offsets[at]));
  packing.weights[index] = pack_chunk<T>(values, packing.tf32);
}

template <class T>
__global__ void __launch_bounds__(kPackThreads)
    pack_operands(const __grid_constant__ FlatConvolution shape,
                  const __grid_constant__ Packing packing, ConvolutionBuffers<T> buffers,
                  int weight_blocks) {
  if (blockIdx.x < weight_blocks)
    pack_weights(shape, packing, buffers.weight, thread_index());
  else
    pack_frame(shape, packing, buffers.x, blockIdx.x - weight_blocks);
}

template <class T>
void launch_packing(const Call& call, const FlatConvolution& shape, const Packing& packing) {
  const int64_t weight_blocks =
      packing.first_position > 0
          ? 0
          : ceil_div(packing.weight_chunks() * packing.row_tiles * shape.groups, kPackThreads);
  const int64_t frame_blocks = ceil_div(packing.positions, kPackThreads) *
                               ceil_div(2 * packing.steps, kPackChunks) * shape.groups;
  launch(pack_operands<T>, call, {weight_blocks + frame_blocks, kPackThreads}, shape, packing,
         ConvolutionBuffers<T>(call), weight_blocks);
}

}  // namespace trt_plugins
