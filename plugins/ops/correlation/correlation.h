// Correlation: its geometry and its plain kernel. Each pixel of the map a is compared with the
// pixels of the map b at a grid of shifts, the search. The output, or volume, has a channel for
// each group and shift.
//
// In all of this folder, u numbers the vertical shifts and v the horizontal ones. Two pixels "meet"
// if some shift pairs them. A `sample_group` numbers the groups of all samples: sample * groups +
// group.
#pragma once

#include "ops/common/epilogue.h"
#include "ops/common/map.h"
#include "ops/common/window.h"

namespace trt_plugins::correlation {

enum class Metric { Product, AbsoluteDifference };
enum class Reduction { Mean, Sum };

// A window's axis, and the shifts first + u * step, for u below `shifts`, that are applied to b.
struct ShiftedAxis : Axis {
  int shifts, first, step;
};

struct Geometry {
  int64_t sample_groups;  // the groups of all samples
  int channels;           // per group
  ShiftedAxis y, x;
  Metric metric;
  double scale;  // of the reduction
  Epilogue epilogue;
  int groups;
  // The output has this many channels of zeros after those of the shifts.
  int spare_channels;

  int64_t volume_channels() const { return int64_t{groups} * y.shifts * x.shifts; }
  // For tuned kernels, which apply both scales at once.
  Epilogue whole_epilogue() const {
    return {.scale = float(scale * epilogue.scale), .slope = epilogue.slope};
  }

  HOST_DEVICE int64_t plane() const { return int64_t{y.input} * x.input; }
  HOST_DEVICE int64_t output_plane() const { return int64_t{y.output} * x.output; }
  // Where the plane of the shifts (u, v) starts in a row-major output. With spare channels,
  // `sample_group` must fit 32 bits.
  HOST_DEVICE int64_t output_offset(int64_t sample_group, int u, int v) const {
    const int64_t skipped =
        spare_channels ? int64_t{unsigned(sample_group) / groups} * spare_channels : 0;
    return ((sample_group * y.shifts + u) * x.shifts + v + skipped) * output_plane();
  }
  // The offset of a pixel in its plane, or -1 outside the map.
  HOST_DEVICE int64_t pixel(int64_t row, int64_t column) const {
    return within(row, y.input) && within(column, x.input) ? row * x.input + column : -1;
  }
};

// A gradient op has the output's gradient as a third input.
inline bool is_gradient(const Call& call) { return call.inputs.size() > 2; }
// The forward op's output, or its gradient.
inline const Tensor& volume_of(const Call& call) {
  return is_gradient(call) ? call.inputs[2] : call.outputs[0];
}

template <class T>
struct Plain : Geometry {
  Map<const T> a, b;
  Map<T> output;
  int64_t count;

  explicit Plain(const Call& call)
      : Geometry(call.geometry<Geometry>()),
        a(call.inputs[0]),
        b(call.inputs[1]),
        output(call.outputs[0]),
        count(call.outputs[0].count()) {}

  HOST_DEVICE void operator()(int64_t number) const {
    const Cell cell = output.cell(number);
    int64_t group = cell.channel, output_row = cell.pixel;
    const int dx = x.first + take(group, x.shifts) * x.step;
    const int dy = y.first + take(group, y.shifts) * y.step;
    const int64_t left = int64_t{take(output_row, x.output)} * x.stride - x.pad;
    const int64_t top = output_row * y.stride - y.pad;
    if (group >= groups) {
      output[cell] = T(0.0f);
      return;
    }
    Sum<T> sum = 0;
    for (int i = 0; i < y.kernel; ++i)
      for (int j = 0; j < x.kernel; ++j) {
        const int64_t row = top + i * y.dilation, column = left + j * x.dilation;
        const int64_t in_a = pixel(row, column), in_b = pixel(row + dy, column + dx);
        for (int64_t c = group * channels; c < (group + 1) * channels; ++c) {
          const Sum<T> p = in_a < 0 ? 0 : widen(a(cell.sample, c, in_a));
          const Sum<T> q = in_b < 0 ? 0 : widen(b(cell.sample, c, in_b));
          sum += metric == Metric::Product ? p * q : std::fabs(p - q);
        }
      }
    output[cell] = T(epilogue(sum * Sum<T>(scale)));
  }
};

extern const Kernel kCpuRows, kCudaPlain;
// Row-major.
extern const Kernel kCudaSliding, kCudaSplitChannels, kCudaBandMma, kCudaParityMma, kCudaBandFma,
    kCudaScanline, kCudaBoxFilter, kCudaDirect;
// Channels-last.
extern const Kernel kCudaLatticeSliding, kCudaSmallLattice, kCudaLatticeMma, kCudaLatticeFma,
    kCudaLatticeBandMma, kCudaLatticeBandFma, kCudaLatticeRunsMma, kCudaLatticeRunsFma,
    kCudaLatticeBoxFilter;

}  // namespace trt_plugins::correlation
