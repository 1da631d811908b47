// Row-major ROI pooling. Boxes overlap, so every feature is read many times. A block holds the
// planes of a few channels in shared memory, and each thread takes the same bin of box after box.
//
// This kernel takes calls with up to 1024 bins per box if a row of the map fits in shared memory,
// unless channels.cu finds the map worth copying.
#include "ops/common/pipeline.cuh"
#include "ops/roi_max_pool/staged_plane.cuh"

namespace trt_plugins::roi_max_pool {
namespace {

using namespace staged;

constexpr int kLeastRowsForSquares = 16;
// Boxes are taken in rounds, whose bin edges are worked out once. This much is kept for them.
constexpr int kLeastRoundBytes = 16 << 10;

// A round lists for each box a Header, then the edges of its rows and of its columns.
struct alignas(8) Header {
  int box;
  bool has_image;
};
static_assert(sizeof(Header) == sizeof(Edge));

// A box's outputs of a block's channels are contiguous. Where they are whole vectors, threads
// exchange values through two alternating buffers to write them as such: unaligned stores are half
// as fast.
enum class Writing { Vectors, Elements, Bands };
constexpr int kValuesPerExchange = 8;

// The boxes that are listed from the byte `first` to `end`, and a thread's place among their bins.
struct Round {
  int first, end, advance;
  int bins, bin, bin_y, own, rows_offset, columns_offset;

