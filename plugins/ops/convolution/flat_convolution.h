// Any convolution or transposed convolution, of any rank, as a one-dimensional one of stride 1:
//
//   sums[row, position] = Σ weights[row, tap, depth] * padded[depth, position + tap_offset(tap)]
//
// `padded` is the whole batch of x, padded with zeros and flattened to one axis of positions. A
// phase is a coordinate modulo the stride. A convolution makes each phase of its input a further
// part of the depth, and a transposed one makes each phase of its output further rows. Positions in
// the padding are computed and dropped.
#pragma once

#include <optional>

#include "ops/convolution/convolution.h"

namespace trt_plugins {

struct FlatAxis {
  // Of the `padded_size` positions along this axis, the first `positions` give outputs.
  int padded_size = 1, positions = 1, taps = 1, spacing = 1;
  // Position q, phase p holds input q * in_step + p * phase_step - pad_before.
  int in_phases = 1, in_step = 1, phase_step = 1, pad_before = 0;
  // Position q, phase r gives output q * out_phases + r - crop.
  int out_phases = 1, crop = 0;
};

// An output's offset is the sum of its position's part and its row's. Near an edge of y, some such
// pairs have no output, and their `edges` then have a bit in common. There are two bits per axis,
// for its first and last position, and two for the positions and rows that only fill up a tile.
struct OffsetPart {
  static constexpr unsigned kSparePosition = 1 << 2 * kMaxAxes, kSpareRow = 2 * kSparePosition;
  int64_t offset;
  unsigned edges;

  HOST_DEVICE bool has_output_with(const OffsetPart& other) const { return !(edges & other.edges); }
};

struct FlatConvolution : Convolution {
  Strides x_strides, y_strides;
  FlatAxis flat[kMaxAxes];
  int taps, in_phases, out_phases, depth, rows;
  // Positions in the padded input, and the largest tap offset.
  int64_t length, reach;
  // Taps that a phase lacks have weight 0, which turns an infinite or NaN feature into NaN in
  // outputs that never read it. Kernels then recompute any NaN in the plain way.
  bool has_zero_taps;

  // None if it would overflow 32-bit offsets.
  static std::optional<FlatConvolution> of(const Call& call);

  // Calls visit(axis, flat axis, axis number), from the last axis to the first.
  template <class Visit>
  HOST_DEVICE void for_each_axis(Visit visit) const {
    NO_UNROLL
    for (int at = kMaxAxes - 1; at >= kMaxAxes - window.rank; --at)
      visit(window.axes[at], flat[at], at);
  }

  HOST_DEVICE int64_t tap_offset(int tap) const {
    int64_t offset = 0, stride = 1;
    for_each_axis([&](const Axis&, const FlatAxis& axis, int) {
      offset += take(tap, axis.taps) * axis.spacing * stride;
      stride *= axis.padded_size;
    });
    return offset;
  }

  // The offset in x of the sample's first channel, or -1 in the padding.
  HOST_DEVICE int64_t input_offset(int64_t position, int phase) const {
    int offset = 0, stride = 1;
    bool inside = position < length;
    for_each_axis([&](const Axis& source, const FlatAxis& axis, int) {
      int input = take(position, axis.padded_size) * axis.in_step - axis.pad_before;
      if (axis.in_phases > 1) input += take(phase, axis.in_phases) * axis.phase_step;
      inside &= within(input, source.input);
      offset += inside ? input * stride : 0;
      stride *= source.input;
    });
    return inside ? x_strides.offset(position, 0, offset) : -1;
  }

  // The offset within one kernel of the weight, or -1 for a zero.
  HOST_DEVICE int weight_tap(int tap, int in_phase, int out_phase) const {
    int offset = 0, stride = 1;
    bool exists = true;
    for_each_axis([&](const Axis& source, const FlatAxis& axis, int) {
      const int t = take(tap, axis.taps), step = axis.spacing * source.stride;
      int index = transposed ? take(out_phase, axis.out_phases) + (axis.taps - 1 - t) * step
                             : take(in_phase, axis.in_phases) * axis.phase_step + t * step;
      exists &= take(index, source.dilation) == 0 && index < source.kernel;
      offset += exists ? index * stride : 0;
      stride *= source.kernel;
    });
    return exists ? offset : -1;
  }

  HOST_DEVICE OffsetPart position_part(int64_t position) const {
    OffsetPart part{0,
                    OffsetPart::kSpareRow | (position < length ? 0 : OffsetPart::kSparePosition)};
    int64_t stride = y_strides.pixel_step;
    for_each_axis([&](const Axis& source, const FlatAxis& axis, int at) {
      const int q = take(position, axis.padded_size);
      part.offset += (q * axis.out_phases - axis.crop) * stride;
      // Whether it is the axis's first position, and whether it is the last.
      part.edges |= ((q == 0) | (q == axis.positions - 1) << 1) << 2 * at;
      if (q >= axis.positions) part.edges |= OffsetPart::kSparePosition;
      stride *= source.output;
    });
    part.offset += position * y_strides.sample_step;
    return part;
  }

  struct Row {
    int out, phase;
  };

  // Rows are in the order in which their outputs lie in y.
  HOST_DEVICE Row split_row(int row) const {
    if (y_strides.channels_last) return {row % out_channels, row / out_channels};
    return {row / out_phases, row % out_phases};
  }

  HOST_DEVICE OffsetPart row_part(int64_t group, int row) const {
    Row parts = split_row(row);
    OffsetPart part{0, OffsetPart::kSparePosition | (row < rows ? 0 : OffsetPart::kSpareRow)};
    int64_t stride = y_strides.pixel_step;
    for_each_axis([&](const Axis& source, const FlatAxis& axis, int at) {
      const int r = take(parts.phase, axis.out_phases);
      const int at_last = (axis.positions - 1) * axis.out_phases + r - axis.crop;
      part.offset += r * stride;
      // Whether this phase lies outside y at the first position, and whether it does at the last.
      part.edges |= ((r < axis.crop) | (at_last >= source.output) << 1) << 2 * at;
      stride *= source.output;
    });
    part.offset += (group * out_channels + parts.out) * y_strides.channel_step;
    return part;
  }

  template <class T>
  HOST_DEVICE void recompute(const ConvolutionBuffers<T>& buffers, int64_t offset) const {
    // The plain kernel's numbers skip the padding of channels-last pixels.
    const int64_t padding = y_strides.channels_last ? y_strides.pixel_step - y_strides.channels : 0;
    const int64_t number = offset - offset / y_strides.pixel_step * padding;
    transposed ? convolve_one<true>(*this, buffers, number)
               : convolve_one<false>(*this, buffers, number);
  }
};

// An upper bound on length + reach that, unlike them, never shrinks as the input grows.
double flat_length_bound(const Convolution& convolution);

// The depth, rows and taps, which depend on no size of x. They may exceed any integer.
struct FlatWeights {
  double depth, rows, taps;
};
FlatWeights flat_weights(const Convolution& convolution);

// The kernels built on this form. CPU in flat_convolution_cpu.cpp, CUDA in flat_convolution.cu.
extern const Kernel kFlatCpu, kFlatCuda, kFlatChannelsCuda;

}  // namespace trt_plugins
