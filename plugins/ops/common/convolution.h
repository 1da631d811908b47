// What convolution and its transpose share: attributes, geometry and the plain kernel.
#pragma once

#include "ops/common/window.h"

namespace trt_plugins {

enum class Activation { None, Relu, Relu6 };

// NaN passes through, as in PyTorch.
template <class Real>
HOST_DEVICE Real activate(Real value, Activation activation) {
  const Real low = activation == Activation::None ? -INFINITY : 0,
             high = activation == Activation::Relu6 ? 6 : INFINITY;
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;\nmin.NaN.f32 %0, %0, %2;" : "+f"(value) : "f"(low), "f"(high));
  return value;
#else
  return value < low ? low : value > high ? high : value;
#endif
}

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
  Activation activation;

  // Where the kernel of one pair of channels starts in the weight.
  HOST_DEVICE int64_t kernel_offset(int64_t group, int out, int in) const {
    return window.taps * (transposed ? (group * in_channels + in) * out_channels + out
                                     : (group * out_channels + out) * in_channels + in);
  }
};

Convolution make_convolution(const Call& call, bool transposed,
                             const std::function<Size(int)>& pad_of);

template <class T>
struct ConvolutionBuffers {
  const T *x, *weight, *bias;
  T* y;

  explicit ConvolutionBuffers(const Call& call)
      : x(call.inputs[0].as<T>()),
        weight(call.inputs[1].as<T>()),
        bias(call.inputs.size() > 2 ? call.inputs[2].as<T>() : nullptr),
        y(call.outputs[0].as<T>()) {}

  HOST_DEVICE Sum<T> bias_of(int64_t channel) const { return bias ? widen(bias[channel]) : 0; }
};

template <bool kTransposed, class T>
HOST_DEVICE void convolve_one(const Convolution& shape, const ConvolutionBuffers<T>& buffers,
                              int64_t index) {
  const Window& window = shape.window;
  int64_t slab = index / window.outputs;
  const int out = take(slab, shape.out_channels), group = slab % shape.groups;
  const T* planes = buffers.x + slab * shape.in_channels * window.inputs;
  Sum<T> sum = 0;
  window.for_each_tap<kTransposed>(index % window.outputs, [&](int64_t input, int64_t tap) {
    for (int in = 0; in < shape.in_channels; ++in)
      sum += widen(planes[in * window.inputs + input]) *
             widen(buffers.weight[shape.kernel_offset(group, out, in) + tap]);
  });
  buffers.y[index] =
      T(activate(sum + buffers.bias_of(group * shape.out_channels + out), shape.activation));
}

template <class T, bool kTransposed, Convolution (*kGeometry)(const Call&)>
struct PlainConvolution {
  Convolution shape;
  ConvolutionBuffers<T> buffers;
  int64_t count;

  explicit PlainConvolution(const Call& call)
      : shape(kGeometry(call)), buffers(call), count(call.outputs[0].count()) {}

  HOST_DEVICE void operator()(int64_t index) const {
    convolve_one<kTransposed>(shape, buffers, index);
  }
};

}  // namespace trt_plugins
