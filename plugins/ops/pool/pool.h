#pragma once

#include "ops/common/index_scope.h"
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

  explicit Geometry(const Call& call);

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
  const T* x;
  T* y;
  int64_t* indices;
  int64_t count;

  explicit Plain(const Call& call)
      : Geometry(call),
        x(call.inputs[0].as<T>()),
        y(call.outputs[0].as<T>()),
        indices(call.outputs.size() > 1 ? call.outputs[1].as<int64_t>() : nullptr),
        count(call.outputs[0].count()) {}

  HOST_DEVICE void operator()(int64_t index) const {
    const int64_t plane = index / window.outputs, position = index - plane * window.outputs;
    const T* values = x + plane * window.inputs;
    if (mode == Mode::Average) {
      y[index] = T(average(values, position));
      return;
    }
    Sum<T> best = -INFINITY;
    int64_t where = -1;
    window.for_each_tap<false>(position, [&](int64_t input, int64_t) {
      if (where >= 0 && !replaces(widen(values[input]), best)) return;
      best = widen(values[input]);
      where = input;
    });
    y[index] = T(best);
    if (indices) indices[index] = where < 0 ? -1 : index_base(plane) + where;
  }

  HOST_DEVICE Sum<T> average(const T* values, int64_t position) const {
    Sum<T> sum = 0;
    int64_t cells = 0;
    window.for_each_tap<false>(position, [&](int64_t input, int64_t) {
      sum += widen(values[input]);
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

extern const Kernel kCudaHalving, kCudaPlain;

}  // namespace trt_plugins::pool
