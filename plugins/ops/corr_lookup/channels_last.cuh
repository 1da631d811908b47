// Copies fmap1 and every level into one array, [sample][position of any map][channel].
#pragma once

#include "ops/common/vector.cuh"
#include "ops/corr_lookup/corr_lookup.h"

namespace trt_plugins::corr_lookup {

// Channels go in chunks, the last of which is filled with zeros.
constexpr int kChunk = 4;

template <class T>
using Chunk = Word<kChunk * sizeof(T)>;

struct ChannelsLast {
  int chunks, positions;
  // fmap1 comes first.
  int level_starts[kMaxLevels] = {};

  explicit ChannelsLast(const Geometry& shape)
      : chunks(ceil_div(shape.channels, kChunk)), positions(shape.plane()) {
    for (int level = 0; level < shape.levels; ++level) {
      level_starts[level] = positions;
      positions += shape.level_plane(level);
    }
  }

  static double sample_bytes(const Call& call) {
    const Tensor& fmap1 = call.inputs[0];
    double positions = fmap1.count(2);
    for (const Tensor& level : call.inputs.subspan(kFirstLevel)) positions += level.count(2);
    return positions * round_up(fmap1[1], kChunk) * size_of(fmap1.type);
  }
};

constexpr int kTransposeWarps = 8;

// A block takes 32 chunks of 32 positions.
template <class T>
__global__ void __launch_bounds__(kTransposeWarps* kWarp)
    transpose(const __grid_constant__ Geometry shape, const __grid_constant__ ChannelsLast layout,
              const __grid_constant__ Buffers<T> buffers, Chunk<T>* __restrict__ target) {
  constexpr int kShare = kWarp / kTransposeWarps;
  __shared__ Chunk<T> tile[kWarp][kWarp + 1];
  let_next_kernel_start();
  int sample = blockIdx.x, level = -1;
  const int first_chunk = take(sample, ceil_div(layout.chunks, kWarp)) * kWarp;
  const int first = take(sample, ceil_div(layout.positions, kWarp)) * kWarp;
  const int lane = threadIdx.x, own = threadIdx.y * kShare;
  const int position = min(first + lane, layout.positions - 1),
            channel = (first_chunk + own) * kChunk;
  while (level + 1 < shape.levels && position >= layout.level_starts[level + 1]) ++level;
  const int plane = level < 0 ? shape.plane() : shape.level_plane(level);
  const T* from =
      (level < 0 ? buffers.fmap1 : buffers.pyramid[level] - layout.level_starts[level]) +
      (int64_t{sample} * shape.channels + channel) * plane + position;
  T values[kShare][kChunk];
#pragma unroll
  for (int c = 0; c < kShare * kChunk; ++c)
    values[c / kChunk][c % kChunk] =
        channel + c < shape.channels ? __ldcs(advanced(from, c, plane)) : T(0.0f);
#pragma unroll
  for (int at = 0; at < kShare; ++at) tile[lane][own + at] = bits_as<Chunk<T>>(values[at]);
  __syncthreads();
  target += (int64_t{sample} * layout.positions + first + own) * layout.chunks + first_chunk + lane;
#pragma unroll
  for (int at = 0; at < kShare; ++at)
    if (first + own + at < layout.positions && first_chunk + lane < layout.chunks)
      target[at * layout.chunks] = tile[own + at][lane];
}

template <class T>
const Chunk<T>* make_channels_last(const Call& call, const Geometry& shape,
                                   const ChannelsLast& layout) {
  auto* target = static_cast<Chunk<T>*>(call.launch.workspace);
  const int64_t blocks =
      int64_t{shape.batch} * ceil_div(layout.chunks, kWarp) * ceil_div(layout.positions, kWarp);
  launch(transpose<T>, call, {blocks, {kWarp, kTransposeWarps}}, shape, layout,
         Buffers<T>(call, shape.levels), target);
  return target;
}

}  // namespace trt_plugins::corr_lookup
