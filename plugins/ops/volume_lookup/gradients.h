// Gradients are taken one level at a time: the inputs are coords, that level, and the gradient of
// its channels of the output. The caller has scaled coords to the level.
#pragma once

#include "ops/volume_lookup/volume_lookup.h"

namespace trt_plugins::volume_lookup {

template <class T>
struct Gradient : Geometry {
  Map<const T> grad;

  explicit Gradient(const Call& call) : Geometry(call, 1), grad(call.inputs[kFirstLevel + 1]) {}

  // Of the output at this row and column of a window. 0 outside it.
  HOST_DEVICE Sum<T> incoming(const Cell& at, int row, int column) const {
    if (!within(row, span_y()) || !within(column, span_x())) return 0;
    return widen(grad(at.sample, at.channel * taps() + column * span_y() + row, at.pixel));
  }
  HOST_DEVICE Window<T> window_of(const Cell& at) const {
    return window<T>(centre(at.sample, at.pixel), at.sample * grad.pixels + at.pixel, 0,
                     at.channel);
  }
};

// An item is one cell of a window. No two windows share a plane, so nothing is added up in memory.
template <class T>
struct LevelGradient : Gradient<T> {
  static constexpr int64_t items_per_run = 1;
  T* result;
  int rows, columns;
  int64_t count;

  explicit LevelGradient(const Call& call)
      : Gradient<T>(call),
        result(call.outputs[0].as<T>()),
        rows(this->span_y() + !this->along_x),
        columns(this->span_x() + 1),
        count(call.inputs[0][0] * this->grad.pixels * this->channels * rows * columns) {}

  HOST_DEVICE void operator()(int64_t index) const {
    const int column = take(index, columns), row = take(index, rows);
    const int64_t plane = index, channel = take(index, this->channels);
    const Cell at{index / this->grad.pixels, channel, index % this->grad.pixels};
    const Window<T> cells = this->window_of(at);
    if (!cells.holds(row, column)) return;
    const auto along_row = [&](int of_output) {
      return this->incoming(at, of_output, column) * (1 - cells.right) +
             this->incoming(at, of_output, column - 1) * cells.right;
    };
    result[plane * cells.height * cells.width + cells.offset(row, column)] =
        T(along_row(row) * (1 - cells.down) + along_row(row - 1) * cells.down);
  }
};

template <class T>
struct CoordsGradient : Gradient<T> {
  Map<Sum<T>> result;
  int64_t count;

  explicit CoordsGradient(const Call& call)
      : Gradient<T>(call), result(call.outputs[0]), count(call.outputs[0].count()) {}

  HOST_DEVICE void operator()(int64_t number) const {
    const auto [sample, axis, pixel] = result.cell(number);
    Sum<T> sum = 0;
    for (int channel = 0; channel < this->channels; ++channel) {
      const Cell at{sample, channel, pixel};
      const Window<T> cells = this->window_of(at);
      for (int column = 0; column < this->span_x(); ++column)
        for (int row = 0; row < this->span_y(); ++row) {
          const Sum<T> slope =
              axis == 0 ? (cells(row, column + 1) - cells(row, column)) * (1 - cells.down) +
                              (cells(row + 1, column + 1) - cells(row + 1, column)) * cells.down
                        : cells.along_row(row + 1, column) - cells.along_row(row, column);
          sum += this->incoming(at, row, column) * slope;
        }
    }
    result(sample, axis, pixel) = sum;
  }
};

extern const Kernel kCudaLevelGradient, kCudaCoordsGradient;

}  // namespace trt_plugins::volume_lookup