  __device__ Round(const Geometry& shape, const Split& split, int count)
      : first(split.list_start),
        end(first + count * split.record_bytes),
        advance(kThreads / shape.bins() * split.record_bytes),
        bins(shape.bins()),
        bin(threadIdx.x % bins),
        bin_y(bin / shape.bins_x),
        own(threadIdx.x / bins * split.record_bytes),
        rows_offset((1 + bin_y) * sizeof(Edge)),
        columns_offset((1 + shape.bins_y + bin % shape.bins_x) * sizeof(Edge)) {
    if (own >= advance) own = end;
  }
};

template <class T>
__device__ __forceinline__ void pool_to_vectors(const Geometry& shape, const Split& split,
                                                const Round& round, T* output) {
  constexpr int kBatch = kValuesPerExchange / kPerVector<T>, kBuffer = kThreads * sizeof(uint4);
  int exchange_offset = split.exchange_start + (threadIdx.x - round.bin) * sizeof(uint4),
      to_other = kBatch * kBuffer;
  output += round.bin * kPerVector<T>;
  for (int first = round.first; first < round.end; first += kBatch * round.advance) {
#pragma unroll
    for (int turn = 0; turn < kBatch; ++turn) {
      const int at = first + turn * round.advance + round.own;
      if (at >= round.end) break;
      const auto values =
          bits_as<Channels<T>>(search<T>(split, shared_at<Edge>(at + round.rows_offset),
                                         shared_at<Edge>(at + round.columns_offset)));
#pragma unroll
      for (int c = 0; c < kPerVector<T>; ++c)
        shared_at<T>(exchange_offset + turn * kBuffer + (c * round.bins + round.bin) * sizeof(T)) =
            values.at[c];
    }
    if constexpr (kHasBulkCopies) {
      publish_shared();
      await_bulk_stores();
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < kBatch; ++turn) {
      const int at = first + turn * round.advance + round.own;
      if (at >= round.end || (kHasBulkCopies && round.bin > 0)) break;
      T* to = advanced(output, shared_at<Header>(at).box, shape.channels * round.bins);
      const uint4* from = &shared_at<uint4>(exchange_offset + turn * kBuffer) + round.bin;
      if constexpr (kHasBulkCopies)
        store_bulk(to, from, round.bins * sizeof(uint4));
      else
        __stcs(reinterpret_cast<uint4*>(to), *from);
    }
    exchange_offset += to_other;
    to_other = -to_other;
  }
  if constexpr (kHasBulkCopies) await_bulk_stores();
}

template <class T, bool kBanded>
__device__ __forceinline__ void pool_to_elements(const Geometry& shape, const Split& split,
                                                 const Round& round, Band band, int channels,
                                                 T* output) {
  for (int at = round.first + round.own; at < round.end; at += round.advance) {
    const Edge rows = shared_at<Edge>(at + round.rows_offset),
               columns = shared_at<Edge>(at + round.columns_offset);
    const int box = shared_at<Header>(at).box;
    T* to = advanced(output + round.bin, box, shape.channels * round.bins);
    uint4 best = search<T>(split, rows, columns);
    if constexpr (kBanded) {
      const bool empty = (rows.reach | columns.reach) < 0;
      if (empty && (band.top > 0 || (columns.reach >= 0 && !shape.rows(box, round.bin_y).empty())))
        continue;
      // A bin that began in an earlier band has its maximum so far in the output.
      if (band.top > 0 && rows.first == 0 && shape.rows(box, round.bin_y).begin < band.top)
        best = maximum<T>(best, gather<T>(to, round.bins, channels));
    }
    scatter(to, round.bins, channels, best);
  }
}

template <class T, Writing kWriting>
__global__ void __launch_bounds__(kThreads, 1)
    pool_bins(const __grid_constant__ Geometry shape, const __grid_constant__ Split split,
              const T* __restrict__ x, T* output) {
  int sample = blockIdx.x;
  const int first_channel = take(sample, split.vectors) * kPerVector<T>;
  const int first_box = take(sample, split.chunks) * split.boxes;
  const int end_box = min(first_box + split.boxes, shape.box_count);
  const int channels = shape.channels - first_channel;
  x += (int64_t{sample} * shape.channels + first_channel) * shape.plane();
  const int list = split.list_start;
  int& listed = shared_at<int>(list + split.round_boxes * split.record_bytes);

  if (threadIdx.x == 0) listed = 0;
  for (int top = 0; top < (kWriting == Writing::Bands ? shape.height : 1); top += split.band_rows) {
    const Band band{top, min(top + split.band_rows, shape.height)};
    int box = first_box + threadIdx.x;
    // Fetched ahead, since staging takes about as long.
    int box_sample = box < end_box ? shape.sample_of(box) : 0;
    stage(shape, split, x + top * shape.width, channels, band.bottom - top);
    for (bool is_full = true; is_full;) {
      // A thread lists its boxes of this image until the round is full. A box of no image has only
      // empty bins, which the first image's blocks write.
      while (box < end_box) {
        if (max(box_sample, 0) == sample && band.takes(shape, box)) {
          const int slot = atomicAdd(&listed, 1);
          if (slot >= split.round_boxes) break;
          shared_at<Header>(list + slot * split.record_bytes) = {box, box_sample >= 0};
        }
        if ((box += kThreads) < end_box) box_sample = shape.sample_of(box);
      }
      __syncthreads();
      is_full = listed > split.round_boxes;
      const int count = min(listed, split.round_boxes);
      for (int at = threadIdx.x; at < count * split.edges.value; at += kThreads) {
        int slot = at;
        const int number = take(slot, split.edges), record_bytes = list + slot * split.record_bytes;
        const Header header = shared_at<Header>(record_bytes);
        shared_at<Edge>(record_bytes + (1 + number) * sizeof(Edge)) =
            header.has_image ? edge_of(shape, split, band, header.box, number) : Edge{0, -1};
      }
      __syncthreads();
      if (threadIdx.x == 0) listed = 0;
      const Round round(shape, split, count);
      if constexpr (kWriting == Writing::Vectors)
        pool_to_vectors<T>(shape, split, round, output + first_channel * shape.bins());
      else
        pool_to_elements<T, kWriting == Writing::Bands>(shape, split, round, band, channels,
                                                        output + first_channel * shape.bins());
      __syncthreads();
    }
  }
}

int most_rows(const Geometry& shape) {
  return (device_limits().shared_bytes - kLeastRoundBytes) / sizeof(uint4) / shape.width;
}

bool applies(const Call& call) {
  const Geometry shape(call);
  return most_rows(shape) > 0 && shape.bins() <= kThreads &&
         std::max<int64_t>({shape.box_count, call.outputs[0].count(1), shape.plane()}) <
             kMaxTunedOffset / sizeof(float);
}

void run(const Call& call) {
  const Geometry shape(call);
  const int rows = most_rows(shape), edges = shape.bins_y + shape.bins_x;
  // Squares halve the room for rows, which is not worth a map's second band.
  const bool has_squares =
      2 * shape.height <= rows || (shape.height > rows && rows >= kLeastRowsForSquares);
  const int bands = ceil_div(shape.height, has_squares ? rows / 2 : rows);
  const int band_rows = ceil_div(shape.height, bands), pitch = shape.width * sizeof(uint4);
  const int squares_start = has_squares ? band_rows * pitch : 0,
            record_bytes = sizeof(Header) + edges * sizeof(Edge);
  const int exchange_start = squares_start + band_rows * pitch,
            exchange_bytes = 2 * kThreads * kValuesPerExchange * size_of(call.type());
  const bool exchanges =
      bands == 1 && shape.channels * size_of(call.type()) % sizeof(uint4) == 0 &&
      call.outputs[0].aligned(16) &&
      exchange_start + exchange_bytes + kLeastRoundBytes <= device_limits().shared_bytes;
  const int list_start = exchange_start + (exchanges ? exchange_bytes : 0);
  const size_t fixed_bytes = list_start + sizeof(int);
  with_feature_type(call, [&]<class T>(T) {
    const int vectors = ceil_div(shape.channels, kPerVector<T>);
    const int64_t planes = int64_t{vectors} * shape.batch;
    // Staging a pixel costs about as much as pooling a bin.
    const int staging_cost =
        std::min(shape.plane() * shape.batch / shape.bins() + 1, kMaxTunedOffset);
    const int boxes = items_per_block(shape.box_count, 1, planes, 1, staging_cost);
    const int round_boxes =
        std::min({boxes, kThreads, int(device_limits().shared_bytes - fixed_bytes) / record_bytes});
    const Split split{vectors,      boxes,         ceil_div(shape.box_count, boxes),
                      round_boxes,  band_rows,     pitch,
                      record_bytes, squares_start, exchange_start,
                      list_start,   edges};
    launch(exchanges   ? pool_bins<T, Writing::Vectors>
           : bands > 1 ? pool_bins<T, Writing::Bands>
                       : pool_bins<T, Writing::Elements>,
           call, {planes * split.chunks, kThreads, fixed_bytes + round_boxes * record_bytes}, shape,
           split, call.inputs[0].as<T>(), call.outputs[0].as<T>());
  });
}

}  // namespace

const Kernel kCudaStaged{"staged", run, applies};

}  // namespace trt_plugins::roi_max_pool
