// Packs a flat convolution's padded input and weights into the workspace, as 16-byte chunks of
// depth:
//
//   input   [group][chunk][position]
//   weights [group][row tile][outer tap][step][inner tap][2 chunks][row]
//
// A step is the two chunks that one tensor-core product consumes. Everything that a block needs
// for a stage is then a few contiguous runs, and a tap is an offset into them.
#pragma once

#include "ops/common/matrix.cuh"
#include "ops/convolution/flat_convolution.h"
#include "ops/convolution/gather_chunks.cuh"

namespace trt_plugins::flat {

constexpr int kStepChunks = 2;

struct Packing {
  int steps, tile_rows, row_tiles;
  // Inner taps are those of the last axes, close enough together to share one staged run.
  int inner_taps, outer_taps;
  // The input is packed and multiplied in passes, each of as many positions as the workspace holds.
  int64_t first_position, computed, positions;
  bool tf32;
  uint4 *input, *weights;

  HOST_DEVICE int depth_chunks() const { return kStepChunks * steps; }
  // Of one tile of rows.
  HOST_DEVICE int64_t weight_chunks() const {
    return int64_t{depth_chunks()} * inner_taps * outer_taps * tile_rows;
  }
};

constexpr int kPackThreads = 256, kPackChunks = 4;

// A thread packs a part of the depth, which is a few chunks.
template <class T>
constexpr int kPartDepth = kPackChunks * kPerVector<T>;

HOST_DEVICE int count_parts(const Packing& packing) {
  return ceil_div(packing.depth_chunks(), kPackChunks);
}

using Part = uint4[kPackChunks];

// `count` channels that lie `step` apart, then zeros.
template <class T>
__device__ __forceinline__ void load_part(Part& part, const T* from, int step, int count) {
  if (step != 1 || count % kPerVector<T> != 0 || !is_aligned<kPerVector<T>>(from))
    return gather_chunks(part, from, step, count);
#pragma unroll
  for (int chunk = 0; chunk < kPackChunks; ++chunk) {
    const uint4* source = reinterpret_cast<const uint4*>(from) + chunk;
    part[chunk] = chunk * kPerVector<T> < count ? __ldg(source) : uint4{};
  }
}

// Stores the part with this number. locate(chunk) points to that chunk of the whole depth.
template <class T, class Locate>
__device__ __forceinline__ void store_part(const Packing& packing, const Part& part, int number,
                                           Locate locate) {
#pragma unroll
  for (int at = 0; at < kPackChunks; ++at)
    if (const int chunk = number * kPackChunks + at; chunk < packing.depth_chunks())
      *locate(chunk) = packing.tf32 ? as_operand<T>(part[at]) : part[at];
}

// Where each element of a part lies in x, if the depth has phases. A block works it out once.
template <class T>
struct PhaseTable {
  int64_t offsets[kPartDepth<T>];
  alignas(16) int shifts[kMaxAxes][kPartDepth<T>];

  __device__ void fill(const FlatConvolution& shape, int part, int at) {
    int phase = part * kPartDepth<T> + at;
    int64_t offset = take(phase, shape.in_channels) * shape.x_strides.channel_step;
    int64_t stride = shape.x_strides.pixel_step;
    shape.for_each_axis([&](const Axis& source, const FlatAxis& axis, int number) {
      const int shift = shifts[number][at] = take(phase, axis.in_phases) * axis.phase_step;
      offset += shift * stride;
      stride *= source.input;
    });
    offsets[at] = offset;
  }

