// A block pools a tile of one box's bins from channels-last maps, and a thread takes a vector of
// channels. Row-major maps are first copied to that layout, and their results are transposed back
// in shared memory. can_stage() says when that copy is made.
#include "ops/common/staged_maps.cuh"
#include "ops/roi_pyramid/roi_pyramid.h"

namespace trt_plugins::roi_pyramid {
namespace {

constexpr int kThreads = 256, kMostBins = 64, kVectorBytes = 16;

// A block takes `bins` bins, and blockDim.x of a pixel's `vectors`.
struct Tiling {
  int vectors, channel_blocks, tiles, bins;
  Divisor bins_x;
};

// The cells that one bin reads along one axis. Samples that read the same cell count together, so
// the n by n samples of a large bin cost about n * n reads, and not four times as many.
struct alignas(16) Taps {
  static constexpr int kMost = 12, kMostLists = 32;
  int offsets[kMost];
  float weights[kMost];
  // More than kMost if they do not fit.
  int count;

  __device__ void list(const Axis& axis, int bin, int step, float factor) {
    int listed = 0;
    const auto add = [&](int cell, float weight) {
      // Cells come in order, but a sample's first may be either of the last sample's two.
      for (int at = max(listed - 2, 0); at < min(listed, kMost); ++at)
        if (offsets[at] == cell * step) return void(weights[at] += weight * factor);
      if (listed < kMost) {
        offsets[listed] = cell * step;
        weights[listed] = weight * factor;
      }
      ++listed;
    };
    if (axis.samples > kMost) listed = kMost + 1;
    for (int number = 0; number < axis.samples && listed <= kMost; ++number)
      if (const Neighbours sample = axis.sample(bin, number, axis.samples); sample.is_inside) {
        add(sample.low, 1 - sample.high_weight);
        add(sample.high, sample.high_weight);
      }
    count = listed;
  }
};

// Refuses a bin with too many taps. Also one that is not finite: a sample's weight of 0 would have
// turned an infinity into NaN.
template <int kCount, class T>
__device__ __forceinline__ bool average(const T* x, const Taps& rows, const Taps& columns,
                                        float* results) {
  // Loads in flight. More rows cost more in registers than they gain.
  constexpr int kRows = 2, kColumns = 4;
  using Loaded = Word<kCount * sizeof(T)>;
  const int height = rows.count, width = columns.count;
  if (max(height, width) > Taps::kMost) return false;
#pragma unroll 1
  for (int left = 0; left < width; left += kColumns) {
    const auto offsets =
        bits_as<std::array<int, kColumns>>(*reinterpret_cast<const uint4*>(columns.offsets + left));
    float weights[kColumns];
    load_aligned<kColumns>(columns.weights + left, weights);
#pragma unroll 1
    for (int top = 0; top < height; top += kRows) {
      Loaded loaded[kRows][kColumns];
#pragma unroll
      for (int i = 0; i < kRows; ++i)
#pragma unroll
        for (int j = 0; j < kColumns; ++j)
          if (top + i < height && left + j < width)
            loaded[i][j] = __ldg(reinterpret_cast<const Loaded*>(
                advanced(x, 1, rows.offsets[top + i] + offsets[j])));
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (top + i >= height) break;
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          if (left + j >= width) break;
          const float weight = rows.weights[top + i] * weights[j];
          float values[kCount];
          unpack<kCount, T>(loaded[i][j], values);
          for (int c = 0; c < kCount; ++c) results[c] += weight * values[c];
        }
      }
    }
  }
  float total = 0;
  for (int c = 0; c < kCount; ++c) total += results[c];
  return isfinite(total);
}

