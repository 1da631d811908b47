// What the channels-last kernels share. There a pixel is contiguous, so pixels that lie one step of
// the search apart are as cheap to gather as neighbours. They form a lattice, on which every search
// has step 1: pixel i of a, under shift v, meets pixel i + v of b.
#pragma once

#include "ops/common/vector.cuh"
#include "ops/correlation/pointwise.h"

namespace trt_plugins::correlation {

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

// Where a's and b's channels are.
template <class T>
struct PixelMaps {
  const T *a, *b;
  int64_t sample_step;
  // Between pixels and rows of the thinned maps, and between groups.
  int pixel_step, row_step, group_step;

  PixelMaps(const Call& call, const Pointwise& shape)
      : a(call.inputs[0].as<T>()),
        b(call.inputs[1].as<T>()),
        sample_step(shape.source_plane * call.inputs[0].pitch()),
        pixel_step(call.inputs[0].pitch() * shape.x.stride),
        row_step(call.inputs[0].pitch() * shape.source_width * shape.y.stride),
        group_step(shape.channels) {}
};

// Whether each group of each pixel is made of aligned vectors.
inline bool has_whole_vectors(const Call& call, const Pointwise& shape) {
  const int per_vector = 16 / size_of(call.type());
  return call.inputs[0].aligned(16) && call.inputs[1].aligned(16) &&
         call.inputs[0].pitch() % per_vector == 0 && shape.channels % per_vector == 0;
}

// The first `valid` elements of a vector at any address, and zeros.
template <class T>
__device__ __forceinline__ uint4 load_elements(const T* from, int valid) {
  T elements[kPerVector<T>];
#pragma unroll
  for (int c = 0; c < kPerVector<T>; ++c) elements[c] = c < valid ? __ldg(from + c) : T(0.0f);
  return bits_as<uint4>(elements);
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
  // Copies pad each group by less than a vector.
  constexpr int kMostPadding = 8;
  const auto shape = Pointwise::of(call);
  const Tensor &a = call.inputs[0], &y = call.outputs[0];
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
