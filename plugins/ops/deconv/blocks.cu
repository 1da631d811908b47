// Where the kernel is the stride, as in a U-Net, each pixel makes a block of outputs that no other
// touches. That is one matrix product, [pixel, channel] x [channel, output x tap], of both operands
// as they lie in memory. A lane holds adjacent pixels under both taps of the last axis, and so
// writes 16 bytes at once.
//
// A block of threads takes 128 pixels by 128 columns, and a warp 32 by 64. This kernel takes
// row-major calls on tensor cores, with no padding, a stride of 2 along the last axis, and rows of
// whole vectors.
#include "ops/convolution/activated.cuh"
#include "ops/convolution/spans.cuh"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv {
namespace {

constexpr int kPixels = 128, kColumns = 128, kWarpPixels = 32, kWarpColumns = 64;
constexpr int kWarpsAcross = kColumns / kWarpColumns;
constexpr int kThreads = kPixels / kWarpPixels * kWarpsAcross * kWarp;
constexpr int kStageProducts = 2, kBuffers = 5;
// The kernel's size along the last axis. Those taps are adjacent columns, which we call a pair.
constexpr int kPair = 2;

struct Tiling {
  int columns, taps;
  Divisor column_tiles, pixel_tiles, groups;
};

struct Tile {
  int first_column, first_pixel, group;
  // Counts the groups of all samples.
  int64_t sample_and_group;

  __device__ Tile(const Tiling& tiling, int number) {
    first_column = take(number, tiling.column_tiles) * kColumns;
    first_pixel = take(number, tiling.pixel_tiles) * kPixels;
    sample_and_group = number;
    group = take(number, tiling.groups);
  }
};

// A staged channel holds the tile's pixels, then its columns of the weight.
template <class T>
constexpr int kPitch = kPixels + kColumns + 32 / sizeof(T);
template <class T>
constexpr int kStageChannels = kStageProducts * kProductDepth<T>;
template <class T>
using Stage = T[kStageChannels<T>][kPitch<T>];

// A thread copies the same vector of a few channels of each stage.
template <class T>
struct Copier {
  static constexpr int kVectors = (kPixels + kColumns) / kPerVector<T>;
  static constexpr int kChannels = kStageChannels<T> * kVectors / kThreads;
  const int place = threadIdx.x % kVectors * kPerVector<T>;
  const int first_channel = threadIdx.x / kVectors * kChannels;
  const T* source;
  int channel_step, channels_left;

  __device__ Copier(const Convolution& shape, const Tiling& tiling, const Tile& tile,
                    const ConvolutionBuffers<T>& buffers) {
    const bool of_x = place < kPixels;
    const int along = of_x ? tile.first_pixel + place : tile.first_column + place - kPixels;
    const int64_t group = of_x ? tile.sample_and_group : tile.group;
    channel_step = of_x ? shape.window.inputs : tiling.columns;
    source = (of_x ? buffers.x : buffers.weight) +
             (group * shape.in_channels + first_channel) * channel_step + along;
    channels_left = along < channel_step ? shape.in_channels - first_channel : 0;
  }

  __device__ __forceinline__ void copy_next(Stage<T>& stage) {
    copy_async<16, kChannels>(&stage[first_channel][place], source, channels_left, kPitch<T>,
                              channel_step);
    source = advanced(source, kStageChannels<T>, channel_step);
    channels_left -= kStageChannels<T>;
  }
};

// The output offset of a block's corner if kOfPixel, else that of a tap within its block.
template <bool kOfPixel>
__device__ int output_offset(const Window& window, int index) {
  int offset = 0, stride = 1;
#pragma unroll 1
  for (int at = kMaxAxes - 1; at >= kMaxAxes - window.rank; stride *= window.axes[at--].output) {
    const Axis& axis = window.axes[at];
    offset +=
        (kOfPixel ? take(index, axis.input) * axis.kernel : take(index, axis.kernel)) * stride;
  }
  return offset;
}

// Where a tile's results go. An offset is negative if there is no such output.
template <class T>
struct OutputOffsets {
  static constexpr int kPairs = kColumns / kPair, kRuns = kPixels / Span<T>::kRun;
  struct alignas(8) Pair {
    // Relative to the corner of its pixel's block.
    int offset;
    float bias;
  };
  Pair pairs[kPairs];
  // Of the first pixel of each run.
  int corners[kRuns];

  __device__ __forceinline__ void fill(const Convolution& shape, const Tiling& tiling,
                                       const Tile& tile, const ConvolutionBuffers<T>& buffers) {
    if (const int pair = threadIdx.x; pair < kPairs) {
      int out = tile.first_column + pair * kPair;
      const int tap = take(out, tiling.taps);
      pairs[pair] =
          out < shape.out_channels
              ? Pair{int(out * shape.window.outputs) + output_offset<false>(shape.window, tap),
                     buffers.bias_of(int64_t{tile.group} * shape.out_channels + out)}
              : Pair{-1};
    } else if (const int run = threadIdx.x - kPairs; run < kRuns) {
      const int pixel = tile.first_pixel + run * Span<T>::kRun;
      corners[run] = pixel < shape.window.inputs ? output_offset<true>(shape.window, pixel) : -1;
    }
  }
};

// A warp's share of the tile.
template <class T>
struct WarpSums {
  static constexpr int kRun = Span<T>::kRun, kSpan = Span<T>::kLength;
  static constexpr int kPixelSpans = kWarpPixels / kSpan, kColumnSpans = kWarpColumns / kSpan;
  const int first_pixel = threadIdx.x / kWarp / kWarpsAcross * kWarpPixels;
  const int first_column = threadIdx.x / kWarp % kWarpsAcross * kWarpColumns;
  SpanSums<T> sums[kPixelSpans][kColumnSpans];

