// VolumeLookup on the GPU, for either layout and any call whose results fit in shared memory. A
// block takes 32 pixels and a few of their planes. Each thread walks down one column of a window,
// so neighbouring lanes read neighbouring cells. The results meet in shared memory, and leave in
// the order of the output.
//
// For stereo, where locating a window is half the work, the block does so once and shares the
// result. For flow that gains nothing, so each thread locates its own.
#include "ops/common/cuda.cuh"
#include "ops/volume_lookup/volume_lookup.h"

namespace trt_plugins::volume_lookup {
namespace {

// Three blocks on a multiprocessor are a tenth slower in float16, and five spill registers.
constexpr int kPixels = kWarp, kMostWarps = 9, kBlocks = 4;
// A block takes as many planes as give this many channels, and at least one.
constexpr int kUsualChannels = 81, kMostPlanes = 16;
// What a thread requests before it waits: rows of one window, or stereo's windows of one row each.
constexpr int kRowsAtOnce = 10, kPlanesAtOnce = 4;

struct Tiling {
  // Of all samples.
  int batch_pixels;
  int warps, planes, planes_per_block;
  Divisor groups, pixels_per_sample, channels_per_level, threads_per_pixel;
  // Of one pixel's results in shared memory. Odd, so that 32 pixels lie in different banks.
  int pitch;

  Tiling(const Geometry& shape, int batch)
      : batch_pixels(batch * shape.coords.pixels),
        warps(ceil_div(shape.span_x(), ceil_div(shape.span_x(), kMostWarps))),
        planes(shape.level_count * shape.channels),
        planes_per_block(
            std::clamp(kUsualChannels / shape.taps(), 1, std::min(planes, kMostPlanes))),
        groups(ceil_div(planes, planes_per_block)),
        pixels_per_sample(shape.coords.pixels),
        channels_per_level(shape.channels),
        threads_per_pixel(warps),
        pitch(planes_per_block * shape.taps() | 1) {}

  size_t shared_bytes() const {
    return kPixels * (planes_per_block * sizeof(Window<float>) + pitch * sizeof(float));
  }
};

// The two cells that one output blends along x. Reading them does not wait for them.
template <class T>
struct Pair {
  T left, right;

  __device__ float blended(float weight) const {
    return float(left) * (1 - weight) + float(right) * weight;
  }
};

// One column of a window, and the one to its right.
template <class T>
struct Column {
  const T* first;
  int top, height, width;
  bool has_left, has_right;

  __device__ Column(const Window<T>& cells, int column)
      : first(cells.plane + cells.offset(0, column)),
        top(cells.top),
        height(cells.height),
        width(cells.width),
        has_left(within(cells.left + column, width)),
        has_right(within(cells.left + column + 1, width)) {}

