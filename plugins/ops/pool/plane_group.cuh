// The planes in which a thread takes the same window. It finds the taps that lie inside the map
// once for all of them, and has that many loads in flight.
#pragma once

#include "ops/common/channel_runs.cuh"
#include "ops/pool/reductions.cuh"

namespace trt_plugins::pool {

// A group has this many planes, or two where that would leave too few threads or planes.
constexpr int kMostPlanes = 8, kFewPlanes = 2;

// How the channels are divided among threads. Channels-last, `lanes` adjacent threads share a
// pixel. Each has adjacent channels if those are whole, aligned words, and otherwise every
// `lanes`-th.
struct PlaneGroups : Windows {
  bool channels_last, has_words, has_index_words;
  Divisor lanes, groups;
  // In channels: from a thread's first to the next thread's, and to its own second.
  int lane_step, plane_step;

  PlaneGroups(const Call& call, int planes, int most_lanes)
      : Windows(call),
        channels_last(call.inputs[0].is_channels_last()),
        has_words(channels_last && channels % planes == 0 && call.inputs[0].pitch() % planes == 0 &&
                  call.inputs[0].aligned(16) && call.outputs[0].aligned(16)),
        has_index_words(has_words && has_index_runs(call.outputs.back(), planes)),
        lanes(channels_last ? std::min(ceil_div(channels, planes), most_lanes) : 1),
        groups(ceil_div(channels, planes * lanes.value)),
        lane_step(has_words ? planes : 1),
        plane_step(has_words ? 1 : lanes.value) {}
};

template <class T>
struct PoolMaps {
  Map<const T> x;
  Map<T> y;
  Map<int64_t> indices;

  explicit PoolMaps(const Call& call) : x(call.inputs[0]), y(call.outputs[0]) {
    if (call.outputs.size() > 1) indices = Map<int64_t>(call.outputs[1]);
  }
};

template <class T, class Reduction, int kPlanes>
struct PlaneGroup {
  static constexpr int kPerWord = std::min(kPlanes, kPerVector<T>);
  const PlaneGroups& plan;
  const PoolMaps<T>& maps;
  int sample, channel;
  Reduction reductions[kPlanes];

  // `number` counts the groups of all samples.
  __device__ PlaneGroup(const PlaneGroups& plan, const PoolMaps<T>& maps, int number, int lane)
      : plan(plan), maps(maps) {
    channel = take(number, plan.groups) * plan.lanes.value * kPlanes + lane * plan.lane_step;
    sample = number;
  }

  __device__ bool exists(int plane) const {
    return channel + plane * plan.plane_step < plan.channels;
  }

  // Of the pixels `input * scale + offset`, for the inputs that the taps give.
  template <int kLast>
  __device__ __forceinline__ void reduce(const WindowTaps<kLast>& taps, int scale, int offset) {
#pragma unroll
    for (Reduction& reduction : reductions) reduction.start(taps.first * scale + offset);
    if (taps.cells == 0) return;
    const T* first = &maps.x(sample, channel, 0);
    if (plan.has_words)
      return add_taps(taps, scale, offset, [&](int from, T(&loaded)[kPlanes]) {
#pragma unroll
        for (int plane = 0; plane < kPlanes; plane += kPerWord) {
          const auto word = load_channels<kPerWord>(advanced(first, 1, from) + plane);
          memcpy(loaded + plane, &word, sizeof word);
        }
      });
    // Planes past the last read the first one again.
    const T* planes[kPlanes];
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane)
      planes[plane] =
          advanced(first, plane, exists(plane) ? plan.plane_step * maps.x.channel_step : 0);
    add_taps(taps, scale, offset, [&](int from, T(&loaded)[kPlanes]) {
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane)
        loaded[plane] = __ldg(advanced(planes[plane], 1, from));
    });
  }

  // `counted` is the number of cells that an average counts.
  __device__ __forceinline__ void store(int pixel, float counted, bool meets_map) const {
    const float share = 1 / (plan.divisor ? plan.divisor : max(counted, 1.0f));
    float results[kPlanes];
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) results[plane] = reductions[plane].result(share);
    T* to = &maps.y(sample, channel, pixel);
    if (plan.has_words) {
#pragma unroll
      for (int plane = 0; plane < kPlanes; plane += kPerWord)
        store_aligned<kPerWord>(to + plane, results + plane);
    } else {
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane)
        if (exists(plane))
          *advanced(to, plane, plan.plane_step * maps.y.channel_step) = T(results[plane]);
    }
    if constexpr (std::is_same_v<Reduction, IndexedMaximum>) store_indices(pixel, meets_map);
  }

 private:
  // load(offset within a plane, values) reads one tap.
  template <int kLast, class Load>
  __device__ __forceinline__ void add_taps(const WindowTaps<kLast>& taps, int scale, int offset,
                                           Load load) {
    constexpr int kAtOnce = kMostPlanes / kPlanes;
    const int pixel_step = maps.x.pixel_step;
    taps.for_each_line([&](int input, int count, int step) {
#pragma unroll 1
      for (int pixel = input * scale + offset; count > 0; count -= kAtOnce) {
        T loaded[kAtOnce][kPlanes];
#pragma unroll
        for (int tap = 0; tap < kAtOnce; ++tap)
          load((pixel + min(tap, count - 1) * step * scale) * pixel_step, loaded[tap]);
#pragma unroll
        for (int tap = 0; tap < kAtOnce; ++tap, pixel += step * scale)
#pragma unroll
          for (int plane = 0; plane < kPlanes; ++plane)
            if (tap < count) reductions[plane].add(loaded[tap][plane], pixel);
      }
    });
  }

  __device__ __forceinline__ void store_indices(int pixel, bool meets_map) const {
    const int64_t base = (int64_t{sample} * plan.channels + channel) * plan.index_step;
    const auto index = [&](int plane) -> long long {
      return meets_map ? base + plane * plan.plane_step * plan.index_step + reductions[plane].where
                       : -1;
    };
    int64_t* to = &maps.indices(sample, channel, pixel);
    if (plan.has_index_words) {
#pragma unroll
      for (int plane = 0; plane < kPlanes; plane += 2)
        *reinterpret_cast<longlong2*>(to + plane) = {index(plane), index(plane + 1)};
      return;
    }
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane, to += plan.plane_step * maps.indices.channel_step)
      if (exists(plane)) *to = index(plane);
  }
};

// Of a call that has this many items per plane.
inline int planes_per_group(const Call& call, int64_t items) {
  constexpr int kLeastThreadsPerMultiprocessor = 256;
  const Windows windows(call);
  const int64_t threads = items * windows.samples * ceil_div(windows.channels, kMostPlanes);
  const bool has_enough =
      windows.channels > kMostPlanes / 2 &&
      threads >= kLeastThreadsPerMultiprocessor * device_limits().multiprocessors;
  return has_enough ? kMostPlanes : kFewPlanes;
}

// Calls body(T{}, Reduction{}, Constant<planes>{}) with the call's feature type and reduction.
template <class Body>
void with_plane_group(const Call& call, int planes, Body body) {
  with_feature_type(call, [&](auto type) {
    with_constant<kFewPlanes, kMostPlanes>(planes, [&](auto count) {
      if (call.outputs.size() > 1) return body(type, IndexedMaximum{}, count);
      if (call.geometry<Geometry>().mode == Mode::Max) return body(type, Maximum{}, count);
      body(type, Average{}, count);
    });
  });
  clear_padding(call);
}

}  // namespace trt_plugins::pool
