// Group-wise stereo volumes have so few channels per group that a thread can hold them all, for 4
// pixels of a and 8 of b. It slides that window through every disparity, a quad at a time.
#include "ops/correlation/quads.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kThreads = 128, kChannels = 8;

template <class T>
__global__ void __launch_bounds__(kThreads, 4) slide_left(const __grid_constant__ QuadMaps maps) {
  using Quad = Word<kQuad * sizeof(T)>;
  using Quads = float[kChannels][kQuad];
  int64_t slab = thread_index();
  const int x = take(slab, maps.pitch / kQuad) * kQuad, y = take(slab, maps.y.input);
  if (slab >= maps.slabs) return;
  const int quads = maps.pitched_plane() / kQuad, plane = maps.plane(), valid = maps.x.input - x;
  const int64_t row = slab * maps.channels * quads + y * (maps.pitch / kQuad);
  const auto load = [&](const void* map, int column, Quads& values) {
    const Quad* from = static_cast<const Quad*>(map) + row + column / kQuad;
    const int channels = within(column, maps.pitch) ? maps.channels : 0;
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      unpack<kQuad, T>(c < channels ? __ldg(from + c * quads) : Quad{}, values[c]);
  };

  Quads a, even, odd;
  int v = -maps.lead, column = x + maps.x.first + maps.lead;
  load(maps.a, x, a);
  load(maps.b, column, even);
  T* output = static_cast<T*>(maps.output) + maps.output_offset(slab, 0, v) + y * maps.x.input + x;
  const bool whole = maps.pitch == maps.x.input && is_aligned<kQuad>(output);
  const auto step = [&](const Quads& right, Quads& left) {
    load(maps.b, column -= kQuad, left);
#pragma unroll
    for (int shift = 0; shift < kQuad; ++shift, ++v, output += plane) {
      float sums[kQuad] = {};
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
#pragma unroll
        for (int c = 0; c < kChannels; ++c)
          sums[i] += a[c][i] * (i < shift ? left : right)[c][(i - shift + kQuad) % kQuad];
        sums[i] *= maps.float_scale;
      }
      if (!within(v, maps.x.shifts)) continue;
      if (whole)
        store_aligned<kQuad>(output, sums);
      else
        store_run<kQuad>(output, valid, sums);
    }
  };
  while (v < maps.x.shifts) {
    step(even, odd);
    step(odd, even);
  }
}

bool applies(const Call& call) {
  const auto shape = quad_shape(call);
  return shape && shape->x.step == -1 && shape->y.shifts == 1 && shape->y.first == 0 &&
         shape->channels <= kChannels;
}

void run(const Call& call) {
  const QuadMaps maps = prepare_quads(call);
  const int64_t items = maps.slabs * maps.y.input * (maps.pitch / kQuad);
  with_feature_type(call, [&]<class T>(T) {
    launch(slide_left<T>, call, {ceil_div(items, kThreads), kThreads}, maps);
  });
}

}  // namespace

const Kernel kCudaSliding{"sliding", run, applies, quads_workspace};

}  // namespace trt_plugins::correlation
