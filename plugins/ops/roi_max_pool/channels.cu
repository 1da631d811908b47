// Channels-last ROI pooling straight from the map, whatever its size. A block takes some bins of
// one box in a slice of the channels, so the pixels that adjacent bins share are in its L1 cache.
// Staging planes in shared memory, as the row-major kernel does, scatters the stores, and was 2 to
// 10 times slower.
#include "ops/common/channel_runs.cuh"
#include "ops/roi_max_pool/maximum.cuh"
#include "ops/roi_max_pool/roi_max_pool.h"

namespace trt_plugins::roi_max_pool {
namespace {

constexpr int kThreads = 256, kMostBins = 256, kRunsPerSlice = 16;

// Offsets in x: of its first pixel, and from there to its last row and to its last column.
struct alignas(16) Bin {
  int first, down, across;
  int is_empty;
};

struct Split {
  int pitch, bins_per_block;
  Divisor boxes, parts, bins_x;
};

__device__ Bin locate_bin(const Geometry& shape, const Split& split, int box, int number) {
  const int sample = shape.sample_of(box);
  const Span columns = shape.columns(box, take(number, split.bins_x));
  const Span rows = shape.rows(box, number);
  if (sample < 0 || rows.empty() || columns.empty()) return {.is_empty = true};
  return {((sample * shape.height + rows.begin) * shape.width + columns.begin) * split.pitch,
          (rows.end - rows.begin - 1) * shape.width * split.pitch,
          (columns.end - columns.begin - 1) * split.pitch, false};
}

// Where pixels are not aligned, a thread takes a few single channels, a warp's width apart.
constexpr int kSpreadRuns = 4;

// Reads 2 x 2 pixels at a time, to keep that many loads in flight. For those beyond the bin, an
// earlier pixel's values stay.
template <class T, int kCount, int kRuns>
__device__ __forceinline__ void search(const T* x, const Bin& bin, int row_step, int pixel_step,
                                       ChannelRun<T, kCount> (&best)[kRuns]) {
  ChannelRun<T, kCount> square[kRuns][4];
#pragma unroll
  for (int run = 0; run < kRuns; ++run)
    best[run] = square[run][1] = square[run][2] = square[run][3] = lowest<T, kCount>();
#pragma unroll 1
  for (int down = 0; down <= bin.down; down += 2 * row_step)
#pragma unroll 1
    for (int across = 0; across <= bin.across; across += 2 * pixel_step) {
      const T* corner = advanced(x, 1, bin.first + down + across);
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const bool exists =
            (at % 2 == 0 || across < bin.across) && (at / 2 == 0 || down < bin.down);
        const T* from = advanced(corner, 1, at / 2 * row_step + at % 2 * pixel_step);
#pragma unroll
        for (int run = 0; run < kRuns; ++run)
          if (exists) square[run][at] = load_channels<kCount>(from + run * kWarp * kCount);
      }
#pragma unroll
      for (int at = 0; at < 4 * kRuns; ++at)
        best[at / 4] = maximum<T>(best[at / 4], square[at / 4][at % 4]);
    }
}

// threadIdx.x counts runs of channels, and threadIdx.y bins. Slices come last, so that the blocks
// which run together read the same slice of a map that is larger than the L2 cache.
template <class T, int kCount, int kRuns>
__global__ void __launch_bounds__(kThreads)
    pool_bins(const __grid_constant__ Geometry shape, const __grid_constant__ Split split,
              const T* __restrict__ x, T* __restrict__ y) {
  __shared__ Bin bins[kMostBins];
  int slice = blockIdx.x;
  const int first_bin = take(slice, split.parts) * split.bins_per_block,
            box = take(slice, split.boxes);
  const int count = min(split.bins_per_block, shape.bins() - first_bin);
  for (int at = threadIdx.y * blockDim.x + threadIdx.x; at < count; at += blockDim.x * blockDim.y)
    bins[at] = locate_bin(shape, split, box, first_bin + at);
  __syncthreads();
  const int slice_channels = blockDim.x * kCount * kRuns;
  int channel = slice * slice_channels;
  // The last slice of spread runs overlaps the one before, so that it is whole.
  if (kRuns > 1) channel = min(channel, split.pitch - slice_channels);
  channel += threadIdx.x * kCount;
  if (channel >= split.pitch) return;

  y += (int64_t{box} * shape.bins() + first_bin) * split.pitch + channel;
#pragma unroll 1
  for (int at = threadIdx.y; at < count; at += blockDim.y) {
    const Bin bin = bins[at];
    ChannelRun<T, kCount> best[kRuns] = {};
    if (!bin.is_empty)
      search<T, kCount>(x + channel, bin, shape.width * split.pitch, split.pitch, best);
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      store_channels<kCount>(y + at * split.pitch + run * kWarp * kCount, best[run],
                             shape.channels - channel - run * kWarp * kCount);
  }
}

bool applies(const Call& call) {
  const Tensor& x = call.inputs[0];
  return x.stored_count() < kMaxTunedOffset / 2 && x.pitch() < kMaxTunedOffset / kMostBins;
}

void run(const Call& call) {
  const Geometry shape(call);
  const int pitch = call.inputs[0].pitch(), count = channels_per_run(call), runs = pitch / count;
  const bool is_spread = count == 1 && runs >= kSpreadRuns * kWarp;
  const unsigned lanes =
      std::min<unsigned>(std::bit_ceil<unsigned>(runs), count == 1 ? kWarp : kRunsPerSlice);
  const int slices = ceil_div(runs, lanes * (is_spread ? kSpreadRuns : 1));
  const int parts = ceil_div(shape.bins(), kMostBins);
  const int bins = ceil_div(shape.bins(), parts);
  const unsigned together = ceil_div(bins, ceil_div(bins, kThreads / lanes));
  const Split split{pitch, bins, shape.box_count, parts, shape.bins_x};
  with_channel_run(call, [&]<class T, int kCount>(T, Constant<kCount>) {
    launch(is_spread ? pool_bins<T, 1, kSpreadRuns> : pool_bins<T, kCount, 1>, call,
           {int64_t{shape.box_count} * parts * slices, {lanes, together}}, shape, split,
           call.inputs[0].as<T>(), call.outputs[0].as<T>());
  });
}

}  // namespace

const Kernel kCudaChannels{"channels", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::roi_max_pool
