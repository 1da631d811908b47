// Corner pooling, a running maximum along the rows or columns: its geometry and its plain kernel.
#pragma once

#include "ops/common/element.h"

namespace trt_plugins::corner_pool {

enum class Mode { Top, Bottom, Left, Right };

// The tensor as [outer, length, inner], scanned along its middle axis. Any padding of
// channels-last pixels is scanned as well, and cleared afterwards.
struct Geometry {
  int64_t outer, inner;
  int length;
  bool reversed;

  explicit Geometry(const Call& call) {
    const Tensor& x = call.inputs[0];
    const auto mode = call.attributes.choice<Mode>("mode");
    const bool vertical = mode == Mode::Top || mode == Mode::Bottom;
    outer = x[0] * (x.is_channels_last() ? 1 : x[1]) * (vertical ? 1 : x[2]);
    length = x[vertical ? 2 : 3];
    inner = (vertical ? x[3] : 1) * (x.is_channels_last() ? x.pitch() : 1);
    reversed = mode == Mode::Top || mode == Mode::Left;
  }

  // The offset of the element that a line's scan reaches after `step` others.
  HOST_DEVICE int64_t offset(int64_t line, int step) const {
    return (line / inner * length + (reversed ? length - 1 - step : step)) * inner + line % inner;
  }
};

// As in torch.cummax: NaN wins and stays, and of equal values the later one wins.
template <class Real>
HOST_DEVICE bool replaces(Real value, Real best) {
  return value >= best || value != value;
}

template <class T>
struct Plain : Geometry {
  const T* x;
  T* y;
  int64_t count;

  explicit Plain(const Call& call)
      : Geometry(call),
        x(call.inputs[0].as<T>()),
        y(call.outputs[0].as<T>()),
        count(outer * inner) {}

  HOST_DEVICE void operator()(int64_t line) const {
    Sum<T> best = -INFINITY;
    for (int step = 0; step < length; ++step) {
      const int64_t at = offset(line, step);
      if (replaces(widen(x[at]), best)) best = widen(x[at]);
      y[at] = T(best);
    }
  }
};

extern const Kernel kCpuScan, kCpuScanPixels, kCudaScan, kCudaScanPixels, kCudaPlain;

}  // namespace trt_plugins::corner_pool
