// Channels-last ROI pooling straight from the map, whatever its size. A block takes some bins of
// one box in a slice of the channels, so the pixels that adjacent bins share are in its L1 cache.
// Staging planes in shared memory, as the row-major kernel does, scatters the stores, and is 2 to
// 10 times slower. A row-major map that is too large for that kernel is copied to channels-last.
#include "ops/common/channel_runs.cuh"
#include "ops/common/staged_maps.cuh"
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

// Where pixels are not aligned, a thread takes a few single channels, a warp's width apart. In
// half precision, 2, 4 and 6 are each at least a tenth slower.
constexpr int kSpreadRuns = 3;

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
      for (int at = 0; at < 4 * kRuns; ++at) {
        const int run = at / 4, pixel = at % 4;
        best[run] = maximum<T>(best[run], square[run][pixel]);
      }
    }
}

// threadIdx.x counts runs of channels, and threadIdx.y bins. Slices come last, so that the blocks
// which run together read the same slice of a map that is larger than the L2 cache.
template <class T, int kCount, int kRuns, bool kGivesRowMajor = false>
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

  const int64_t first_output = int64_t{box} * shape.bins() + first_bin;
#pragma unroll 1
  for (int at = threadIdx.y; at < count && channel < split.pitch; at += blockDim.y) {
    const Bin bin = bins[at];
    ChannelRun<T, kCount> best[kRuns] = {};
    if (!bin.is_empty)
      search<T, kCount>(x + channel, bin, shape.width * split.pitch, split.pitch, best);
    if constexpr (kGivesRowMajor) {
      transposed_tile::put<T>(count, at, best[0]);
    } else {
      T* to = y + first_output * split.pitch + channel + at * split.pitch;
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        store_channels<kCount>(to + run * kWarp * kCount, best[run],
                               shape.channels - channel - run * kWarp * kCount);
    }
  }
  if constexpr (kGivesRowMajor) {
    const int first = slice * slice_channels;
    transposed_tile::write(y + (int64_t{box} * shape.channels + first) * count, count,
                           shape.channels - first);
  }
}

bool applies(const Call& call) {
  const Tensor& x = call.inputs[0];
  return x[0] * x.count(2) * staged_pitch(x) < kMaxTunedOffset / 2 &&
         x.pitch() < kMaxTunedOffset / kMostBins;
}

// `lanes` threads share each bin.
template <class T>
void launch_bins(void (*kernel)(Geometry, Split, const T*, T*), const Call& call, const Tensor& x,
                 unsigned lanes, int channels_per_lane) {
  const Geometry shape(call);
  const int pitch = x.pitch(), slices = ceil_div(pitch, lanes * channels_per_lane);
  const int parts = ceil_div(shape.bins(), kMostBins), bins = ceil_div(shape.bins(), parts);
  const unsigned together = ceil_div(bins, ceil_div(bins, kThreads / lanes));
  const Split split{pitch, bins, shape.box_count, parts, shape.bins_x};
  const size_t shared_bytes =
      call.outputs[0].is_channels_last() ? 0 : transposed_tile::shared_bytes(lanes, bins);
  launch(kernel, call, {int64_t{shape.box_count} * parts * slices, {lanes, together}, shared_bytes},
         shape, split, x.as<T>(), call.outputs[0].as<T>());
}

unsigned lanes_for(unsigned runs, int count) {
  return std::min<unsigned>(std::bit_ceil(runs), count == 1 ? kWarp : kRunsPerSlice);
}

// A few boxes fill the GPU only in narrow slices, which also leave a thread fewer bins to search.
unsigned narrowed(const Call& call, unsigned lanes, int runs) {
  constexpr int kLeastLanes = 4, kBlocksPerMultiprocessor = 2;
  const Geometry shape(call);
  while (lanes > kLeastLanes && shape.bins() * lanes > kThreads &&
         int64_t{shape.box_count} * ceil_div(runs, lanes) <
             kBlocksPerMultiprocessor * device_limits().multiprocessors)
    lanes /= 2;
  return lanes;
}

void run(const Call& call) {
  const Tensor& x = call.inputs[0];
  with_channel_run(call, [&]<class T, int kCount>(T, Constant<kCount>) {
    const unsigned lanes = lanes_for(x.pitch() / kCount, kCount);
    if (kCount == 1 && x.pitch() >= kSpreadRuns * kWarp)
      launch_bins<T>(pool_bins<T, 1, kSpreadRuns>, call, x, lanes, kSpreadRuns);
    else
      launch_bins<T>(pool_bins<T, kCount, 1>, call, x, narrowed(call, lanes, x.pitch() / kCount),
                     kCount);
  });
}

void run_on_copy(const Call& call) {
  const Tensor x = stage_channels_last(call, call.inputs.first(1))[0];
  with_feature_type(call, [&]<class T>(T) {
    constexpr int kCount = kPerVector<T>;
    const unsigned lanes =
        std::min<unsigned>(lanes_for(x.pitch() / kCount, kCount),
                           transposed_tile::most_vectors(call.outputs[0].count(2)));
    launch_bins<T>(pool_bins<T, kCount, 1, true>, call, x,
                   narrowed(call, lanes, x.pitch() / kCount), kCount);
  });
}

// On a map that it must take in bands, the kernel of staged.cu is half as fast for small boxes, and
// twice as fast for large ones. Their size is not known here. Many pixels per bin suggest small
// ones.
bool is_worth_copying(const Call& call) {
  const Geometry shape(call);
  const bool is_large = shape.plane() * 2 * sizeof(uint4) > device_limits().shared_bytes;
  const bool is_sparse = 2 * shape.plane() * shape.batch > int64_t{shape.box_count} * shape.bins();
  return is_large && is_sparse && shape.bins() <= kMostBins && applies(call) &&
         bytes_of_staged(call.inputs.first(1)) <= call.workspace_limit();
}

size_t bytes_of_copy(const Call& call) {
  return std::min<double>(bytes_of_staged(call.inputs.first(1)), call.workspace_limit());
}

}  // namespace

const Kernel kCudaCopied{"copied", run_on_copy, is_worth_copying, bytes_of_copy};
const Kernel kCudaChannels{"channels", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::roi_max_pool
