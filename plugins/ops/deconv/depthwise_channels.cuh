// What the two channels-last depthwise kernels share.
#pragma once

#include "ops/common/channel_runs.cuh"
#include "ops/convolution/activated.cuh"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv {

// Without dilation, an output's first tap, and the input that it meets. Each next tap is a stride
// further on, and meets the input before.
struct FirstTap {
  int tap, input;

  __device__ FirstTap(const Axis& axis, const Divisor& stride, int output)
      : input(output + axis.pad) {
    tap = take(input, stride);
  }
};

inline bool is_depthwise(const Convolution& shape) {
  return shape.in_channels == 1 && shape.out_channels == 1;
}

inline bool is_usual_depthwise(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const auto is_usual = [](const Axis& axis) {
    return axis.pad >= 0 && axis.stride <= axis.output;
  };
  return is_depthwise(shape) && has_32_bit_volumes(call) &&
         Volume(shape.window.axes).fits_32_bits() &&
         std::ranges::all_of(shape.window.axes, is_usual) &&
         call.inputs[1].count() < kMaxTunedOffset;
}

}  // namespace trt_plugins::deconv
