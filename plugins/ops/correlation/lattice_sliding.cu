// Group-wise stereo volumes with channels last. A group has so few channels that a thread can hold
// 8 pixels of b. It slides that window along a row, and writes one vector of shifts per pixel.
#include "ops/correlation/lattice_runs.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kThreads = 128, kChannels = 8, kShifts = 8;
// A thread's pixels, and how many of them it loads ahead.
constexpr int kLength = 32, kAhead = 8;

template <class T>
__global__ void __launch_bounds__(kThreads, 3) slide(const __grid_constant__ RunCall<T> call) {
  // In float32, two lanes share the channels, and each keeps half of the shifts.
  constexpr int kVector = kPerVector<T>, kLanes = kChannels / kVector;
  const Pointwise& shape = call.shape;
  const Run<T> run(call, kLanes, kShifts);
  const int step = shape.x.step, stride = step * call.maps.pixel_step,
            pitch = call.output.pixel_step;
  const int readable = run.has_b_row ? shape.x.input : 0, writable = run.exists ? shape.x.input : 0;
  const auto load = [&](const T* first, int first_column, int i) {
    return within(first_column + i * step, readable)
               ? __ldg(reinterpret_cast<const uint4*>(advanced(first, i, stride)))
               : uint4{};
  };

  uint4 first_window[kShifts - 1], a_ahead[kAhead], b_ahead[kAhead];
#pragma unroll
  for (int j = 0; j < kShifts - 1; ++j) first_window[j] = load(run.b, run.b_column, j);
  const T *a = run.a, *b = advanced(run.b, kShifts - 1, stride);
  int x = run.x;
  const int b_distance = run.b_column - x + (kShifts - 1) * step;
#pragma unroll
  for (int i = 0; i < kAhead; ++i)
    a_ahead[i] = load(a, x, i), b_ahead[i] = load(b, x + b_distance, i);
  float window[kShifts][kVector];
#pragma unroll
  for (int j = 0; j < kShifts - 1; ++j) unpack<kVector, T>(first_window[j], window[j]);

  T* to = run.output_pixel(call, x) + run.channel + threadIdx.x % kLanes * kVector;
#pragma unroll 1
  for (int done = 0; done < call.runs.length; done += kShifts) {
#pragma unroll
    for (int i = 0; i < kShifts; ++i) {
      float of_a[kVector], sums[kShifts] = {};
      unpack<kVector, T>(a_ahead[i % kAhead], of_a);
      unpack<kVector, T>(b_ahead[i % kAhead], window[(i + kShifts - 1) % kShifts]);
      a_ahead[i % kAhead] = load(a, x, i + kAhead);
      b_ahead[i % kAhead] = load(b, x + b_distance, i + kAhead);
#pragma unroll
      for (int c = 0; c < kVector; ++c)
#pragma unroll
        for (int v = 0; v < kShifts; ++v) sums[v] += of_a[c] * window[(i + v) % kShifts][c];
      if constexpr (kLanes == 2) add_across_lanes<kVector>(sums, sums + kVector, 1);
      float results[kVector];
#pragma unroll
      for (int v = 0; v < kVector; ++v) results[v] = sums[v];
      call.epilogue.scale_and_make_leaky(results);
      if (within(x + i * step, writable))
        store_aligned<kVector>(advanced(to, i, step * pitch), results);
    }
    a = advanced(a, kShifts, stride), b = advanced(b, kShifts, stride);
    to = advanced(to, kShifts, step * pitch), x += kShifts * step;
  }
}

bool applies(const Call& call) {
  const auto shape = lattice_shape(call);
  return shape && shape->channels == kChannels && shape->x.shifts % kShifts == 0 &&
         std::abs(shape->x.step) == 1 && call.outputs[0].pitch() % kShifts == 0 &&
         call.outputs[0].aligned(16) && has_whole_vectors(call, *shape) &&
         count_runs(*shape, kShifts, kShifts) < kMaxTunedOffset;
}

void run(const Call& call) {
  const Pointwise shape = *lattice_shape(call);
  with_feature_type(call, [&]<class T>(T) {
    const RunCall<T> runs(call, shape, kLength, kShifts);
    launch(slide<T>, call,
           {ceil_div(int64_t{runs.count} * kChannels / kPerVector<T>, kThreads), kThreads}, runs);
  });
  clear_channels(call, shape.volume_channels());
}

}  // namespace

const Kernel kCudaLatticeSliding{"lattice_sliding", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::correlation
