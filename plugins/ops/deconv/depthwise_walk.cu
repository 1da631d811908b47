// Channels-last depthwise upsampling in which an output has at most 2 x 2 taps, as in bilinear
// upsampling by any factor. A thread keeps the weights of a run of channels and of one phase, and
// walks down a column of the output.
//
// This kernel is the first choice for two-dimensional depthwise calls without dilation whose kernel
// is one to two strides long. A walk is the outputs that one thread computes.
#include "ops/deconv/depthwise_channels.cuh"

namespace trt_plugins::deconv {
namespace {

constexpr int kThreads = 128, kRowsAhead = 4;
// Starting a walk costs about as much as this many outputs.
constexpr int kStartCost = 4;
// Lanes read weights that lie far apart, so long walks start sooner if the weights pass through
// shared memory. Short ones do not. Shorter walks, plain stores and prefetching later rows each
// gain under 2%, or lose.
constexpr int kMostStagedWeights = 16 * kThreads, kLeastStagedLength = 32;

constexpr int blocks_per_multiprocessor(int channels) {
  return channels == 8 ? 4 : channels == 4 ? 5 : 9;
}

struct Walks {
  Axis y, x;
  Epilogue epilogue;
  int channels, pitch;
  Divisor runs, columns, stride_x, stride_y;
  // The outputs of one walk, and how many walks lie below each other.
  int length;
  Divisor down = 1;
  int count;
  // Of a run of channels, and of all.
  Divisor run_weights;
  int weights;
  bool stages_weights;

  // A gap of a word after each run's weights spreads the runs over the banks.
  size_t shared_bytes(int element_size) const {
    return stages_weights ? weights * element_size + runs.value * sizeof(int) : 0;
  }

