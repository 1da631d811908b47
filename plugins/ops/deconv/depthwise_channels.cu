// Channels-last depthwise upsampling with any kernel, stride and dilation, on up to three axes. A
// thread takes a run of channels in a few outputs of a row that share their weights. Each one's
// inputs are its neighbour's, moved by one step.
//
// This kernel takes the depthwise calls that depthwise_walk.cu does not, up to 36 taps per output.
#include "ops/common/transposed.h"
#include "ops/deconv/depthwise_channels.cuh"

namespace trt_plugins::deconv {
namespace {

constexpr int kThreads = 128;
// Per thread, by the length of its run.
constexpr int outputs_for(int channels) { return channels == 1 ? 16 : 8; }
// The longest run of a call that does not pack its weights.
constexpr int kUnpackedChannels = 2;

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

// An axis, and the steps from one of an output's taps to its next, which meets an earlier input.
struct SteppedAxis : Axis {
  int tap_step, input_step;
  Divisor by_stride;

  explicit SteppedAxis(const Axis& axis)
      : Axis(axis),
        tap_step(stride / common_divisor(stride, dilation)),
        input_step(dilation / common_divisor(stride, dilation)),
        by_stride(stride) {}

  // If the output has no tap, this one lies past the kernel.
  __device__ FirstTap first_tap(int output) const {
    FirstTap first(*this, by_stride, output);
    if (dilation == 1) return first;
    // How far the output lies past that input's first tap.
    const int distance = first.tap;
#pragma unroll 1
    for (first.tap = 0; first.tap < min(tap_step, kernel); ++first.tap) {
      int back = first.tap * dilation + stride - distance;
      if (take(back, by_stride)) continue;
      first.input -= back - 1;
      return first;
    }
    first.tap = kernel;
    return first;
  }
};

struct Upsampling {
  SteppedAxis z, y, x;
  Epilogue epilogue;
  int channels, pitch, taps;
  // Outputs that lie a period apart have the same taps, and inputs one step apart.
  Divisor runs, period, across, rows, slices;
  int items;

  Upsampling(const Call& call, const Convolution& shape, int channels_per_thread)
      : z(shape.window.axes[kMaxAxes - 3]),
        y(shape.window.y()),
        x(shape.window.x()),
        epilogue(shape.epilogue),
        channels(shape.groups),
        pitch(call.inputs[0].pitch()),
        taps(shape.window.taps),
        runs(pitch / channels_per_thread),
        period(x.stride * x.input_step),
        across(ceil_div(x.output, outputs_for(channels_per_thread) * period.value)),
        rows(y.output),
        slices(z.output),
        items(shape.batch * slices.value * rows.value * across.value * period.value * runs.value) {}
};

// Those of a run of channels.
template <class T, int kCount>
struct Weights {
  const Upsampling& shape;
  const ConvolutionBuffers<T>& buffers;
  // Null in a small call, which is faster without the launch that packs them.
  const float* packed;
  int channel;

