// The tuned kernels read fmap1 and the levels channels-last, in aligned chunks. Maps that are not
// so already are copied into one array, [sample][position of any map][channel], filled up with
// zeros.
#pragma once

#include "ops/common/vector.cuh"
#include "ops/corr_lookup/corr_lookup.h"

namespace trt_plugins::corr_lookup {

// fmap1, then the levels.
constexpr int kMaxMaps = 1 + kMaxLevels;

struct PixelMaps {
  const char* starts[kMaxMaps];
  int64_t sample_bytes[kMaxMaps];
  // A multiple of 16.
  unsigned pixel_bytes;

  __device__ const char* of(int map, int64_t sample) const {
    return starts[map] + sample * sample_bytes[map];
  }
};

inline const Tensor& map_input(const Call& call, int map) {
  return call.inputs[map == 0 ? 0 : kFirstLevel + map - 1];
}
inline int map_count(const Call& call) { return call.inputs.size() - 1; }
inline int64_t pixel_bytes(const Call& call) {
  return round_up(call.inputs[0][1] * size_of(call.type()), 16);
}

// Of all maps, for one sample.
inline double copy_bytes(const Call& call) {
  double positions = 0;
  for (int map = 0; map < map_count(call); ++map) positions += map_input(call, map).count(2);
  return positions * pixel_bytes(call);
}

inline bool needs_copy(const Call& call) {
  for (int map = 0; map < map_count(call); ++map)
    if (!map_input(call, map).aligned(16)) return true;
  const Tensor& fmap1 = call.inputs[0];
  return !fmap1.is_channels_last() || fmap1[1] * size_of(call.type()) % 16 != 0 ||
         fmap1.pitch() != fmap1[1];
}

// The copy moves channels in fours.
constexpr int kChunk = 4, kCopyWarps = 8;

template <class T>
using Chunk = Word<kChunk * sizeof(T)>;

template <class T>
struct Copy {
  const T* sources[kMaxMaps];
  // Where each map starts among a sample's positions, and where the last one ends.
  int firsts[kMaxMaps + 1];
  Strides of_fmap1;
  int positions, chunks;
  Chunk<T>* target;

  // The first of a chunk's channels, and how far apart they lie.
  __device__ __forceinline__ const T* locate(int sample, int position, int chunk, int& step) const {
    int map = 0;
    while (position >= firsts[map + 1]) ++map;
    const Strides strides = of_fmap1.with_pixels(firsts[map + 1] - firsts[map]);
    step = strides.channel_step;
    return sources[map] + strides.offset(sample, chunk * kChunk, position - firsts[map]);
  }
};

// From row-major maps. A block takes 32 chunks of 32 positions.
template <class T>
__global__ void __launch_bounds__(kCopyWarps* kWarp)
    transpose(const __grid_constant__ Copy<T> copy) {
  constexpr int kShare = kWarp / kCopyWarps;
  __shared__ Chunk<T> tile[kWarp][kWarp + 1];
  let_next_kernel_start();
  int sample = blockIdx.x, step;
  const int first_chunk = take(sample, ceil_div(copy.chunks, kWarp)) * kWarp;
  const int first = take(sample, ceil_div(copy.positions, kWarp)) * kWarp;
  const int lane = threadIdx.x, own = threadIdx.y * kShare;
  const int channels = copy.of_fmap1.channels - (first_chunk + own) * kChunk;
  const T* from =
      copy.locate(sample, min(first + lane, copy.positions - 1), first_chunk + own, step);
  T values[kShare][kChunk];
#pragma unroll
  for (int c = 0; c < kShare * kChunk; ++c)
    values[c / kChunk][c % kChunk] = c < channels ? __ldcs(advanced(from, c, step)) : T(0.0f);
#pragma unroll
  for (int at = 0; at < kShare; ++at) tile[lane][own + at] = bits_as<Chunk<T>>(values[at]);
  __syncthreads();
  Chunk<T>* target = copy.target + (int64_t{sample} * copy.positions + first + own) * copy.chunks +
                     first_chunk + lane;
#pragma unroll
  for (int at = 0; at < kShare; ++at)
    if (first + own + at < copy.positions && first_chunk + lane < copy.chunks)
      target[at * copy.chunks] = tile[own + at][lane];
}

// From channels-last maps. A warp takes a position.
template <class T>
__global__ void __launch_bounds__(kCopyWarps* kWarp) pad(const __grid_constant__ Copy<T> copy) {
  let_next_kernel_start();
  int sample = blockIdx.x, step;
  const int position =
      take(sample, ceil_div(copy.positions, kCopyWarps)) * kCopyWarps + threadIdx.y;
  if (position >= copy.positions) return;
  const T* from = copy.locate(sample, position, 0, step);
  T* to = reinterpret_cast<T*>(copy.target +
                               (int64_t{sample} * copy.positions + position) * copy.chunks);
#pragma unroll 4
  for (int c = threadIdx.x; c < copy.chunks * kChunk; c += kWarp)
    to[c] = c < copy.of_fmap1.channels ? __ldg(from + c) : T(0.0f);
}

template <class T>
PixelMaps prepare_maps(const Call& call) {
  PixelMaps maps{.pixel_bytes = unsigned(pixel_bytes(call))};
  const bool copies = needs_copy(call);
  Copy<T> copy{.of_fmap1 = Strides(call.inputs[0]),
               .chunks = int(maps.pixel_bytes / sizeof(Chunk<T>)),
               .target = static_cast<Chunk<T>*>(call.launch.workspace)};
  for (int map = 0; map < map_count(call); ++map) {
    const Tensor& source = map_input(call, map);
    copy.sources[map] = source.as<T>();
    copy.positions = copy.firsts[map + 1] = copy.firsts[map] + source.count(2);
    maps.starts[map] = copies
                           ? reinterpret_cast<char*>(copy.target + copy.firsts[map] * copy.chunks)
                           : source.as<char>();
    maps.sample_bytes[map] = copies ? copy_bytes(call) : source.count(2) * maps.pixel_bytes;
  }
  if (!copies) return maps;
  const int64_t batch = call.inputs[0][0];
  if (call.layout() == Layout::ChannelsLast)
    launch(pad<T>, call, {batch * ceil_div(copy.positions, kCopyWarps), {kWarp, kCopyWarps}}, copy);
  else
    launch(transpose<T>, call,
           {batch * ceil_div(copy.chunks, kWarp) * ceil_div(copy.positions, kWarp),
            {kWarp, kCopyWarps}},
           copy);
  return maps;
}

}  // namespace trt_plugins::corr_lookup
