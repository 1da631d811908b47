#pragma once

#include "ops/common/window.h"

namespace trt_plugins::correlation {

enum class Metric { Product, AbsoluteDifference };
enum class Reduction { Mean, Sum };

// A window's axis, and the shifts first + u * step, for u below `shifts`, that are applied to b.
struct ShiftedAxis : Axis {
  int shifts, first, step;
};

struct Geometry {
  int64_t slabs;  // the groups of all samples
  int channels;   // per group
  ShiftedAxis y, x;
  Metric metric;
  double scale;

  explicit Geometry(const Call& call);

  HOST_DEVICE int64_t plane() const { return int64_t{y.input} * x.input; }
  HOST_DEVICE int64_t output_plane() const { return int64_t{y.output} * x.output; }
  // Where the output plane of the shifts (u, v) starts.
  HOST_DEVICE int64_t output_offset(int64_t slab, int u, int v) const {
    return ((slab * y.shifts + u) * x.shifts + v) * output_plane();
  }
  // The offset of a pixel in its plane, or -1 outside the map.
  HOST_DEVICE int64_t pixel(int64_t row, int64_t column) const {
    return within(row, y.input) && within(column, x.input) ? row * x.input + column : -1;
  }
};

template <class T>
struct Plain : Geometry {
  const T *a, *b;
  T* output;
  int64_t count;

  explicit Plain(const Call& call)
      : Geometry(call),
        a(call.inputs[0].as<T>()),
        b(call.inputs[1].as<T>()),
        output(call.outputs[0].as<T>()),
        count(call.outputs[0].count()) {}

  HOST_DEVICE void operator()(int64_t index) const {
    int64_t slab = index;
    const int64_t left = int64_t{take(slab, x.output)} * x.stride - x.pad;
    const int64_t top = int64_t{take(slab, y.output)} * y.stride - y.pad;
    const int dx = x.first + take(slab, x.shifts) * x.step;
    const int dy = y.first + take(slab, y.shifts) * y.step;
    Sum<T> sum = 0;
    for (int i = 0; i < y.kernel; ++i)
      for (int j = 0; j < x.kernel; ++j) {
        const int64_t row = top + i * y.dilation, column = left + j * x.dilation;
        const int64_t in_a = pixel(row, column), in_b = pixel(row + dy, column + dx);
        for (int64_t c = slab * channels; c < (slab + 1) * channels; ++c) {
          const Sum<T> p = in_a < 0 ? 0 : widen(a[c * plane() + in_a]);
          const Sum<T> q = in_b < 0 ? 0 : widen(b[c * plane() + in_b]);
          sum += metric == Metric::Product ? p * q : std::fabs(p - q);
        }
      }
    output[index] = T(sum * Sum<T>(scale));
  }
};

extern const Kernel kCpuRows, kCudaSliding, kCudaSplitChannels, kCudaBandMma, kCudaParityMma,
    kCudaBandFma, kCudaScanline, kCudaPlain;

}  // namespace trt_plugins::correlation
