// Any row-major correlation, straight from the formula. A thread takes one output pixel under a run
// of horizontal shifts. It serves what no other kernel does: absolute differences, shifts that are
// no multiple of the stride, and unusual steps.
#include "ops/common/cuda.cuh"
#include "ops/correlation/correlation.h"

namespace trt_plugins::correlation {
namespace {

constexpr int kShifts = 9;

int64_t count_items(const Geometry& shape) {
  return shape.sample_groups * shape.y.shifts * ceil_div(shape.x.shifts, kShifts) *
         shape.output_plane();
}

template <class T, Metric kMetric>
struct Direct : Geometry {
  const T *a, *b;
  T* output;
  Epilogue finish = whole_epilogue();
  Divisor width = x.output, height = y.output, runs = ceil_div(x.shifts, kShifts),
          vertical_shifts = y.shifts;
  int64_t count = count_items(*this);

  __device__ void operator()(int sample_group) const {
    const int out_x = take(sample_group, width), out_y = take(sample_group, height);
    const int first_v = take(sample_group, runs) * kShifts, u = take(sample_group, vertical_shifts);
    float sums[kShifts] = {};
    for (int i = 0; i < y.kernel; ++i)
      for (int j = 0; j < x.kernel; ++j)
        add_tap(sample_group, out_y * y.stride - y.pad + i * y.dilation,
                out_x * x.stride - x.pad + j * x.dilation, u, first_v, sums);
    finish.scale_and_make_leaky(sums);
    T* to = output + output_offset(sample_group, u, first_v) + out_y * x.output + out_x;
#pragma unroll
    for (int v = 0; v < kShifts; ++v)
      if (first_v + v < x.shifts) *advanced(to, v, output_plane()) = T(sums[v]);
  }

  __device__ __forceinline__ void add_tap(int sample_group, int row, int column, int u, int first_v,
                                          float (&sums)[kShifts]) const {
    const int b_row = row + y.first + u * y.step, b_column = column + x.first + first_v * x.step;
    const bool in_a = within(row, y.input) && within(column, x.input),
               has_b_row = within(b_row, y.input);
    if (kMetric == Metric::Product && !(in_a && has_b_row)) return;
    unsigned in_b = 0;
#pragma unroll
    for (int v = 0; v < kShifts; ++v)
      in_b |= unsigned(has_b_row && within(b_column + v * x.step, x.input)) << v;
    const int64_t start = int64_t{sample_group} * channels * plane();
    const T *of_a = a + start + int64_t{row} * x.input + column,
            *of_b = b + start + int64_t{b_row} * x.input + b_column;
#pragma unroll 2
    for (int c = 0; c < channels; ++c, of_a += plane(), of_b += plane()) {
      const float p = in_a ? float(__ldg(of_a)) : 0;
#pragma unroll
      for (int v = 0; v < kShifts; ++v) {
        const float q = in_b & 1 << v ? float(__ldg(advanced(of_b, v, x.step))) : 0;
        sums[v] += kMetric == Metric::Product ? p * q : fabsf(p - q);
      }
    }
  }
};

bool applies(const Call& call) {
  const auto& shape = call.geometry<Geometry>();
  return shape.plane() < kMaxTunedOffset && count_items(shape) < kMaxTunedOffset;
}

void run(const Call& call) {
  const auto& shape = call.geometry<Geometry>();
  with_feature_type(call, [&]<class T>(T) {
    const T *a = call.inputs[0].as<T>(), *b = call.inputs[1].as<T>();
    T* output = call.outputs[0].as<T>();
    if (shape.metric == Metric::Product)
      launch_elements(call, Direct<T, Metric::Product>{shape, a, b, output});
    else
      launch_elements(call, Direct<T, Metric::AbsoluteDifference>{shape, a, b, output});
  });
  clear_channels(call, shape.volume_channels());
}

}  // namespace

const Kernel kCudaDirect{"direct", run, applies};

}  // namespace trt_plugins::correlation
