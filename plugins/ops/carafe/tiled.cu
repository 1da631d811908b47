// Row-major CARAFE on CUDA cores. A pixel's masks serve every channel. So a thread keeps the masks
// of a few neighbouring outputs in registers and loops over the channels, while its block streams a
// tile of features through shared memory.
//
// This kernel takes window sizes of 3 and 5 up to scale 4, and of 7 up to scale 2, unless runs.cu
// or mma.cu does.
#include "ops/carafe/carafe.h"
#include "ops/carafe/softmax.cuh"
#include "ops/common/pipeline.cuh"

namespace trt_plugins::carafe {
namespace {

constexpr int kThreads = 128, kBlocksPerMultiprocessor = 3;
// Loading the masks takes about as long as this many steps.
constexpr int kSetupSteps = 2;
constexpr int kLeastTileSide = 2;

// Floats are copied asynchronously. Half types wait in registers, and are staged as floats.
template <class T>
constexpr int kBuffers = std::is_same_v<T, float> ? 3 : 2;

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
};

// Rows lie one round of banks further apart than their threads, so a warp's reads never collide.
HOST_DEVICE int pitch_of(int tile_width) { return tile_width + kWarp; }

template <int kScale, class T, int kTaps, int kColumns>
__device__ void load_weights(Geometry shape, const T* masks, int64_t sample_group, int y, int x,
                             float (&weights)[kTaps][kColumns]) {
  shape.scale = kScale;
  const int step = shape.output_plane(), valid = shape.width * kScale - x;
  const T* first = masks + shape.mask_offset(sample_group, y, x);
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

template <int kKernel, int kScale, int kColumns>
__device__ __forceinline__ void add_window(const float* corner, int pitch,
                                           const float (&weights)[kKernel * kKernel][kColumns],
                                           float* sums) {
  constexpr int kRun = kColumns / kScale, kSpan = round_up(kRun + kKernel - 1, kRun);
#pragma unroll
  for (int i = 0; i < kKernel; ++i) {
    float values[kSpan];
#pragma unroll
    for (int at = 0; at < kSpan; at += kRun)
      load_aligned<kRun>(corner + i * pitch + at, values + at);
#pragma unroll
    for (int j = 0; j < kKernel; ++j)
#pragma unroll
      for (int at = 0; at < kColumns; ++at)
        sums[at] += weights[i * kKernel + j][at] * values[at / kScale + j];
  }
}

// Of the first `channels` and `valid` columns. Those of the next step are fetched meanwhile.
template <class T, int kStep, int kColumns>
__device__ __forceinline__ void add_residual(const T* from, int plane, int channels, int valid,
                                             float (&sums)[kStep][kColumns]) {
  float addends[kStep][kColumns];
#pragma unroll
  for (int c = 0; c < kStep; ++c, from += plane) {
    if (c + kStep < channels) prefetch(advanced(from, kStep, plane));
    load_run<kColumns>(from, c < channels ? valid : 0, addends[c]);
  }
#pragma unroll
  for (int c = 0; c < kStep; ++c)
#pragma unroll
    for (int at = 0; at < kColumns; ++at) sums[c][at] += addends[c][at];
}

// Some channels of one tile.
struct Piece {
  int64_t sample_group;
  int top, left, first_channel, channels;
};

template <class T, int kKernel, int kScale, bool kMayAdd>
__device__ __forceinline__ void reassemble_piece(const Plain<T>& shape, const Tile& tile,
                                                 const Piece& piece) {
  using L = Layout<kKernel, kScale>;
  auto* staged = dynamic_shared<float[L::kStep][L::kPlane]>();
  const int tile_width = tile.runs * L::kRun, pitch = pitch_of(tile_width);
  const int plane = shape.plane(), output_plane = shape.output.pixels;
  const int64_t first_plane = piece.sample_group * shape.channels + piece.first_channel;

  // Each thread fetches the same positions of every channel. A target of -1 is none.
  const T* sources[L::kFetches];
  int targets[L::kFetches], available[L::kFetches];
#pragma unroll
  for (int at = 0; at < L::kFetches; ++at) {
    int row = threadIdx.x + at * kThreads;
    const int column = take(row, tile_width + kKernel - 1);
    const int y = piece.top + row - kKernel / 2, x = piece.left + column - kKernel / 2;
    targets[at] = row < tile.rows + kKernel - 1 ? row * pitch + column : -1;
    const bool inside = targets[at] >= 0 && within(y, shape.height) && within(x, shape.width);
    sources[at] = shape.features.data + first_plane * plane + (inside ? y * shape.width + x : 0);
    available[at] = inside ? piece.channels : 0;
  }
  T fetched[L::kFetches][L::kStep];
  const auto fetch = [&](int, int buffer) {
#pragma unroll
    for (int at = 0; at < L::kFetches; ++at) {
      if constexpr (!std::is_same_v<T, float>) {
#pragma unroll
        for (int c = 0; c < L::kStep; ++c)
          fetched[at][c] = c < available[at] ? __ldg(advanced(sources[at], c, plane)) : T(0.0f);
      } else if (targets[at] >= 0) {
        copy_async<4, L::kStep>(&staged[buffer][0][targets[at]], sources[at], available[at],
                                L::kPlane, plane);
      }
      sources[at] = advanced(sources[at], L::kStep, plane);
      available[at] -= L::kStep;
    }
  };
  const auto publish = [&](int buffer) {
#pragma unroll
    for (int at = 0; at < L::kFetches; ++at)
#pragma unroll
      for (int c = 0; c < L::kStep; ++c)
        if (!std::is_same_v<T, float> && targets[at] >= 0)
          staged[buffer][c][targets[at]] = float(fetched[at][c]);
  };

  // Adjacent lanes take the output rows of one feature row, and so share their reads.
  int row = threadIdx.x / kScale;
  const int column = take(row, tile.runs) * L::kRun;
  const int y = (piece.top + row) * kScale + threadIdx.x % kScale,
            x = (piece.left + column) * kScale;
  const int valid = shape.output_width - x;
  const bool active = row < tile.rows && y < shape.output_height && valid > 0;
  float weights[kKernel * kKernel][L::kColumns];
  load_weights<kScale>(shape, shape.masks.data, piece.sample_group, active ? y : 0, active ? x : 0,
                       weights);
  T* output = shape.output.data + first_plane * output_plane + y * shape.output_width + x;
  const bool adds = kMayAdd && shape.residual;
  const bool whole = !adds && L::kColumns != 3 && valid >= L::kColumns &&
                     is_aligned<L::kColumns>(output) && output_plane % L::kColumns == 0;

  int remaining = active ? piece.channels : 0;
  run_pipeline<kBuffers<T>>(ceil_div(piece.channels, L::kStep), fetch, publish, [&](int buffer) {
    if (remaining <= 0) return;
    float sums[L::kStep][L::kColumns] = {};
#pragma unroll
    for (int c = 0; c < L::kStep; ++c)
      add_window<kKernel, kScale>(&staged[buffer][c][row * pitch + column], pitch, weights,
                                  sums[c]);
    if (whole && remaining >= L::kStep) {
#pragma unroll
      for (int c = 0; c < L::kStep; ++c, output += output_plane)
        store_aligned<L::kColumns>(output, sums[c]);
    } else {
      if (adds)
        add_residual(shape.residual + (output - shape.output.data), output_plane, remaining, valid,
                     sums);
#pragma unroll
      for (int c = 0; c < L::kStep; ++c, output += output_plane)
        store_run<L::kColumns>(output, c < remaining ? valid : 0, sums[c]);
    }
    remaining -= L::kStep;
  });
}

// Each tile has `span` entries in one list of steps, and each block takes `share` of that list.
template <class T, int kKernel, int kScale, bool kMayAdd>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    reassemble(const __grid_constant__ Plain<T> shape, const __grid_constant__ Tile tile, int span,
               int share) {
  using L = Layout<kKernel, kScale>;
  int number = blockIdx.x * share;
  int first = take(number, span) * L::kStep;
#pragma unroll 1
  for (int rest = share * L::kStep; rest > 0; ++number, first = 0) {
    int sample_group = number;
    const int left = take(sample_group, tile.across) * tile.runs * L::kRun,
              top = take(sample_group, tile.down) * tile.rows;
    if (sample_group >= shape.batch * shape.groups) return;
    const int channels = min(rest, shape.channels - first);
    reassemble_piece<T, kKernel, kScale, kMayAdd>(shape, tile,
                                                  {sample_group, top, left, first, channels});
    rest -= span * L::kStep - first;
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
  return best;
}

constexpr bool is_tuned(int kernel, int scale) {
  return kernel >= 3 && kernel <= 7 && scale <= (kernel == 7 ? 2 : 4);
}

bool applies(const Call& call) {
  const Geometry shape(call);
  return is_tuned(shape.kernel, shape.scale) &&
         int64_t{shape.batch} * shape.groups * shape.channels *
                 ceil_div(shape.width, kLeastTileSide) * ceil_div(shape.height, kLeastTileSide) <
             kMaxTunedOffset &&
         shape.output_plane() * shape.kernel * shape.kernel < kMaxTunedOffset;
}

template <class T, int kKernel, int kScale>
void run_with(const Call& call) {
  using L = Layout<kKernel, kScale>;
  const Plain<T> shape(call);
  const Tile tile = choose_tile<kKernel, kScale>(shape);
  const int tiles = tile.across * tile.down * shape.batch * shape.groups,
            steps = ceil_div(shape.channels, L::kStep);
  // Tiles that lie side by side must write a channel at about the same time, or the rows reach
  // memory in pieces. So they are all cut at the same channels.
  const bool is_one_tile_wide = tile.across == 1;
  const int share =
      is_one_tile_wide
          ? ceil_div(tiles * steps, kBlocksPerMultiprocessor * device_limits().multiprocessors)
          : items_per_block(steps, 1, tiles, kBlocksPerMultiprocessor, kSetupSteps);
  const int span = is_one_tile_wide ? steps : round_up(steps, share);
  // Code for a residual costs a few percent even when there is none, so the usual case is also
  // compiled without it.
  constexpr bool kIsUsual = std::is_same_v<T, float> && kScale == 2 && kKernel <= 5;
  launch(
      shape.residual ? reassemble<T, kKernel, kScale, true>
                     : reassemble<T, kKernel, kScale, !kIsUsual>,
      call,
      {ceil_div(tiles * span, share), kThreads, kBuffers<T> * sizeof(float[L::kStep][L::kPlane])},
      shape, tile, span, share);
}

void run(const Call& call) {
  const Geometry shape(call);
  with_feature_type(call, [&]<class T>(T) {
    with_constant<3, 5, 7>(shape.kernel, [&]<int kKernel>(Constant<kKernel>) {
      with_constant<1, 2, 3, 4>(shape.scale, [&]<int kScale>(Constant<kScale>) {
        if constexpr (is_tuned(kKernel, kScale)) run_with<T, kKernel, kScale>(call);
      });
    });
  });
}

}  // namespace

const Kernel kCudaTiled{"tiled", run, applies};

}  // namespace trt_plugins::carafe
