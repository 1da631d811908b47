// Corner pooling on the GPU, for either layout and any map with 32-bit offsets. A running maximum
// is a prefix scan: threads scan short pieces in registers, then exchange the pieces' maxima,
// through shared memory down a column and by shuffles along a row.
#include <bit>

#include "ops/common/vector.cuh"
#include "ops/corner_pool/corner_pool.h"

namespace trt_plugins::corner_pool {
namespace {

constexpr int kThreads = 256;
constexpr int kSegmentRows = 8, kMostSegments = 8;

// Unlike fmaxf, this keeps NaN.
__device__ float maximum(float best, float value) {
  if constexpr (kHasAmpere)
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(best) : "f"(value));
  else if (replaces(value, best))
    best = value;
  return best;
}

// A few columns of one row, which stay in their own type.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Columns {
  T at[kCount];

  __device__ void raise_to(const Columns& other) {
    if constexpr (sizeof(T) == 2 && kHasAmpere) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const PairOf<T> pair =
            __hmax2_nan(PairOf<T>(other.at[i], other.at[i + 1]), PairOf<T>(at[i], at[i + 1]));
        at[i] = pair.x;
        at[i + 1] = pair.y;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) at[i] = T(maximum(other.at[i], at[i]));
    }
  }
};

template <class T, bool kVectors>
constexpr int kColumns = kVectors ? kPerVector<T> : 4;

// With kVectors a thread's columns are one aligned vector. Otherwise they lie a quarter of the row
// apart, which keeps a warp's single loads and stores contiguous.
template <class T, bool kVectors>
__global__ void __launch_bounds__(kThreads, 3)
    scan_columns(Geometry shape, const T* __restrict__ x, T* __restrict__ y) {
  constexpr int kCount = kColumns<T, kVectors>;
  using Row = Columns<T, kCount>;
  __shared__ Word<sizeof(Row)> totals[kThreads];
  const int inner = shape.inner, strips = ceil_div(inner, kCount), segment = threadIdx.y;
  int64_t plane = thread_index();
  const int strip = take(plane, strips), column = kVectors ? strip * kCount : strip;
  const int length = plane < shape.outer ? shape.length : 0;
  const int advance = shape.reversed ? -inner : inner;
  const int64_t origin = (plane * length + (shape.reversed ? length - 1 : 0)) * inner + column;

  Row carry;
#pragma unroll
  for (T& value : carry.at) value = T(-INFINITY);
  for (int start = 0; start < shape.length; start += blockDim.y * kSegmentRows) {
    const int first = start + segment * kSegmentRows;
    Row rows[kSegmentRows];
#pragma unroll
    for (int row = 0; row < kSegmentRows; ++row) {
      const T* from = x + origin + (first + row) * advance;
      const bool exists = first + row < length;
      if constexpr (kVectors)
        rows[row] = bits_as<Row>(exists ? __ldcs(reinterpret_cast<const uint4*>(from)) : uint4{});
#pragma unroll
      for (int i = 0; !kVectors && i < kCount; ++i)
        rows[row].at[i] =
            exists && column + i * strips < inner ? __ldg(from + i * strips) : T(0.0f);
    }
#pragma unroll
    for (int row = 1; row < kSegmentRows; ++row) rows[row].raise_to(rows[row - 1]);
    totals[segment * blockDim.x + threadIdx.x] = bits_as<Word<sizeof(Row)>>(rows[kSegmentRows - 1]);
    __syncthreads();
    Row before = carry;
    for (int other = 0; other < blockDim.y; ++other) {
      if (other == segment) before = carry;
      carry.raise_to(bits_as<Row>(totals[other * blockDim.x + threadIdx.x]));
    }
#pragma unroll
    for (int row = 0; row < kSegmentRows; ++row) {
      T* to = y + origin + (first + row) * advance;
      if (first + row >= length) continue;
      rows[row].raise_to(before);
      if constexpr (kVectors) __stcs(reinterpret_cast<uint4*>(to), bits_as<uint4>(rows[row]));
#pragma unroll
      for (int i = 0; !kVectors && i < kCount; ++i)
        if (column + i * strips < inner) to[i * strips] = rows[row].at[i];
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
  const int length = row < shape.outer ? shape.length : 0, misalignment = start % kCount;
  const int pieces = ceil_div(shape.length + (shape.length % kCount ? kCount - 1 : 0), kCount);
  const auto in_scan_order = [](int i) { return kReversed ? kCount - 1 - i : i; };

  float carry = -INFINITY;
  for (int first = 0; first < pieces; first += lanes) {
    const int piece = first + threadIdx.x;
    const int left = (kReversed ? pieces - 1 - piece : piece) * kCount - misalignment;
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

void scan(const Call& call) {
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
    const bool vectors = shape.inner % kPerVector<T> == 0 && x.aligned(16) && y.aligned(16);
    const int columns = vectors ? kColumns<T, true> : kColumns<T, false>;
    launch(vectors ? scan_columns<T, true> : scan_columns<T, false>, call,
           {ceil_div(shape.outer * ceil_div(shape.inner, columns), strips), {strips, segments}},
           shape, x.as<T>(), y.as<T>());
  });
}

void run(const Call& call) {
  scan(call);
  clear_padding(call);
}

bool applies(const Call& call) {
  const Tensor& x = call.inputs[0];
  return x.count(2) * (x.is_channels_last() ? x.pitch() : 1) < kMaxTunedOffset;
}

}  // namespace

const Kernel kCudaScan{"scan", run, applies};
const Kernel kCudaScanPixels{"scan_pixels", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::corner_pool
