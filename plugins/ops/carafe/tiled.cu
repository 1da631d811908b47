// A pixel's masks serve every channel. So a thread keeps the masks of a few neighbouring outputs in
// registers and walks the channels, while its block streams a tile of features through shared
// memory.
#include "ops/carafe/carafe.h"
#include "ops/carafe/exponential.cuh"
#include "ops/common/vector.cuh"

namespace trt_plugins::carafe {
namespace {

constexpr int kThreads = 128, kBlocksPerMultiprocessor = 3;
// Loading the masks takes about as long as this many channels.
constexpr int kSetupCost = 8;

template <int kKernel, int kScale>
struct Layout {
  // Feature pixels per thread, as many as about 100 registers of masks allow.
  static constexpr int kRun = kScale > 2 ? 1 : (kKernel <= 5 ? 4 : 2) / kScale;
  static constexpr int kColumns = kRun * kScale;
  // Channels per step, and elements that a thread fetches per channel.
  static constexpr int kStep = kScale == 1 ? 2 : 4, kFetches = kScale == 1 ? 6 : 2;
  static constexpr int kPlane = kScale == 1 ? 1280 : 768;
};

struct Tile {
  int runs, rows;
  int across, down;
  int channels, chunks;
};

// Rows lie one round of banks further apart than their threads, so a warp's reads never collide.
HOST_DEVICE int pitch_of(int tile_width) { return tile_width + kWarp; }

template <int kTaps, int kColumns>
__device__ void softmax(float (&weights)[kTaps][kColumns]) {
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    float largest = -INFINITY, total = 0;
#pragma unroll
    for (auto& tap : weights) largest = fmaxf(largest, tap[column]);
#pragma unroll
    for (auto& tap : weights) total += tap[column] = exponential(tap[column] - largest);
    const float factor = __fdividef(1, total);
#pragma unroll
    for (auto& tap : weights) tap[column] *= factor;
  }
}

template <int kScale, class T, int kTaps, int kColumns>
__device__ void load_weights(Geometry shape, const T* masks, int64_t slab, int y, int x,
                             float (&weights)[kTaps][kColumns]) {
  shape.scale = kScale;
  const int step = shape.output_plane(), valid = shape.width * kScale - x;
  const T* first = masks + shape.mask_offset(slab, y, x);
  if (shape.from_logits) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap, first += step)
#pragma unroll
      for (int column = 0; column < kColumns; ++column)
        weights[tap][column] =
            column < valid ? float(first[column % kScale * int(shape.plane()) + column / kScale])
                           : 0;
    softmax(weights);
  } else if (kColumns != 3 && shape.width * kScale % kColumns == 0 && is_aligned<kColumns>(masks)) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap, first += step)
      if constexpr (kColumns != 3) load_aligned<kColumns>(first, weights[tap]);
  } else {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap, first += step)
#pragma unroll
      for (int column = 0; column < kColumns; ++column)
        weights[tap][column] = column < valid ? float(first[column]) : 0;
  }
}

