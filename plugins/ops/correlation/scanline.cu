// Row-major correlation with a horizontal step of 1 or -1, straight from global memory: a thread
// holds 4 pixels under a run of horizontal shifts. That suits stereo, where no row of b is used
// twice. It also suits maps too small to fill the GPU with tiles. For those, and for large groups,
// several threads share each sum.
#include "ops/correlation/quads.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kThreads = 128, kStereoShifts = 16;
// Where threads share the channels: a block's items, and the threads on each.
constexpr int kSplitItems = 16, kStereoSplit = 8, kSmallSplit = 16;
// The shifts of a small map's item, and the pixels per multiprocessor under which a map is small.
constexpr int kSmallShifts = 9, kSmallPixels = 40;

template <class T, int kShifts, int kStep>
struct Item {
  // Chunks advance by whole quads; only the last one keeps any shifts beyond that.
  static constexpr int kAdvance = kShifts / kQuad * kQuad, kSpan = kAdvance + kQuad;
  static HOST_DEVICE int chunks(const QuadMaps& maps) {
    const int beyond_first = maps.x.shifts + maps.extra_shifts - kShifts;
    return 1 + (beyond_first > 0 ? ceil_div(beyond_first, kAdvance) : 0);
  }
  static int64_t count(const QuadMaps& maps) {
    return maps.sample_groups * maps.y.shifts * chunks(maps) * maps.y.input * (maps.pitch / kQuad);
  }

  const QuadMaps& maps;
  int64_t sample_group;
  int x, y, u, first_v, end_v;

  __device__ Item(const QuadMaps& quad_maps, int64_t index) : maps(quad_maps) {
    unsigned rest = index;
    x = take(rest, maps.pitch / kQuad) * kQuad;
    y = take(rest, maps.y.input);
    const int chunk = take(rest, chunks(maps));
    u = maps.y.shifts == 1 ? 0 : take(rest, maps.y.shifts);
    sample_group = rest;
    first_v = chunk * kAdvance - maps.extra_shifts;
    end_v = chunk + 1 == chunks(maps) ? maps.x.shifts : first_v + kAdvance;
  }

  __device__ bool exists() const { return sample_group < maps.sample_groups; }

  template <int kUnroll>
  __device__ void sum(int first_channel, int channel_step, float (&sums)[kShifts][kQuad]) const {
    const int row = y + maps.y.first + u * maps.y.step;
    if (!within(row, maps.y.input)) return;
    const int left = x + maps.x.first + first_v * kStep - (kStep < 0 ? kAdvance : 0);
    const int64_t start = (sample_group * maps.channels + first_channel) * maps.pitched_plane();
    const T* a = static_cast<const T*>(maps.a) + start + y * maps.pitch + x;
    const T* b = static_cast<const T*>(maps.b) + start + row * maps.pitch + left;
    const int advance = channel_step * maps.pitched_plane();
#pragma unroll kUnroll
    for (int c = first_channel; c < maps.channels; c += channel_step, a += advance, b += advance) {
      float pixels[kQuad], window[kSpan];
      unpack<kQuad, T>(__ldg(reinterpret_cast<const Quad<T>*>(a)), pixels);
      maps.load_window<kSpan>(b, left, window);
#pragma unroll
      for (int v = 0; v < kShifts; ++v)
#pragma unroll
        for (int i = 0; i < kQuad; ++i)
          sums[v][i] += pixels[i] * window[i + (kStep < 0 ? kAdvance - v : v)];
    }
  }

  __device__ T* output() const {
    return static_cast<T*>(maps.output) + maps.output_offset(sample_group, u, first_v) +
           y * maps.x.input + x;
  }

  __device__ void store(T* first, int v, float (&sums)[kQuad]) const {
    maps.finish.scale_and_make_leaky(sums);
    if (within(first_v + v, end_v))
      store_run<kQuad>(first + v * maps.output_plane(), maps.x.input - x, sums);
  }
};

