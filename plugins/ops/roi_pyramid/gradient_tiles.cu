// RoIAlign's gradient. A block takes a square of the map, and a thread keeps one channel of it in
// registers while it goes through the boxes that reach there. A bin's weights are a product of
// those along each axis, which one warp works out for the whole block.
//
// This kernel serves either layout, and takes the mode "average" with up to 32 bins along each
// axis.
#include "ops/common/vector.cuh"
#include "ops/roi_pyramid/gradient.h"

namespace trt_plugins::roi_pyramid {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kSide = 8, kMostBins = kWarp;
constexpr int kBlocksPerMultiprocessor = 2;
// A square of bins with this side is loaded together. Row by row is up to twice as slow, and
// prefetching whole boxes gains nothing.
constexpr int kAhead = 4;

struct Tiling {
  // Where the squares are too few to fill the GPU, several blocks share the boxes of each.
  Divisor shares, channel_blocks, across, down;
  int height, width;
};

// What each bin of a box gives to each of the square's cells along one axis.
struct alignas(16) Weights {
  float of_bin[kMostBins][kSide];
  // Those that give anything.
  Span bins;

  // A warp calls this, with a lane for each bin.
  __device__ void compute(const Axis& axis, int bin_count, int first_cell, float factor) {
    const int bin = threadIdx.x % kWarp;
    bool contributes = false;
    if (bin < bin_count) {
      for (float& weight : of_bin[bin]) weight = 0;
      for_each_weight<float>(axis, bin, [&](int cell, float weight) {
        if (!within(cell - first_cell, kSide)) return;
        of_bin[bin][cell - first_cell] += weight * factor;
        contributes = true;
      });
    }
    const unsigned contributing_lanes = __ballot_sync(kWholeWarp, contributes);
    if (bin == 0)
      bins = contributing_lanes
                 ? Span{__ffs(contributing_lanes) - 1, kWarp - __clz(contributing_lanes)}
                 : Span{};
  }

