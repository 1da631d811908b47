// The gradient, where a few channels of the map and their sums fit in shared memory. A thread finds
// the maxima of one bin again, and adds its gradient there. Global atomics take four times as long.
//
// A block takes those channels of one image, under a share of the boxes. This kernel serves either
// layout.
#include "ops/roi_max_pool/gradient.h"
#include "ops/roi_max_pool/maximum.cuh"

namespace trt_plugins::roi_max_pool {
namespace {

constexpr int kThreads = 1024;
// Boxes are taken in rounds, whose bin edges are worked out once. This much is kept for them.
constexpr int kLeastEdgeBytes = 4 << 10, kMostEdgeBytes = 24 << 10;

struct alignas(4) Edge {
  unsigned short begin, end;
};

struct Split {
  Divisor runs, shares, bins, bins_x, edges;
  int boxes, round_boxes;
  // Whether runs of channels are aligned words in x and in the output's gradient.
  bool has_words;
};

// A run of channels as 32-bit words, or the same number of pixels' numbers in elements as wide.
template <int kWords>
struct alignas(4 * kWords) Run {
  unsigned words[kWords];
};

template <class T, int kWords>
__device__ __forceinline__ Run<kWords> load(const T* from, int step, int channels, bool is_word) {
  constexpr int kCount = 4 * kWords / sizeof(T);
  if (is_word) return bits_as<Run<kWords>>(load_channels<kCount>(from));
  std::array<T, kCount> values;
  if (channels >= kCount) {
#pragma unroll
    for (int c = 0; c < kCount; ++c, from += step) values[c] = __ldg(from);
    return bits_as<Run<kWords>>(values);
  }
#pragma unroll
  for (int c = 0; c < kCount; ++c)
    values[c] = c < channels ? __ldg(advanced(from, c, step)) : T(0.0f);
  return bits_as<Run<kWords>>(values);
}

// Of each channel, the first pixel with the maximum. It is `spare` if there is none.
template <class T, int kWords>
__device__ __forceinline__ Run<kWords> find_maxima(const Run<kWords>* plane, int width, Edge rows,
                                                   Edge columns, unsigned spare) {
  constexpr unsigned kInEachElement = sizeof(T) == 2 ? 0x10001 : 1;
  Run<kWords> best, found;
#pragma unroll
  for (int at = 0; at < kWords; ++at) {
    best.words[at] = lowest<T, 4 / sizeof(T)>();
    found.words[at] = spare * kInEachElement;
  }
#pragma unroll 1
  for (int start = rows.begin * width; start < rows.end * width; start += width)
#pragma unroll 1
    for (int pixel = start + columns.begin; pixel < start + columns.end; ++pixel) {
      const Run<kWords> values = plane[pixel];
#pragma unroll
      for (int at = 0; at < kWords; ++at) {
        const unsigned value = values.words[at], before = best.words[at];
        if constexpr (sizeof(T) == 2) {
          const unsigned larger =
              __hgt2_mask(bits_as<PairOf<T>>(value), bits_as<PairOf<T>>(before));
          found.words[at] = (found.words[at] & ~larger) | (pixel * kInEachElement & larger);
        } else if (__uint_as_float(value) > __uint_as_float(before)) {
          found.words[at] = pixel;
        }
        best.words[at] = maximum<T>(before, value);
      }
    }
  return found;
}

// Element c of the result is element c ^ `mask` of the run.
template <class Element, int kWords>
__device__ __forceinline__ auto shuffled(Run<kWords> run, int mask) {
  constexpr int kPerWord = 4 / sizeof(Element);
#pragma unroll
  for (int bit = 1; bit < kWords; bit *= 2) {
    const Run<kWords> before = run;
#pragma unroll
    for (int at = 0; at < kWords; ++at)
      run.words[at] = mask & bit * kPerWord ? before.words[at ^ bit] : before.words[at];
  }
#pragma unroll
  for (unsigned& word : run.words)
    if (kPerWord == 2) word = __byte_perm(word, 0, mask & 1 ? 0x1032 : 0x3210);
  return bits_as<std::array<Element, kWords * kPerWord>>(run);
}

// Adds each channel's gradient to the sum of its pixel.
template <class T, int kWords>
__device__ __forceinline__ void add_at(float* sums, Run<kWords> pixels, Run<kWords> gradients) {
  constexpr int kCount = 4 * kWords / sizeof(T);
  // Adjacent bins often share a maximum, and would take turns at its sum. So adjacent lanes go
  // through the channels in different orders.
  const int order = threadIdx.x % kCount;
  const auto addends = shuffled<T>(gradients, order);
  const auto targets = shuffled<Word<sizeof(T)>>(pixels, order);
  const auto sum_of = [&](int c) { return &sums[targets[c] * kCount + (c ^ order)]; };
  // Each sum first gets one try. atomicAdd goes round again for every conflict of banks, and alone
  // is a fifth slower.
  unsigned seen[kCount], replaced[kCount];
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    seen[c] = *reinterpret_cast<volatile unsigned*>(sum_of(c));
    const float sum = __uint_as_float(seen[c]) + float(addends[c]);
    replaced[c] = atomicCAS(reinterpret_cast<unsigned*>(sum_of(c)), seen[c], __float_as_uint(sum));
  }
#pragma unroll
  for (int c = 0; c < kCount; ++c)
    if (replaced[c] != seen[c]) atomicAdd(sum_of(c), float(addends[c]));
}

template <class T, int kWords>
__global__ void __launch_bounds__(kThreads, 1)
    add_to_maxima(const __grid_constant__ Gradient<T> shape, const __grid_constant__ Split split) {
  constexpr int kCount = 4 * kWords / sizeof(T);
  const int pixels = shape.plane();
  Run<kWords>* plane = dynamic_shared<Run<kWords>>();
  float* sums = reinterpret_cast<float*>(plane + pixels);
  // One spare pixel takes the gradient of bins with no maximum.
  Edge* edges = reinterpret_cast<Edge*>(sums + (pixels + 1) * kCount);
  int sample = blockIdx.x;
  const int channel = take(sample, split.runs) * kCount, channels = shape.channels - channel;
  const int first_box = take(sample, split.shares) * split.boxes;
  const int end_box = min(first_box + split.boxes, shape.box_count);

  for (int pixel = threadIdx.x; pixel < pixels; pixel += kThreads)
    plane[pixel] = load<T, kWords>(&shape.x(sample, channel, pixel), shape.x.channel_step, channels,
                                   split.has_words);
  for (int at = threadIdx.x; at < (pixels + 1) * kCount; at += kThreads) sums[at] = 0;

  for (int first = first_box; first < end_box; first += split.round_boxes) {
    const int boxes = min(split.round_boxes, end_box - first);
    for (int at = threadIdx.x; at < boxes * split.edges.value; at += kThreads) {
      int box = at;
      const int edge = take(box, split.edges);
      box += first;
      const Span span = shape.sample_of(box) != sample ? Span{}
                        : edge < shape.bins_y          ? shape.rows(box, edge)
                                                       : shape.columns(box, edge - shape.bins_y);
      edges[at] = {static_cast<unsigned short>(span.begin), static_cast<unsigned short>(span.end)};
    }
    __syncthreads();

    // Through advanced(), or the compiler works this address out again for every bin.
    const T* grad = advanced(&shape.grad(first, channel, 0), 0, 0);
    for (int item = threadIdx.x; item < boxes * split.bins.value; item += kThreads) {
      int box = item;
      const int bin = take(box, split.bins);
      int bin_y = bin;
      const int bin_x = take(bin_y, split.bins_x);
      const Edge rows = edges[box * split.edges.value + bin_y];
      const Edge columns = edges[box * split.edges.value + shape.bins_y + bin_x];
      if (rows.begin >= rows.end || columns.begin >= columns.end) continue;
      const Run<kWords> incoming = load<T, kWords>(
          advanced(grad, box, shape.grad.sample_step) + bin * int(shape.grad.pixel_step),
          shape.grad.channel_step, channels, split.has_words);
      const Run<kWords> found = find_maxima<T>(plane, shape.width, rows, columns, pixels);

      add_at<T>(sums, found, incoming);
    }
    __syncthreads();
  }

  for (int at = threadIdx.x; at < pixels * kCount; at += kThreads)
    if (at % kCount < channels && sums[at] != 0)
      atomicAdd(&shape.result(sample, channel + at % kCount, at / kCount), sums[at]);
}

int64_t plane_bytes(const Call& call, int words) {
  const int count = 4 * words / size_of(call.type());
  return (call.inputs[0].count(2) + 1) * (4 * words + count * sizeof(float));
}

bool fits(const Call& call, int words) {
  return plane_bytes(call, words) + kLeastEdgeBytes <= device_limits().shared_bytes;
}

bool applies(const Call& call) {
  const Geometry shape(call);
  const Tensor& grad = call.inputs[2];
  return fits(call, 2) && (shape.bins_y + shape.bins_x) * sizeof(Edge) <= kLeastEdgeBytes &&
         std::max<int64_t>(shape.box_count, grad.pitch() * grad.count(2)) < kMaxTunedOffset;
}

template <class T, int kWords>
void run_with(const Call& call) {
  constexpr int kCount = 4 * kWords / sizeof(T);
  const Gradient<T> shape(call);
  const Tensor &x = call.inputs[0], &grad = call.inputs[2];
  const int runs = ceil_div(shape.channels, kCount), edges = shape.bins_y + shape.bins_x;
  const int64_t planes = int64_t{runs} * shape.batch, fixed_bytes = plane_bytes(call, kWords);
  // Staging and writing a pixel costs about as much as a bin.
  const int boxes = items_per_block(shape.box_count, 1, planes, 1,
                                    shape.plane() * shape.batch / shape.bins() + 1);
  const int room = std::min<int64_t>(device_limits().shared_bytes - fixed_bytes, kMostEdgeBytes);
  const int round_boxes = std::min<int>(boxes, room / (edges * sizeof(Edge)));
  const int shares = ceil_div(shape.box_count, boxes);
  const bool has_words = x.is_channels_last() && x.pitch() % kCount == 0 && x.aligned(4 * kWords) &&
                         grad.aligned(4 * kWords);
  launch(add_to_maxima<T, kWords>, call,
         {planes * shares, kThreads, fixed_bytes + round_boxes * edges * sizeof(Edge)}, shape,
         {runs, shares, shape.bins(), shape.bins_x, edges, boxes, round_boxes, has_words});
}

void run(const Call& call) {
  clear(call, call.outputs[0].data, call.outputs[0].bytes());
  with_feature_type(
      call, [&]<class T>(T) { fits(call, 4) ? run_with<T, 4>(call) : run_with<T, 2>(call); });
}

}  // namespace

const Kernel kCudaSums{"sums", run, applies};
const Kernel kCudaSumsLast{"sums_last", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::roi_max_pool
