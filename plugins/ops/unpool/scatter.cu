// Channels-last unpooling of any rank, with windows of any size that do not overlap. Indices inside
// their own windows then never collide, so the output is zeroed and each source stores its value.
// That writes the output twice, and takes twice as long as channels.cu where both apply.
#include "ops/unpool/claims.cuh"

namespace trt_plugins::unpool {
namespace {

constexpr int kThreads = 256, kPerThread = 4;

struct ScatterAxis : Axis {
  Divisor inputs = 1, outputs = 1;
};

struct Plan {
  ScatterAxis axes[kMaxAxes];
  int rank, count, output_pixels;
  Divisor channels, pixels;
  // What an index counts within, and from one plane's indices to the next one's.
  int64_t region_size;
  int index_step;

  explicit Plan(const Call& call)
      : rank(call.inputs[0].rank - 2),
        count(call.inputs[0].count()),
        output_pixels(call.outputs[0].count(2)),
        channels(call.inputs[0][1]),
        pixels(call.inputs[0].count(2)),
        region_size(Geometry(call).targets),
        index_step(Geometry(call).regions == 1 ? output_pixels : 0) {
    const Window window = window_of(call);
    for (int at = 0; at < kMaxAxes; ++at)
      axes[at] = {window.axes[at], window.axes[at].input, window.axes[at].output};
  }

  // Of a pixel of y, and the window of a pixel of x.
  __device__ bool is_in_window(int target, int source) const {
    if (!within(target, output_pixels)) return false;
    bool inside = true;
#pragma unroll
    for (int at = kMaxAxes - 1; at >= 0; --at) {
      if (at < kMaxAxes - rank) break;
      const ScatterAxis& axis = axes[at];
      const int64_t start = int64_t{take(source, axis.inputs)} * axis.stride - axis.pad;
      inside &= within(take(target, axis.outputs) - start, axis.kernel);
    }
    return inside;
  }
};

template <class Bits>
struct Source {
  int sample, channel, pixel;
  Bits value;
  int64_t index = -1;
};

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    scatter(const __grid_constant__ Plan plan, const Map<const Bits> x,
            const Map<const int64_t> indices, const Map<Bits> y, bool* flag) {
  Source<Bits> sources[kPerThread];
#pragma unroll
  for (int at = 0; at < kPerThread; ++at) {
    auto& [sample, channel, pixel, value, index] = sources[at];
    sample = (blockIdx.x * kPerThread + at) * kThreads + threadIdx.x;
    if (sample >= plan.count) break;
    channel = take(sample, plan.channels);
    pixel = take(sample, plan.pixels);
    value = __ldg(&x(sample, channel, pixel));
    index = __ldg(&indices(sample, channel, pixel));
  }
#pragma unroll
  for (const auto& [sample, channel, pixel, value, index] : sources) {
    if (!within(index, plan.region_size)) continue;
    const int target = int(index) - (sample * plan.channels.value + channel) * plan.index_step;
    if (plan.is_in_window(target, pixel))
      y(sample, channel, target) = value;
    else
      *flag = true;
  }
}

bool applies(const Call& call) {
  const auto overlaps = [](const Axis& axis) { return axis.kernel > axis.stride; };
  return std::max(call.inputs[0].stored_count(), call.outputs[0].stored_count()) <
             kMaxTunedOffset &&
         std::ranges::none_of(window_of(call).axes, overlaps);
}

void run(const Call& call) {
  const Plan plan(call);
  reset(call);
  clear(call, call.outputs[0].data, call.outputs[0].bytes());
  // Values are only moved, so bfloat16 takes the code of float16.
  with_constant<2, 4>(size_of(call.type()), [&]<int kBytes>(Constant<kBytes>) {
    using Bits = Word<kBytes>;
    launch(scatter<Bits>, call, {ceil_div(plan.count, kThreads * kPerThread), kThreads}, plan,
           Map<const Bits>(call.inputs[0]), Map<const int64_t>(call.inputs[1]),
           Map<Bits>(call.outputs[0]), Workspace(call).flags);
  });
  redo_if_flagged(call, 1);
}

}  // namespace

const Kernel kCudaScatter{"scatter", run, applies, workspace, Layout::ChannelsLast};

}  // namespace trt_plugins::unpool