  __device__ __forceinline__ void read(int bin, float (&weights)[kSide]) const {
    load_aligned<4>(of_bin[bin], weights);
    load_aligned<4>(of_bin[bin] + 4, weights + 4);
  }
};

__device__ bool may_reach(const Axis& axis, int bin_count, int first_cell) {
  // A sample also reaches the cell after it. The rest is for rounding.
  constexpr float kMargin = 1.5f;
  const float start = clamp(axis.start, 0, axis.size - 1);
  const float end = clamp(axis.bin_start(bin_count), 0, axis.size - 1);
  return fminf(start, end) < first_cell + kSide - 1 + kMargin &&
         fmaxf(start, end) > first_cell - kMargin;
}

template <class T>
__device__ __forceinline__ void add_box(const T* grad, int bin_step, int bins_x, const Weights& y,
                                        const Weights& x, float (&sums)[kSide][kSide]) {
  const Span rows = y.bins, columns = x.bins;
  for (int top = rows.begin; top < rows.end; top += kAhead)
    for (int left = columns.begin; left < columns.end; left += kAhead) {
      const int height = rows.end - top, width = columns.end - left;
      const T* corner = grad + (top * bins_x + left) * bin_step;
      T incoming[kAhead][kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i)
#pragma unroll
        for (int j = 0; j < kAhead; ++j)
          incoming[i][j] =
              i < height && j < width ? __ldg(corner + (i * bins_x + j) * bin_step) : T(0.0f);
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (i >= height) break;
        float of_row[kSide] = {}, weights[kSide];
#pragma unroll
        for (int j = 0; j < kAhead; ++j) {
          x.read(min(left + j, columns.end - 1), weights);
#pragma unroll
          for (int cell = 0; cell < kSide; ++cell)
            of_row[cell] += weights[cell] * float(incoming[i][j]);
        }
        y.read(top + i, weights);
#pragma unroll
        for (int cell = 0; cell < kSide * kSide; ++cell) {
          const int row = cell / kSide, column = cell % kSide;
          sums[row][column] += weights[row] * of_row[column];
        }
      }
    }
}

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    gather_boxes(const __grid_constant__ Gradient<T> shape, const Tiling tiling) {
  __shared__ Weights along_y[kWarps], along_x[kWarps];
  __shared__ int listed[kThreads], count;
  int sample = blockIdx.x;
  const int share = take(sample, tiling.shares), shares = tiling.shares.value;
  const int channel = take(sample, tiling.channel_blocks) * kThreads + threadIdx.x;
  const int left = take(sample, tiling.across) * kSide, top = take(sample, tiling.down) * kSide;
  const int warp = threadIdx.x / kWarp;

  float sums[kSide][kSide] = {};
  for (int first_box = share; first_box < shape.box_count; first_box += shares * kThreads) {
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    if (const int box = first_box + shares * threadIdx.x; box < shape.box_count) {
      const Region region = shape.region(box);
      if (region.sample == sample && may_reach(region.y, shape.bins_y, top) &&
          may_reach(region.x, shape.bins_x, left))
        listed[atomicAdd(&count, 1)] = box;
    }
    __syncthreads();
    const int boxes = count;
    for (int first = 0; first < boxes; first += kWarps) {
      if (first + warp < boxes) {
        const Region region = shape.region(listed[first + warp]);
        along_y[warp].compute(region.y, shape.bins_y, top, 1 / region.divisor());
        along_x[warp].compute(region.x, shape.bins_x, left, 1);
      }
      __syncthreads();
      for (int at = 0; channel < shape.channels && at < min(kWarps, boxes - first); ++at)
        add_box(&shape.grad(listed[first + at], channel, 0), shape.grad.pixel_step, shape.bins_x,
                along_y[at], along_x[at], sums);
      __syncthreads();
    }
    __syncthreads();
  }

  if (channel >= shape.channels) return;
#pragma unroll
  for (int row = 0; row < kSide; ++row) {
    float* to = &shape.result(sample, channel, int64_t{top + row} * tiling.width + left);
    const int valid = top + row < tiling.height ? tiling.width - left : 0;
    if (shares > 1) {
#pragma unroll
      for (int at = 0; at < kSide; ++at)
        if (at < valid && sums[row][at] != 0)
          atomicAdd(advanced(to, at, shape.result.pixel_step), sums[row][at]);
    } else if (shape.result.channels_last) {
#pragma unroll
      for (int at = 0; at < kSide; ++at)
        if (at < valid) *advanced(to, at, shape.result.pixel_step) = sums[row][at];
    } else {
      store_run<4>(to, valid, sums[row]);
      store_run<4>(to + 4, valid - 4, sums[row] + 4);
    }
  }
}

bool applies(const Call& call) {
  const IntList bins = call.attributes.list("pooled_shape", 2);
  const Tensor& grad = call.inputs[2];
  return call.attributes.choice<Mode>("mode") == Mode::Average &&
         std::max(bins[0], bins[1]) <= kMostBins &&
         std::max(grad[0], grad.pitch() * grad.count(2)) < kMaxTunedOffset;
}

void run(const Call& call) {
  const Tensor& level = call.outputs[0];
  const int height = level[2], width = level[3], channel_blocks = ceil_div(level[1], kThreads);
  const int across = ceil_div(width, kSide), down = ceil_div(height, kSide);
  constexpr int kLeastBoxes = 2 * kWarps;
  const int64_t blocks = level[0] * channel_blocks * across * down;
  const int shares = clamp(kBlocksPerMultiprocessor * device_limits().multiprocessors / blocks, 1,
                           ceil_div(call.inputs[0][0], kLeastBoxes));
  if (shares > 1) clear(call, level.data, level.bytes());
  with_feature_type(call, [&]<class T>(T) {
    launch(gather_boxes<T>, call, {blocks * shares, kThreads}, Gradient<T>(call),
           {shares, channel_blocks, across, down, height, width});
  });
}

}  // namespace

const Kernel kCudaGradientTiles{"tiles", run, applies};
const Kernel kCudaGradientTilesLast{"tiles_last", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::roi_pyramid
