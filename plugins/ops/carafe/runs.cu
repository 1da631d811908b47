// CARAFE in either layout, without shared memory. With few channels the masks are most of the
// traffic, and no tile of features is worth staging. A thread reads the masks of a run of outputs
// in one row of one feature pixel, and then its window of each channel through the L1 cache. This
// serves any scale, as in RAFT's upsampling.
//
// This kernel takes window sizes of 3, 5 and 7. It is chosen for groups of up to 4 channels (in
// row-major maps only with has_long_runs()), and for what tiled.cu and channels_last.cu cannot
// take.
#include "ops/carafe/channels_last.cuh"
#include "ops/carafe/softmax.cuh"

namespace trt_plugins::carafe {
namespace {

constexpr int kThreads = 128, kLongRun = 4;
constexpr int kFewChannels = 4, kChannelsPerThread = 32;

struct Numbering {
  // Runs in a row of a feature pixel's outputs.
  Divisor runs, scale, width, height, shares, groups;
  int count;
  // Threads follow the masks in memory. Channels-last logits have a pixel's outputs together.
  bool by_pixel;
  // Whether a run's masks of one tap are one aligned word.
  bool has_words;
};

template <class T, int kTaps, int kRun>
__device__ __forceinline__ void load_weights(const T* first, int tap_step, int output_step,
                                             bool has_words, float (&weights)[kTaps][kRun]) {
  if (kRun > 1 && has_words) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      load_aligned<kRun>(advanced(first, tap, tap_step), weights[tap]);
    return;
  }
#pragma unroll
  for (int at = 0; at < kRun; ++at, first += output_step)
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      weights[tap][at] = float(__ldg(advanced(first, tap, tap_step)));
}

template <class T, int kKernel, int kRun>
__global__ void __launch_bounds__(kThreads)
    reassemble(const __grid_constant__ Plain<T> shape, const __grid_constant__ Numbering order) {
  constexpr int kTaps = kKernel * kKernel;
  int sample = blockIdx.x * kThreads + threadIdx.x;
  if (sample >= order.count) return;
  const int phase_x = take(sample, order.runs) * kRun;
  int phase_y = order.by_pixel ? take(sample, order.scale) : 0;
  const int x = take(sample, order.width);
  if (!order.by_pixel) phase_y = take(sample, order.scale);
  const int y = take(sample, order.height), share = take(sample, order.shares);
  const int group = take(sample, order.groups), scale = shape.scale;
  const int output_row = y * scale + phase_y, column = x * scale + phase_x;
  const int valid = shape.output_width - column;
  if (output_row >= shape.output_height || valid <= 0) return;

  float weights[kTaps][kRun];
  const int phases = shape.from_logits ? scale * scale : 1;
  const int mask_channel_step = shape.masks.channel_step, mask_pixel_step = shape.masks.pixel_step;
  const int mask_offset = shape.from_logits
                              ? (phase_y * scale + phase_x) * mask_channel_step +
                                    (y * shape.width + x) * mask_pixel_step
                              : (output_row * shape.width * scale + column) * mask_pixel_step;
  load_weights(&shape.masks(sample, group * kTaps * phases, 0) + mask_offset,
               phases * mask_channel_step, shape.from_logits ? mask_channel_step : mask_pixel_step,
               order.has_words, weights);
  if (shape.from_logits) softmax(weights);

  const int first = group * shape.channels + share * kChannelsPerThread;
  const int channels = min(kChannelsPerThread, shape.channels - share * kChannelsPerThread);
  const int pitch = shape.features.pixel_step;
  const T* window = &shape.features(sample, first, 0) +
                    ((y - kKernel / 2) * shape.width + x - kKernel / 2) * pitch;
  int64_t offset = shape.output.offset(sample, first, output_row * shape.output_width + column);
  // Two channels at a time, which lie side by side in a channels-last output.
#pragma unroll 1
  for (int left = channels; left > 0; left -= 2) {
    float sums[2][kRun] = {};
#pragma unroll
    for (int c = 0; c < 2; ++c, window += shape.features.channel_step) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int i = tap / kKernel, j = tap % kKernel;
        const bool exists = c < left && within(y + i - kKernel / 2, shape.height) &&
                            within(x + j - kKernel / 2, shape.width);
        const T* from = advanced(window + i * shape.width * pitch, j, pitch);
        const float value = float(exists ? __ldg(from) : T(0.0f));
#pragma unroll
        for (int at = 0; at < kRun; ++at) sums[c][at] += weights[tap][at] * value;
      }
#pragma unroll
      for (int at = 0; shape.residual && at < kRun; ++at)
        if (c < left && at < valid)
          sums[c][at] += float(shape.residual[offset + c * shape.output.channel_step + at * pitch]);
    }
    T* to = shape.output.data + offset;
    if (shape.output.channels_last) {
#pragma unroll
      for (int at = 0; at < kRun; ++at) {
        const float pair[] = {sums[0][at], sums[1][at]};
        store_run<2>(to + at * pitch, at < valid ? left : 0, pair);
      }
    } else {
      store_run<kRun>(to, valid, sums[0]);
      store_run<kRun>(to + shape.output.channel_step, left > 1 ? valid : 0, sums[1]);
    }
    offset += 2 * shape.output.channel_step;
  }
}

bool can_run(const Call& call) {
  const Geometry shape(call);
  const double threads = 1.0 * shape.output_plane() * shape.batch * shape.groups *
                         ceil_div(shape.channels, kChannelsPerThread);
  return shape.kernel >= 3 && shape.kernel <= 7 && has_32_bit_offsets(call) &&
         threads < kMaxTunedOffset;
}

// With an output's masks side by side, longer runs would scatter a warp's loads.
bool has_long_runs(const Call& call) {
  const Geometry shape(call);
  return shape.kernel == 3 && shape.scale % kLongRun == 0 &&
         (shape.from_logits || !call.inputs[1].is_channels_last());
}

void run(const Call& call) {
  const Geometry shape(call);
  const Tensor& masks = call.inputs[1];
  const bool masks_are_channels_last = masks.is_channels_last(),
             by_pixel = masks_are_channels_last && shape.from_logits;
  const bool is_long = has_long_runs(call);
  const int run = is_long ? kLongRun : 1, shares = ceil_div(shape.channels, kChannelsPerThread);
  const bool has_words =
      masks_are_channels_last == shape.from_logits && masks.aligned(run * size_of(call.type()));
  const int count = shape.output_plane() / run * shares * shape.groups * shape.batch;
  const Numbering order{shape.scale / run, shape.scale, shape.width, shape.height, shares,
                        shape.groups,      count,       by_pixel,    has_words};
  with_feature_type(call, [&]<class T>(T) {
    with_constant<3, 5, 7>(shape.kernel, [&]<int kKernel>(Constant<kKernel>) {
      launch(is_long ? reassemble<T, 3, kLongRun> : reassemble<T, kKernel, 1>, call,
             {ceil_div(count, kThreads), kThreads}, Plain<T>(call), order);
    });
  });
  clear_padding(call);
}

bool applies_row_major(const Call& call) {
  const bool is_faster = Geometry(call).channels <= kFewChannels && has_long_runs(call);
  return can_run(call) && (is_faster || !kCudaTiled.applies(call));
}

bool applies_channels_last(const Call& call) {
  return can_run(call) && (Geometry(call).channels <= kFewChannels || !kCudaVectors.applies(call));
}

}  // namespace

const Kernel kCudaRuns{"runs", run, applies_row_major};
const Kernel kCudaRunsLast{"runs_last", run, applies_channels_last, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::carafe
