// A convolution or transposed convolution, of any rank, as matrix products whose rows are gathered
// from a channels-last x while they are multiplied:
//
//   sums[position, column] = Σ x[position + shift(tap), channel] * weights[tap, channel, column]
//
// The depth is counted in chunks, which are 16 bytes of channels. A transposed convolution has a
// phase for each output position modulo the stride. Each phase is a product of its own, over only
// the taps that it has; or, if all phases meet the same inputs, they are columns of one product.
#pragma once

#include <optional>

#include "ops/convolution/chunked_input.cuh"

namespace trt_plugins::gathered {

// The chunks that a block multiplies between two barriers.
constexpr int kStepChunks = 8;
constexpr int kColumnMultiple = 32, kMostProducts = 64;
// A position has one mask with a bit for each axis's shifts that land inside x, and one with a bit
// for each axis's phases that land inside y. No position has the last bit.
constexpr int kMaskBits = 31;
constexpr unsigned kNever = 1u << kMaskBits;

// One step of a row or of a column.
using Line = uint4[kStepChunks];

// A line's chunks are permuted, so that the same chunk of eight lines lies in eight different
// banks.
__device__ __forceinline__ uint4& chunk_of(Line* lines, unsigned line, unsigned chunk) {
  return lines[line][chunk ^ line % 8];
}

struct PlanAxis {
  Divisor positions = 1, phases = 1;
  // Position p and shift s read input p * in_step + lowest_shift + s * shift_step.
  int input, in_step, lowest_shift, shift_step, shifts, first_shift_bit;
  // Position p and phase r write output p * phases + r - crop.
  int output, crop, first_phase_bit;
  int kernel;
  // In elements. Offsets wrap around, and are right where the masks allow them.
  unsigned input_stride, output_stride;
};

// One term of an offset. For a position, `bits` is its mask. For a tap or a column, it is the bits
// that a position's mask must have.
struct Masked {
  unsigned offset, bits;

  __device__ unsigned missing(const Masked& other) const { return ~bits & other.bits; }
  __device__ bool allows(const Masked& other) const { return missing(other) == 0; }
};

// A chunk of the depth, or a vector of columns, of which `count` channels are real.
struct alignas(16) Channels {
  Masked place;
  int count, padding = 0;
};

// What depends on the weight and the attributes alone. It may exceed any integer.
struct Sizes {
  bool merges_phases;
  int chunks, padded_outputs;
  double phases, products, columns;
  // Bytes of the workspace, at most.
  double weights, depth_table, column_table, biases;

  Sizes(const Convolution& shape, int element_size);
  double packed_bytes() const { return weights + depth_table + column_table + biases; }
};

struct Plan {
  // From the last axis to the first.
  PlanAxis axes[kMaxAxes];
  int rank, positions, groups;
  unsigned input_sample_stride, output_sample_stride, output_channel_stride;
  // Per group: the channels in x, and those from one group to the next.
  int in_channels, group_stride, out_channels;
  int chunks, padded_outputs, phases, products, columns;
  // The steps of all products before each one.
  int first_step[kMostProducts + 1];

  HOST_DEVICE int steps(int product) const { return first_step[product + 1] - first_step[product]; }
  HOST_DEVICE int all_steps() const { return first_step[products]; }

  __device__ Masked input_of(int position) const {
    Masked place{0, 0};
    const bool exists = position < positions;
#pragma unroll 1
    for (int at = 0; at < rank; ++at) {
      const PlanAxis& axis = axes[at];
      const int origin = take(position, axis.positions) * axis.in_step;
      place.offset += origin * axis.input_stride;
#pragma unroll 1
      for (int shift = 0; shift < axis.shifts; ++shift)
        place.bits |= within(origin + axis.lowest_shift + shift * axis.shift_step, axis.input)
                      << (axis.first_shift_bit + shift);
    }
    return {place.offset + position * input_sample_stride, exists ? place.bits : 0};
  }

  __device__ Masked output_of(int position) const {
    Masked place{0, 0};
    const bool exists = position < positions;
#pragma unroll 1
    for (int at = 0; at < rank; ++at) {
      const PlanAxis& axis = axes[at];
      const int origin = take(position, axis.positions) * axis.phases.value - axis.crop;
      const int begin = max(-origin, 0), end = min(axis.output - origin, axis.phases.value);
      place.offset += origin * axis.output_stride;
      place.bits |= ((1u << end) - (1u << begin)) << axis.first_phase_bit;
    }
    return {place.offset + position * output_sample_stride, exists ? place.bits : 0};
  }
};

// Each axis's taps for each of its phases, by the phase's bit. Inputs are those of position 0.
struct PhaseTaps {
  Taps of_bit[kMaskBits];
};

struct PlanAndTaps {
  Plan plan;
  PhaseTaps taps;

  // None if it has too many taps or phases, or would overflow.
  static std::optional<PlanAndTaps> of(const Call& call, const ChunkedInput& x);
};

}  // namespace trt_plugins::gathered
