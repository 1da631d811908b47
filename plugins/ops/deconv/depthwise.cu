// Depthwise upsampling is bound by its stores. A thread computes a few rows of one 16-byte vector
// of outputs from inputs that it loads itself; with the geometry fixed, every index is a constant.
// That makes it twice as fast as depthwise_tiles.cu, but only on rows of whole vectors.
//
// This kernel takes two-dimensional row-major calls with one of the geometries that with_square()
// lists.
#include "ops/convolution/activated.cuh"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv {
namespace {

constexpr int kThreads = 128, kRows = 8;

template <int kKernelSize, int kStrideSize, int kPadSize>
struct Square {
  static constexpr int kKernel = kKernelSize, kStride = kStrideSize, kPad = kPadSize;
  // The inputs that `outputs` consecutive outputs read, the first of them being a stride's start.
  static constexpr int kFirst = -((kKernel - 1 - kPad) / kStride);
  static constexpr int inputs(int outputs) { return (outputs - 1 + kPad) / kStride - kFirst + 1; }
  static constexpr int tap(int output, int input) {
    return output + kPad - (kFirst + input) * kStride;
  }

  static bool matches(const Axis& axis) {
    return axis.kernel == kKernel && axis.stride == kStride && axis.pad == kPad &&
           axis.dilation == 1;
  }
};

// An item is a thread's outputs.
struct Items {
  Divisor across, down, channels;
  int count;
};

// Calls body with the geometry if it is one of the usual ones, and says whether it is.
template <class Body>
bool with_square(const Window& window, Body body) {
  const auto attempt = [&]<class S>(S square) {
    return S::matches(window.x()) && S::matches(window.y()) && (body(square), true);
  };
  return attempt(Square<4, 2, 1>{}) || attempt(Square<4, 2, 0>{}) || attempt(Square<3, 2, 1>{}) ||
         attempt(Square<2, 2, 0>{}) || attempt(Square<8, 4, 2>{});
}

// The inputs under a thread's outputs are one aligned word, as each row of those outputs is.
template <class T, class S>
__global__ void __launch_bounds__(kThreads)
    upsample(Axis along_y, Axis along_x, Items items, Epilogue epilogue,
             ConvolutionBuffers<T> buffers) {
  constexpr int kColumns = kPerVector<T>, kInputsUnder = kColumns / S::kStride,
                kTaps = S::kKernel * S::kKernel;
  if (thread_index() >= items.count) return;
  int sample = thread_index();
  const int left = take(sample, items.across) * kColumns, top = take(sample, items.down) * kRows;
  const int64_t plane = sample;
  const int channel = take(sample, items.channels);

  T loaded[S::inputs(kRows)][S::inputs(kColumns)];
  const int first_y = top / S::kStride + S::kFirst, first_x = left / S::kStride + S::kFirst;
  const T* from = buffers.x + (plane * along_y.input + first_y) * along_x.input + first_x;
#pragma unroll
  for (int y = 0; y < S::inputs(kRows); ++y, from += along_x.input) {
    const bool has_row = within(first_y + y, along_y.input);
    using InputWord = Word<kInputsUnder * sizeof(T)>;
    const InputWord input_word =
        has_row ? __ldg(reinterpret_cast<const InputWord*>(from - S::kFirst)) : InputWord{};
    memcpy(loaded[y] - S::kFirst, &input_word, sizeof input_word);
#pragma unroll
    for (int x = 0; x < S::inputs(kColumns); ++x)
      if (!within(x + S::kFirst, kInputsUnder))
        loaded[y][x] = has_row && within(first_x + x, along_x.input) ? __ldg(from + x) : T(0.0f);
  }
  float weights[kTaps];
  const T* kernel = buffers.weight + channel * kTaps;
#pragma unroll
  for (int tap = 0; tap < kTaps; tap += kTaps % kColumns == 0 ? kColumns : 1)
    if constexpr (kTaps % kColumns == 0)
      load_aligned<kColumns>(kernel + tap, weights + tap);
    else
      weights[tap] = float(__ldg(kernel + tap));
  const float bias = buffers.bias_of(channel);

  T* to = buffers.y + (plane * along_y.output + top) * along_x.output + left;
#pragma unroll
  for (int row = 0; row < kRows; ++row, to += along_x.output) {
    float sums[kColumns];
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      float sum = bias;
#pragma unroll
      for (int y = 0; y < S::inputs(kRows); ++y)
#pragma unroll
        for (int x = 0; x < S::inputs(kColumns); ++x)
          if (within(S::tap(row, y), S::kKernel) && within(S::tap(column, x), S::kKernel))
            sum += float(loaded[y][x]) * weights[S::tap(row, y) * S::kKernel + S::tap(column, x)];
      sums[column] = sum;
    }
    if (top + row >= along_y.output) return;
    __stcs(reinterpret_cast<uint4*>(to), pack_activated<T>(sums, epilogue));
  }
}

int64_t count_items(const Call& call, const Convolution& shape) {
  return int64_t{shape.batch} * shape.groups * ceil_div(shape.window.y().output, kRows) *
         ceil_div(shape.window.x().output, 16 / size_of(call.type()));
}

bool applies(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const Axis& x = shape.window.x();
  const int columns = 16 / size_of(call.type());
  const int64_t covered = int64_t{x.input} * x.stride;
  const bool aligned = x.output % columns == 0 && x.output <= covered && covered % columns == 0 &&
                       call.inputs[0].aligned(16) && call.inputs[1].aligned(16) &&
                       call.outputs[0].aligned(16);
  return aligned && shape.window.rank == 2 && shape.in_channels == 1 && shape.out_channels == 1 &&
         shape.window.outputs < kMaxTunedOffset && count_items(call, shape) < kMaxTunedOffset &&
         with_square(shape.window, [](auto) {});
}

void run(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const Axis &y = shape.window.y(), &x = shape.window.x();
  const int columns = 16 / size_of(call.type());
  const Items items{ceil_div(x.output, columns), ceil_div(y.output, kRows), shape.groups,
                    int(count_items(call, shape))};
  with_feature_type(call, [&]<class T>(T) {
    with_square(shape.window, [&]<class S>(S) {
      launch(upsample<T, S>, call, {ceil_div(items.count, kThreads), kThreads}, y, x, items,
             shape.epilogue, ConvolutionBuffers<T>(call));
    });
  });
}

}  // namespace

const Kernel kCudaDepthwise{"depthwise", run, applies};

}  // namespace trt_plugins::deconv
