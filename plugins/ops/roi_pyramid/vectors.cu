// A block pools a tile of one box's bins from channels-last maps, and a thread takes a vector of
// channels. Row-major maps are first copied to that layout, and their results turn in shared
// memory.
#include "ops/common/vector.cuh"
#include "ops/roi_pyramid/roi_pyramid.h"

namespace trt_plugins::roi_pyramid {
namespace {

constexpr int kThreads = 256, kMostBins = 64, kVectorBytes = 16;

// A block takes `bins` bins, and blockDim.x of a pixel's `vectors`.
struct Tiling {
  int vectors, slabs, tiles;
  Divisor bins, bins_x;
  // Between the channels of a tile in shared memory: an odd number of banks.
  int row_step;
};

// The usual 2 by 2 samples, unrolled so that their loads overlap. Refuses a bin with any outside.
template <int kCount, class Read>
__device__ bool average_of_four(const Region& region, int bin_y, int bin_x, Read read,
                                float* results) {
  const Between rows[] = {region.y.sample(bin_y, 0, 2), region.y.sample(bin_y, 1, 2)};
  const Between columns[] = {region.x.sample(bin_x, 0, 2), region.x.sample(bin_x, 1, 2)};
  if (!(rows[0].is_inside && rows[1].is_inside && columns[0].is_inside && columns[1].is_inside))
    return false;
#pragma unroll
  for (int sample = 0; sample < 4; ++sample)
    Geometry::for_each_corner(rows[sample / 2], columns[sample % 2], region.level.width,
                              [&](int pixel, float weight) {
                                float values[kCount];
                                read(pixel, values);
                                for (int c = 0; c < kCount; ++c) results[c] += weight * values[c];
                              });
  for (int c = 0; c < kCount; ++c) results[c] *= 0.25f;
  return true;
}

template <class T, int kCount, bool kGivesRowMajor>
__global__ void __launch_bounds__(kThreads, 3)
    pool_tiles(const Geometry shape, const Tiling tiling, T* output) {
  unsigned box = blockIdx.x;
  const int first_bin = take(box, tiling.tiles) * tiling.bins.value;
  const int first_vector = take(box, tiling.slabs) * blockDim.x;
  const int bins = min(tiling.bins.value, shape.bins() - first_bin);
  const int first = (first_vector + threadIdx.x) * kCount, pitch = tiling.vectors * kCount;
  const Region region = shape.region(box);
  const T* x = static_cast<const T*>(region.level.data) +
               region.sample * region.level.pixels() * pitch + first;
  const auto read = [&](int pixel, float* values) {
    unpack<kCount, T>(__ldg(reinterpret_cast<const Word<kCount * sizeof(T)>*>(x + pixel * pitch)),
                      values);
  };
  const bool has_four_samples = shape.mode == Mode::Average && shape.sampling_ratio == 2;
  T* tile = dynamic_shared<T>();

  for (int bin = threadIdx.y; bin < bins && first < pitch; bin += blockDim.y) {
    int bin_y = first_bin + bin;
    const int bin_x = take(bin_y, tiling.bins_x);
    float results[kCount] = {};
    if (region.sample >= 0 &&
        !(has_four_samples && average_of_four<kCount>(region, bin_y, bin_x, read, results)))
      shape.pool<kCount, int>(region, bin_y, bin_x, read, results);
    if constexpr (kGivesRowMajor) {
      for (int c = 0; c < kCount; ++c)
        tile[(c * blockDim.x + threadIdx.x) * tiling.row_step + bin] = T(results[c]);
    } else {
      for (int c = 0; c < kCount; ++c) results[c] = first + c < shape.channels ? results[c] : 0;
      store_aligned<kCount>(
          output + (int64_t{box} * shape.bins() + first_bin + bin) * pitch + first, results);
    }
  }

  if constexpr (kGivesRowMajor) {
    __syncthreads();
    const int first_channel = first_vector * kCount;
    const int channels = min(int(blockDim.x) * kCount, shape.channels - first_channel);
    T* corner = output + (int64_t{box} * shape.channels + first_channel) * shape.bins() + first_bin;
    for (int at = threadIdx.y * blockDim.x + threadIdx.x; at < channels * tiling.bins.value;
         at += blockDim.x * blockDim.y) {
      int channel = at;
      const int bin = take(channel, tiling.bins);
      const int row = channel % kCount * blockDim.x + channel / kCount;
      if (bin < bins)
        corner[int64_t{channel} * shape.bins() + bin] = tile[row * tiling.row_step + bin];
    }
  }
}

// `shape` has channels-last levels with `pitch` channels in memory.
template <class T, int kCount, bool kGivesRowMajor>
void launch_tiles(const Call& call, const Geometry& shape, int pitch) {
  const int vectors = pitch / kCount, lanes = std::min(vectors, kWarp);
  const int tiles = ceil_div(shape.bins(), kMostBins), bins = ceil_div(shape.bins(), tiles);
  const int rounds = ceil_div(bins, kThreads / lanes);
  constexpr int kPerBank = 4 / sizeof(T);
  const Tiling tiling{vectors,      ceil_div(vectors, lanes),
                      tiles,        bins,
                      shape.bins_x, (ceil_div(bins, kPerBank) | 1) * kPerBank};
  const size_t tile_bytes = lanes * kCount * tiling.row_step * sizeof(T);
  launch(pool_tiles<T, kCount, kGivesRowMajor>, call,
         {int64_t{shape.box_count} * tiling.slabs * tiles, dim3(lanes, ceil_div(bins, rounds)),
          kGivesRowMajor ? tile_bytes : 0},
         shape, tiling, call.outputs[0].as<T>());
}

std::span<const Tensor> levels_of(const Call& call) { return call.inputs.subspan(kFirstLevel); }

// The channels of a pixel, padded to whole vectors.
int64_t staged_pitch(const Tensor& level) {
  return round_up(level.pitch(), kVectorBytes / size_of(level.type));
}

bool has_narrow_offsets(const Call& call) {
  return std::ranges::all_of(levels_of(call), [](const Tensor& level) {
    return level.count(2) * staged_pitch(level) < kMaxTunedOffset;
  });
}

void run_on_vectors(const Call& call) {
  const auto has_vectors = [](const Tensor& map) {
    return map.aligned(kVectorBytes) && map.pitch() == staged_pitch(map);
  };
  const Tensor& y = call.outputs[0];
  with_feature_type(call, [&]<class T>(T) {
    if (has_vectors(y) && std::ranges::all_of(levels_of(call), has_vectors))
      launch_tiles<T, kPerVector<T>, false>(call, Geometry(call), y.pitch());
    else
      launch_tiles<T, 1, false>(call, Geometry(call), y.pitch());
  });
}

// A block of the copy takes this many vectors of channels, and as many runs of pixels as fill it.
constexpr int kCopyVectors = 8, kCopyRuns = kThreads / kCopyVectors;

// One launch copies all the levels.
struct Copies {
  struct {
    const void* from;
    void* to;
    int pixels, strips;
    int64_t first_block;
  } levels[kMostLevels];
  int count, channels, pitch, slabs;
};

// A thread turns a square of a vector's side in its registers.
template <class T>
__global__ void __launch_bounds__(kThreads) copy_to_channels_last(const Copies copies) {
  constexpr int kSide = kPerVector<T>;
  int number = 0;
  while (number + 1 < copies.count && blockIdx.x >= copies.levels[number + 1].first_block) ++number;
  const auto level = copies.levels[number];
  unsigned sample = blockIdx.x - level.first_block;
  const int channel = (take(sample, copies.slabs) * kCopyVectors + threadIdx.x) * kSide;
  const int pixel = (take(sample, level.strips) * kCopyRuns + threadIdx.y) * kSide;
  if (channel >= copies.pitch || pixel >= level.pixels) return;

  const T* from = static_cast<const T*>(level.from) +
                  (int64_t{sample} * copies.channels + channel) * level.pixels + pixel;
  T* to =
      static_cast<T*>(level.to) + (int64_t{sample} * level.pixels + pixel) * copies.pitch + channel;
  struct alignas(kVectorBytes) Vector {
    T at[kSide];
  };
  Vector runs[kSide];
  if (level.pixels % kSide == 0 && is_aligned<kSide>(from) && channel + kSide <= copies.channels) {
#pragma unroll
    for (int c = 0; c < kSide; ++c)
      runs[c] = bits_as<Vector>(__ldcs(reinterpret_cast<const uint4*>(from + c * level.pixels)));
  } else {
#pragma unroll
    for (int c = 0; c < kSide; ++c)
#pragma unroll
      for (int p = 0; p < kSide; ++p) {
        const bool exists = channel + c < copies.channels && pixel + p < level.pixels;
        runs[c].at[p] = exists ? from[c * level.pixels + p] : T(0.0f);
      }
  }
#pragma unroll
  for (int p = 0; p < kSide; ++p) {
    Vector turned;
#pragma unroll
    for (int c = 0; c < kSide; ++c) turned.at[c] = runs[c].at[p];
    if (pixel + p < level.pixels)
      *reinterpret_cast<uint4*>(to + p * copies.pitch) = bits_as<uint4>(turned);
  }
}

size_t copy_bytes(const Tensor& level) {
  return level[0] * level.count(2) * staged_pitch(level) * size_of(level.type);
}

size_t bytes_of_copies(const Call& call) {
  size_t bytes = 0;
  for (const Tensor& level : levels_of(call)) bytes += copy_bytes(level);
  return bytes;
}

template <class T>
void stage_and_pool(const Call& call) {
  Geometry shape(call);
  const int pitch = staged_pitch(call.inputs[kFirstLevel]);
  Copies copies{
      {}, shape.level_count, shape.channels, pitch, ceil_div(pitch, kCopyVectors * kPerVector<T>)};
  char* memory = static_cast<char*>(call.launch.workspace);
  int64_t blocks = 0;
  for (int at = 0; at < shape.level_count; ++at) {
    const Tensor& level = levels_of(call)[at];
    const int pixels = level.count(2), strips = ceil_div(pixels, kCopyRuns * kPerVector<T>);
    copies.levels[at] = {level.data, memory, pixels, strips, blocks};
    shape.levels[at].data = memory;
    memory += copy_bytes(level);
    blocks += level[0] * strips * copies.slabs;
  }
  launch(copy_to_channels_last<T>, call, {blocks, dim3(kCopyVectors, kCopyRuns)}, copies);
  launch_tiles<T, kPerVector<T>, true>(call, shape, pitch);
}

void run_staged(const Call& call) {
  with_feature_type(call, [&]<class T>(T) { stage_and_pool<T>(call); });
}

bool can_stage(const Call& call) {
  return has_narrow_offsets(call) && is_worth_staging(call) &&
         bytes_of_copies(call) <= call.workspace_limit();
}

size_t staging_workspace(const Call& call) {
  return std::min<double>(bytes_of_copies(call), call.workspace_limit());
}

}  // namespace

const Kernel kCudaVectors{"vectors", run_on_vectors, has_narrow_offsets, nullptr,
                          Layout::ChannelsLast};
const Kernel kCudaStaged{"staged", run_staged, can_stage, staging_workspace};

}  // namespace trt_plugins::roi_pyramid
