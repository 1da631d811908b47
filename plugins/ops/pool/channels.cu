// Channels-last pooling with small windows of up to three axes. A thread takes a run of channels in
// a few windows side by side, so that each tap has that many loads in flight. That is up to 1.4
// times as fast as planes.cu.
//
// This kernel takes windows of up to kMostTaps taps that columns.cu does not.
#include "ops/common/channel_runs.cuh"
#include "ops/pool/pool.h"

namespace trt_plugins::pool {
namespace {

constexpr int kWindows = 4, kMostTaps = 24;

// Where a thread's first window lies.
struct Origin {
  int sample, channel, z, y, x;
};

__device__ int first_input(const Axis& axis, int output) { return output * axis.stride - axis.pad; }

// The first position of a window that is inside the map, or -1.
__device__ int first_inside(const Axis& axis, int output) {
  int position = first_input(axis, output), tap = 0;
#pragma unroll 1
  for (; position < 0; position += axis.dilation) ++tap;
  return tap < axis.kernel && position < axis.input ? position : -1;
}

__device__ int count_taps(const Axis& axis, int output) {
  int count = 0;
#pragma unroll 1
  for (int tap = 0; tap < axis.kernel; ++tap)
    count += within(first_input(axis, output) + tap * axis.dilation, axis.input);
  return count;
}

template <class T, int kCount>
struct Windows {
  static constexpr int kBlocks = kCount == 8 ? 3 : 4;
  Volume window;
  int channels, pitch;
  Divisor runs, across, rows, slices;
  const T* x;
  T* y;
  int64_t count;

  explicit Windows(const Call& call)
      : window(call.geometry<Geometry>().window.axes),
        channels(call.inputs[0][1]),
        pitch(call.inputs[0].pitch()),
        runs(pitch / kCount),
        across(ceil_div(window.x.output, kWindows)),
        rows(window.y.output),
        slices(window.z.output),
        x(call.inputs[0].as<T>()),
        y(call.outputs[0].as<T>()),
        count(call.inputs[0][0] * slices.value * rows.value * across.value * runs.value) {}

  __device__ Origin origin_of(int item) const {
    Origin origin;
    origin.channel = take(item, runs) * kCount;
    origin.x = take(item, across) * kWindows;
    origin.y = take(item, rows);
    origin.z = take(item, slices);
    origin.sample = item;
    return origin;
  }

  // Calls visit(window number, input pixel, its values) for the taps in order. A tap outside the
  // map is skipped, or has the value `outside`.
  template <class Visit>
  __device__ void for_each_tap(const Origin& origin, float outside, Visit visit) const {
    const int pixels = window.z.input * window.y.input * window.x.input;
    const T* first = x + (origin.sample * pixels * pitch + origin.channel);
#pragma unroll 1
    for (int tap_z = 0; tap_z < window.z.kernel; ++tap_z)
#pragma unroll 1
      for (int tap_y = 0; tap_y < window.y.kernel; ++tap_y) {
        const int slice = first_input(window.z, origin.z) + tap_z * window.z.dilation;
        const int row = first_input(window.y, origin.y) + tap_y * window.y.dilation;
        if (within(slice, window.z.input) && within(row, window.y.input))
          visit_row(first, (slice * window.y.input + row) * window.x.input, origin.x, outside,
                    visit);
      }
  }

  template <class Visit>
  __device__ void visit_row(const T* first, int row_start, int left, float outside,
                            Visit visit) const {
    const Axis& axis = window.x;
#pragma unroll 1
    for (int tap = 0, start = first_input(axis, left); tap < axis.kernel;
         ++tap, start += axis.dilation) {
      const T* from = first + (row_start + start) * pitch;
      ChannelRun<T, kCount> loaded[kWindows];
#pragma unroll
      for (int at = 0; at < kWindows; ++at)
        loaded[at] = within(start + at * axis.stride, axis.input)
                         ? load_channels<kCount>(advanced(from, at, axis.stride * pitch))
                         : repeated<T, kCount>(outside);
#pragma unroll
      for (int at = 0; at < kWindows; ++at) {
        float values[kCount];
        unpack<kCount, T>(loaded[at], values);
        visit(at, row_start + start + at * axis.stride, values);
      }
    }
  }

  // Within its sample.
  __device__ int output_pixel(const Origin& origin) const {
    return (origin.z * window.y.output + origin.y) * window.x.output + origin.x;
  }

  __device__ void store(const Origin& origin, const float (&results)[kWindows][kCount]) const {
    const int pixels = window.z.output * window.y.output * window.x.output;
    T* to = y + ((origin.sample * pixels + output_pixel(origin)) * pitch + origin.channel);
#pragma unroll
    for (int at = 0; at < kWindows; ++at, to += pitch)
      if (origin.x + at < window.x.output)
        store_channels<kCount>(to, pack<kCount, T>(results[at]), channels - origin.channel);
  }
};

template <class T, int kCount>
struct Averages : Windows<T, kCount> {
  // The window whose taps are counted, unless there is a divisor.
  Volume counted;
  int divisor;

  Averages(const Call& call, const Geometry& shape)
      : Windows<T, kCount>(call),
        counted(shape.count_include_pad ? shape.padded : shape.window.axes),
        divisor(shape.divisor) {}

