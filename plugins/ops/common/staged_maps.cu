#include "ops/common/staged_maps.cuh"

namespace trt_plugins {
namespace {

constexpr int kThreads = 256;
// A block of the copy takes this many vectors of channels, and as many runs of pixels as fill it.
constexpr int kCopyVectors = 8, kCopyRuns = kThreads / kCopyVectors;

// One launch copies all the maps.
struct Copies {
  struct {
    const void* from;
    void* to;
    int pixels, pixel_blocks;
    int64_t first_block;
  } maps[kMaxInputs];
  int count, channels, pitch, channel_blocks;
};

// A thread transposes a square of kSide channels by kSide pixels in its registers.
template <class T>
__global__ void __launch_bounds__(kThreads) copy_to_channels_last(const Copies copies) {
  constexpr int kSide = kPerVector<T>;
  int number = 0;
  while (number + 1 < copies.count && blockIdx.x >= copies.maps[number + 1].first_block) ++number;
  const auto map = copies.maps[number];
  unsigned sample = blockIdx.x - map.first_block;
  const int channel = (take(sample, copies.channel_blocks) * kCopyVectors + threadIdx.x) * kSide;
  const int pixel = (take(sample, map.pixel_blocks) * kCopyRuns + threadIdx.y) * kSide;
  if (channel >= copies.pitch || pixel >= map.pixels) return;

  const T* from = static_cast<const T*>(map.from) +
                  (int64_t{sample} * copies.channels + channel) * map.pixels + pixel;
  T* to = static_cast<T*>(map.to) + (int64_t{sample} * map.pixels + pixel) * copies.pitch + channel;
  struct alignas(16) Vector {
    T at[kSide];
  };
  Vector runs[kSide];
  if (map.pixels % kSide == 0 && is_aligned<kSide>(from) && channel + kSide <= copies.channels) {
#pragma unroll
    for (int c = 0; c < kSide; ++c)
      runs[c] = bits_as<Vector>(__ldcs(reinterpret_cast<const uint4*>(from + c * map.pixels)));
  } else {
#pragma unroll
    for (int c = 0; c < kSide; ++c)
#pragma unroll
      for (int p = 0; p < kSide; ++p) {
        const bool exists = channel + c < copies.channels && pixel + p < map.pixels;
        runs[c].at[p] = exists ? from[c * map.pixels + p] : T(0.0f);
      }
  }
#pragma unroll
  for (int p = 0; p < kSide; ++p) {
    Vector transposed;
#pragma unroll
    for (int c = 0; c < kSide; ++c) transposed.at[c] = runs[c].at[p];
    if (pixel + p < map.pixels)
      *reinterpret_cast<uint4*>(to + p * copies.pitch) = bits_as<uint4>(transposed);
  }
}

size_t copy_bytes(const Tensor& map) {
  return map[0] * map.count(2) * staged_pitch(map) * size_of(map.type);
}

}  // namespace

size_t bytes_of_staged(std::span<const Tensor> maps) {
  size_t bytes = 0;
  for (const Tensor& map : maps) bytes += copy_bytes(map);
  return bytes;
}

std::vector<Tensor> stage_channels_last(const Call& call, std::span<const Tensor> maps) {
  const int per_vector = 16 / size_of(call.type()), pitch = staged_pitch(maps[0]);
  Copies copies{{}, 0, int(maps[0][1]), pitch, ceil_div(pitch, kCopyVectors * per_vector)};
  std::vector<Tensor> staged(maps.begin(), maps.end());
  char* memory = static_cast<char*>(call.launch.workspace);
  int64_t blocks = 0;
  for (Tensor& map : staged) {
    const int pixels = map.count(2), pixel_blocks = ceil_div(pixels, kCopyRuns * per_vector);
    copies.maps[copies.count++] = {map.data, memory, pixels, pixel_blocks, blocks};
    blocks += map[0] * pixel_blocks * copies.channel_blocks;
    map.data = memory;
    map.layout = Layout::ChannelsLast;
    map.channel_multiple = per_vector;
    memory += copy_bytes(map);
  }
  with_feature_type(call, [&]<class T>(T) {
    launch(copy_to_channels_last<T>, call, {blocks, dim3(kCopyVectors, kCopyRuns)}, copies);
  });
  return staged;
}

}  // namespace trt_plugins
