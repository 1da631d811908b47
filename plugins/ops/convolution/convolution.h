// What convolution and its transpose share: attributes, geometry and the plain kernel.
#pragma once

#include "ops/common/epilogue.h"
#include "ops/common/map.h"
#include "ops/common/window.h"

namespace trt_plugins {

std::vector<AttributeSpec> convolution_attributes(std::vector<AttributeSpec> more);
std::vector<Port> convolution_inputs(int most_axes);
// Checks the weight's kernel and the bias.
void check_convolution(const Attributes& attributes, std::span<const Shape> inputs,
                       Size output_channels);

struct Convolution {
  Window window;
  bool transposed;
  int batch, groups;
  // Channels per group.
  int in_channels, out_channels;
  Epilogue epilogue;

  // Where the kernel of one pair of channels starts in the weight.
  HOST_DEVICE int64_t kernel_offset(int64_t group, int out, int in) const {
    return window.taps * (transposed ? (group * in_channels + in) * out_channels + out
                                     : (group * out_channels + out) * in_channels + in);
  }

  // Whether a few positions and spans along any axis can be added in 32 bits.
  bool axes_fit_32_bits() const;
};

Convolution make_convolution(const Call& call, bool transposed,
                             const std::function<Size(int)>& pad_of);

template <class T>
struct ConvolutionBuffers {
  const T *x, *weight, *bias;
  T* y;
  Strides x_strides, y_strides;

  explicit ConvolutionBuffers(const Call& call)
      : x(call.inputs[0].as<T>()),
        weight(call.inputs[1].as<T>()),
        bias(call.inputs.size() > 2 ? call.inputs[2].as<T>() : nullptr),
        y(call.outputs[0].as<T>()),
        x_strides(call.inputs[0]),
        y_strides(call.outputs[0]) {}

  HOST_DEVICE Sum<T> bias_of(int64_t channel) const { return bias ? widen(bias[channel]) : 0; }
};

// The output with this number in the order of memory, which in a row-major map is its offset.
template <bool kTransposed, class T>
HOST_DEVICE void convolve_one(const Convolution& shape, const ConvolutionBuffers<T>& buffers,
                              int64_t number) {
  const Strides& of_x = buffers.x_strides;
  const auto [sample, channel, pixel] = buffers.y_strides.cell(number);
  int group = channel;
  const int out = take(group, shape.out_channels);
  const T* first = buffers.x + of_x.offset(sample, group * shape.in_channels, 0);
  Sum<T> sum = 0;
  shape.window.for_each_tap<kTransposed>(pixel, [&](int64_t input, int64_t tap) {
    for (int in = 0; in < shape.in_channels; ++in)
      sum += widen(first[of_x.offset(0, in, input)]) *
             widen(buffers.weight[shape.kernel_offset(group, out, in) + tap]);
  });
  buffers.y[buffers.y_strides.offset(sample, channel, pixel)] =
      T(shape.epilogue(sum, buffers.bias_of(channel)));
}

template <class T, bool kTransposed>
struct PlainConvolution {
  Convolution shape;
  ConvolutionBuffers<T> buffers;
  int64_t count;

  explicit PlainConvolution(const Call& call)
      : shape(call.geometry<Convolution>()), buffers(call), count(call.outputs[0].count()) {}

  HOST_DEVICE void operator()(int64_t index) const {
    convolve_one<kTransposed>(shape, buffers, index);
  }
};

// In gathered.cu, for channels-last maps and for row-major ones.
extern const Kernel kGatheredCuda, kGatheredRowsCuda;

}  // namespace trt_plugins
