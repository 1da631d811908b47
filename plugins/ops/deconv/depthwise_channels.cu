// Channels-last depthwise upsampling with any kernel and stride, on up to three axes. A thread
// takes a run of channels in a few outputs that lie a stride apart. Those share their weights, and
// each one's inputs are its neighbour's, moved by one. In the usual case an output has at most 2 x
// 2 taps, and a thread keeps their weights while it walks down the map.
#include "ops/common/channel_runs.cuh"
#include "ops/convolution/activated.cuh"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv {
namespace {

constexpr int kThreads = 128;
// A thread's outputs, in general and while walking, and how many rows ahead a walker loads.
constexpr int kOutputs = 8, kWalkedRows = 16, kRowsAhead = 4;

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
  Divisor runs, stride_x, stride_y, stride_z;

  Upsampling(const Call& call, int channels_per_thread)
      : window(call.geometry<Convolution>().window.axes),
        epilogue(call.geometry<Convolution>().epilogue),
        channels(call.inputs[0][1]),
        pitch(call.inputs[0].pitch()),
        taps(call.inputs[1].count(2)),
        runs(pitch / channels_per_thread),
        stride_x(window.x.stride),
        stride_y(window.y.stride),
        stride_z(window.z.stride) {}
};

// How many threads lie along each axis of the output. One of x and y counts whole strides, and has
// a thread for each phase of them.
struct Items {
  Divisor x, y, z;
  int count, walked;
};

// An output's first tap, and the input that it meets. Each next tap is a stride further on, and
// meets the input before.
struct FirstTap {
  int tap, input;

