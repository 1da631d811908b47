// Row-major 2 x 2 pooling at stride 2, without padding, for which it is the first choice. A thread
// takes two windows side by side, so their indices are one 16-byte store, in two rows of windows,
// so that enough loads are in flight.
#include "ops/common/vector.cuh"
#include "ops/pool/pool.h"

namespace trt_plugins::pool {
namespace {

constexpr int kWindows = 2, kRows = 2;

// With kAligned, the input's rows are whole, aligned runs of two windows.
template <class T, bool kAligned>
struct Halve : Plain<T> {
  explicit Halve(const Call& call) : Plain<T>(call) {
    this->count = this->planes * ceil_div(this->window.y().output, kRows) *
                  ceil_div(this->window.x().output, kWindows);
  }

  __device__ void operator()(int64_t plane) const {
    const Axis &along_y = this->window.y(), &along_x = this->window.x();
    const int left = take(plane, ceil_div(along_x.output, kWindows)) * kWindows;
    const int top = take(plane, ceil_div(along_y.output, kRows)) * kRows;
    const int windows = along_x.output - left, rows = along_y.output - top;
    const int corner = 2 * (top * along_x.input + left);
    const T* from = this->x.data + plane * this->window.inputs + corner;
    // Every load comes before the first conversion, which waits for its load.
    using Run = Word<2 * kWindows * sizeof(T)>;
    T values[2 * kRows][2 * kWindows];
#pragma unroll
    for (int row = 0; row < 2 * kRows; ++row, from += row / 2 < rows ? along_x.input : 0) {
      if constexpr (kAligned) {
        const Run run = __ldg(reinterpret_cast<const Run*>(from));
        memcpy(values[row], &run, sizeof run);
      }
#pragma unroll
      for (int i = 0; !kAligned && i < 2 * kWindows; ++i)
        values[row][i] = __ldg(from + (i / 2 < windows ? i : 0));
    }

#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= rows) return;
      float results[kWindows];
      int64_t indices[kWindows];
#pragma unroll
      for (int at = 0; at < kWindows; ++at) {
        float best = values[2 * row][2 * at], sum = best;
        int where = 0;
#pragma unroll
        for (int tap = 1; tap < 4; ++tap) {
          const int tap_y = tap / 2, tap_x = tap % 2;
          const float value = values[2 * row + tap_y][2 * at + tap_x];
          sum += value;
          if (!replaces(value, best)) continue;
          best = value;
          where = tap_y * along_x.input + tap_x;
        }
        results[at] = this->mode == Mode::Max ? best : sum / 4;
        indices[at] = this->index_base(plane) + (corner + 2 * (row * along_x.input + at) + where);
      }
      const int64_t offset = plane * this->window.outputs + (top + row) * along_x.output + left;
      store_run<kWindows>(this->y.data + offset, windows, results);
      if (!this->indices.data) continue;
      int64_t* to = this->indices.data + offset;
      if (windows >= kWindows && is_aligned<kWindows>(to)) {
        *reinterpret_cast<uint4*>(to) = bits_as<uint4>(indices);
      } else {
        to[0] = indices[0];
        if (windows > 1) to[1] = indices[1];
      }
    }
  }
};

void run(const Call& call) {
  const Tensor& x = call.inputs[0];
  with_feature_type(call, [&]<class T>(T) {
    if (x[3] % (2 * kWindows) == 0 && x.aligned(2 * kWindows * sizeof(T)))
      launch_elements(call, Halve<T, true>(call));
    else
      launch_elements(call, Halve<T, false>(call));
  });
}

bool applies(const Call& call) {
  const auto& shape = call.geometry<Geometry>();
  const auto halves = [](const Axis& axis) {
    return axis.kernel == 2 && axis.stride == 2 && axis.dilation == 1 && axis.pad == 0 &&
           axis.output <= axis.input / 2;
  };
  return shape.window.rank == 2 && halves(shape.window.y()) && halves(shape.window.x()) &&
         shape.divisor == 0 && shape.window.inputs < kMaxTunedOffset;
}

}  // namespace

const Kernel kCudaHalving{"halving", run, applies};

}  // namespace trt_plugins::pool
