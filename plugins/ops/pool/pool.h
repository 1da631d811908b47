// Max and average pooling of any rank: the geometry and the plain kernel.
#pragma once

#include "ops/common/index_scope.h"
#include "ops/common/map.h"
#include "ops/common/window.h"

namespace trt_plugins::pool {

enum class Mode { Max, Average };

struct Geometry {
  Window window;
  // The same window over the input with its padding, for an average that counts the padding.
  Axis padded[kMaxAxes];
  int64_t planes, divisor;
  Mode mode;
  IndexScope scope;
  bool count_include_pad;

  HOST_DEVICE int64_t index_base(int64_t plane) const {
    return scope == IndexScope::Tensor ? plane * window.inputs : 0;
  }
};

// As in PyTorch: the first maximum wins, except that the last NaN does.
template <class Real>
HOST_DEVICE bool replaces(Real value, Real best) {
  return value > best || value != value;
}

template <class T>
struct Plain : Geometry {
  Map<const T> x;
  Map<T> y;
  Map<int64_t> indices;
  int64_t count;

  explicit Plain(const Call& call)
      : Geometry(call.geometry<Geometry>()),
        x(call.inputs[0]),
        y(call.outputs[0]),
        indices(call.outputs.size() > 1 ? Map<int64_t>(call.outputs[1]) : Map<int64_t>()),
        count(call.outputs[0].count()) {}

  HOST_DEVICE void operator()(int64_t number) const {
    const Cell cell = y.cell(number);
    const int64_t plane = cell.sample * y.channels + cell.channel, position = cell.pixel;
    const T* values = x.data + x.offset(cell.sample, cell.channel, 0);
    if (mode == Mode::Average) {
      y[cell] = T(average(values, position));
      return;
    }
    Sum<T> best = -INFINITY;
    int64_t where = -1;
    window.for_each_tap<false>(position, [&](int64_t input, int64_t) {
      if (where >= 0 && !replaces(widen(values[input * x.pixel_step]), best)) return;
      best = widen(values[input * x.pixel_step]);
      where = input;
    });
    y[cell] = T(best);
    if (indices.data) indices[cell] = where < 0 ? -1 : index_base(plane) + where;
  }

  HOST_DEVICE Sum<T> average(const T* values, int64_t position) const {
    Sum<T> sum = 0;
    int64_t cells = 0;
    window.for_each_tap<false>(position, [&](int64_t input, int64_t) {
      sum += widen(values[input * x.pixel_step]);
      ++cells;
    });
    if (cells == 0) return 0;
    if (divisor) return sum / divisor;
    if (!count_include_pad) return sum / cells;
    cells = 1;
    for (int at = kMaxAxes - 1; at >= 0; --at)
      if (at >= kMaxAxes - window.rank)
        cells *= taps_of(padded[at], take(position, padded[at].output)).count;
    return sum / cells;
  }
};

extern const Kernel kCudaHalving, kCudaColumns, kCudaChannelColumns, kCudaPlanes, kCudaChannels,
    kCudaChannelPlanes, kCudaPlain;

}  // namespace trt_plugins::pool