  __device__ FirstTap(const Axis& axis, const Divisor& stride, int output)
      : input(output + axis.pad) {
    tap = take(input, stride);
  }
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
    upsample(const __grid_constant__ Upsampling shape, const Items items, const T* __restrict__ x,
             const float* packed, T* __restrict__ y) {
  const Volume& window = shape.window;
  int sample = thread_index();
  if (sample >= items.count) return;
  const int channel = take(sample, shape.runs) * kCount, phase = take(sample, shape.stride_x);
  const int left = take(sample, items.x) * kOutputs * window.x.stride + phase;
  const int row = take(sample, items.y), slice = take(sample, items.z);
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

// Each input row finishes one output, and starts the next.
template <class T, int kCount>
__global__ void __launch_bounds__(kThreads)
    walk_down(const __grid_constant__ Upsampling shape, const Items items, const T* __restrict__ x,
              const float* packed, T* __restrict__ y) {
  const Axis &along_y = shape.window.y, &along_x = shape.window.x;
  int sample = thread_index();
  if (sample >= items.count) return;
  const int channel = take(sample, shape.runs) * kCount, column = take(sample, items.x);
  const int phase = take(sample, shape.stride_y);
  const int top = take(sample, items.y) * items.walked * along_y.stride + phase;
  const FirstTap first_x(along_x, shape.stride_x, column), first_y(along_y, shape.stride_y, top);
  const bool has_second_x = first_x.tap + along_x.stride < along_x.kernel;
  const bool has_second_y = first_y.tap + along_y.stride < along_y.kernel;

  // Loads the next row's two pixels.
  const bool has_pixel[] = {within(first_x.input, along_x.input),
                            has_second_x && within(first_x.input - 1, along_x.input)};
  int row = first_y.input - 1;
  const unsigned rows_end = min(first_y.input + items.walked, along_y.input);
  const T* from =
      x + ((int64_t{sample} * along_y.input + row) * along_x.input + first_x.input) * shape.pitch +
      channel;
  const auto load = [&](ChannelRun<T, kCount>(&pixels)[2]) {
#pragma unroll
    for (int at = 0; at < 2; ++at)
      pixels[at] = has_pixel[at] && unsigned(row) < rows_end
                       ? load_channels<kCount>(at ? advanced(from, -1, shape.pitch) : from)
                       : ChannelRun<T, kCount>{};
    from = advanced(from, 1, along_x.input * shape.pitch);
    ++row;
  };
  ChannelRun<T, kCount> above[2], ahead[kRowsAhead][2];
  load(above);
#pragma unroll
  for (int at = 0; at < kRowsAhead; ++at) load(ahead[at]);

  await_previous_kernel();
  float biases[kCount], weights[2][2][kCount];
  load_floats<kCount>(packed + (shape.taps * shape.pitch + channel), biases);
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    // A tap that does not exist takes the first one's weights, and is never added.
    const int tap_y = first_y.tap + (at / 2 && has_second_y ? along_y.stride : 0);
    const int tap_x = first_x.tap + (at % 2 && has_second_x ? along_x.stride : 0);
    load_floats<kCount>(packed + ((tap_y * along_x.kernel + tap_x) * shape.pitch + channel),
                        weights[at / 2][at % 2]);
  }

  float values[2][kCount], sums[kCount];
  const auto widen_row = [&](const ChannelRun<T, kCount>(&pixels)[2]) {
    unpack<kCount, T>(pixels[0], values[0]);
    unpack<kCount, T>(pixels[1], values[1]);
  };
  const auto add_taps = [&](int tap_y, const float* before) {
#pragma unroll
    for (int c = 0; c < kCount; ++c)
      sums[c] =
          before[c] + values[0][c] * weights[tap_y][0][c] + values[1][c] * weights[tap_y][1][c];
  };
  widen_row(above);
  T* to = y + (((sample * along_y.output + top) * along_x.output + column) * shape.pitch + channel);
  const int end = min(top + items.walked * along_y.stride, along_y.output);
#pragma unroll 1
  for (int output = top; output < end;)
#pragma unroll
    for (int at = 0; at < kRowsAhead; ++at) {
      add_taps(1, biases);
      if (!has_second_y) memcpy(sums, biases, sizeof sums);
      widen_row(ahead[at]);
      load(ahead[at]);
      add_taps(0, sums);
      const auto results = pack_activated<T>(sums, shape.epilogue);
      if (output < end) store_channels<kCount>(to, results, shape.channels - channel);
      to = advanced(to, 1, along_y.stride * along_x.output * shape.pitch);
      output += along_y.stride;
    }
}

bool can_walk(const Volume& window, int rank) {
  const auto has_one_or_two_taps = [](const Axis& axis) {
    return axis.stride <= axis.kernel && axis.kernel <= 2 * axis.stride;
  };
  return rank == 2 && has_one_or_two_taps(window.y) && has_one_or_two_taps(window.x) &&
         window.y.stride <= window.y.output;
}

bool is_depthwise(const Convolution& shape) {
  return shape.in_channels == 1 && shape.out_channels == 1;
}

double packed_bytes(const Call& call) {
  return (call.inputs[1].count(2) + 1.0) * call.inputs[0].pitch() * sizeof(float);
}

size_t workspace(const Call& call) {
  if (!is_depthwise(call.geometry<Convolution>())) return 0;
  return std::min(packed_bytes(call), call.workspace_limit());
}

bool applies(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const Volume window(shape.window.axes);
  const auto is_usual = [](const Axis& axis) { return axis.dilation == 1 && axis.pad >= 0; };
  return is_depthwise(shape) && has_small_volumes(call) && window.is_modest() &&
         std::ranges::all_of(shape.window.axes, is_usual) && window.x.stride <= window.x.output &&
         packed_bytes(call) <= std::min<double>(call.workspace_limit(), kMaxTunedOffset);
}

void run(const Call& call) {
  const Upsampling shape(call, channels_per_run(call));
  const Axis &along_y = shape.window.y, &along_x = shape.window.x;
  const bool walks = can_walk(shape.window, call.inputs[0].rank - 2);
  const int walked = kWalkedRows;
  Items items{walks ? along_x.output : ceil_div(along_x.output, kOutputs * along_x.stride),
              walks ? ceil_div(along_y.output, walked * along_y.stride) : along_y.output,
              shape.window.z.output};
  items.walked = walked;
  items.count = call.inputs[0][0] * items.z.value * items.y.value * items.x.value *
                (walks ? along_y : along_x).stride * shape.runs.value;
  const Grid grid{.blocks = ceil_div(int64_t{items.count}, kThreads),
                  .threads = kThreads,
                  .starts_early = true};
  with_channel_run(call, [&]<class T, int kCount>(T, Constant<kCount>) {
    const ConvolutionBuffers<T> buffers(call);
    float* packed = static_cast<float*>(call.launch.workspace);
    launch_elements(call,
                    PackChannels<T>{buffers, shape.channels, shape.pitch, shape.taps, packed});
    launch(walks ? walk_down<T, kCount> : upsample<T, kCount>, call, grid, shape, items, buffers.x,
           packed, buffers.y);
  });
}

}  // namespace

const Kernel kCudaDepthwiseChannels{"depthwise_channels", run, applies, workspace,
                                    Layout::ChannelsLast};

}  // namespace trt_plugins::deconv
