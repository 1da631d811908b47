// A plane in shared memory, as a 16-byte vector of channels per pixel, and the search of a bin in
// it. A second plane holds the maxima of 2 x 2 pixels, the "squares", which cover a larger bin in a
// quarter of the reads. A map that does not fit is taken in bands of rows.
#pragma once

#include "ops/roi_max_pool/maximum.cuh"
#include "ops/roi_max_pool/roi_max_pool.h"

namespace trt_plugins::roi_max_pool::staged {

constexpr int kThreads = 1024;

// A bin's rows or columns in the band, in bytes: the first, and from it to the last. The latter is
// negative if there are none.
struct alignas(8) Edge {
  int first, reach;
};

struct Split {
  int vectors, boxes, chunks, round_boxes, band_rows;
  // In bytes: a row, a box's list, and where the squares (0 if none), the exchange buffers and the
  // lists start.
  int pitch, record_bytes, squares_start, exchange_start, list_start;
  Divisor edges;
};

template <class T>
struct Channels {
  T at[kPerVector<T>];
};

template <class T>
__device__ __forceinline__ uint4 gather(const T* first, int step, int channels) {
  Channels<T> values;
#pragma unroll
  for (int c = 0; c < kPerVector<T>; ++c)
    values.at[c] = c < channels ? *advanced(first, c, step) : T(0.0f);
  return bits_as<uint4>(values);
}

template <class T>
__device__ __forceinline__ void scatter(T* first, int step, int channels, uint4 vector) {
  const auto values = bits_as<Channels<T>>(vector);
  if (channels >= kPerVector<T>) {
#pragma unroll
    for (int c = 0; c < kPerVector<T>; ++c) *advanced(first, c, step) = values.at[c];
    return;
  }
#pragma unroll
  for (int c = 0; c < kPerVector<T>; ++c, first += step)
    if (c < channels) *first = values.at[c];
}

template <class Value>
__device__ __forceinline__ Value& shared_at(int bytes) {
  return *reinterpret_cast<Value*>(dynamic_shared<char>() + bytes);
}

// Staged values are at least the search's own first value, and so never NaN.
template <class T>
__device__ __forceinline__ void stage(const Geometry& shape, const Split& split, const T* x,
                                      int channels, int rows) {
  const int width = shape.width, count = rows * width;
  uint4 *pixels = dynamic_shared<uint4>(), *squares = &shared_at<uint4>(split.squares_start);
#pragma unroll 3
  for (int at = threadIdx.x; at < count; at += kThreads)
    pixels[at] = maximum<T>(gather(x + at, shape.plane(), channels), lowest<T, kPerVector<T>>());
  __syncthreads();
  for (int at = threadIdx.x; split.squares_start && at + width + 1 < count; at += kThreads)
    squares[at] = maximum<T>(maximum<T>(pixels[at], pixels[at + 1]),
                             maximum<T>(pixels[at + width], pixels[at + width + 1]));
}

// The rows of the map that are staged.
struct Band {
  int top, bottom;

  // The first band takes every box, since it also writes the empty bins.
  __device__ bool takes(const Geometry& shape, int box) const {
    return top == 0 || (shape.sample_of(box) >= 0 && shape.rows(box, 0).begin < bottom &&
                        shape.rows(box, shape.bins_y - 1).end > top);
  }
};

__device__ __forceinline__ Edge edge_of(const Geometry& shape, const Split& split, Band band,
                                        int box, int number) {
  const bool of_rows = number < shape.bins_y;
  Span span =
      shape.span(box, of_rows ? 2 : 1, of_rows ? number : number - shape.bins_y,
                 of_rows ? shape.bins_y : shape.bins_x, of_rows ? shape.height : shape.width);
  if (of_rows)
    span = {clamp(span.begin, band.top, band.bottom) - band.top,
            clamp(span.end, band.top, band.bottom) - band.top};
  const int unit = of_rows ? split.pitch : sizeof(uint4);
  return {span.begin * unit, (span.end - span.begin - 1) * unit};
}

// The last read along each axis is moved back to end where the bin does.
template <class T>
__device__ __forceinline__ uint4 search(const Split& split, Edge rows, Edge columns) {
  if ((rows.reach | columns.reach) < 0) return {};
  int first = rows.first + columns.first, down = split.pitch, across = sizeof(uint4);
  if (split.squares_start && min(rows.reach, columns.reach) > 0) {
    first += split.squares_start;
    rows.reach -= down;
    columns.reach -= across;
    down *= 2;
    across *= 2;
  }
  const auto search_row = [&](int at) {
    const int last = at + columns.reach;
    uint4 best = shared_at<uint4>(last);
#pragma unroll 1
    for (; at < last; at += across) best = maximum<T>(best, shared_at<uint4>(at));
    return best;
  };
  const int last = first + rows.reach;
  uint4 best = search_row(last);
#pragma unroll 1
  for (; first < last; first += down) best = maximum<T>(best, search_row(first));
  return best;
}

}  // namespace trt_plugins::roi_max_pool::staged
