// Neighbouring pixels look at nearly the same window. A warp takes 16 pixels of one level, gives
// each lane a few positions of the box around their windows, and multiplies all by all, straight
// from the row-major level. The products at integer positions go into a table, which is blended
// once. Pixels far from the others are handled in further rounds.
#include "ops/common/vector.cuh"
#include "ops/corr_lookup/corr_lookup.h"

namespace trt_plugins::corr_lookup {
namespace {

constexpr int kPixels = 16, kMostLevelWarps = 4, kMostTiles = 4;
// Positions per lane and pass, and channels whose loads are in flight together.
constexpr int kMostSlots = 4, kAhead = 4;
// How far a window may lie from that of a round's first pixel.
constexpr int kReach = 7;

struct Tiling {
  int tile_width, tiles, level_warps, across, down;
  // A pixel's table holds one more row and column than its window.
  int table_rows, table_columns, table_size, channels;

  Tiling(const Geometry& shape, int tiles_per_block)
      : tile_width(shape.along_x ? kPixels : 4),
        tiles(tiles_per_block),
        level_warps(std::min(shape.levels, kMostLevelWarps)),
        across(ceil_div(shape.width, tile_width * tiles)),
        down(ceil_div(shape.height, kPixels / tile_width)),
        table_rows(shape.along_x ? 1 : shape.span_y() + 1),
        table_columns(shape.span_x() + 1),
        table_size(table_rows * table_columns | 1),
        channels(round_up(shape.channels, kAhead)) {}

  size_t shared_bytes() const {
    return sizeof(float) * kPixels * tiles * (channels + size_t(level_warps) * table_size);
  }
};

struct Box {
  int top, left, rows, columns;
};

template <class T>
struct Round {
  const Tiling& tiling;
  const float* fmap1;
  const T* level;
  int channels, level_width, level_plane;
  float* table;
  Target target;
  unsigned members;
  Box box;

  template <int kSlots>
  __device__ void pass(int first) const {
    int rows[kSlots], columns[kSlots], offsets[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      // Spare lanes repeat the last position's loads, and are kept out of the table below.
      const int position = first + slot * kWarp + threadIdx.x, last = box.rows * box.columns - 1;
      int row = min(position, last);
      columns[slot] = box.left + take(row, box.columns);
      offsets[slot] = (box.top + row) * level_width + columns[slot];
      rows[slot] = position <= last ? box.top + row : kMaxTunedOffset;
    }
    T next[kAhead][kSlots];
    const auto fetch = [&](int channel) {
#pragma unroll
      for (int c = 0; c < kAhead; ++c)
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot)
          next[c][slot] = channel + c < channels
                              ? __ldg(level + ((channel + c) * level_plane + offsets[slot]))
                              : T(0.0f);
    };
    float sums[kPixels][kSlots] = {};
    fetch(0);
#pragma unroll 1
    for (int channel = 0; channel < channels; channel += kAhead) {
      float values[kAhead][kSlots];
#pragma unroll
      for (int at = 0; at < kAhead * kSlots; ++at)
        values[at / kSlots][at % kSlots] = float(next[at / kSlots][at % kSlots]);
      fetch(channel + kAhead);
#pragma unroll
      for (int c = 0; c < kAhead; ++c)
#pragma unroll
        for (int quad = 0; quad < kPixels; quad += 4) {
          float features[4];
          load_aligned<4>(fmap1 + (channel + c) * kPixels + quad, features);
#pragma unroll
          for (int at = 0; at < 4 * kSlots; ++at)
            sums[quad + at / kSlots][at % kSlots] += features[at / kSlots] * values[c][at % kSlots];
        }
    }
#pragma unroll
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      if (!(members >> pixel & 1)) continue;
      const int top = __shfl_sync(kWholeWarp, target.top, pixel);
      const int left = __shfl_sync(kWholeWarp, target.left, pixel);
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const int row = rows[slot] - top, column = columns[slot] - left;
        if (within(row, tiling.table_rows) && within(column, tiling.table_columns))
          table[pixel * tiling.table_size + row * tiling.table_columns + column] =
              sums[pixel][slot];
      }
    }
  }

  __device__ void run() const {
    for (int first = 0, slots = ceil_div(box.rows * box.columns, kWarp); slots > 0;) {
      const int taken = ceil_div(slots, ceil_div(slots, kMostSlots));
      if (taken <= 2)
        pass<2>(first);
      else if (taken == 3)
        pass<3>(first);
      else
        pass<4>(first);
      first += taken * kWarp;
      slots -= taken;
    }
  }
};

