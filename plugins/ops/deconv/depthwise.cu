// Depthwise upsampling is bound by its stores. A thread computes a few rows of one 16-byte vector
// of outputs from inputs that it loads itself; with the geometry fixed, every index is a constant.
#include "ops/common/vector.cuh"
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

// Calls body with the geometry if it is one of the usual ones, and says whether it is.
template <class Body>
bool with_square(const Window& window, Body body) {
  const auto attempt = [&]<class S>(S square) {
    return S::matches(window.x()) && S::matches(window.y()) && (body(square), true);
  };
  return attempt(Square<4, 2, 1>{}) || attempt(Square<4, 2, 0>{}) || attempt(Square<3, 2, 1>{}) ||
         attempt(Square<2, 2, 0>{}) || attempt(Square<8, 4, 2>{});
}

template <class T, class S>
__global__ void __launch_bounds__(kThreads)
    upsample(Axis along_y, Axis along_x, int channels, int64_t planes, Activation activation,
             ConvolutionBuffers<T> buffers) {
  constexpr int kColumns = kPerVector<T>;
  int64_t plane = thread_index();
  const int left = take(plane, ceil_div(along_x.output, kColumns)) * kColumns;
  const int top = take(plane, ceil_div(along_y.output, kRows)) * kRows;
  if (plane >= planes) return;
  const int channel = plane % channels;

  float inputs[S::inputs(kRows)][S::inputs(kColumns)];
  const int first_y = top / S::kStride + S::kFirst, first_x = left / S::kStride + S::kFirst;
  const T* from = buffers.x + (plane * along_y.input + first_y) * along_x.input + first_x;
#pragma unroll
  for (int y = 0; y < S::inputs(kRows); ++y, from += along_x.input)
#pragma unroll
    for (int x = 0; x < S::inputs(kColumns); ++x) {
      const bool inside = within(first_y + y, along_y.input) && within(first_x + x, along_x.input);
      inputs[y][x] = inside ? float(__ldg(from + x)) : 0;
    }
  float weights[S::kKernel * S::kKernel];
  const T* kernel = buffers.weight + channel * S::kKernel * S::kKernel;
#pragma unroll
  for (int tap = 0; tap < S::kKernel * S::kKernel; ++tap) weights[tap] = float(__ldg(kernel + tap));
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
            sum += inputs[y][x] * weights[S::tap(row, y) * S::kKernel + S::tap(column, x)];
      sums[column] = activate(sum, activation);
    }
    if (top + row < along_y.output) store_run<kColumns>(to, along_x.output - left, sums);
  }
}

bool applies(const Call& call) {
  const Convolution shape = geometry(call);
  return shape.window.rank == 2 && shape.in_channels == 1 && shape.out_channels == 1 &&
         shape.window.outputs < kMaxTunedOffset && with_square(shape.window, [](auto) {});
}

void run(const Call& call) {
  const Convolution shape = geometry(call);
  const Axis &y = shape.window.y(), &x = shape.window.x();
  const int64_t planes = int64_t{shape.batch} * shape.groups;
  with_feature_type(call, [&]<class T>(T) {
    with_square(shape.window, [&]<class S>(S) {
      const int64_t items = planes * ceil_div(y.output, kRows) * ceil_div(x.output, kPerVector<T>);
      launch(upsample<T, S>, call, {ceil_div(items, kThreads), kThreads}, y, x, shape.groups,
             planes, shape.activation, ConvolutionBuffers<T>(call));
    });
  });
}

}  // namespace

const Kernel kCudaDepthwise{"depthwise", run, applies};

}  // namespace trt_plugins::deconv
