// The masks' gradient on tensor cores. A quad's 16 outputs meet 8 columns of features in each row
// of their window. A warp sums those products over all channels, and keeps the ones that are taps.
//
// A quad is 4 adjacent feature pixels of a row. A block takes 4 rows of 2 or 4 quads. products.cuh
// says when it applies.
#include "ops/carafe/products.cuh"

namespace trt_plugins::carafe {
namespace {

using namespace products;

// A warp takes a quad in kWarpRows of a block's kRows rows of feature pixels.
constexpr int kWarpRows = 2, kRows = 2 * kWarpRows, kBuffers = 2;

// A block has a thread for each output. Its shape makes the pieces that it reads whole cache lines.
template <class T, bool kChannelsLast>
struct Block {
  static constexpr int kQuads = kChannelsLast ? 2 : 4, kChunks = kChannelsLast ? 8 : 4;
  static constexpr int kColumns = kQuads * kQuad, kOutputWidth = kColumns * kScale;
  static constexpr int kThreads = kRows * kScale * kOutputWidth;
  // Rows of features start anywhere, so they are always staged channels-last.
  using Features = Staged<T, true, kRows + 2 * kRadius, kColumns + 2 * kRadius, kChunks>;

  union {
    struct {
      Staged<T, kChannelsLast, kRows * kScale, kOutputWidth, kChunks, kTileLines> grad;
      Features features;
    } buffers[kBuffers];
    float results[kWindow * kWindow][kThreads + 1];
  };
};

struct Tiling {
  Divisor across, down, groups, taps;
};

// Row-major features on their way to shared memory. A thread takes one word of pixels, of 16
// channels.
template <class T>
struct TransposedFeatures {
  using Features = Block<T, false>::Features;
  static constexpr int kWidth = Block<T, false>::kColumns + 2 * kRadius;
  static constexpr int kPerWord = 4 / sizeof(T), kChannels = Features::kChannels / kPerWord;
  const int pixel = threadIdx.x * kPerWord % Features::kPixels;
  const int channel = threadIdx.x * kPerWord / Features::kPixels * kChannels;
  unsigned fetched[kChannels];

  __device__ __forceinline__ void fetch(const Gradient<T>& shape, const Tile& tile, int first,
                                        int channels) {
    if (channel >= Features::kChannels) return;
    const int y = tile.top - kRadius + pixel / kWidth, x = tile.left - kRadius + pixel % kWidth;
    const int readable = within(y, shape.height) && within(x, shape.width) ? channels - channel : 0;
    const T* from = &shape.features(tile.sample, first + channel, y * shape.width + x);
    const int step = shape.features.channel_step;
    if (shape.width % kPerWord == 0 && is_aligned<kPerWord>(shape.features.data)) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c, from += step)
        fetched[c] = c < readable ? __ldg(reinterpret_cast<const unsigned*>(from)) : 0;
    } else if constexpr (kPerWord == 2) {
      const auto* halves = reinterpret_cast<const unsigned short*>(from);
#pragma unroll
      for (int c = 0; c < kChannels; ++c, halves += step)
        fetched[c] = (c < readable ? __ldg(halves) : 0u) |
                     (c < readable && x + 1 < shape.width ? __ldg(halves + 1) : 0u) << 16;
    }
  }

  // Word `at` of the channels of the thread's first or second pixel.
  __device__ __forceinline__ unsigned word_of(int which, int at) const {
    if constexpr (kPerWord == 1) return fetched[at];
    return __byte_perm(fetched[kPerWord * at], fetched[kPerWord * at + kPerWord - 1],
                       which ? 0x7632 : 0x5410);
  }

  __device__ __forceinline__ void publish(Features& staged) const {
    if (channel >= Features::kChannels) return;
#pragma unroll
    for (int which = 0; which < kPerWord; ++which)
#pragma unroll
      for (int at = 0; at < kChannels / kPerWord; at += 4) {
        T* to = staged.at(channel + at * kPerWord, pixel / kWidth, pixel % kWidth + which);
        *reinterpret_cast<uint4*>(to) = {word_of(which, at), word_of(which, at + 1),
                                         word_of(which, at + 2), word_of(which, at + 3)};
      }
  }
};

template <class T>
__device__ __noinline__ void recompute(const MasksGradient<T>& shape, Tile output, int tap) {
  shape.template compute<1>(output.sample, output.group, tap / shape.kernel, tap % shape.kernel,
                            output.top, output.left);
}

// Adjacent threads write adjacent elements.
template <class T, bool kChannelsLast>
__device__ __forceinline__ void write(const MasksGradient<T>& shape, const Tiling& tiling,
                                      const Tile& tile, const Block<T, kChannelsLast>& shared) {
  constexpr int kThreads = Block<T, kChannelsLast>::kThreads,
                kOutputWidth = Block<T, kChannelsLast>::kOutputWidth;
  const int taps = tiling.taps.value, width = shape.width * kScale;
  T* result = &shape.result(tile.sample, tile.group * taps, 0);
#pragma unroll 5
  for (int round = 0; round < taps; ++round) {
    int output = kChannelsLast ? round * kThreads + threadIdx.x : threadIdx.x;
    const int tap = kChannelsLast ? take(output, tiling.taps) : round;
    const int y = tile.top * kScale + output / kOutputWidth;
    const int x = tile.left * kScale + output % kOutputWidth;
    if (y >= shape.height * kScale || x >= width) continue;
    const float value = shared.results[tap][output];
    if (sizeof(T) == 4 && isnan(value))
      recompute(shape, {tile.sample, tile.group, y, x}, tap);
    else
      result[tap * int(shape.result.channel_step) +
             (y * width + x) * int(shape.result.pixel_step)] = T(value);
  }
}