template <class T, int kKernel, int kScale>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    reassemble(Geometry shape, Tile tile, const T* __restrict__ features,
               const T* __restrict__ masks, T* __restrict__ output) {
  using L = Layout<kKernel, kScale>;
  __shared__ __align__(16) float staged[2][L::kStep][L::kPlane];

  int block = blockIdx.x;
  const int tile_width = tile.runs * L::kRun, pitch = pitch_of(tile_width);
  const int first_channel = take(block, tile.chunks) * tile.channels;
  const int left = take(block, tile.across) * tile_width, top = take(block, tile.down) * tile.rows;
  const int64_t slab = block, first_plane = slab * shape.channels + first_channel;
  const int channels = min(tile.channels, shape.channels - first_channel);
  const int plane = shape.plane(), output_plane = plane * kScale * kScale;
  features += first_plane * plane;

  // Each thread fetches the same positions of every channel. -1 marks one that it has not.
  int sources[L::kFetches], targets[L::kFetches];
#pragma unroll
  for (int at = 0; at < L::kFetches; ++at) {
    int row = threadIdx.x + at * kThreads;
    const int column = take(row, tile_width + kKernel - 1);
    const int y = top + row - kKernel / 2, x = left + column - kKernel / 2;
    targets[at] = row < tile.rows + kKernel - 1 ? row * pitch + column : -1;
    const bool inside = targets[at] >= 0 && within(y, shape.height) && within(x, shape.width);
    sources[at] = inside ? y * shape.width + x : -1;
  }
  T fetched[L::kStep][L::kFetches] = {};
  const auto fetch = [&](int channel) {
#pragma unroll
    for (int c = 0; c < L::kStep; ++c) {
      const T* values = features + int64_t{min(channel + c, channels - 1)} * plane;
#pragma unroll
      for (int at = 0; at < L::kFetches; ++at)
        if (sources[at] >= 0) fetched[c][at] = values[sources[at]];
    }
  };
  fetch(0);

  // Adjacent lanes take the output rows of one feature row, and so share their reads.
  int row = threadIdx.x / kScale;
  const int column = take(row, tile.runs) * L::kRun;
  const int y = (top + row) * kScale + threadIdx.x % kScale, x = (left + column) * kScale;
  const int valid = shape.width * kScale - x;
  const bool active = row < tile.rows && top + row < shape.height && valid > 0;
  float weights[kKernel * kKernel][L::kColumns];
  load_weights<kScale>(shape, masks, slab, active ? y : 0, active ? x : 0, weights);
  output += first_plane * output_plane + y * shape.width * kScale + x;
  const bool whole = L::kColumns != 3 && valid >= L::kColumns && is_aligned<L::kColumns>(output) &&
                     output_plane % L::kColumns == 0;

  for (int channel = 0, buffer = 0; channel < channels; channel += L::kStep, buffer ^= 1) {
#pragma unroll
    for (int c = 0; c < L::kStep; ++c)
#pragma unroll
      for (int at = 0; at < L::kFetches; ++at)
        if (targets[at] >= 0) staged[buffer][c][targets[at]] = float(fetched[c][at]);
    __syncthreads();
    if (channel + L::kStep < channels) fetch(channel + L::kStep);
    if (!active) continue;

#pragma unroll
    for (int c = 0; c < L::kStep; ++c, output += output_plane) {
      if (channel + c >= channels) break;
      float sums[L::kColumns] = {};
#pragma unroll
      for (int i = 0; i < kKernel; ++i) {
        constexpr int kSpan = round_up(L::kRun + kKernel - 1, L::kRun);
        float values[kSpan];
#pragma unroll
        for (int at = 0; at < kSpan; at += L::kRun)
          load_aligned<L::kRun>(&staged[buffer][c][(row + i) * pitch + column + at], values + at);
#pragma unroll
        for (int j = 0; j < kKernel; ++j)
#pragma unroll
          for (int at = 0; at < L::kColumns; ++at)
            sums[at] += weights[i * kKernel + j][at] * values[at / kScale + j];
      }
      if (whole)
        store_aligned<L::kColumns>(output, sums);
      else
        store_run<L::kColumns>(output, valid, sums);
    }
  }
}

// Of the tiles that fit, the widest among those that cover the map in the fewest blocks.
template <int kKernel, int kScale>
Tile choose_tile(const Geometry& shape) {
  using L = Layout<kKernel, kScale>;
  Tile best{};
  int64_t fewest = INT64_MAX;
  for (int runs = 4; runs <= 16; ++runs) {
    const int width = runs * L::kRun;
    const int staged_rows =
        std::min(L::kPlane / pitch_of(width), L::kFetches * kThreads / (width + kKernel - 1));
    const int rows = std::min(kThreads / (runs * kScale), staged_rows - (kKernel - 1));
    const Tile tile{runs, rows, ceil_div(shape.width, width), ceil_div(shape.height, rows)};
    if (const int64_t blocks = int64_t{tile.across} * tile.down; blocks <= fewest)
      std::tie(fewest, best) = std::pair(blocks, tile);
  }
  best.channels = items_per_block(shape.channels, L::kStep, fewest * shape.batch * shape.groups,
                                  kBlocksPerMultiprocessor, kSetupCost);
  best.chunks = ceil_div(shape.channels, best.channels);
  return best;
}

constexpr bool is_tuned(int kernel, int scale) {
  return kernel >= 3 && kernel <= 7 && scale <= (kernel == 7 ? 2 : 4);
}

bool applies(const Call& call) {
  const Geometry shape(call);
  return is_tuned(shape.kernel, shape.scale) && shape.channels < kMaxTunedOffset &&
         shape.output_plane() * shape.kernel * shape.kernel < kMaxTunedOffset;
}

void run(const Call& call) {
  const Geometry shape(call);
  with_feature_type(call, [&]<class T>(T) {
    with_constant<3, 5, 7>(shape.kernel, [&]<int kKernel>(Constant<kKernel>) {
      with_constant<1, 2, 3, 4>(shape.scale, [&]<int kScale>(Constant<kScale>) {
        if constexpr (is_tuned(kKernel, kScale)) {
          const Tile tile = choose_tile<kKernel, kScale>(shape);
          const int64_t blocks =
              int64_t{tile.across} * tile.down * tile.chunks * shape.batch * shape.groups;
          launch(reassemble<T, kKernel, kScale>, call, {blocks, kThreads}, shape, tile,
                 call.inputs[0].as<T>(), call.inputs[1].as<T>(), call.outputs[0].as<T>());
        }
      });
    });
  });
}

}  // namespace

const Kernel kCudaTiled{"tiled", run, applies};

}  // namespace trt_plugins::carafe
