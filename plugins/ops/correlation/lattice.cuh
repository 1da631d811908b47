// What the channels-last kernels share. There a pixel is contiguous, so pixels that lie one step of
// the search apart are as cheap to gather as neighbours. They form a lattice, on which every search
// has step 1: pixel i of a, under shift v, meets pixel i + v of b.
#pragma once

#include "ops/correlation/branchless.cuh"
#include "ops/correlation/pointwise.h"

namespace trt_plugins::correlation {

// The horizontal shifts that the tiled kernels take at once: PWC-Net's search, and FlowNetC's.
constexpr int kNarrowSearch = 9, kWideSearch = 21;

// An axis cut into pieces of `length` lattice pixels.
struct Pieces {
  // Each of the first `starts` pixels of the axis begins a lattice.
  Divisor starts, per_lattice;
  int length, step;

  Pieces(const ShiftedAxis& axis, int piece_length)
      : starts(std::min(std::abs(axis.step), axis.input)),
        per_lattice(ceil_div(axis.input, std::abs(axis.step) * piece_length)),
        length(piece_length),
        step(axis.step) {}

  int64_t count() const { return int64_t{starts.value} * per_lattice.value; }

  // Splits a piece's number off the index, and gives its first pixel. The others follow at `step`,
  // and any of them may lie beyond the map.
  __device__ int take_first_pixel(int& index) const {
    const int start = take(index, starts), piece = take(index, per_lattice);
    return start + (piece * length + (step < 0 ? length - 1 : 0)) * abs(step);
  }
};

// Between samples, between pixels and rows of the subsampled maps, and between groups.
struct PixelSteps {
  int64_t sample_step;
  int pixel_step, row_step, group_step;
};

inline PixelSteps steps_of(const Tensor& map, const Pointwise& shape) {
  const Strides strides(map);
  return {strides.sample_step, int(strides.pixel_step * shape.x.stride),
          int(strides.pixel_step * shape.source_width * shape.y.stride),
          int(strides.channel_step * shape.channels)};
}

// Where a's and b's channels are.
template <class T>
struct PixelMaps : PixelSteps {
  const T *a, *b;
};

template <class T>
PixelMaps<T> maps_as_given(const Tensor& a, const Tensor& b, const Pointwise& shape) {
  return {steps_of(a, shape), a.as<T>(), b.as<T>()};
}

// Whether each group of each pixel is made of aligned vectors.
inline bool has_whole_vectors(const Tensor& map, const Pointwise& shape) {
  const int per_vector = 16 / size_of(map.type);
  return map.is_channels_last() && map.aligned(16) && map.pitch() % per_vector == 0 &&
         shape.channels % per_vector == 0;
}

// The chunks of 16 bytes that a group's channels need.
inline int chunks_of(const Call& call) {
  return ceil_div(int64_t{call.geometry<Geometry>().channels} * size_of(call.type()), 16);
}

// A packed map is a channels-last copy of a subsampled map, of either layout. Zeros fill each group
// up to whole vectors. A forward call may pack both maps, and a gradient one of them.
size_t packing_workspace(const Call& call);
bool has_room_to_pack(const Call& call);
PixelMaps<void> pack_maps(const Call& call, const Pointwise& shape, const Tensor& a,
                          const Tensor& b);

// The maps themselves if they have whole vectors, else packed ones. They may be one and the same.
template <class T>
PixelMaps<T> maps_of_whole_vectors(const Call& call, const Pointwise& shape, const Tensor& a,
                                   const Tensor& b) {
  if (has_whole_vectors(a, shape) && has_whole_vectors(b, shape))
    return maps_as_given<T>(a, b, shape);
  const PixelMaps<void> packed = pack_maps(call, shape, a, b);
  return {packed, static_cast<const T*>(packed.a), static_cast<const T*>(packed.b)};
}

// The first `valid` elements of a vector at any address, and zeros.
template <class T>
__device__ __forceinline__ uint4 load_elements(const T* from, int valid, int step = 1) {
  T elements[kPerVector<T>];
#pragma unroll
  for (int c = 0; c < kPerVector<T>; ++c) elements[c] = c < valid ? __ldg(from + c * step) : T{};
  return bits_as<uint4>(elements);
}

// Where a pixel's 4 chunks lie in a staged row that tensor cores read. They are permuted, so that 8
// adjacent pixels lie in different banks. Gaps would do that too, but make copies twice as slow.
constexpr HOST_DEVICE int place_for_tiles(unsigned column, int chunk) {
  return column * 4 + (chunk ^ column / 2 % 4);
}

// Adds the products of a vector of channels: pixel j of b, with each pixel of a run of a that meets
// it.
template <class T, int kRun, int kShifts>
__device__ __forceinline__ void add_pixel_products(const float (&a)[kRun][kPerVector<T>], uint4 b,
                                                   int j, float (&sums)[kRun][kShifts]) {
  float of_b[kPerVector<T>];
  unpack<kPerVector<T>, T>(b, of_b);
#pragma unroll
  for (int c = 0; c < kPerVector<T>; ++c)
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      if (within(j - i, kShifts)) sums[i][j - i] += a[i][c] * of_b[c];
}

// The call's shape, if offsets within a sample fit 32 bits.
inline std::optional<Pointwise> lattice_shape(const Call& call) {
  // Packing pads each group by less than a vector.
  constexpr int kMostPadding = 8;
  const auto shape = Pointwise::of(call);
  const Tensor &a = call.inputs[0], &y = volume_of(call);
  const int64_t pitch = a.pitch() + kMostPadding * int64_t{call.geometry<Geometry>().groups};
  const auto step_fits = [&](const ShiftedAxis& axis, double pixels) {
    return pixels * pitch * axis.stride * std::abs(axis.step) < kMaxTunedOffset;
  };
  const bool fits = shape && pitch * a.count(2) < kMaxTunedOffset &&
                    y.pitch() * y.count(2) < kMaxTunedOffset && step_fits(shape->x, 1) &&
                    step_fits(shape->y, a[3]);
  return fits ? shape : std::nullopt;
}

}  // namespace trt_plugins::correlation
