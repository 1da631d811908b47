// Corner pooling on the CPU, for every call. Down a column the scan is an elementwise maximum of
// whole rows. Along a row it is serial, so several rows advance together to hide each other's
// latency.
#include "ops/common/simd.h"
#include "ops/corner_pool/corner_pool.h"

namespace trt_plugins::corner_pool {
namespace {

constexpr int kRows = 8;

void scan_columns(const Geometry& shape, const float* x, float* y) {
  const int64_t advance = shape.reversed ? -shape.inner : shape.inner;
  int64_t row = shape.offset(0, 0);
  std::copy_n(x + row, shape.inner, y + row);
  for (int step = 1; step < shape.length; ++step) {
    const float* __restrict before = y + row;
    row += advance;
    const float* __restrict from = x + row;
    float* __restrict to = y + row;
    for (int64_t at = 0; at < shape.inner; ++at)
      to[at] = (from[at] >= before[at]) | (from[at] != from[at]) ? from[at] : before[at];
  }
}

// False if it met a NaN, which a processor's own maximum does not keep.
bool scan_finite_rows(const Geometry& shape, const float* x, float* y) {
  const int64_t length = shape.length, advance = shape.reversed ? -1 : 1;
  int nans = 0;
  for (int64_t at = 0; at < kRows * length; ++at) nans |= x[at] != x[at];
  if (nans) return false;
  float best[kRows];
  std::fill_n(best, kRows, -INFINITY);
  for (int64_t step = 0, at = shape.offset(0, 0); step < length; ++step, at += advance)
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row)
      y[row * length + at] = best[row] = std::max(x[row * length + at], best[row]);
  return true;
}

void run(const Call& call) {
  const Plain<float> plain(call);
  const int64_t size = int64_t{plain.length} * plain.inner, together = plain.inner == 1 ? kRows : 1;
  simd_ranges(call, ceil_div(plain.outer, together), 4 * size * together,
              [&](auto, int64_t begin, int64_t end) {
                for (int64_t first = begin * together; first < end * together; first += together) {
                  const float* x = plain.x + first * size;
                  float* y = plain.y + first * size;
                  if (plain.inner > 1)
                    scan_columns(plain, x, y);
                  else if (first + kRows > plain.outer || !scan_finite_rows(plain, x, y))
                    for (int64_t line = first; line < std::min(first + kRows, plain.outer); ++line)
                      plain(line);
                }
              });
  clear_padding_on_cpu(call);
}

}  // namespace

const Kernel kCpuScan{"scan", run, [](const Call&) { return true; }};
const Kernel kCpuScanPixels{"scan_pixels", run, kCpuScan.applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::corner_pool