  // Adds one product's depth of staged channels, from `channel` on.
  __device__ __forceinline__ void add_product(const T* channel) {
    Span<T> pixels[kPixelSpans];
#pragma unroll
    for (int down = 0; down < kPixelSpans; ++down)
      pixels[down] = Span<T>::load(channel + first_pixel + down * kSpan, kPitch<T>);
#pragma unroll
    for (int across = 0; across < kColumnSpans; ++across) {
      const auto columns =
          Span<T>::load(channel + kPixels + first_column + across * kSpan, kPitch<T>);
#pragma unroll
      for (int down = 0; down < kPixelSpans; ++down)
        sums[down][across].add_product(pixels[down], columns);
    }
  }

  __device__ __forceinline__ void store(const OutputOffsets<T>& offsets, const Epilogue& epilogue,
                                        T* y) const {
#pragma unroll
    for (int down = 0; down < kPixelSpans; ++down) {
      const int run = (first_pixel + down * kSpan + SpanSums<T>::first_row()) / kRun;
      const int corner = offsets.corners[run];
#pragma unroll
      for (int across = 0; across < kColumnSpans; ++across) {
        const int own_columns = first_column + across * kSpan + SpanSums<T>::first_column();
#pragma unroll
        for (int column = 0; column < SpanSums<T>::kColumns; column += kPair) {
          const auto pair = offsets.pairs[(own_columns + column) / kPair];
          float values[kRun * kPair];
#pragma unroll
          for (int pixel = 0; pixel < kRun; ++pixel)
#pragma unroll
            for (int tap = 0; tap < kPair; ++tap)
              values[pixel * kPair + tap] = sums[down][across].at(pixel, column + tap) + pair.bias;
          if (corner >= 0 && pair.offset >= 0)
            __stcs(reinterpret_cast<uint4*>(y + (corner + pair.offset)),
                   pack_activated<T>(values, epilogue));
        }
      }
    }
  }
};

template <class T>
struct SharedMemory {
  Stage<T> stages[kBuffers];
  OutputOffsets<T> offsets;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    multiply(const __grid_constant__ Convolution shape, const __grid_constant__ Tiling tiling,
             ConvolutionBuffers<T> buffers) {
  SharedMemory<T>& shared = *dynamic_shared<SharedMemory<T>>();
  const Tile tile(tiling, blockIdx.x);
  Copier<T> copier(shape, tiling, tile, buffers);
  WarpSums<T> sums;
  run_pipeline<kBuffers>(
      ceil_div(shape.in_channels, kStageChannels<T>),
      [&](int stage, int buffer) {
        copier.copy_next(shared.stages[buffer]);
        // While the first copies are under way.
        if (stage == 0) shared.offsets.fill(shape, tiling, tile, buffers);
      },
      [&](int buffer) {
#pragma unroll
        for (int channel = 0; channel < kStageChannels<T>; channel += kProductDepth<T>)
          sums.add_product(shared.stages[buffer][channel]);
      });
  sums.store(shared.offsets, shape.epilogue,
             buffers.y + tile.sample_and_group * shape.out_channels * shape.window.outputs);
}

constexpr size_t kSharedBytes = std::max(sizeof(SharedMemory<float>), sizeof(SharedMemory<__half>));

bool applies(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const Window& window = shape.window;
  const int vector = 16 / size_of(call.type());
  const auto has_disjoint_windows = [](const Axis& axis) {
    return axis.kernel == axis.stride && axis.dilation == 1 && axis.pad == 0 &&
           axis.output == int64_t{axis.input} * axis.stride;
  };
  const int64_t columns = shape.out_channels * window.taps;
  return has_tensor_cores(call) && std::ranges::all_of(window.axes, has_disjoint_windows) &&
         window.x().kernel == 2 && window.x().output % vector == 0 && window.inputs % vector == 0 &&
         columns % vector == 0 && columns > kWarpColumns / 2 &&
         shape.out_channels * window.outputs < kMaxTunedOffset && call.inputs[0].aligned(16) &&
         call.inputs[1].aligned(16) && call.outputs[0].aligned(16) &&
         device_limits().shared_bytes >= kSharedBytes;
}

void run(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const int taps = shape.window.taps, columns = shape.out_channels * taps;
  const Tiling tiling{columns, taps, ceil_div(columns, kColumns),
                      ceil_div(int(shape.window.inputs), kPixels), shape.groups};
  const int64_t blocks =
      int64_t{shape.batch} * shape.groups * tiling.pixel_tiles.value * tiling.column_tiles.value;
  with_feature_type(call, [&]<class T>(T) {
    launch(multiply<T>, call, {blocks, kThreads, kSharedBytes}, shape, tiling,
           ConvolutionBuffers<T>(call));
  });
}

}  // namespace

const Kernel kCudaBlocksMma{"blocks_mma", run, applies};

}  // namespace trt_plugins::deconv
