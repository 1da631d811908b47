#pragma once

#include "ops/corner_pool/corner_pool.h"

namespace trt_plugins::corner_pool {

// Repeats the scan. An element that becomes the maximum takes every gradient until it is replaced.
template <class T>
struct Gradient : Plain<T> {
  const T* grad;

  explicit Gradient(const Call& call) : Plain<T>(call), grad(call.inputs[1].as<T>()) {}

  HOST_DEVICE void operator()(int64_t line) const {
    int64_t owner = this->offset(line, 0), at = owner;
    Sum<T> best = -INFINITY, sum = 0;
    for (int step = 0; step < this->length;
         ++step, at += this->reversed ? -this->inner : this->inner) {
      this->y[at] = T(0.0f);
      if (replaces(widen(this->x[at]), best)) {
        this->y[owner] = T(sum);
        best = widen(this->x[at]);
        owner = at;
        sum = 0;
      }
      sum += widen(grad[at]);
    }
    this->y[owner] = T(sum);
  }
};

extern const Kernel kCudaGradient;

}  // namespace trt_plugins::corner_pool