template <class T, bool kChannelsLast>
__global__ void __launch_bounds__((Block<T, kChannelsLast>::kThreads), kChannelsLast ? 4 : 2)
    correlate(const __grid_constant__ MasksGradient<T> shape, const Tiling tiling) {
  using B = Block<T, kChannelsLast>;
  constexpr int kColumns = B::kColumns, kOutputWidth = B::kOutputWidth;
  constexpr int kStep = B::Features::kChannels, kVector = kPerVector<T>;
  B& shared = *dynamic_shared<B>();
  Tile tile{int(blockIdx.x)};
  tile.left = take(tile.sample, tiling.across) * kColumns;
  tile.top = take(tile.sample, tiling.down) * kRows;
  tile.group = take(tile.sample, tiling.groups);
  const int warp = threadIdx.x / kWarp;
  const int top = warp / B::kQuads * kWarpRows, left = warp % B::kQuads * kQuad;

  TransposedFeatures<T> transposed;
  const auto fetch = [&](int step, int buffer) {
    const int first = tile.group * shape.channels + step * kStep;
    const int channels = shape.channels - step * kStep;
    if constexpr (kChannelsLast)
      shared.buffers[buffer].features.template fetch<B::kThreads>(
          shape.features, shape.height, shape.width, tile.sample, first, channels,
          tile.top - kRadius, tile.left - kRadius);
    else
      transposed.fetch(shape, tile, first, channels);
    shared.buffers[buffer].grad.template fetch_grad<B::kThreads, kVector>(
        shape, tile.sample, first, channels, tile.top * kScale, tile.left * kScale);
  };
  const auto publish = [&](int buffer) {
    if constexpr (!kChannelsLast) transposed.publish(shared.buffers[buffer].features);
  };

  SumTile sums[kWarpRows][kWindow];
  run_pipeline<kBuffers>(ceil_div(shape.channels, kStep), fetch, publish, [&](int buffer) {
    auto& [grad, features] = shared.buffers[buffer];
#pragma unroll
    for (int first = 0; first < kStep; first += kProductDepth<T>) {
      const auto outputs_of = [&](int row) {
        RowTile outputs;
        load_four<T, kChannelsLast>(
            [&](int matrix, int line, int depth) {
              return grad.at(first + matrix / 2 * kVector + depth,
                             (top + row) * kScale + matrix % 2, left * kScale + line);
            },
            outputs.words);
        return outputs;
      };
      const Exact<T, RowTile> outputs[kWarpRows] = {outputs_of(0), outputs_of(1)};
#pragma unroll
      for (int pair = 0; pair < kWarpRows + 2 * kRadius; pair += 2) {
        ColumnTile lines[2];
        ColumnTile::load_pair(
            [&](int which, int line, int chunk) {
              return features.at(first + chunk * kVector, top + pair + which, left + line);
            },
            lines);
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          const Exact<T, ColumnTile> line = lines[which];
#pragma unroll
          for (int row = 0; row < kWarpRows; ++row)
            if (const int i = pair + which - row; within(i, kWindow))
              add_product<T>(sums[row][i], outputs[row], line);
        }
      }
    }
  });

  const int margin = kRadius - shape.kernel / 2;
#pragma unroll
  for (int at = 0; at < kWarpRows * kWindow; ++at)
#pragma unroll
    for (int cell = 0; cell < 4; ++cell) {
      const int row = at / kWindow, half = cell / 2, which = cell % 2;
      const int i = at % kWindow - margin,
                j = SumTile::column(which) - own_line() / kScale - margin;
      const int output = ((top + row) * kScale + half) * kOutputWidth + left * kScale + own_line();
      if (within(i, shape.kernel) && within(j, shape.kernel))
        shared.results[i * shape.kernel + j][output] = sums[row][at % kWindow].at(half, which);
    }
  __syncthreads();
  write(shape, tiling, tile, shared);
}

template <bool kChannelsLast>
void run(const Call& call) {
  with_feature_type(call, [&]<class T>(T) {
    const MasksGradient<T> shape(call);
    const int across = ceil_div(shape.width, Block<T, kChannelsLast>::kColumns),
              down = ceil_div(shape.height, kRows);
    launch(correlate<T, kChannelsLast>, call,
           {int64_t{across} * down * shape.groups * shape.batch, Block<T, kChannelsLast>::kThreads,
            sizeof(Block<T, kChannelsLast>)},
           shape, {across, down, shape.groups, shape.kernel * shape.kernel});
  });
  clear_padding(call);
}

}  // namespace

const Kernel kCudaOfMaskProducts{"products", run<false>, applies};
const Kernel kCudaOfMaskProductsLast{"products_last", run<true>, applies, nullptr,
                                     Layout::ChannelsLast};

}  // namespace trt_plugins::carafe
