// Channels-last depthwise upsampling with any kernel and stride, on up to three axes. A thread
// takes a run of channels in a few outputs that lie a stride apart. Those share their weights, and
// each one's inputs are its neighbour's, moved by one.
#include "ops/deconv/depthwise_channels.cuh"

namespace trt_plugins::deconv {
namespace {

constexpr int kThreads = 128, kOutputs = 8;

// Writes the weights as float32 [tap][channel], followed by the biases.
template <class T>
struct PackChannels {
  ConvolutionBuffers<T> buffers;
  int channels, pitch, taps;
  float* packed;
  int64_t count = int64_t{taps + 1} * pitch;

  __device__ void operator()(int index) const {
    let_next_kernel_start();
    int tap = index;
    const int channel = take(tap, pitch);
    packed[index] = channel >= channels ? 0
                    : tap < taps        ? float(buffers.weight[channel * taps + tap])
                                        : buffers.bias_of(channel);
  }
};

struct Upsampling {
  Volume window;
  Epilogue epilogue;
  int channels, pitch, taps;
  Divisor runs, stride_x, stride_y, stride_z, across, rows, slices;
  int items;

  Upsampling(const Call& call, int channels_per_thread)
      : window(call.geometry<Convolution>().window.axes),
        epilogue(call.geometry<Convolution>().epilogue),
        channels(call.inputs[0][1]),
        pitch(call.inputs[0].pitch()),
        taps(call.inputs[1].count(2)),
        runs(pitch / channels_per_thread),
        stride_x(window.x.stride),
        stride_y(window.y.stride),
        stride_z(window.z.stride),
        across(ceil_div(window.x.output, kOutputs * window.x.stride)),
        rows(window.y.output),
        slices(window.z.output),
        items(call.inputs[0][0] * slices.value * rows.value * across.value * stride_x.value *
              runs.value) {}
};

template <int kCount>
__device__ __forceinline__ void load_floats(const float* from, float* values) {
  constexpr int kPiece = std::min(kCount, 4);
#pragma unroll
  for (int at = 0; at < kCount; at += kPiece) load_aligned<kPiece>(from + at, values + at);
}

// Adds one row's taps, two at a time, since those meet nearly the same inputs.
template <class T, int kCount>
__device__ __forceinline__ void add_row(const Axis& axis, int pitch, FirstTap first, const T* row,
                                        const float* weights, float (&sums)[kOutputs][kCount]) {
#pragma unroll 1
  for (int tap = first.tap, left = first.input - 1; tap < axis.kernel;
       tap += 2 * axis.stride, left -= 2) {
    ChannelRun<T, kCount> loaded[kOutputs + 1] = {};
#pragma unroll
    for (int at = 0; at <= kOutputs; ++at)
      if (within(left + at, axis.input))
        loaded[at] = load_channels<kCount>(row + (left + at) * pitch);
    const bool has_second = tap + axis.stride < axis.kernel;
    float first_weights[kCount], second_weights[kCount], values[kOutputs + 1][kCount];
    load_floats<kCount>(weights + tap * pitch, first_weights);
    if (has_second) load_floats<kCount>(weights + (tap + axis.stride) * pitch, second_weights);
#pragma unroll
    for (int at = 0; at <= kOutputs; ++at) {
      unpack<kCount, T>(loaded[at], values[at]);
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        if (at > 0) sums[at - 1][c] += values[at][c] * first_weights[c];
        if (at < kOutputs && has_second) sums[at][c] += values[at][c] * second_weights[c];
      }
    }
  }
}

template <class T, int kCount>
__global__ void __launch_bounds__(kThreads)
    upsample(const __grid_constant__ Upsampling shape, const T* __restrict__ x, const float* packed,
             T* __restrict__ y) {
  const Volume& window = shape.window;
  int sample = thread_index();
  if (sample >= shape.items) return;
  const int channel = take(sample, shape.runs) * kCount, phase = take(sample, shape.stride_x);
  const int left = take(sample, shape.across) * kOutputs * window.x.stride + phase;
  const int row = take(sample, shape.rows), slice = take(sample, shape.slices);
  const FirstTap first_x(window.x, shape.stride_x, left), first_y(window.y, shape.stride_y, row);

  await_previous_kernel();
  float sums[kOutputs][kCount];
  load_floats<kCount>(packed + (shape.taps * shape.pitch + channel), sums[0]);
#pragma unroll
  for (int at = kCount; at < kOutputs * kCount; ++at)
    sums[at / kCount][at % kCount] = sums[0][at % kCount];
#pragma unroll 1
  for (FirstTap z(window.z, shape.stride_z, slice); z.tap < window.z.kernel;
       z.tap += window.z.stride, --z.input)
#pragma unroll 1
    for (FirstTap at = first_y; at.tap < window.y.kernel; at.tap += window.y.stride, --at.input) {
      if (!within(z.input, window.z.input) || !within(at.input, window.y.input)) continue;
      const int input_row = (sample * window.z.input + z.input) * window.y.input + at.input;
      const int tap_row = z.tap * window.y.kernel + at.tap;
      add_row(window.x, shape.pitch, first_x,
              x + (input_row * window.x.input * shape.pitch + channel),
              packed + (tap_row * window.x.kernel * shape.pitch + channel), sums);
    }

  const int output_row = (sample * window.z.output + slice) * window.y.output + row;
  T* first = y + (output_row * window.x.output * shape.pitch + channel);
#pragma unroll
  for (int at = 0; at < kOutputs; ++at)
    if (const int column = left + at * window.x.stride; column < window.x.output)
      store_channels<kCount>(first + column * shape.pitch,
                             pack_activated<T>(sums[at], shape.epilogue), shape.channels - channel);
}

double packed_bytes(const Call& call) {
  return (call.inputs[1].count(2) + 1.0) * call.inputs[0].pitch() * sizeof(float);
}

size_t workspace(const Call& call) {
  if (!is_depthwise(call.geometry<Convolution>())) return 0;
  return std::min(packed_bytes(call), call.workspace_limit());
}

bool applies(const Call& call) {
  return is_usual_depthwise(call) &&
         packed_bytes(call) <= std::min<double>(call.workspace_limit(), kMaxTunedOffset);
}

void run(const Call& call) {
  const Upsampling shape(call, channels_per_run(call));
  const Grid grid{.blocks = ceil_div(int64_t{shape.items}, kThreads),
                  .threads = kThreads,
                  .starts_early = true};
  with_channel_run(call, [&]<class T, int kCount>(T, Constant<kCount>) {
    const ConvolutionBuffers<T> buffers(call);
    float* packed = static_cast<float*>(call.launch.workspace);
    launch_elements(call,
                    PackChannels<T>{buffers, shape.channels, shape.pitch, shape.taps, packed});
    launch(upsample<T, kCount>, call, grid, shape, buffers.x, packed, buffers.y);
  });
}

}  // namespace

const Kernel kCudaDepthwiseChannels{"depthwise_channels", run, applies, workspace,
                                    Layout::ChannelsLast};

}  // namespace trt_plugins::deconv