  __device__ __forceinline__ void gather(const FlatConvolution& shape, const T* x, int64_t position,
                                         int count, Part& part) const {
    // A bit for each element that exists.
    unsigned wanted = position < shape.length ? (uint64_t{1} << clamp(count, 0, 32)) - 1 : 0;
    int64_t stride = shape.x_strides.pixel_step;
    shape.for_each_axis([&](const Axis& source, const FlatAxis& axis, int number) {
      const int origin = take(position, axis.padded_size) * axis.in_step - axis.pad_before;
      x += origin * stride;
      stride *= source.input;
      if (origin >= 0 && origin + (axis.in_phases - 1) * axis.phase_step < source.input) return;
      if (axis.in_phases == 1) {
        wanted = 0;
        return;
      }
#pragma unroll
      for (int at = 0; at < kPartDepth<T>; ++at)
        if (!within(origin + shifts[number][at], source.input)) wanted &= ~(1u << at);
    });
    x += position * shape.x_strides.sample_step;
    gather_chunks<T>(
        part, [&](int at) { return wanted >> at & 1; }, [&](int at) { return x + offsets[at]; });
  }
};

template <class T>
__device__ void pack_input(const FlatConvolution& shape, const Packing& packing, const T* x,
                           int block) {
  const int64_t slot =
      int64_t{take(block, ceil_div(packing.positions, kPackThreads))} * kPackThreads + threadIdx.x;
  const int number = take(block, count_parts(packing)), first = number * kPartDepth<T>;
  const int64_t group = block, position = packing.first_position + slot;
  const int64_t channel_step = shape.x_strides.channel_step;
  x += group * shape.in_channels * channel_step;
  Part part;
  if (shape.in_phases == 1) {
    const int64_t source = shape.input_offset(position, 0);
    load_part(part, x + source + first * channel_step, channel_step,
              source < 0 ? 0 : shape.depth - first);
  } else {
    __shared__ PhaseTable<T> table;
    if (threadIdx.x < kPartDepth<T>) table.fill(shape, number, threadIdx.x);
    __syncthreads();
    table.gather(shape, x, position, shape.depth - first, part);
  }
  if (slot >= packing.positions) return;
  uint4* to = packing.input + group * packing.depth_chunks() * packing.positions + slot;
  store_part<T>(packing, part, number, [&](int chunk) { return to + chunk * packing.positions; });
}

// The threads for one row and tap. Finding a phase's weight is slow, so if the depth has phases
// then a thread takes one element of it, and otherwise a part.
template <class T>
HOST_DEVICE int threads_per_depth(const FlatConvolution& shape, const Packing& packing) {
  return shape.in_phases == 1 ? count_parts(packing) : packing.steps * kProductDepth<T>;
}

template <class T>
__device__ void pack_weights(const FlatConvolution& shape, const Packing& packing, const T* weight,
                             int index) {
  int group = index;
  const int row_in_tile = take(group, packing.tile_rows), inner = take(group, packing.inner_taps);
  const int number = take(group, threads_per_depth<T>(shape, packing));
  const int first_step = group * packing.steps;
  const int tap = take(group, packing.outer_taps) * packing.inner_taps + inner;
  const int row = take(group, packing.row_tiles) * packing.tile_rows + row_in_tile;
  if (group >= shape.groups) return;
  const auto locate = [&](int chunk) {
    const int product = (first_step + chunk / kStepChunks) * packing.inner_taps + inner;
    return packing.weights + (product * kStepChunks + chunk % kStepChunks) * packing.tile_rows +
           row_in_tile;
  };

  const int first = shape.in_phases == 1 ? number * kPartDepth<T> : number;
  const auto [out, out_phase] = shape.split_row(row);
  int in_phase = first;
  const int channel = take(in_phase, shape.in_channels);
  const int source =
      row < shape.rows && first < shape.depth ? shape.weight_tap(tap, in_phase, out_phase) : -1;
  const T* from = weight + shape.kernel_offset(group, out, channel) + source;
  if (shape.in_phases == 1) {
    Part part;
    load_part(part, from, shape.kernel_offset(0, 0, 1), source < 0 ? 0 : shape.depth - first);
    store_part<T>(packing, part, number, locate);
  } else {
    T value = source < 0 ? T(0.0f) : *from;
    if constexpr (std::is_same_v<T, float>)
      if (packing.tf32) value = __uint_as_float(round_to_tf32(__float_as_uint(value)));
    reinterpret_cast<T*>(locate(first / kPerVector<T>))[first % kPerVector<T>] = value;
  }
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
    pack_input(shape, packing, buffers.x, blockIdx.x - weight_blocks);
}

template <class T>
void launch_packing(const Call& call, const FlatConvolution& shape, const Packing& packing) {
  const int64_t weight_threads = int64_t{threads_per_depth<T>(shape, packing)} * shape.groups *
                                 shape.taps * packing.row_tiles * packing.tile_rows;
  const int64_t weight_blocks =
      packing.first_position > 0 ? 0 : ceil_div(weight_threads, kPackThreads);
  const int64_t input_blocks =
      ceil_div(packing.positions, kPackThreads) * count_parts(packing) * shape.groups;
  launch(pack_operands<T>, call, {weight_blocks + input_blocks, kPackThreads}, shape, packing,
         ConvolutionBuffers<T>(call), weight_blocks);
}

}  // namespace trt_plugins::flat