// Both half-warps hold the same 16 pixels.
__device__ int least_of(int value) {
#pragma unroll
  for (int distance = kPixels / 2; distance; distance /= 2)
    value = min(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

template <class T>
__global__ void __launch_bounds__(kWarp * kMostLevelWarps * kMostTiles, 1)
    look_up(const __grid_constant__ Geometry shape, const __grid_constant__ Tiling tiling,
            const __grid_constant__ Buffers<T> buffers, T* __restrict__ output) {
  // Consecutive warps go to different schedulers, so each scheduler gets one of every level.
  const int tile = threadIdx.y, pixel = threadIdx.x % kPixels, half = threadIdx.x / kPixels;
  int block = blockIdx.x, row = pixel;
  const int x = (take(block, tiling.across) * tiling.tiles + tile) * tiling.tile_width +
                take(row, tiling.tile_width);
  const int y = take(block, tiling.down) * (kPixels / tiling.tile_width) + row;
  const int64_t sample = block;
  const int plane = shape.plane(), place = y * shape.width + x;
  const bool exists = x < shape.width && y < shape.height;

  float* fmap1 = dynamic_shared<float>() + tile * tiling.channels * kPixels;
  float* table = dynamic_shared<float>() +
                 kPixels * (tiling.tiles * tiling.channels +
                            (tile * tiling.level_warps + threadIdx.z) * tiling.table_size);
  const T* source = buffers.fmap1 + sample * shape.channels * plane + place;
#pragma unroll 16
  for (int c = 2 * threadIdx.z + half; c < tiling.channels; c += 2 * tiling.level_warps)
    fmap1[c * kPixels + pixel] =
        exists && c < shape.channels ? float(__ldg(source + c * plane)) : 0;
  __syncthreads();

  for (int level = threadIdx.z; level < shape.levels; level += tiling.level_warps) {
    for (int at = threadIdx.x; at < kPixels * tiling.table_size; at += kWarp) table[at] = 0;
    __syncwarp();
    const int height = shape.level_heights[level], width = shape.level_widths[level];
    const Target target = exists ? shape.target(sample, level, place) : Target{};
    const int bottom = target.top + tiling.table_rows, right = target.left + tiling.table_columns;
    bool waiting =
        target.usable && bottom > 0 && right > 0 && target.top < height && target.left < width;
    while (const unsigned rest = __ballot_sync(kWholeWarp, waiting)) {
      const int anchor = __ffs(rest) - 1;
      const int dy = target.top - __shfl_sync(kWholeWarp, target.top, anchor);
      const int dx = target.left - __shfl_sync(kWholeWarp, target.left, anchor);
      const bool joins =
          waiting && abs(dy) <= kReach && abs(dx) <= (shape.along_x ? 2 * kWarp : kReach);
      Box box{max(least_of(joins ? target.top : INT32_MAX), 0),
              max(least_of(joins ? target.left : INT32_MAX), 0)};
      box.rows = min(-least_of(joins ? -bottom : 0), height) - box.top;
      box.columns = min(-least_of(joins ? -right : 0), width) - box.left;
      Round<T>{tiling,
               fmap1,
               buffers.pyramid[level] + sample * shape.channels * height * width,
               shape.channels,
               width,
               height * width,
               table,
               target,
               __ballot_sync(kWholeWarp, joins),
               box}
          .run();
      waiting &= !joins;
    }
    __syncwarp();

    const float norm = rsqrtf(shape.channels), up = (1 - target.down) * norm,
                down = target.down * norm;
    T* to =
        output + (sample * shape.levels + level) * shape.span_x() * shape.span_y() * plane + place;
    for (int i = half; exists && i < shape.span_x(); i += 2) {
      const float* cell = table + pixel * tiling.table_size + i;
      const auto blend = [&] { return cell[0] * (1 - target.right) + cell[1] * target.right; };
      float above = blend();
      for (int j = 0; j < shape.span_y(); ++j) {
        cell += tiling.table_columns;
        const float below = shape.along_x ? 0 : blend();
        to[int64_t{i * shape.span_y() + j} * plane] = T(above * up + below * down);
        above = below;
      }
    }
    __syncwarp();
  }
}

bool applies(const Call& call) {
  const Geometry shape(call);
  const auto is_small = [](const Tensor& input) { return input.count(1) < kMaxTunedOffset / 8; };
  return std::ranges::all_of(call.inputs, is_small) &&
         Tiling(shape, 1).shared_bytes() <= device_limits().shared_bytes;
}

void run(const Call& call) {
  const Geometry shape(call);
  // Tiles of one block share their windows through the L1 cache.
  Tiling tiling(shape, kMostTiles);
  const auto blocks = [&] { return int64_t{tiling.across} * tiling.down * shape.batch; };
  const DeviceLimits& limits = device_limits();
  while (tiling.tiles > 1 &&
         (tiling.shared_bytes() > limits.shared_bytes || 2 * blocks() <= limits.multiprocessors))
    tiling = Tiling(shape, tiling.tiles / 2);
  with_feature_type(call, [&]<class T>(T) {
    launch(look_up<T>, call,
           {blocks(), dim3(kWarp, tiling.tiles, tiling.level_warps), tiling.shared_bytes()}, shape,
           tiling, Buffers<T>(call, shape.levels), call.outputs[0].as<T>());
  });
}

}  // namespace

const Kernel kCudaTiled{"tiled", run, applies};

}  // namespace trt_plugins::corr_lookup