  Walks(const Call& call, const Convolution& shape, int channels_per_thread)
      : y(shape.window.y()),
        x(shape.window.x()),
        epilogue(shape.epilogue),
        channels(shape.groups),
        pitch(call.inputs[0].pitch()),
        runs(pitch / channels_per_thread),
        columns(x.output),
        stride_x(x.stride),
        stride_y(y.stride),
        run_weights(channels_per_thread * shape.window.taps),
        weights(channels * shape.window.taps) {
    const int side_by_side = shape.batch * y.stride * x.output * runs.value;
    const int outputs = ceil_div(y.output, y.stride);
    length = items_per_block(outputs, kRowsAhead, ceil_div(side_by_side, kThreads),
                             blocks_per_multiprocessor(channels_per_thread), kStartCost);
    down = ceil_div(outputs, length);
    count = side_by_side * down.value;
    stages_weights = weights <= kMostStagedWeights && length >= kLeastStagedLength;
  }
};

template <class T>
__device__ __forceinline__ void stage_weights(const Walks& walks, const T* weight, int gap) {
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int first = threadIdx.x; first < walks.weights; first += kAtOnce * kThreads) {
    T loaded[kAtOnce];
#pragma unroll
    for (int at = 0; at < kAtOnce; ++at)
      loaded[at] = __ldg(weight + min(first + at * kThreads, walks.weights - 1));
#pragma unroll
    for (int at = 0, number = first; at < kAtOnce; ++at, number += kThreads) {
      int run = number;
      take(run, walks.run_weights);
      if (number < walks.weights) dynamic_shared<T>()[number + run * gap] = loaded[at];
    }
  }
  __syncthreads();
}

// Each input row finishes one output, and starts the next.
template <class T, int kCount>
__global__ void __launch_bounds__(kThreads, kHasAmpere ? blocks_per_multiprocessor(kCount) : 1)
    walk_down(const __grid_constant__ Walks walks,
              const __grid_constant__ ConvolutionBuffers<T> buffers) {
  const Axis &along_y = walks.y, &along_x = walks.x;
  int sample = thread_index();
  const bool is_spare = sample >= walks.count;
  const int channel = take(sample, walks.runs) * kCount;
  // Phases read the same inputs, so they share a block.
  const int phase = take(sample, walks.stride_y), column = take(sample, walks.columns);
  // Single channels of padding are cleared afterwards, which saves a test in every step.
  const bool is_idle = is_spare || (kCount == 1 && channel >= walks.channels);
  const int real_channels = kCount == 1 ? 1 : walks.channels - channel;
  const int top = take(sample, walks.down) * walks.length * along_y.stride + phase;
  const FirstTap first_x(along_x, walks.stride_x, column), first_y(along_y, walks.stride_y, top);
  const bool has_second_x = first_x.tap + along_x.stride < along_x.kernel;
  const bool has_second_y = first_y.tap + along_y.stride < along_y.kernel;

  // Loads the next row's two pixels.
  const bool has_pixel[] = {within(first_x.input, along_x.input),
                            has_second_x && within(first_x.input - 1, along_x.input)};
  int row = first_y.input - 1;
  const unsigned rows_end = is_idle ? 0 : min(first_y.input + walks.length, along_y.input);
  const T* from =
      buffers.x +
      ((int64_t{sample} * along_y.input + row) * along_x.input + first_x.input) * walks.pitch +
      channel;
  const auto load = [&](ChannelRun<T, kCount>(&pixels)[2]) {
#pragma unroll
    for (int at = 0; at < 2; ++at)
      pixels[at] = has_pixel[at] && unsigned(row) < rows_end
                       ? load_channels<kCount>(at ? advanced(from, -1, walks.pitch) : from)
                       : ChannelRun<T, kCount>{};
    from = advanced(from, 1, along_x.input * walks.pitch);
    ++row;
  };
  ChannelRun<T, kCount> above[2], ahead[kRowsAhead][2];
  load(above);
#pragma unroll
  for (int at = 0; at < kRowsAhead; ++at) load(ahead[at]);

  float biases[kCount];
#pragma unroll
  for (int c = 0; c < kCount; ++c)
    biases[c] = buffers.bias_of(min(channel + c, walks.channels - 1));
  constexpr int kGap = sizeof(int) / sizeof(T);
  const T* all_weights = buffers.weight;
  if (walks.stages_weights) {
    stage_weights(walks, buffers.weight, kGap);
    all_weights = dynamic_shared<T>() + min(channel, walks.channels - 1) / kCount * kGap;
  }
  if (is_idle) return;

  float weights[2][2][kCount];
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    const int source = min(channel + c, walks.channels - 1);
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int i = at / 2, j = at % 2;
      // A tap that does not exist takes the first one's weights, and adds nothing.
      const int tap_y = first_y.tap + (i && has_second_y ? along_y.stride : 0);
      const int tap_x = first_x.tap + (j && has_second_x ? along_x.stride : 0);
      const unsigned offset = (source * along_y.kernel + tap_y) * along_x.kernel + tap_x;
      weights[i][j][c] = float(all_weights[offset]);
    }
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
  T* to = buffers.y +
          (((sample * along_y.output + top) * along_x.output + column) * walks.pitch + channel);
  const int end = min(top + walks.length * along_y.stride, along_y.output);
#pragma unroll 1
  for (int output = top; output < end;)
#pragma unroll
    for (int at = 0; at < kRowsAhead; ++at) {
      add_taps(1, biases);
      if (!has_second_y) memcpy(sums, biases, sizeof sums);
      widen_row(ahead[at]);
      load(ahead[at]);
      add_taps(0, sums);
      const auto results = pack_activated<T>(sums, walks.epilogue);
      if (output < end) store_channels<kCount>(to, results, real_channels);
      to = advanced(to, 1, along_y.stride * along_x.output * walks.pitch);
      output += along_y.stride;
    }
}

bool applies(const Call& call) {
  const Window& window = call.geometry<Convolution>().window;
  const auto has_one_or_two_taps = [](const Axis& axis) {
    return axis.dilation == 1 && axis.stride <= axis.kernel && axis.kernel <= 2 * axis.stride;
  };
  return is_usual_depthwise(call) && window.rank == 2 && has_one_or_two_taps(window.y()) &&
         has_one_or_two_taps(window.x()) && call.outputs[0].stored_count() < kMaxTunedOffset;
}

void run(const Call& call) {
  with_channel_run(call, [&]<class T, int kCount>(T, Constant<kCount>) {
    const Walks walks(call, call.geometry<Convolution>(), kCount);
    launch(walk_down<T, kCount>, call,
           {ceil_div(int64_t{walks.count}, kThreads), kThreads, walks.shared_bytes(sizeof(T))},
           walks, ConvolutionBuffers<T>(call));
    if (kCount == 1) clear_padding(call);
  });
}

}  // namespace

const Kernel kCudaDepthwiseWalk{"depthwise_walk", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::deconv