template <class T, int kCount, bool kGivesRowMajor>
__global__ void __launch_bounds__(kThreads, 4)
    pool_tiles(const Geometry shape, const Tiling tiling, T* output) {
  unsigned box = blockIdx.x;
  const int first_bin = take(box, tiling.tiles) * tiling.bins;
  const int first_vector = take(box, tiling.channel_blocks) * blockDim.x;
  const int bins = min(tiling.bins, shape.bins() - first_bin);
  const int first = (first_vector + threadIdx.x) * kCount, pitch = tiling.vectors * kCount;
  const Region region = shape.region(box);
  const T* x = static_cast<const T*>(region.level.data) +
               region.sample * region.level.pixels() * pitch + first;
  const auto read = [&](int pixel, float* values) {
    unpack<kCount, T>(__ldg(reinterpret_cast<const Word<kCount * sizeof(T)>*>(x + pixel * pitch)),
                      values);
  };
  __shared__ Taps taps[Taps::kMostLists];
  const bool has_taps =
      shape.mode == Mode::Average && shape.bins_y + shape.bins_x <= Taps::kMostLists;
  if (has_taps && region.sample >= 0) {
    for (int at = threadIdx.y * blockDim.x + threadIdx.x; at < shape.bins_y + shape.bins_x;
         at += blockDim.x * blockDim.y) {
      const bool is_row = at < shape.bins_y;
      taps[at].list(is_row ? region.y : region.x, is_row ? at : at - shape.bins_y,
                    is_row ? region.level.width * pitch : pitch, is_row ? 1 / region.divisor() : 1);
    }
    __syncthreads();
  }

  for (int bin = threadIdx.y; bin < bins && first < pitch; bin += blockDim.y) {
    int bin_y = first_bin + bin;
    const int bin_x = take(bin_y, tiling.bins_x);
    float results[kCount] = {};
    const bool is_done =
        region.sample < 0 ||
        (has_taps && average<kCount>(x, taps[bin_y], taps[shape.bins_y + bin_x], results));
    if (!is_done) shape.pool<kCount, int>(region, bin_y, bin_x, read, results);
    if constexpr (kGivesRowMajor) {
      transposed_tile::put<T>(bins, bin, pack<kCount, T>(results));
    } else {
      for (int c = 0; c < kCount; ++c) results[c] = first + c < shape.channels ? results[c] : 0;
      store_aligned<kCount>(
          output + (int64_t{box} * shape.bins() + first_bin + bin) * pitch + first, results);
    }
  }

  if constexpr (kGivesRowMajor) {
    const int first_channel = first_vector * kCount;
    transposed_tile::write(output + (int64_t{box} * shape.channels + first_channel) * bins, bins,
                           shape.channels - first_channel);
  }
}

// `shape` has channels-last levels with `pitch` channels in memory.
template <class T, int kCount, bool kGivesRowMajor>
void launch_tiles(const Call& call, const Geometry& shape, int pitch) {
  const int vectors = pitch / kCount;
  const int lanes = std::min(
      {vectors, kWarp, kGivesRowMajor ? transposed_tile::most_vectors(shape.bins()) : kWarp});
  const int tiles = kGivesRowMajor ? 1 : ceil_div(shape.bins(), kMostBins);
  const int bins = ceil_div(shape.bins(), tiles);
  const int rounds = ceil_div(bins, kThreads / lanes);
  const Tiling tiling{vectors, ceil_div(vectors, lanes), tiles, bins, shape.bins_x};
  launch(pool_tiles<T, kCount, kGivesRowMajor>, call,
         {int64_t{shape.box_count} * tiling.channel_blocks * tiles,
          dim3(lanes, ceil_div(bins, rounds)),
          kGivesRowMajor ? transposed_tile::shared_bytes(lanes, bins) : 0},
         shape, tiling, call.outputs[0].as<T>());
}

std::span<const Tensor> levels_of(const Call& call) { return call.inputs.subspan(kFirstLevel); }

bool has_32_bit_offsets(const Call& call) {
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

void run_staged(const Call& call) {
  const std::vector<Tensor> staged = stage_channels_last(call, levels_of(call));
  Geometry shape(call);
  for (int at = 0; at < shape.level_count; ++at) shape.levels[at].data = staged[at].data;
  with_feature_type(call, [&]<class T>(T) {
    launch_tiles<T, kPerVector<T>, true>(call, shape, staged[0].pitch());
  });
}

bool can_stage(const Call& call) {
  return has_32_bit_offsets(call) && is_worth_staging(call) &&
         call.outputs[0].count(2) <= transposed_tile::kMostBins &&
         bytes_of_staged(levels_of(call)) <= call.workspace_limit();
}

size_t staging_workspace(const Call& call) {
  return std::min<double>(bytes_of_staged(levels_of(call)), call.workspace_limit());
}

}  // namespace

const Kernel kCudaVectors{"vectors", run_on_vectors, has_32_bit_offsets, nullptr,
                          Layout::ChannelsLast};
const Kernel kCudaStaged{"staged", run_staged, can_stage, staging_workspace};

}  // namespace trt_plugins::roi_pyramid
