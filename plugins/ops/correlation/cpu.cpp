// Row-major correlation on the CPU, for calls of the Pointwise form. A task takes one row of a. It
// multiplies that by one zero-padded row of b at a time, a vector of pixels under several shifts.
#include "ops/common/simd.h"
#include "ops/correlation/pointwise.h"

namespace trt_plugins::correlation {
namespace {

constexpr int kShifts = 9, kMostMargin = 4096;

int margin_of(const ShiftedAxis& axis) {
  const int last = axis.first + (round_up(axis.shifts, kShifts) - 1) * axis.step;
  return std::max(std::abs(axis.first), std::abs(last));
}

void copy_rows(const Pointwise& shape, const float* map, int64_t sample_group, int y, int64_t line,
               float* to) {
  for (int c = 0; c < shape.channels; ++c, to += line) {
    const float* from = map + shape.source_row(sample_group * shape.channels + c, y);
    if (shape.x.stride == 1)
      std::copy_n(from, shape.x.input, to);
    else
      for (int x = 0; x < shape.x.input; ++x) to[x] = from[x * shape.x.stride];
  }
}

template <class S>
void run_rows(const Call& call, const Pointwise& shape, int64_t begin, int64_t end) {
  const int width = shape.x.input, margin = margin_of(shape.x);
  const int64_t line = (ceil_div(width + 2 * margin, kMostLanes) | 1) * kMostLanes + 2 * kMostLanes,
                step = shape.x.step;
  const Epilogue epilogue = shape.whole_epilogue();
  std::vector<float> a(shape.channels * line), b(shape.channels * line);
  for (int64_t task = begin; task < end; ++task) {
    int64_t sample_group = task;
    const int y = take(sample_group, shape.y.input);
    copy_rows(shape, call.inputs[0].as<float>(), sample_group, y, line, a.data());
    for (int u = 0; u < shape.y.shifts; ++u) {
      const int row = y + shape.y.first + u * shape.y.step;
      float* output =
          call.outputs[0].as<float>() + shape.output_offset(sample_group, u, 0) + y * width;
      if (!within(row, shape.y.input)) {
        // Every shift meets zeros, which leave NaN where a is not finite.
        for (int x = 0; x < width; x += S::kLanes) {
          typename S::Vector sum = {};
          for (int64_t at = 0; at < shape.channels * line; at += line)
            sum += S::load(&a[at + x]) * 0.0f;
          for (int v = 0; v < shape.x.shifts; ++v)
            S::store(output + v * shape.output_plane() + x, sum, width - x);
        }
        continue;
      }
      copy_rows(shape, call.inputs[1].as<float>(), sample_group, row, line, &b[margin]);
      for (int first = 0; first < shape.x.shifts; first += kShifts)
        for (int x = 0; x < width; x += S::kLanes) {
          typename S::Vector sums[kShifts] = {};
          const float* shifted = &b[margin + x + shape.x.first + first * step];
          for (int64_t at = 0; at < shape.channels * line; at += line)
#pragma GCC unroll 9
            for (int v = 0; v < kShifts; ++v)
              sums[v] += S::load(&a[at + x]) * S::load(shifted + at + v * step);
#pragma GCC unroll 9
          for (int v = 0; v < kShifts; ++v)
            if (first + v < shape.x.shifts)
              S::store(output + (first + v) * shape.output_plane() + x,
                       epilogue.leaky(sums[v] * epilogue.scale), width - x);
        }
    }
  }
}

void run(const Call& call) {
  const Pointwise shape = *Pointwise::of(call);
  const int64_t cost = int64_t{shape.x.input} * shape.channels * shape.y.shifts * shape.x.shifts;
  simd_ranges(
      call, shape.sample_groups * shape.y.input, cost,
      [&]<class S>(S, int64_t begin, int64_t end) { run_rows<S>(call, shape, begin, end); });
  clear_channels_on_cpu(call, shape.volume_channels());
}

bool applies(const Call& call) {
  const auto shape = Pointwise::of(call);
  return shape && margin_of(shape->x) <= kMostMargin;
}

}  // namespace

const Kernel kCpuRows{"rows", run, applies};

}  // namespace trt_plugins::correlation
