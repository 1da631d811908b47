#include "ops/convolution/flat_convolution.h"

#include <algorithm>

namespace trt_plugins {
namespace {

// Up to this depth, a convolution's axis is unrolled into the depth, so that a matrix product over
// a handful of channels is not mostly padding. The first axes go first, since the taps of the last
// ones lie close together, and so share what a block has read.
constexpr int kMostUnrolledDepth = 32;

using FlatAxes = std::array<FlatAxis, kMaxAxes>;

// Each axis's taps and phases.
FlatAxes split_kernel(const Convolution& convolution) {
  FlatAxes axes;
  double depth = convolution.in_channels;
  for (int at = 0; at < kMaxAxes; ++at) {
    const Axis& source = convolution.window.axes[at];
    const int64_t span = int64_t{source.kernel - 1} * source.dilation + 1;
    FlatAxis& axis = axes[at];
    axis.taps =
        source.stride == 1 ? source.kernel : clamp(ceil_div(span, source.stride), 1, INT32_MAX);
    axis.spacing = source.stride == 1 ? source.dilation : 1;
    if (convolution.transposed) {
      axis.out_phases = source.stride;
      continue;
    }
    axis.in_step = source.stride;
    axis.in_phases = std::min<int64_t>(source.stride, span);
    if (depth * source.kernel <= kMostUnrolledDepth) {
      axis.in_phases = source.kernel;
      axis.phase_step = source.dilation;
      axis.taps = 1;
    }
    depth *= axis.in_phases;
  }
  return axes;
}

void fit_padding(const Axis& source, bool transposed, FlatAxis& axis) {
  const int reach = (axis.taps - 1) * axis.spacing;
  axis.positions = source.output;
  axis.pad_before = source.pad;
  if (transposed) {
    const int first = floor_div(source.pad, source.stride);
    axis.positions = floor_div(source.output - 1 + source.pad, source.stride) - first + 1;
    axis.pad_before = reach - first;
    axis.crop = source.pad - first * source.stride;
  }
  // A window may run off the end of a row into the zeros at the start of the next one.
  const int leading_zeros = std::max(0, floor_div(axis.pad_before, axis.in_step));
  const int filled = ceil_div(source.input + axis.pad_before, axis.in_step),
            needed = axis.positions + reach;
  axis.padded_size = clamp(std::max(filled, needed - leading_zeros), axis.positions, needed);
}

}  // namespace

FlatWeights flat_weights(const Convolution& convolution) {
  FlatWeights sizes{double(convolution.in_channels), double(convolution.out_channels), 1};
  for (const FlatAxis& axis : split_kernel(convolution)) {
    sizes.depth *= axis.in_phases;
    sizes.rows *= axis.out_phases;
    sizes.taps *= axis.taps;
  }
  return sizes;
}

double flat_length_bound(const Convolution& convolution) {
  const FlatAxes axes = split_kernel(convolution);
  double padded_size = 1, reach = 0;
  for (int at = kMaxAxes - 1; at >= 0; --at) {
    const FlatAxis& axis = axes[at];
    const double extent = (axis.taps - 1.0) * axis.spacing;
    reach += extent * padded_size;
    padded_size *= convolution.window.axes[at].output / axis.out_phases +
                   (axis.out_phases > 1 ? 2 : 0) + extent;
  }
  return convolution.batch * padded_size + reach;
}

std::optional<FlatConvolution> FlatConvolution::of(const Call& call) {
  const auto& convolution = call.geometry<Convolution>();
  const Window& window = convolution.window;
  const FlatWeights sizes = flat_weights(convolution);
  if (!convolution.axes_fit_32_bits() || window.inputs >= kMaxTunedOffset ||
      sizes.depth * sizes.rows * sizes.taps >= kMaxTunedOffset ||
      flat_length_bound(convolution) >= kMaxElements)
    return std::nullopt;

  FlatConvolution result{convolution, Strides(call.inputs[0]), Strides(call.outputs[0])};
  std::ranges::copy(split_kernel(convolution), result.flat);
  result.taps = sizes.taps;
  result.depth = sizes.depth;
  result.rows = sizes.rows;
  result.in_phases = result.depth / result.in_channels;
  result.out_phases = result.rows / result.out_channels;
  result.has_zero_taps = result.taps * result.in_phases * result.out_phases != window.taps;
  result.length = result.batch;
  for (int at = 0; at < kMaxAxes; ++at) {
    fit_padding(window.axes[at], result.transposed, result.flat[at]);
    result.length *= result.flat[at].padded_size;
  }
  result.reach = result.tap_offset(result.taps - 1);
  return result;
}

}  // namespace trt_plugins
