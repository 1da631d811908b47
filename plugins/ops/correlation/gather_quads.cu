// Row-major gradients straight from global memory, for a horizontal step of 1 or -1. A thread holds
// 4 pixels of 8 channels, and slides over the pixels of the other map that they meet, a quad at a
// time. It is chosen for stereo, groups of up to 8 channels, and maps too small to fill the GPU
// with tiles.
#include "ops/correlation/branchless.cuh"
#include "ops/correlation/gradients.h"
#include "ops/correlation/quads.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kThreads = 128, kChannels = 8;
// How many shifts ahead the weights are brought into the L2 cache.
constexpr int kPrefetched = 3 * kQuad;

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

// A thread's quad. The search is as its own map sees it.
template <class T, int kStep>
struct QuadGather {
  static constexpr unsigned kAllShifts = (1 << kQuad) - 1;
  const QuadMaps& maps;
  const T* grad;
  bool of_b;
  int64_t sample_group;
  int x, y, first_channel;

  __device__ QuadGather(const QuadMaps& of_call, const T* of_output, bool is_b)
      : maps(of_call), grad(of_output), of_b(is_b) {
    unsigned rest = thread_index();
    x = take(rest, maps.pitch / kQuad) * kQuad;
    y = take(rest, maps.y.input);
    first_channel = take(rest, ceil_div(maps.channels, kChannels)) * kChannels;
    sample_group = rest;
  }

  // Those of 4 pixels from `column` on, at any address. Those outside the row are 0.
  static __device__ __forceinline__ void load_weights(const T* from, int column, int width,
                                                      float (&weights)[kQuad]) {
    const unsigned bits[] = {
        load_if<0>(within(column, width), from), load_if<1>(within(column + 1, width), from),
        load_if<2>(within(column + 2, width), from), load_if<3>(within(column + 3, width), from)};
#pragma unroll
    for (int i = 0; i < kQuad; ++i) weights[i] = float(bits_as<T>(Word<sizeof(T)>(bits[i])));
  }

  // `shifts` has a bit for each one that exists. The first meets `near`, and the others move
  // towards `far`.
  static __device__ __forceinline__ void add_shifts(unsigned shifts,
                                                    const float (&weights)[kQuad][kQuad],
                                                    const Quad<T> (&near)[kChannels],
                                                    const Quad<T> (&far)[kChannels],
                                                    float (&sums)[kChannels][kQuad]) {
#pragma unroll
    for (int v = 0; v < kQuad; ++v) {
      if (!(shifts & 1 << v)) continue;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        float window[2 * kQuad];
        unpack<kQuad, T>(kStep > 0 ? near[c] : far[c], window);
        unpack<kQuad, T>(kStep > 0 ? far[c] : near[c], window + kQuad);
#pragma unroll
        for (int i = 0; i < kQuad; ++i)
          sums[c][i] += weights[v][i] * window[kStep > 0 ? i + v : kQuad + i - v];
      }
    }
  }

  __device__ __forceinline__ void add_row(int u, int row, float (&sums)[kChannels][kQuad]) const {
    const int width = maps.x.input, plane = maps.pitched_plane(),
              channels = maps.channels - first_channel;
    int other = x + maps.x.first - maps.extra_shifts * kStep;
    const T* line = static_cast<const T*>(of_b ? maps.a : maps.b) +
                    (sample_group * maps.channels + first_channel) * plane + row * maps.pitch;
    const auto load_other = [&](int column, Quad<T>(&quads)[kChannels]) {
      const int present = within(column, maps.pitch) ? channels : 0;
      const T* from = line + column;
#pragma unroll
      for (int c = 0; c < kChannels; ++c, from = advanced(from, 1, plane))
        quads[c] = load_if(c < present, reinterpret_cast<const Quad<T>*>(from));
    };
    // The output's pixel is a's: our own, or the one that it meets.
    const T* from = grad + maps.output_offset(sample_group, u, -maps.extra_shifts) +
                    (of_b ? row * width + other : y * width + x);
    const int shift_step = maps.plane() + (of_b ? kStep : 0);

    Quad<T> near[kChannels], far[kChannels];
    load_other(other, near);
#pragma unroll 1
    for (int first_v = -maps.extra_shifts; first_v < maps.x.shifts;
         first_v += kQuad, other += kStep * kQuad) {
      // Adjacent threads take turns with the shifts.
      const int ahead = kPrefetched + threadIdx.x % kQuad;
      if (first_v + ahead < maps.x.shifts && within(other + ahead * kStep, width))
        prefetch(advanced(from, ahead, shift_step));
      load_other(other + kStep * kQuad, far);
      float weights[kQuad][kQuad];
      unsigned shifts = 0;
#pragma unroll
      for (int v = 0; v < kQuad; ++v, from = advanced(from, 1, shift_step)) {
        const bool has_shift = within(first_v + v, maps.x.shifts);
        shifts |= has_shift << v;
        load_weights(from, of_b ? other + v * kStep : x, has_shift ? width : 0, weights[v]);
      }
      // The first call has no tests left.
      if (shifts == kAllShifts)
        add_shifts(kAllShifts, weights, near, far, sums);
      else
        add_shifts(shifts, weights, near, far, sums);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) near[c] = far[c];
    }
  }

  __device__ __forceinline__ void write(float (&sums)[kChannels][kQuad]) const {
    T* to = static_cast<T*>(maps.output) +
            (sample_group * maps.channels + first_channel) * maps.plane() + y * maps.x.input + x;
#pragma unroll
    for (int c = 0; c < kChannels; ++c, to += maps.plane()) {
#pragma unroll
      for (float& sum : sums[c]) sum *= maps.finish.scale;
      if (first_channel + c < maps.channels) store_run<kQuad>(to, maps.x.input - x, sums[c]);
    }
  }
};

