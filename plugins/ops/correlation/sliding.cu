// Group-wise stereo volumes have so few channels per group that a thread can hold them all, for 4
// pixels of a and 8 of b. It slides that window through every disparity, a quad at a time.
//
// This kernel takes row-major searches along one row, with a step of -1 and groups of up to 8
// channels.
#include "ops/correlation/quads.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kThreads = 128, kChannels = 8;

// The row and the first pixel of a quad of the padded maps.
struct Position {
  int64_t sample_group;
  int y, x;

  __device__ Position(const QuadMaps& maps, int64_t quad) : sample_group(quad) {
    x = take(sample_group, maps.pitch / kQuad) * kQuad;
    y = take(sample_group, maps.y.input);
  }
  __device__ int64_t output_offset(const QuadMaps& maps) const {
    return maps.output_offset(sample_group, 0, -maps.extra_shifts) + y * maps.x.input + x;
  }
};

template <class T>
struct AlignedWriter {
  T* to;
  int plane;
  bool exists;

  __device__ explicit AlignedWriter(const QuadMaps& maps, const Position& own)
      : to(static_cast<T*>(maps.output) + own.output_offset(maps)),
        plane(maps.plane()),
        exists(own.sample_group < maps.sample_groups) {}

  __device__ void write_next(Quad<T> quad, bool wanted) {
    if (exists && wanted) __stcs(reinterpret_cast<Quad<T>*>(to), quad);
    to = advanced(to, 1, plane);
  }
};

// Where rows are not aligned, a warp exchanges pixels so that adjacent lanes write adjacent ones.
template <class T>
struct ExchangingWriter {
  T* to[kQuad];
  int plane;
  bool exists[kQuad];

  __device__ explicit ExchangingWriter(const QuadMaps& maps, const Position& own)
      : plane(maps.plane()) {
    const int lane = threadIdx.x % kWarp, place_in_quad = lane % kQuad,
              valid = own.sample_group < maps.sample_groups ? maps.x.input - own.x : 0;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int owner = (i * kWarp + lane) / kQuad;
      to[i] = static_cast<T*>(maps.output) + place_in_quad +
              __shfl_sync(kWholeWarp, own.output_offset(maps), owner);
      exists[i] = place_in_quad < __shfl_sync(kWholeWarp, valid, owner);
    }
  }

  __device__ void write_next(Quad<T> quad, bool wanted) {
    __shared__ Quad<T> quads[kThreads / kWarp][kWarp];
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    __syncwarp();
    quads[warp][lane] = quad;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      T pixel;
      memcpy(&pixel, reinterpret_cast<const T*>(quads[warp]) + i * kWarp + lane, sizeof pixel);
      if (exists[i] && wanted) *to[i] = pixel;
      to[i] = advanced(to[i], 1, plane);
    }
  }
};

template <class T, class Writer, bool kLeaky>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 3)
    slide_left(const __grid_constant__ QuadMaps maps) {
  using Packed = Quad<T>[kChannels];
  using Quads = float[kChannels][kQuad];
  const Position own(maps, thread_index());
  const int plane = maps.pitched_plane();
  const int64_t row = own.sample_group * maps.channels * plane + own.y * maps.pitch;
  const auto load = [&](const void* map, int column, Packed& quads) {
    const T* from = static_cast<const T*>(map) + row + column;
    const int channels =
        own.sample_group < maps.sample_groups && within(column, maps.pitch) ? maps.channels : 0;
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      quads[c] = c < channels ? __ldg(reinterpret_cast<const Quad<T>*>(advanced(from, c, plane)))
                              : Quad<T>{};
  };
  const auto widen_all = [](const Packed& quads, Quads& values) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) unpack<kQuad, T>(quads[c], values[c]);
  };

  int v = -maps.extra_shifts, column = own.x + maps.x.first + maps.extra_shifts;
  Packed of_a, first, next;
  load(maps.a, own.x, of_a);
  load(maps.b, column, first);
  load(maps.b, column -= kQuad, next);
  Writer writer(maps, own);
  Quads a, even, odd;
  widen_all(of_a, a);
  widen_all(first, even);
  const auto step = [&](const Quads& right, Quads& left) {
    widen_all(next, left);
    float sums[kQuad][kQuad] = {};
#pragma unroll
    for (int at = 0; at < kQuad * kQuad; ++at) {
      // Pixel i meets pixel i - shift of b, which lies in the left quad if that is negative.
      const int shift = at / kQuad, i = at % kQuad;
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        sums[shift][i] += a[c][i] * (i < shift ? left : right)[c][(i - shift + kQuad) % kQuad];
      sums[shift][i] *= maps.finish.scale;
    }
    if constexpr (kLeaky) maps.finish.make_each_leaky(sums);
    load(maps.b, column -= kQuad, next);
#pragma unroll
    for (const auto& quad : sums)
      writer.write_next(pack<kQuad, T>(quad), within(v++, maps.x.shifts));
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
  const int64_t items = maps.sample_groups * maps.y.input * (maps.pitch / kQuad);
  with_feature_type(call, [&]<class T>(T) {
    const bool aligned = maps.pitch == maps.x.input && call.outputs[0].aligned(sizeof(Quad<T>));
    with_constant<0, 1>(maps.finish.slope != 1, [&]<int kLeaky>(Constant<kLeaky>) {
      launch(aligned ? slide_left<T, AlignedWriter<T>, kLeaky>
                     : slide_left<T, ExchangingWriter<T>, kLeaky>,
             call, {ceil_div(items, kThreads), kThreads}, maps);
    });
  });
}

}  // namespace

const Kernel kCudaSliding{"sliding", run, applies, quads_workspace};

}  // namespace trt_plugins::correlation
