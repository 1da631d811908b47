// The gradients of the pointwise form. A thread holds 4 pixels of 8 channels, which share the
// output's gradient under a run of horizontal shifts. That of b is that of a with every shift
// reversed.
#include "ops/correlation/gradients.h"
#include "ops/correlation/quads.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kThreads = 128, kChannels = 8, kShifts = 9, kAdvance = kShifts - 1;

// A map too small to fill the GPU shares its vertical shifts among this many threads at most.
constexpr int kMostSplits = 9;

// Leaves the total of the block's rows of threads in the first.
__device__ __forceinline__ void add_rows(float (&sums)[kChannels][kQuad]) {
  uint4* parts = dynamic_shared<uint4>();
#pragma unroll
  for (int c = 0; c < kChannels; ++c)
    parts[(threadIdx.y * kChannels + c) * blockDim.x + threadIdx.x] = pack<kQuad, float>(sums[c]);
  __syncthreads();
  for (int row = 1; threadIdx.y == 0 && row < blockDim.y; ++row)
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      float part[kQuad];
      unpack<kQuad, float>(parts[(row * kChannels + c) * blockDim.x + threadIdx.x], part);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) sums[c][i] += part[i];
    }
}

// kStep is the step from a pixel to those of the other map that it met.
template <class T, int kStep>
__global__ void __launch_bounds__(kThreads, 4)
    gather_quads(const __grid_constant__ QuadMaps maps, const T* __restrict__ grad, bool of_b) {
  constexpr int kReach = kAdvance * (kStep < 0 ? -kStep : kStep);
  int64_t slab = thread_index();
  const int x = take(slab, maps.pitch / kQuad) * kQuad, y = take(slab, maps.y.input);
  const int first = take(slab, ceil_div(maps.channels, kChannels)) * kChannels,
            channels = maps.channels - first;
  const bool exists = slab < maps.slabs;
  const int sign = of_b ? -1 : 1, width = maps.x.input, plane = maps.plane(),
            pitched_plane = maps.pitched_plane();
  const T* other = static_cast<const T*>(of_b ? maps.a : maps.b) +
                   (slab * maps.channels + first) * pitched_plane;

  float sums[kChannels][kQuad] = {};
  for (int u = threadIdx.y; exists && u < maps.y.shifts; u += blockDim.y) {
    const int row = y + sign * (maps.y.first + u * maps.y.step);
    if (!within(row, maps.y.input)) continue;
    for (int first_v = -maps.lead, end_v = 0; end_v < maps.x.shifts; first_v = end_v) {
      end_v = first_v + kShifts >= maps.x.shifts ? maps.x.shifts : first_v + kAdvance;
      const int met = x + sign * (maps.x.first + first_v * maps.x.step),
                left = kStep < 0 ? met - kReach : met;
      if (left >= width || left + kReach + kQuad <= 0) continue;
      // The output's pixel is a's: our own, or the one that we met.
      float incoming[kShifts][kQuad];
      const T* from = grad + maps.output_offset(slab, u, first_v) + (of_b ? row : y) * width;
#pragma unroll
      for (int v = 0; v < kShifts; ++v, from += plane) {
        const int column = of_b ? met + v * kStep : x;
        const unsigned limit = within(first_v + v, end_v) ? width : 0;
#pragma unroll
        for (int i = 0; i < kQuad; ++i)
          incoming[v][i] = unsigned(column + i) < limit ? float(__ldg(from + column + i)) : 0;
      }
      const T* line = other + (row * maps.pitch + left);
#pragma unroll
      for (int c = 0; c < kChannels; ++c, line += c < channels ? pitched_plane : 0) {
        float window[kReach + kQuad];
        maps.load_window<kReach + kQuad>(line, left, window);
#pragma unroll
        for (int v = 0; v < kShifts; ++v)
#pragma unroll
          for (int i = 0; i < kQuad; ++i)
            if (within(first_v + v, end_v))
              sums[c][i] += incoming[v][i] * window[(kStep < 0 ? kReach : 0) + v * kStep + i];
      }
    }
  }
  if (blockDim.y > 1) add_rows(sums);
  if (!exists || threadIdx.y > 0) return;
  T* to = static_cast<T*>(maps.output) + (slab * maps.channels + first) * plane + y * width + x;
#pragma unroll
  for (int c = 0; c < kChannels; ++c, to += plane) {
#pragma unroll
    for (float& sum : sums[c]) sum *= maps.finish.scale;
    if (c < channels) store_run<kQuad>(to, width - x, sums[c]);
  }
}

bool applies(const Call& call) {
  const auto shape = quad_shape(call);
  return shape && shape->x.stride == 1 && shape->y.stride == 1 && std::abs(shape->x.step) <= 2;
}

template <bool kOfB>
void run(const Call& call) {
  const QuadMaps maps = prepare_quads(call);
  const int64_t items =
      maps.slabs * ceil_div(maps.channels, kChannels) * maps.y.input * (maps.pitch / kQuad);
  const bool small = items < kThreads * device_limits().multiprocessors;
  const unsigned splits = small ? std::min(maps.y.shifts, kMostSplits) : 1,
                 lanes = kThreads / splits;
  const Grid grid{ceil_div(items, lanes),
                  {lanes, splits},
                  splits > 1 ? kThreads * kChannels * sizeof(uint4) : 0};
  with_feature_type(call, [&]<class T>(T) {
    with_constant<-2, -1, 1, 2>(kOfB ? -maps.x.step : maps.x.step, [&]<int kStep>(Constant<kStep>) {
      launch(gather_quads<T, kStep>, call, grid, maps, call.inputs[2].as<T>(), kOfB);
    });
  });
}

}  // namespace

const Kernel kCudaQuadsOfA{"quads", run<false>, applies, quads_workspace};
const Kernel kCudaQuadsOfB{"quads", run<true>, applies, quads_workspace};

}  // namespace trt_plugins::correlation
