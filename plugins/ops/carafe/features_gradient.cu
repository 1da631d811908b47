// The features' gradient on tensor cores. 4 x 4 feature pixels are read by 16 x 16 outputs. A warp
// keeps their masks in registers, as a [feature pixel, output] matrix, and multiplies it with the
// outputs' gradient, a few channels at a time.
//
// A block takes 8 x 16 feature pixels, in some of the channels. products.cuh says when it applies.
//
// On an H200, fetching alone takes 70% of the time in half precision. In float32 the products take
// 45%, and with one block per multiprocessor little overlaps them.
#include "ops/carafe/products.cuh"

namespace trt_plugins::carafe {
namespace {

using namespace products;

constexpr int kThreads = 256;
// A block's feature pixels, and the side of the outputs that read a warp's.
constexpr int kRows = 2 * kQuad, kColumns = 4 * kQuad, kOutputSide = (kQuad + 2 * kRadius) * kScale;
// Loading the masks takes about as long as this many steps.
constexpr int kSetupSteps = 3;

template <class T>
constexpr int kBlocksPerMultiprocessor = sizeof(T) == 2 ? 2 : 1;

template <class T, bool kChannelsLast>
struct Shared {
  static constexpr int kBuffers = sizeof(T) == 2 ? 2 : 3;
  using Grad = Staged<T, kChannelsLast, (kRows + 2 * kRadius) * kScale,
                      (kColumns + 2 * kRadius) * kScale, 2, kPerVector<T>>;
  Grad grad[kBuffers];
  float results[Grad::kChannels][kRows * kColumns + 4];
};

struct Tiling {
  Divisor shares, across, down, groups;
  int channels;
};

// A tile for each row of the outputs, or two for floats. `tile` has the warp's corner.
template <bool kChannelsLast, class T, int kParts>
__device__ __forceinline__ void load_weights(const Gradient<T>& shape, const Tile& tile,
                                             RowTile (&weights)[kOutputSide][kParts]) {
  constexpr int kPerWord = 4 / sizeof(T);
  const int kernel = shape.kernel, width = shape.width * kScale,
            top = (tile.top - kRadius) * kScale;
  const int pixel_step = shape.masks.pixel_step, tap_step = shape.masks.channel_step;
  // The window's row for the first row of outputs, and the pixels of the tile's upper half.
  const int first_i = own_line() / kQuad + kRadius + kernel / 2;
#pragma unroll
  for (int chunk = 0; chunk < 2 * kParts; ++chunk) {
    const int column = chunk * kPerVector<T> + place_in_line() * kPerWord;
    const int x = (tile.left - kRadius) * kScale + column;
    const int j = own_line() % kQuad - column / kScale + kRadius + kernel / 2;
    const int rows = within(j, kernel) && within(x, width) ? shape.height * kScale : 0;
    const T* first =
        &shape.masks(tile.sample, (tile.group * kernel + first_i) * kernel + j, top * width + x);
#pragma unroll
    for (int row = 0; row < kOutputSide; ++row)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int up = row / kScale - 2 * half;
        const bool exists =
            within(up, kWindow + 1) && within(first_i - up, kernel) && within(top + row, rows);
        const T* from = advanced(first, 1, row * width * pixel_step - up * kernel * tap_step);
        unsigned& word = weights[row][chunk / 2].words[chunk % 2 * 2 + half];
        if constexpr (kChannelsLast && kPerWord == 2)
          word = exists ? bits_as<unsigned>(std::array{__ldg(from), __ldg(from + pixel_step)}) : 0;
        else
          word = exists ? __ldg(reinterpret_cast<const unsigned*>(from)) : 0;
      }
  }
}

// The matrix's zeros spread an infinite or NaN gradient to pixels that it does not belong to.
template <class T>
__device__ __noinline__ void recompute(const FeaturesGradient<T>& shape, Tile at, int channel,
                                       int count) {
  const bool is_channels_last = shape.result.channels_last;
  for (int step = 0; step < count; ++step)
    shape.template compute<1>(at.sample, at.group, channel + (is_channels_last ? step : 0), at.top,
                              at.left + (is_channels_last ? 0 : step));
}

// Each thread writes one vector of a step's results, of at most `channels` from `first` on.
template <class T, bool kChannelsLast>
__device__ __forceinline__ void write(const FeaturesGradient<T>& shape, const Tile& tile, int first,
                                      int channels, const Shared<T, kChannelsLast>& shared) {
  constexpr int kVector = kPerVector<T>, kPixels = kRows * kColumns;
  const int channel = kChannelsLast ? threadIdx.x % 2 * kVector : threadIdx.x * kVector / kPixels;
  const int pixel = kChannelsLast ? threadIdx.x / 2 : threadIdx.x * kVector % kPixels;
  const int y = tile.top + pixel / kColumns, x = tile.left + pixel % kColumns;
  if (channel >= channels || y >= shape.height || x >= shape.width) return;
  float values[kVector], total = 0;
#pragma unroll
  for (int at = 0; at < kVector; ++at)
    total += values[at] =
        shared.results[channel + (kChannelsLast ? at : 0)][pixel + (kChannelsLast ? 0 : at)];
  const int valid = kChannelsLast ? kVector : min(kVector, shape.width - x);
  if (isnan(total))
    return recompute(shape, {tile.sample, tile.group, y, x}, first + channel, valid);
  store_run<kVector>(&shape.result(tile.sample, tile.group * shape.channels + first + channel,
                                   y * shape.width + x),
                     valid, values);
}

template <class T, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    gather(const __grid_constant__ FeaturesGradient<T> shape, const Tiling tiling) {
  using Memory = Shared<T, kChannelsLast>;
  constexpr int kStep = Memory::Grad::kChannels, kDepth = kProductDepth<T>;
  // A row of outputs gives two products: of 8 channels each, or for floats of 8 outputs each.
  constexpr bool kSplitsRows = kDepth < kOutputSide;
  Memory& shared = *dynamic_shared<Memory>();
  Tile tile{int(blockIdx.x)};
  const int first = take(tile.sample, tiling.shares) * tiling.channels;
  tile.left = take(tile.sample, tiling.across) * kColumns;
  tile.top = take(tile.sample, tiling.down) * kRows;
  tile.group = take(tile.sample, tiling.groups);
  const int channels = min(tiling.channels, shape.channels - first), warp = threadIdx.x / kWarp;
  const int top = warp / (kColumns / kQuad) * kQuad, left = warp % (kColumns / kQuad) * kQuad;

  const auto fetch = [&](int step) {
    if (step * kStep < channels)
      shared.grad[step % Memory::kBuffers].template fetch_grad<kThreads, kRadius * kScale>(
          shape, tile.sample, tile.group * shape.channels + first + step * kStep,
          channels - step * kStep, (tile.top - kRadius) * kScale, (tile.left - kRadius) * kScale);
    commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < 2; ++step) fetch(step);
  RowTile weights[kOutputSide][kOutputSide / kDepth];
  load_weights<kChannelsLast>(shape, {tile.sample, tile.group, tile.top + top, tile.left + left},
                              weights);

#pragma unroll 1
  for (int step = 0; step * kStep < channels; ++step) {
    const int buffer = step % Memory::kBuffers;
    await_copies<1>();
    __syncthreads();
    // With a spare buffer, half of the warps fetch while the others multiply.
    const bool fetches_first = Memory::kBuffers > 2 && warp >= kThreads / kWarp / 2;
    if (fetches_first) fetch(step + 2);
    // Odd and even rows have sums of their own, so that products overlap.
    SumTile sums[2][2];
#pragma unroll
    for (int row = 0; row < kOutputSide; ++row) {
      unsigned words[4];
      load_four<T, !kChannelsLast>(
          [&](int matrix, int line, int depth) {
            const int chunk = kSplitsRows ? matrix : matrix % 2;
            return shared.grad[buffer].at(line + (kSplitsRows ? 0 : matrix / 2 * kTileLines),
                                          top * kScale + row,
                                          left * kScale + chunk * kPerVector<T> + depth);
          },
          words);
#pragma unroll
      for (int part = 0; part < 2; ++part)
        add_product<T>(sums[part][row % 2], weights[row][kSplitsRows ? part : 0],
                       ColumnTile{words[2 * part], words[2 * part + 1]});
    }
#pragma unroll
    for (int cell = 0; cell < 4; ++cell) {
      const int half = cell / 2, which = cell % 2, channel = SumTile::column(which);
      const int pixel =
          (top + 2 * half + own_line() / kQuad) * kColumns + left + own_line() % kQuad;
      const auto of_part = [&](int part) {
        return sums[part][0].at(half, which) + sums[part][1].at(half, which);
      };
      shared.results[channel][pixel] = kSplitsRows ? of_part(0) + of_part(1) : of_part(0);
      if constexpr (!kSplitsRows) shared.results[kTileLines + channel][pixel] = of_part(1);
    }
    __syncthreads();
    if (!fetches_first) fetch(step + 2);
    write(shape, tile, first + step * kStep, channels - step * kStep, shared);
  }
}

template <bool kChannelsLast>
void run(const Call& call) {
  with_feature_type(call, [&]<class T>(T) {
    constexpr int kStep = Shared<T, kChannelsLast>::Grad::kChannels;
    const FeaturesGradient<T> shape(call);
    const int across = ceil_div(shape.width, kColumns), down = ceil_div(shape.height, kRows);
    const int64_t tiles = int64_t{across} * down * shape.groups * shape.batch;
    const int channels = items_per_block(shape.channels, kStep, tiles, kBlocksPerMultiprocessor<T>,
                                         kSetupSteps * kStep);
    const int shares = ceil_div(shape.channels, channels);
    launch(gather<T, kChannelsLast>, call,
           {tiles * shares, kThreads, sizeof(Shared<T, kChannelsLast>)}, shape,
           {shares, across, down, shape.groups, channels});
  });
  clear_padding(call);
}

}  // namespace

const Kernel kCudaOfFeatureProducts{"products", run<false>, applies};
const Kernel kCudaOfFeatureProductsLast{"products_last", run<true>, applies, nullptr,
                                        Layout::ChannelsLast};

}  // namespace trt_plugins::carafe
