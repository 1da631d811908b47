// Copies of maps whose rows all start at aligned addresses, for kernels that read them in vectors.
#pragma once

#include <array>

#include "ops/common/vector.cuh"

namespace trt_plugins {

struct PaddedRows {
  int64_t planes;
  // Of the copy. The pitch is a multiple of 4, and pixels past the width are 0.
  int height, width, pitch;
  // How far apart the source has the copy's planes, rows and pixels.
  int64_t plane_step, row_step;
  int pixel_step;

  HOST_DEVICE int64_t elements() const { return planes * height * pitch; }
};

template <class T, size_t kMaps>
struct CopyPadded : PaddedRows {
  static constexpr int kRun = 4, kRows = 4 / kMaps;
  std::array<const T*, kMaps> sources;
  T* copies;
  int64_t count = planes * ceil_div(height, kRows) * (pitch / kRun);

  __device__ void operator()(int64_t plane) const {
    const int x = take(plane, pitch / kRun) * kRun,
              y = take(plane, ceil_div(height, kRows)) * kRows;
    T values[kMaps * kRows][kRun];
#pragma unroll
    for (int at = 0; at < kMaps * kRows; ++at) {
      const T* from = sources[at / kRows] + plane * plane_step +
                      min(y + at % kRows, height - 1) * row_step + x * pixel_step;
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        values[at][i] = x + i < width ? __ldg(from + i * pixel_step) : T(0.0f);
    }
    using Run = Word<kRun * sizeof(T)>;
    T* to = copies + (plane * height + y) * pitch + x;
#pragma unroll
    for (int at = 0; at < kMaps * kRows; ++at)
      if (y + at % kRows < height)
        *reinterpret_cast<Run*>(to + at / kRows * elements() + at % kRows * pitch) =
            bits_as<Run>(values[at]);
  }
};

// The copies lie one after the other.
template <class T, size_t kMaps>
void copy_padded(const Call& call, const PaddedRows& rows, std::array<const T*, kMaps> sources,
                 T* copies) {
  launch_elements(call, CopyPadded<T, kMaps>{rows, sources, copies});
}

}  // namespace trt_plugins
