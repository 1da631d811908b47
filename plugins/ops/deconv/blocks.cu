// Where the kernel is the stride, as in a U-Net, each pixel makes a block of outputs that no other
// touches. That is one matrix product, [pixel, channel] x [channel, output x tap], of both operands
// as they lie in memory. A lane holds adjacent pixels under both taps of the last axis, and so
// writes 16 bytes at once.
#include "ops/common/matrix.cuh"
#include "ops/convolution/activated.cuh"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv {
namespace {

constexpr int kPixels = 128, kColumns = 128, kWarpPixels = 32, kWarpColumns = 64;
constexpr int kThreads = kPixels / kWarpPixels * kColumns / kWarpColumns * kWarp;
constexpr int kStageProducts = 2, kBuffers = 5;

struct Tiling {
  int columns, taps;
  Divisor column_tiles, pixel_tiles, groups;
};

// A staged channel holds the block's pixels, then its columns of the weight.
template <class T>
constexpr int kPitch = kPixels + kColumns + 32 / sizeof(T);
template <class T>
using Stage = T[kStageProducts * kProductDepth<T>][kPitch<T>];

// Where a pair of columns goes, relative to its pixel's block.
struct alignas(8) Target {
  int offset;
  float bias;
};

// The output offset of a block's corner if kOfPixel, else that of a tap within its block.
template <bool kOfPixel>
__device__ int spread(const Window& window, int index) {
  int offset = 0, stride = 1;
#pragma unroll 1
  for (int at = kMaxAxes - 1; at >= kMaxAxes - window.rank; stride *= window.axes[at--].output) {
    const Axis& axis = window.axes[at];
    offset +=
        (kOfPixel ? take(index, axis.input) * axis.kernel : take(index, axis.kernel)) * stride;
  }
  return offset;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    multiply(const __grid_constant__ Convolution shape, const __grid_constant__ Tiling tiling,
             ConvolutionBuffers<T> buffers) {
  // A lane reads runs of 8 bytes, and the warp's 8 runs are a span.
  constexpr int kRun = 8 / sizeof(T), kSpan = 8 * kRun;
  constexpr int kPixelSpans = kWarpPixels / kSpan, kColumnSpans = kWarpColumns / kSpan;
  constexpr int kDepth = kStageProducts * kProductDepth<T>;
  Stage<T>* stages = dynamic_shared<Stage<T>>();
  Target* targets = reinterpret_cast<Target*>(stages + kBuffers);
  int* corners = reinterpret_cast<int*>(targets + kColumns / 2);
  int slab = blockIdx.x;
  const int first_column = take(slab, tiling.column_tiles) * kColumns;
  const int first_pixel = take(slab, tiling.pixel_tiles) * kPixels, plane = shape.window.inputs;
  int sample = slab;
  const int64_t group = take(sample, tiling.groups);

  // A thread copies the same vector of a few channels.
  constexpr int kVectors = (kPixels + kColumns) / kPerVector<T>,
                kPart = kDepth * kVectors / kThreads;
  const int place = threadIdx.x % kVectors * kPerVector<T>, part = threadIdx.x / kVectors * kPart;
  const bool of_x = place < kPixels;
  const int step = of_x ? plane : tiling.columns,
            along = of_x ? first_pixel + place : first_column + place - kPixels;
  const T* source = (of_x ? buffers.x : buffers.weight) +
                    ((of_x ? slab : group) * shape.in_channels + part) * step + along;
  int available = along < step ? shape.in_channels - part : 0;

  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int pixel = warp / 2 * kWarpPixels + lane / 4 * kRun, column = warp % 2 * kWarpColumns;
  float sums[kPixelSpans][kRun / 2][kColumnSpans][kRun][4] = {};
  run_pipeline<kBuffers>(
      ceil_div(shape.in_channels, kDepth),
      [&](int stage, int buffer) {
        copy_async<16, kPart>(&stages[buffer][part][place], source, available, kPitch<T>, step);
        source = advanced(source, kDepth, step);
        available -= kDepth;
        if (stage > 0) return;
        if (int out = first_column + 2 * threadIdx.x; threadIdx.x < kColumns / 2) {
          const int tap = take(out, tiling.taps);
          targets[threadIdx.x] =
              out < shape.out_channels
                  ? Target{int(out * shape.window.outputs) + spread<false>(shape.window, tap),
                           buffers.bias_of(group * shape.out_channels + out)}
                  : Target{-1};
        } else if (const int run = threadIdx.x - kColumns / 2; run < kPixels / kRun) {
          const int at = first_pixel + run * kRun;
          corners[run] = at < plane ? spread<true>(shape.window, at) : -1;
        }
      },
      [&](int buffer) {
#pragma unroll
        for (int depth = 0; depth < kDepth; depth += kProductDepth<T>) {
          const T* row = stages[buffer][depth + lane % 4];
          Fragment a[kPixelSpans][kRun];
#pragma unroll
          for (int p = 0; p < kPixelSpans; ++p)
            load_columns<kRun>(row + pixel + p * kSpan, kPitch<T>, a[p]);
#pragma unroll
          for (int c = 0; c < kColumnSpans; ++c) {
            Fragment b[kRun];
            load_columns<kRun>(row + kPixels + column + c * kSpan + lane / 4 * kRun, kPitch<T>, b);
#pragma unroll
            for (int at = 0; at < kPixelSpans * kRun / 2; ++at) {
              const int p = at / (kRun / 2), pair = at % (kRun / 2);
#pragma unroll
              for (int i = 0; i < kRun; ++i)
                multiply_add<T>(sums[p][pair][c][i], a[p][2 * pair], a[p][2 * pair + 1], b[i]);
            }
          }
        }
      });

  T* output = buffers.y + int64_t{slab} * shape.out_channels * shape.window.outputs;
#pragma unroll
  for (int p = 0; p < kPixelSpans; ++p) {
    const int corner = corners[(pixel + p * kSpan) / kRun];
    // A lane has the two runs of columns from 2 * (lane % 4) on in each span.
#pragma unroll
    for (int at = 0; at < kColumnSpans * kRun; ++at) {
      const int c = at / kRun, run = 2 * (at % kRun) / kRun, i = 2 * at % kRun;
      const Target target = targets[(column + c * kSpan + (lane % 4 * 2 + run) * kRun + i) / 2];
      float values[2 * kRun];
#pragma unroll
      for (int x = 0; x < 2 * kRun; ++x)
        values[x] = sums[p][x / 4][c][i + x % 2][x / 2 % 2 * 2 + run] + target.bias;
      if ((corner | target.offset) >= 0)
        __stcs(reinterpret_cast<uint4*>(output + (corner + target.offset)),
               pack_activated<T>(values, shape.epilogue));
    }
  }
}

constexpr size_t kSharedBytes = kBuffers * std::max(sizeof(Stage<float>), sizeof(Stage<__half>)) +
                                kColumns / 2 * sizeof(Target) + kPixels / 2 * sizeof(int);

bool applies(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const Window& window = shape.window;
  const int vector = 16 / size_of(call.type());
  const auto is_tiled = [](const Axis& axis) {
    return axis.kernel == axis.stride && axis.dilation == 1 && axis.pad == 0 &&
           axis.output == int64_t{axis.input} * axis.stride;
  };
  const int64_t columns = shape.out_channels * window.taps;
  return has_tensor_cores(call) && std::ranges::all_of(window.axes, is_tiled) &&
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
