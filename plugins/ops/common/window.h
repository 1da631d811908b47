// Sliding windows of 1 to 6 spatial axes: their attributes, sizes and taps.
#pragma once

#include "ops/common/element.h"

namespace trt_plugins {

constexpr int kMaxAxes = kMaxRank - 2;
constexpr int kMaxExtent = 1 << 16, kMaxPad = 1 << 20, kMaxGroups = 1 << 24;

enum class AutoPad { NotSet, SameUpper, SameLower, Valid };

// strides, dilations, pads and auto_pad, as in ONNX, followed by `more`.
std::vector<AttributeSpec> window_attributes(std::vector<AttributeSpec> more);

struct AxisSizes {
  Size output, pad;
};

// One axis of a convolution or a pooling, which also has the attribute `centered`.
// `round_up` adds a last window that overhangs the padded input.
AxisSizes slide(const Attributes& attributes, int axis, int rank, Size input, Size kernel,
                bool round_up = false);

// Output o and tap t read input o * stride - pad + t * dilation. In a transposed window it is the
// input that slides, and the output that is touched.
struct Axis {
  int input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, pad = 0;
};

// The taps of one output that meet the input, along one axis.
struct Taps {
  int count = 1, first = 0, step = 1, first_input = 0, input_step = 1;
};

HOST_DEVICE Taps taps_of(const Axis& axis, int output) {
  const int64_t start = int64_t{output} * axis.stride - axis.pad;
  const int64_t first = start < 0 ? ceil_div(-start, axis.dilation) : 0;
  const int64_t end = clamp(ceil_div(axis.input - start, axis.dilation), 0, axis.kernel);
  if (end <= first) return {.count = 0};
  return {int(end - first), int(first), 1, int(start + first * axis.dilation), axis.dilation};
}

HOST_DEVICE constexpr int common_divisor(int a, int b) {
  while (b) {
    const int rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

// Ignoring the input's edges: the taps whose products land on this output. They are the same for
// every output of one phase, which is a position modulo the stride.
HOST_DEVICE Taps phase_taps(const Axis& axis, int output) {
  const int divisor = common_divisor(axis.stride, axis.dilation), step = axis.stride / divisor;
  for (int first = 0; first < step && first < axis.kernel; ++first) {
    const int64_t reach = int64_t{output} + axis.pad - int64_t{first} * axis.dilation;
    if (reach % axis.stride == 0)
      return {ceil_div(axis.kernel - first, step), first, step,
              int(clamp(reach / axis.stride, -INT32_MAX, INT32_MAX)), -axis.dilation / divisor};
  }
  return {.count = 0};
}

HOST_DEVICE Taps transposed_taps_of(const Axis& axis, int output) {
  const Taps all = phase_taps(axis, output);
  if (all.count == 0 || all.first_input < 0) return {.count = 0};
  const int64_t back = -all.input_step, beyond = int64_t{all.first_input} - axis.input + 1;
  const int64_t first = beyond > 0 ? ceil_div(beyond, back) : 0;
  const int64_t end = clamp(all.first_input / back + 1, 0, all.count);
  if (end <= first) return {.count = 0};
  return {int(end - first), int(all.first + first * all.step), all.step,
          int(all.first_input - first * back), all.input_step};
}

// The axes in use are the last `rank`. The others are trivial, so one nest of loops serves any
// rank.
struct Window {
  int rank = 0;
  Axis axes[kMaxAxes];
  int64_t inputs = 1, outputs = 1, taps = 1;

  HOST_DEVICE const Axis& x() const { return axes[kMaxAxes - 1]; }
  HOST_DEVICE const Axis& y() const { return axes[kMaxAxes - 2]; }

  // Calls visit(input offset, tap offset) for each tap of an output that meets the input, in the
  // kernel's row-major order. Offsets are within one plane.
  template <bool kTransposed, class Visit>
  HOST_DEVICE void for_each_tap(int64_t output, Visit&& visit) const {
    Taps found[kMaxAxes];
    for (int at = kMaxAxes - 1; at >= 0; --at) {
      if (at < kMaxAxes - rank) continue;
      const int position = take(output, axes[at].output);
      found[at] =
          kTransposed ? transposed_taps_of(axes[at], position) : taps_of(axes[at], position);
    }
    walk<0>(found, 0, 0, visit);
  }

  template <int kAxis, class Visit>
  HOST_DEVICE void walk(const Taps* found, int64_t input, int64_t tap, Visit& visit) const {
    if constexpr (kAxis == kMaxAxes) {
      visit(input, tap);
    } else {
      const Taps& along = found[kAxis];
      input = input * axes[kAxis].input + along.first_input;
      tap = tap * axes[kAxis].kernel + along.first;
      NO_UNROLL
      for (int at = 0; at < along.count; ++at, input += along.input_step, tap += along.step)
        walk<kAxis + 1>(found, input, tap, visit);
    }
  }
};

// The window from x to y. `pad_of(axis)` gives the leading pad of a spatial axis.
Window make_window(const Attributes& attributes, const Tensor& x, const Tensor& y,
                   const int64_t* kernel, const std::function<Size(int)>& pad_of);

}  // namespace trt_plugins