template <class T, int kStep>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 3)
    gather_quads(const __grid_constant__ QuadMaps maps, const T* grad, bool of_b) {
  const QuadGather<T, kStep> quad(maps, grad, of_b);
  const bool exists = quad.sample_group < maps.sample_groups;
  float sums[kChannels][kQuad] = {};
  for (int u = threadIdx.y; exists && u < maps.y.shifts; u += blockDim.y)
    if (const int row = quad.y + maps.y.first + u * maps.y.step; within(row, maps.y.input))
      quad.add_row(u, row, sums);
  if (blockDim.y > 1) add_rows(sums);
  if (exists && threadIdx.y == 0) quad.write(sums);
}

int64_t count_items(const Pointwise& shape) {
  return shape.sample_groups * ceil_div(shape.channels, kChannels) * shape.y.input *
         ceil_div(shape.x.input, kQuad);
}

bool is_small(const Pointwise& shape) {
  return count_items(shape) < kThreads / 2 * device_limits().multiprocessors;
}

bool applies(const Call& call) {
  const auto shape = quad_shape(call);
  return shape && shape->x.stride == 1 && shape->y.stride == 1 && std::abs(shape->x.step) == 1 &&
         count_items(*shape) < kMaxTunedOffset &&
         (shape->y.shifts < 3 || shape->channels <= kChannels || is_small(*shape));
}

void run(const Call& call) {
  QuadMaps maps = prepare_quads(call);
  static_cast<Pointwise&>(maps) = own_search(call, maps);
  const unsigned splits = is_small(maps) ? std::min(maps.y.shifts, kMostSplits) : 1,
                 lanes = kThreads / splits;
  const Grid grid{ceil_div(count_items(maps), lanes),
                  {lanes, splits},
                  splits > 1 ? kThreads * kChannels * sizeof(uint4) : 0};
  with_feature_type(call, [&]<class T>(T) {
    launch(maps.x.step > 0 ? gather_quads<T, 1> : gather_quads<T, -1>, call, grid, maps,
           call.inputs[2].as<T>(), is_of_b(call));
  });
}

}  // namespace

const Kernel kCudaQuads{"quads", run, applies, quads_workspace};

}  // namespace trt_plugins::correlation