template <class T, int kStep>
__global__ void __launch_bounds__(kThreads, 4) scanline(const __grid_constant__ QuadMaps maps) {
  const Item<T, kStereoShifts, kStep> item(maps, thread_index());
  if (!item.exists()) return;
  float sums[kStereoShifts][kQuad] = {};
  item.template sum<2>(0, 1, sums);
  T* output = item.output();
#pragma unroll
  for (int v = 0; v < kStereoShifts; ++v) item.store(output, v, sums[v]);
}

template <class T, int kShifts, int kStep, int kSplit>
__global__ void __launch_bounds__(kSplitItems* kSplit, 32 / kSplit)
    split_channels(const __grid_constant__ QuadMaps maps) {
  __shared__ uint4 parts[kSplit][kShifts][kSplitItems];
  const Item<T, kShifts, kStep> item(maps, int64_t{blockIdx.x} * kSplitItems + threadIdx.x);
  constexpr int kUnroll = (kShifts == kSmallShifts ? 16 : 8) / sizeof(T);
  float sums[kShifts][kQuad] = {};
  if (item.exists()) item.template sum<kUnroll>(threadIdx.y, kSplit, sums);
#pragma unroll
  for (int v = 0; v < kShifts; ++v)
    parts[threadIdx.y][v][threadIdx.x] = pack<kQuad, float>(sums[v]);
  __syncthreads();

  for (int v = threadIdx.y; v < kShifts && item.exists(); v += kSplit) {
    float total[kQuad] = {};
#pragma unroll
    for (const auto& part : parts) {
      float values[kQuad];
      unpack<kQuad, float>(part[v][threadIdx.x], values);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) total[i] += values[i];
    }
    item.store(item.output(), v, total);
  }
}

template <class T, int kShifts, int kStep, int kSplit>
void launch_split(const Call& call, const QuadMaps& maps) {
  const int64_t items = Item<T, kShifts, kStep>::count(maps);
  launch(split_channels<T, kShifts, kStep, kSplit>, call,
         {ceil_div(items, kSplitItems), {kSplitItems, kSplit}}, maps);
}

// An item covers several outputs, so this keeps its number within 32 bits.
bool has_32_bit_items(const Call& call) { return call.outputs[0].count() < UINT32_MAX; }

bool scanline_applies(const Call& call) {
  const auto shape = quad_shape(call);
  return shape && std::abs(shape->x.step) == 1 && has_32_bit_items(call);
}

void run_scanline(const Call& call) {
  const QuadMaps maps = prepare_quads(call);
  with_feature_type(call, [&]<class T>(T) {
    with_constant<1, -1>(maps.x.step, [&]<int kStep>(Constant<kStep>) {
      const int64_t items = Item<T, kStereoShifts, kStep>::count(maps);
      // Adding up the shares costs as much as a few channels, which idle threads can afford.
      const bool fills_gpu = items >= 2 * kThreads * device_limits().multiprocessors;
      if (maps.channels >= (fills_gpu ? 8 : 2) * kStereoSplit)
        return launch_split<T, kStereoShifts, kStep, kStereoSplit>(call, maps);
      launch(scanline<T, kStep>, call, {ceil_div(items, kThreads), kThreads}, maps);
    });
  });
}

bool split_applies(const Call& call) {
  const auto shape = quad_shape(call);
  return shape && has_32_bit_items(call) && shape->x.step == 1 &&
         shape->channels >= 2 * kSmallSplit &&
         shape->sample_groups * shape->plane() <= kSmallPixels * device_limits().multiprocessors;
}

void run_split(const Call& call) {
  const QuadMaps maps = prepare_quads(call);
  with_feature_type(call,
                    [&]<class T>(T) { launch_split<T, kSmallShifts, 1, kSmallSplit>(call, maps); });
}

}  // namespace

const Kernel kCudaScanline{"scanline", run_scanline, scanline_applies, quads_workspace};
const Kernel kCudaSplitChannels{"split_channels", run_split, split_applies, quads_workspace};

}  // namespace trt_plugins::correlation
