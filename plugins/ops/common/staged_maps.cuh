// For ops that pool boxes from row-major maps with a channels-last kernel. The maps are first
// copied to that layout, and a block's results are transposed back in shared memory.
#pragma once

#include "ops/common/vector.cuh"

namespace trt_plugins {

// The channels of a pixel, padded to whole vectors.
inline int64_t staged_pitch(const Tensor& map) {
  return round_up(map.pitch(), 16 / size_of(map.type));
}

size_t bytes_of_staged(std::span<const Tensor> maps);
// Copies maps of one batch and channel count into the workspace, in one launch.
std::vector<Tensor> stage_channels_last(const Call& call, std::span<const Tensor> maps);

// All bins of one box in some channels, in shared memory and in the output's order. threadIdx.x
// counts vectors of channels, and threadIdx.y bins.
namespace transposed_tile {

constexpr int kMostBins = 2048;

// The most vectors of channels that a tile may have.
inline int most_vectors(int bins) { return std::bit_floor<unsigned>(kMostBins / bins); }
inline size_t shared_bytes(int vectors, int bins) { return vectors * bins * sizeof(uint4); }

template <class T>
__device__ __forceinline__ void put(int bins, int bin, uint4 vector) {
  const auto values = bits_as<std::array<T, kPerVector<T>>>(vector);
#pragma unroll
  for (int c = 0; c < kPerVector<T>; ++c)
    dynamic_shared<T>()[(threadIdx.x * kPerVector<T> + c) * bins + bin] = values[c];
}

// The whole block writes up to `channels`.
template <class T>
__device__ __forceinline__ void write(T* to, int bins, int channels) {
  constexpr int kVector = kPerVector<T>;
  __syncthreads();
  const int count = min(channels, int(blockDim.x) * kVector) * bins;
  const int vectors = is_aligned<kVector>(to) ? count / kVector : 0;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  for (int at = thread; at < vectors; at += threads)
    __stcs(reinterpret_cast<uint4*>(to) + at, dynamic_shared<uint4>()[at]);
  for (int at = vectors * kVector + thread; at < count; at += threads)
    to[at] = dynamic_shared<T>()[at];
}

}  // namespace transposed_tile

}  // namespace trt_plugins