  __device__ Pair<T> read(int row, bool is_wanted) const {
    const bool has_row = is_wanted && within(top + row, height);
    const T* cell = advanced(first, row, width);
    return {has_row && has_left ? cell[0] : T{}, has_row && has_right ? cell[1] : T{}};
  }
};

// Of stereo's windows, which lie kPixels apart.
template <class T>
__device__ __forceinline__ void walk_planes(const Window<T>* windows, int planes, int column,
                                            int span_x, float* results) {
#pragma unroll 1
  for (int first = 0; first < planes; first += kPlanesAtOnce) {
    Pair<T> pairs[kPlanesAtOnce];
    float weights[kPlanesAtOnce];
#pragma unroll
    for (int at = 0; at < kPlanesAtOnce; ++at) {
      const Window<T> cells = windows[min(first + at, planes - 1) * kPixels];
      const T* cell = advanced(cells.plane, 1, cells.left + column);
      pairs[at] = {within(cells.left + column, cells.width) ? cell[0] : T{},
                   within(cells.left + column + 1, cells.width) ? cell[1] : T{}};
      weights[at] = cells.right;
    }
#pragma unroll
    for (int at = 0; at < kPlanesAtOnce; ++at)
      if (first + at < planes) results[(first + at) * span_x] = pairs[at].blended(weights[at]);
  }
}

template <class T>
__device__ __forceinline__ void walk_down(const Window<T>& cells, int column, int span_y,
                                          float* results) {
  const Column<T> source(cells, column);
  float above = 0;
#pragma unroll 1
  for (int first = 0; first <= span_y; first += kRowsAtOnce) {
    Pair<T> pairs[kRowsAtOnce];
#pragma unroll
    for (int at = 0; at < kRowsAtOnce; ++at)
      pairs[at] = source.read(first + at, first + at <= span_y);
#pragma unroll
    for (int at = 0; at < kRowsAtOnce; ++at) {
      const float below = pairs[at].blended(cells.right);
      if (const int row = first + at - 1; within(row, span_y))
        results[row] = above * (1 - cells.down) + below * cells.down;
      above = below;
    }
  }
}

// `tile` has `count` channels of each pixel from `first_batch_pixel` on.
template <class T>
__device__ __forceinline__ void write(const Tiling& tiling, const float* tile,
                                      int first_batch_pixel, int first_channel, int count,
                                      const Map<T>& output) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int pixels = min(kPixels, tiling.batch_pixels - first_batch_pixel);
  if (output.channels_last) {
    const bool is_last = first_channel + count == output.channels;
    const int with_padding = is_last ? output.pixel_step - first_channel : count;
    for (int pixel = warp; pixel < pixels; pixel += tiling.warps) {
      T* to = output.data + (first_batch_pixel + pixel) * output.pixel_step + first_channel;
      for (int channel = lane; channel < with_padding; channel += kWarp)
        to[channel] = T(channel < count ? tile[pixel * tiling.pitch + channel] : 0.0f);
    }
  } else if (lane < pixels) {
    int sample = first_batch_pixel + lane;
    const int pixel = take(sample, tiling.pixels_per_sample);
    T* to = &output(sample, first_channel, pixel);
#pragma unroll 3
    for (int channel = warp; channel < count; channel += tiling.warps)
      *advanced(to, channel, tiling.pixels_per_sample.value) =
          T(tile[lane * tiling.pitch + channel]);
  }
}

template <class T, bool kAlongX>
__global__ void __launch_bounds__(kMostWarps* kWarp, kBlocks)
    look_up(const __grid_constant__ Geometry shape, const __grid_constant__ Tiling tiling,
            const __grid_constant__ Map<T> output) {
  int block = blockIdx.x, own_pixel = threadIdx.x;
  const int first_plane = take(block, tiling.groups) * tiling.planes_per_block;
  const int planes = min(tiling.planes_per_block, tiling.planes - first_plane);
  const int first_column = take(own_pixel, tiling.threads_per_pixel);
  const int first_batch_pixel = block * kPixels;
  const auto locate = [&](int pixel_in_block, int plane) {
    const int batch_pixel = min(first_batch_pixel + pixel_in_block, tiling.batch_pixels - 1);
    int sample = batch_pixel, level = first_plane + plane;
    const int pixel = take(sample, tiling.pixels_per_sample);
    const int channel = take(level, tiling.channels_per_level);
    return shape.window<T>(shape.centre(sample, pixel), batch_pixel, level, channel);
  };
  float* const tile = dynamic_shared<float>();
  float* const results = tile + own_pixel * tiling.pitch;

  if constexpr (kAlongX) {
    auto* const windows = reinterpret_cast<Window<T>*>(tile + kPixels * tiling.pitch);
#pragma unroll 1
    for (int at = threadIdx.x; at < planes * kPixels; at += blockDim.x)
      windows[at] = locate(at % kPixels, at / kPixels);
    __syncthreads();
#pragma unroll 1
    for (int column = first_column; column < shape.span_x(); column += tiling.warps)
      walk_planes(windows + own_pixel, planes, column, shape.span_x(), results + column);
  } else {
#pragma unroll 1
    for (int plane = 0; plane < planes; ++plane) {
      const Window<T> cells = locate(own_pixel, plane);
#pragma unroll 1
      for (int column = first_column; column < shape.span_x(); column += tiling.warps)
        walk_down(cells, column, shape.span_y(),
                  results + plane * shape.taps() + column * shape.span_y());
    }
  }
  __syncthreads();
  write(tiling, tile, first_batch_pixel, first_plane * shape.taps(), planes * shape.taps(), output);
}

bool applies(const Call& call) {
  return call.inputs[0].count() < kMaxTunedOffset && call.outputs[0].count(1) < kMaxTunedOffset &&
         Tiling(Geometry(call), call.inputs[0][0]).shared_bytes() <= device_limits().shared_bytes;
}

void run(const Call& call) {
  const Geometry shape(call);
  const Tiling tiling(shape, call.inputs[0][0]);
  const Grid grid{.blocks = int64_t{ceil_div(tiling.batch_pixels, kPixels)} * tiling.groups.value,
                  .threads = unsigned(tiling.warps * kWarp),
                  .shared_bytes = tiling.shared_bytes()};
  with_feature_type(call, [&]<class T>(T) {
    launch(shape.along_x ? look_up<T, true> : look_up<T, false>, call, grid, shape, tiling,
           Map<T>(call.outputs[0]));
  });
}

}  // namespace

const Kernel kCudaColumns{"columns", run, applies};
const Kernel kCudaChannelsLast{"channels_last_columns", run, applies, nullptr,
                               Layout::ChannelsLast};

}  // namespace trt_plugins::volume_lookup