  // The tap after the last is the bias.
  __device__ __forceinline__ void load(int tap, float (&values)[kCount]) const {
    constexpr int kPiece = std::min(kCount, 4);
    if (kCount > kUnpackedChannels || packed) {
#pragma unroll
      for (int c = 0; c < kCount; c += kPiece)
        load_aligned<kPiece>(packed + (tap * shape.pitch + channel + c), values + c);
    } else {
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        const int source = min(channel + c, shape.channels - 1);
        values[c] = tap < shape.taps ? float(__ldg(buffers.weight + (source * shape.taps + tap)))
                                     : buffers.bias_of(source);
      }
    }
  }
};

// Adds one row's taps, two at a time, since those meet nearly the same inputs.
template <class T, int kCount, int kOutputs>
__device__ __forceinline__ void add_row(const SteppedAxis& axis, int pitch, FirstTap first,
                                        const T* row, const Weights<T, kCount>& weights,
                                        int tap_row, float (&sums)[kOutputs][kCount]) {
#pragma unroll 1
  for (int tap = first.tap, left = first.input - axis.input_step; tap < axis.kernel;
       tap += 2 * axis.tap_step, left -= 2 * axis.input_step) {
    ChannelRun<T, kCount> loaded[kOutputs + 1] = {};
#pragma unroll
    for (int at = 0, input = left; at <= kOutputs; ++at, input += axis.input_step)
      if (within(input, axis.input)) loaded[at] = load_channels<kCount>(row + input * pitch);
    const bool has_second = tap + axis.tap_step < axis.kernel;
    float first_weights[kCount], second_weights[kCount], values[kOutputs + 1][kCount];
    weights.load(tap_row * axis.kernel + tap, first_weights);
    if (has_second) weights.load(tap_row * axis.kernel + tap + axis.tap_step, second_weights);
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
    upsample(const __grid_constant__ Upsampling shape,
             const __grid_constant__ ConvolutionBuffers<T> buffers, const float* packed) {
  constexpr int kOutputs = outputs_for(kCount);
  const SteppedAxis &along_z = shape.z, &along_y = shape.y, &along_x = shape.x;
  int sample = thread_index();
  if (sample >= shape.items) return;
  const int channel = take(sample, shape.runs) * kCount, phase = take(sample, shape.period);
  const int left = take(sample, shape.across) * kOutputs * shape.period.value + phase;
  const int row = take(sample, shape.rows), slice = take(sample, shape.slices);
  const FirstTap first_x = along_x.first_tap(left), first_y = along_y.first_tap(row);

  await_previous_kernel();
  const Weights<T, kCount> weights{shape, buffers, packed, channel};
  float sums[kOutputs][kCount];
  weights.load(shape.taps, sums[0]);
#pragma unroll
  for (int at = 1; at < kOutputs; ++at) memcpy(sums[at], sums[0], sizeof sums[0]);
#pragma unroll 1
  for (FirstTap z = along_z.first_tap(slice); z.tap < along_z.kernel;
       z.tap += along_z.tap_step, z.input -= along_z.input_step)
#pragma unroll 1
    for (FirstTap y = first_y; y.tap < along_y.kernel;
         y.tap += along_y.tap_step, y.input -= along_y.input_step) {
      if (!within(z.input, along_z.input) || !within(y.input, along_y.input)) continue;
      const int input_row = (sample * along_z.input + z.input) * along_y.input + y.input;
      add_row(along_x, shape.pitch, first_x,
              buffers.x + (input_row * along_x.input * shape.pitch + channel), weights,
              z.tap * along_y.kernel + y.tap, sums);
    }

  const int output_row = (sample * along_z.output + slice) * along_y.output + row;
  T* first = buffers.y + (output_row * along_x.output * shape.pitch + channel);
#pragma unroll
  for (int at = 0; at < kOutputs; ++at)
    if (const int column = left + at * shape.period.value; column < along_x.output)
      store_channels<kCount>(first + column * shape.pitch,
                             pack_activated<T>(sums[at], shape.epilogue), shape.channels - channel);
}

double packed_bytes(const Call& call) {
  return (call.inputs[1].count(2) + 1.0) * call.inputs[0].pitch() * sizeof(float);
}

size_t workspace(const Call& call) {
  const bool packs =
      is_depthwise(call.geometry<Convolution>()) && packed_bytes(call) < kMaxTunedOffset;
  return packs ? packed_bytes(call) : 0;
}

bool applies(const Call& call) {
  // With more taps per output, the row-major kernel is faster, even between copies.
  constexpr int kMostTaps = 36;
  double taps = 1;
  const Window& window = call.geometry<Convolution>().window;
  for (const Axis& axis : window.axes) taps *= ceil_div<int64_t>(axis.kernel, axis.stride);
  // So that there are no more items than outputs.
  const bool spans_a_period = 1.0 * window.x().stride * window.x().dilation <= window.x().output;
  return is_usual_depthwise(call) && spans_a_period && taps <= kMostTaps &&
         packed_bytes(call) < kMaxTunedOffset;
}

void run(const Call& call) {
  constexpr int kMostUnpackedOutputs = 1 << 21;
  const bool packs = call.outputs[0].count() > kMostUnpackedOutputs;
  const auto run_with = [&]<class T, int kCount>(T, Constant<kCount>) {
    const Upsampling shape(call, call.geometry<Convolution>(), kCount);
    const ConvolutionBuffers<T> buffers(call);
    float* packed = packs ? static_cast<float*>(call.launch.workspace) : nullptr;
    if (packs)
      launch_elements(call,
                      PackChannels<T>{buffers, shape.channels, shape.pitch, shape.taps, packed});
    const Grid grid{.blocks = ceil_div(int64_t{shape.items}, kThreads),
                    .threads = kThreads,
                    .starts_early = packs};
    launch(upsample<T, kCount>, call, grid, shape, buffers, packed);
  };
  packs ? with_channel_run(call, run_with) : with_channel_run<kUnpackedChannels>(call, run_with);
}

}  // namespace

const Kernel kCudaDepthwiseChannels{"depthwise_channels", run, applies, workspace,
                                    Layout::ChannelsLast};

// The kernel "transposed", listed early so that no dense kernel takes the other depthwise calls.
const Kernel kCudaDepthwiseTransposed{
    "depthwise_transposed", [](const Call& call) { kCudaTransposed.run(call); },
    [](const Call& call) {
      return kCudaDepthwiseTiles.applies(call) && kCudaTransposed.applies(call);
    },
    [](const Call& call) { return kCudaTransposed.workspace(call); }, Layout::ChannelsLast};

}  // namespace trt_plugins::deconv
