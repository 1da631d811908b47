// Boxes overlap, so every feature is read many times. A block holds one whole plane of a few
// channels in shared memory, as a 16-byte vector per pixel, and gives each thread a bin at a time.
#include "ops/common/vector.cuh"
#include "ops/roi_max_pool/roi_max_pool.h"

namespace trt_plugins::roi_max_pool {
namespace {

constexpr int kThreads = 512, kBlocksPerMultiprocessor = 3;
// Boxes are taken in rounds, whose bin edges are worked out once.
constexpr int kRoundBoxes = 128, kRoundEdges = 1792, kMostBinsPerAxis = 64;

struct Round {
  int count;
  // ~box for a box of no image, whose bins are all empty.
  int boxes[kRoundBoxes];
  ushort2 edges[kRoundEdges];
};

struct Split {
  int vectors, boxes, chunks, round_boxes;
  SmallDivisor bins, bins_x, edges;
};

size_t shared_bytes(const Geometry& shape) { return shape.plane() * sizeof(uint4) + sizeof(Round); }

// Like fmaxf, these skip NaN.
template <class T>
__device__ unsigned maximum(unsigned a, unsigned b) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(fmaxf(__uint_as_float(a), __uint_as_float(b)));
  } else {
    return bits_as<unsigned>(__hmax2(bits_as<PairOf<T>>(a), bits_as<PairOf<T>>(b)));
  }
}

template <class T>
struct Channels {
  T at[kPerVector<T>];
};

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    pool_bins(Geometry shape, Split split, const T* __restrict__ x, T* __restrict__ output) {
  constexpr int kChannels = kPerVector<T>;
  const int plane = shape.plane(), bins = shape.bins(), edges = split.edges.value;
  uint4* staged = dynamic_shared<uint4>();
  Round& round = *reinterpret_cast<Round*>(staged + plane);

  int sample = blockIdx.x;
  const int first_channel = take(sample, split.vectors) * kChannels;
  const int first_box = take(sample, split.chunks) * split.boxes;
  const int end_box = min(first_box + split.boxes, shape.box_count);
  const int channels = min(kChannels, shape.channels - first_channel);

  x += (int64_t{sample} * shape.channels + first_channel) * plane;
#pragma unroll 2
  for (int pixel = threadIdx.x; pixel < plane; pixel += kThreads) {
    Channels<T> values;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) values.at[c] = x[min(c, channels - 1) * plane + pixel];
    staged[pixel] = bits_as<uint4>(values);
  }
  const float lowest[] = {-FLT_MAX, -FLT_MAX};
  const unsigned start = pack<kChannels / 4, T>(lowest);

  for (int first = first_box; first < end_box; first += split.round_boxes) {
    if (threadIdx.x == 0) round.count = 0;
    __syncthreads();
    if (const int box = first + threadIdx.x; threadIdx.x < split.round_boxes && box < end_box) {
      const int owner = shape.sample_of(box);
      if (max(owner, 0) == sample) round.boxes[atomicAdd(&round.count, 1)] = owner < 0 ? ~box : box;
    }
    __syncthreads();
    const int count = round.count;
    for (int at = threadIdx.x; at < count * edges; at += kThreads) {
      int slot = at;
      const int edge = split.edges.take(slot), box = round.boxes[slot];
      const Span span = box < 0               ? Span{}
                        : edge < shape.bins_y ? shape.rows(box, edge)
                                              : shape.columns(box, edge - shape.bins_y);
      round.edges[at] = make_ushort2(span.begin, span.end);
    }
    __syncthreads();

    for (int item = threadIdx.x; item < count * bins; item += kThreads) {
      int slot = item;
      const int bin = split.bins.take(slot);
      int bin_y = bin;
      const int bin_x = split.bins_x.take(bin_y);
      const ushort2 rows = round.edges[slot * edges + bin_y];
      const ushort2 columns = round.edges[slot * edges + shape.bins_y + bin_x];
      const unsigned initial = rows.x < rows.y && columns.x < columns.y ? start : 0;
      uint4 best{initial, initial, initial, initial};
#pragma unroll 1
      for (int row = rows.x * shape.width; row < rows.y * shape.width; row += shape.width)
#pragma unroll 1
        for (int at = row + columns.x; at < row + columns.y; ++at) {
          const uint4 value = staged[at];
          best = {maximum<T>(best.x, value.x), maximum<T>(best.y, value.y),
                  maximum<T>(best.z, value.z), maximum<T>(best.w, value.w)};
        }
      const int box = round.boxes[slot];
      T* to = output + (int64_t{max(box, ~box)} * shape.channels + first_channel) * bins + bin;
      const auto values = bits_as<Channels<T>>(best);
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        if (c < channels) to[c * bins] = values.at[c];
    }
    __syncthreads();
  }
}

bool applies(const Call& call) {
  const Geometry shape(call);
  return shared_bytes(shape) <= device_limits().shared_bytes && shape.plane() <= UINT16_MAX &&
         std::max(shape.bins_y, shape.bins_x) <= kMostBinsPerAxis &&
         std::max(shape.box_count, shape.channels) < kMaxTunedOffset;
}

void run(const Call& call) {
  const Geometry shape(call);
  const size_t shared = shared_bytes(shape);
  const int resident =
      std::min<int>(kBlocksPerMultiprocessor, device_limits().shared_bytes / shared);
  const int edges = shape.bins_y + shape.bins_x;
  with_feature_type(call, [&]<class T>(T) {
    const int vectors = ceil_div(shape.channels, kPerVector<T>);
    const int64_t planes = int64_t{vectors} * shape.batch;
    // Staging a pixel costs about half as much as pooling a bin.
    const int staging_cost = shape.plane() * shape.batch / (2 * shape.bins()) + 1;
    const int boxes = items_per_block(shape.box_count, 1, planes, resident, staging_cost);
    const Split split{vectors,
                      boxes,
                      ceil_div(shape.box_count, boxes),
                      std::min(kRoundBoxes, kRoundEdges / edges),
                      SmallDivisor(shape.bins()),
                      SmallDivisor(shape.bins_x),
                      SmallDivisor(edges)};
    launch(pool_bins<T>, call, {planes * split.chunks, kThreads, shared}, shape, split,
           call.inputs[0].as<T>(), call.outputs[0].as<T>());
  });
}

}  // namespace

const Kernel kCudaStaged{"staged", run, applies};

}  // namespace trt_plugins::roi_max_pool
