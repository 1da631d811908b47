// A running maximum is a prefix scan: threads scan short pieces in registers, then exchange the
// pieces' maxima, through shared memory down a column and by shuffles along a row.
#include <bit>

#include "ops/common/matrix.cuh"
#include "ops/corner_pool/corner_pool.h"

namespace trt_plugins::corner_pool {
namespace {

constexpr int kThreads = 256;
constexpr int kColumns = 4, kSegmentRows = 8, kMostSegments = 8;

// Unlike fmaxf, this keeps NaN.
__device__ float maximum(float best, float value) {
  if constexpr (kHasAmpere)
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(best) : "f"(value));
  else if (replaces(value, best))
    best = value;
  return best;
}

// With kVectors a thread's columns are one aligned vector. Otherwise they lie a quarter of the row
// apart, which keeps a warp's single loads and stores contiguous.
template <class T, bool kVectors>
__global__ void __launch_bounds__(kThreads, 3)
    scan_columns(Geometry shape, const T* __restrict__ x, T* __restrict__ y) {
  __shared__ float totals[kColumns][kThreads];
  const int strips = ceil_div(shape.inner, kColumns), segment = threadIdx.y;
  int64_t plane = thread_index();
  const int strip = take(plane, strips), column = kVectors ? strip * kColumns : strip;
  const int length = plane < shape.outer ? shape.length : 0;
  const int64_t advance = shape.reversed ? -shape.inner : shape.inner;
  const int64_t origin =
      (plane * length + (shape.reversed ? length - 1 : 0)) * shape.inner + column;

  float carry[kColumns] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  for (int start = 0; start < shape.length; start += blockDim.y * kSegmentRows) {
    const int first = start + segment * kSegmentRows;
    float values[kSegmentRows][kColumns] = {};
#pragma unroll
    for (int row = 0; row < kSegmentRows; ++row) {
      const T* from = x + origin + (first + row) * advance;
      if (first + row >= length) continue;
      if constexpr (kVectors) load_aligned<kColumns>(from, values[row]);
#pragma unroll
      for (int i = 0; !kVectors && i < kColumns; ++i)
        if (column + i * strips < shape.inner) values[row][i] = float(from[i * strips]);
    }
    float before[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
#pragma unroll
      for (int row = 1; row < kSegmentRows; ++row)
        values[row][i] = maximum(values[row - 1][i], values[row][i]);
      totals[i][segment * blockDim.x + threadIdx.x] = values[kSegmentRows - 1][i];
    }
    __syncthreads();
    for (int other = 0; other < blockDim.y; ++other)
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (other == segment) before[i] = carry[i];
        carry[i] = maximum(carry[i], totals[i][other * blockDim.x + threadIdx.x]);
      }
#pragma unroll
    for (int row = 0; row < kSegmentRows; ++row) {
      T* to = y + origin + (first + row) * advance;
      if (first + row >= length) continue;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) values[row][i] = maximum(before[i], values[row][i]);
      if constexpr (kVectors) store_run<kColumns>(to, kColumns, values[row]);
#pragma unroll
      for (int i = 0; !kVectors && i < kColumns; ++i)
        if (column + i * strips < shape.inner) to[i * strips] = T(values[row][i]);
    }
    __syncthreads();
  }
}

// blockDim.x lanes, a power of two, share a row. Its pieces start at aligned addresses whatever
// the row's own alignment, so only the first and last may be partial.
template <class T, bool kReversed>
__global__ void __launch_bounds__(kThreads)
    scan_rows(Geometry shape, const T* __restrict__ x, T* __restrict__ y) {
  constexpr int kCount = kPerVector<T>;
  const int lanes = blockDim.x;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, start = row * shape.length;
  const int length = row < shape.outer ? shape.length : 0, skew = start % kCount;
  const int pieces = ceil_div(shape.length + (shape.length % kCount ? kCount - 1 : 0), kCount);
  const auto in_scan_order = [](int i) { return kReversed ? kCount - 1 - i : i; };

  float carry = -INFINITY;
  for (int first = 0; first < pieces; first += lanes) {
    const int piece = first + threadIdx.x;
    const int left = (kReversed ? pieces - 1 - piece : piece) * kCount - skew;
    const bool whole = left >= 0 && left + kCount <= length;
    float values[kCount];
    if (whole) {
      load_run<kCount>(x + start + left, kCount, values);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] = within(left + i, length) ? float(x[start + left + i]) : -INFINITY;
    }
    float total = carry;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      total = values[in_scan_order(i)] = maximum(total, values[in_scan_order(i)]);
    for (int distance = 1; distance < lanes; distance *= 2)
      total = maximum(__shfl_up_sync(kWholeWarp, total, distance, lanes), total);
    const float before = __shfl_up_sync(kWholeWarp, total, 1, lanes);
    carry = __shfl_sync(kWholeWarp, total, lanes - 1, lanes);
#pragma unroll
    for (float& value : values)
      if (threadIdx.x > 0) value = maximum(before, value);
    if (whole) {
      store_run<kCount>(y + start + left, kCount, values);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        if (within(left + i, length)) y[start + left + i] = T(values[i]);
    }
  }
}

void run(const Call& call) {
  const Geometry shape(call);
  const Tensor &x = call.inputs[0], &y = call.outputs[0];
  with_feature_type(call, [&]<class T>(T) {
    if (shape.inner == 1) {
      const unsigned pieces =
          ceil_div(shape.length, kPerVector<T>) + (shape.length % kPerVector<T> != 0);
      const unsigned lanes = std::bit_ceil(std::min<unsigned>(pieces, kWarp)),
                     rows = kThreads / lanes;
      launch(shape.reversed ? scan_rows<T, true> : scan_rows<T, false>, call,
             {ceil_div(shape.outer, rows), {lanes, rows}}, shape, x.as<T>(), y.as<T>());
      return;
    }
    const unsigned segments =
        std::bit_ceil<unsigned>(std::min(kMostSegments, ceil_div(shape.length, kSegmentRows)));
    const unsigned strips = kThreads / segments;
    const int bytes = kColumns * sizeof(T);
    const bool vectors = shape.inner % kColumns == 0 && x.aligned(bytes) && y.aligned(bytes);
    launch(vectors ? scan_columns<T, true> : scan_columns<T, false>, call,
           {ceil_div(shape.outer * ceil_div(shape.inner, kColumns), strips), {strips, segments}},
           shape, x.as<T>(), y.as<T>());
  });
}

}  // namespace

const Kernel kCudaScan{"scan", run,
                       [](const Call& call) { return call.inputs[0].count(2) < kMaxTunedOffset; }};

}  // namespace trt_plugins::corner_pool