  __device__ void operator()(int item) const {
    const Origin origin = this->origin_of(item);
    float sums[kWindows][kCount] = {};
    this->for_each_tap(origin, 0, [&](int at, int, const float* values) {
#pragma unroll
      for (int c = 0; c < kCount; ++c) sums[at][c] += values[c];
    });
    const float rows = float(count_taps(counted.z, origin.z)) * count_taps(counted.y, origin.y);
#pragma unroll
    for (int at = 0; at < kWindows; ++at) {
      const float share =
          1 / (divisor ? divisor : max(rows * count_taps(counted.x, origin.x + at), 1.0f));
#pragma unroll
      for (float& sum : sums[at]) sum *= share;
    }
    this->store(origin, sums);
  }
};

template <class T, int kCount>
struct Maxima : Windows<T, kCount> {
  using Windows<T, kCount>::Windows;

  __device__ void operator()(int item) const {
    const Origin origin = this->origin_of(item);
    float best[kWindows][kCount];
#pragma unroll
    for (int at = 0; at < kWindows * kCount; ++at) best[at / kCount][at % kCount] = -INFINITY;
    this->for_each_tap(origin, -INFINITY, [&](int at, int, const float* values) {
#pragma unroll
      for (int c = 0; c < kCount; ++c)
        if (replaces(values[c], best[at][c])) best[at][c] = values[c];
    });
    this->store(origin, best);
  }
};

template <class T, int kCount>
struct IndexedMaxima : Windows<T, kCount> {
  Map<int64_t> indices;
  // From one plane's indices to the next one's.
  int index_step;
  bool in_runs;

  IndexedMaxima(const Call& call, const Geometry& shape)
      : Windows<T, kCount>(call),
        indices(call.outputs[1]),
        index_step(shape.index_base(1)),
        in_runs(has_index_runs(call.outputs[1], kCount)) {}

  __device__ void operator()(int item) const {
    const Origin origin = this->origin_of(item);
    float best[kWindows][kCount];
    // If every value is -infinity, the first wins. A window that misses the map has the index -1.
    const Volume& window = this->window;
    const int slice = first_inside(window.z, origin.z), row = first_inside(window.y, origin.y);
    int where[kWindows][kCount];
#pragma unroll
    for (int at = 0; at < kWindows; ++at) {
      const int column = first_inside(window.x, origin.x + at);
      const int pixel = (slice * window.y.input + row) * window.x.input + column;
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        best[at][c] = -INFINITY;
        where[at][c] = (slice | row | column) < 0 ? -1 : pixel;
      }
    }
    this->for_each_tap(origin, -INFINITY, [&](int at, int pixel, const float* values) {
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        const bool wins = replaces(values[c], best[at][c]);
        best[at][c] = wins ? values[c] : best[at][c];
        where[at][c] = wins ? pixel : where[at][c];
      }
    });
    this->store(origin, best);

    const int base = (origin.sample * this->channels + origin.channel) * index_step;
    int64_t* to = &indices(origin.sample, origin.channel, this->output_pixel(origin));
#pragma unroll
    for (int at = 0; at < kWindows; ++at, to += indices.pixel_step) {
      if (origin.x + at >= this->window.x.output) return;
      const auto index = [&](int c) -> long long {
        return where[at][c] < 0 ? -1 : base + c * index_step + where[at][c];
      };
      if (kCount > 1 && in_runs && origin.channel < this->channels) {
#pragma unroll
        for (int c = 0; c + 1 < kCount; c += 2)
          *reinterpret_cast<longlong2*>(to + c) = {index(c), index(c + 1)};
      } else {
#pragma unroll
        for (int c = 0; c < kCount; ++c)
          if (origin.channel + c < this->channels) to[c * indices.channel_step] = index(c);
      }
    }
  }
};

// Told how many blocks to fit, the compiler starts a tap's loads before it waits for any.
template <class Pooling>
__global__ void __launch_bounds__(kElementThreads, Pooling::kBlocks)
    pool_items(const __grid_constant__ Pooling pooling) {
  if (const int64_t item = thread_index(); item < pooling.count) pooling(item);
}

template <class Pooling>
void launch_items(const Call& call, const Pooling& pooling) {
  launch(pool_items<Pooling>, call, {ceil_div(pooling.count, kElementThreads), kElementThreads},
         pooling);
}

void run(const Call& call) {
  const auto& shape = call.geometry<Geometry>();
  if (call.outputs.size() > 1) {
    // Two indices are one 16-byte store.
    with_channel_run<2>(call, [&]<class T, int kCount>(T, Constant<kCount>) {
      launch_items(call, IndexedMaxima<T, kCount>(call, shape));
    });
    return;
  }
  with_channel_run(call, [&]<class T, int kCount>(T, Constant<kCount>) {
    if (shape.mode == Mode::Average)
      launch_items(call, Averages<T, kCount>(call, shape));
    else
      launch_items(call, Maxima<T, kCount>(call));
  });
}

bool applies(const Call& call) {
  const Volume window(call.geometry<Geometry>().window.axes);
  // A thread's loads lie this far around a row, whether they are made or not.
  const double reach = (1.0 * window.x.kernel * window.x.dilation + kWindows * window.x.stride +
                        std::abs(window.x.pad)) *
                       call.inputs[0].pitch();
  return call.geometry<Geometry>().window.taps <= kMostTaps && has_32_bit_volumes(call) &&
         window.fits_32_bits() && call.inputs[0].stored_count() + reach < INT32_MAX;
}

}  // namespace

const Kernel kCudaChannels{"channels", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::pool
