// Row-major unpooling of 2 x 2 windows at stride 2. A thread writes a few whole windows.
// In half precision that is a sixth faster than tiles.cu, but only on rows of whole runs.
#include "ops/unpool/claims.cuh"

namespace trt_plugins::unpool {
namespace {

constexpr int kWindows = 2, kRows = 2;

template <class T>
struct WriteWindows {
  Geometry shape;
  int height, width, output_height, output_width;
  const T* x;
  const int64_t* indices;
  T* y;
  bool* flag;
  int64_t count;

  __device__ void operator()(int64_t plane) const {
    const int left = take(plane, ceil_div(output_width, 2 * kWindows)) * kWindows;
    const int top = take(plane, ceil_div(output_height, 2 * kRows)) * kRows;
    const int64_t start = plane * output_height * output_width;
    const bool whole = shape.regions == 1;
    T values[kRows][kWindows];
    int64_t targets[kRows][kWindows];
#pragma unroll
    for (int row = 0; row < kRows; ++row)
#pragma unroll
      for (int at = 0; at < kWindows; ++at) {
        const bool exists = top + row < height && left + at < width;
        const int64_t source = (plane * height + top + row) * width + left + at;
        values[row][at] = exists ? __ldg(x + source) : T(0.0f);
        targets[row][at] = exists ? __ldg(indices + source) : -1;
      }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int corner = 2 * ((top + row) * output_width + left);
      float results[2][2 * kWindows];
#pragma unroll
      for (int at = 0; at < kWindows; ++at) {
        bool placed = false;
#pragma unroll
        for (int tap = 0; tap < 4; ++tap) {
          const int tap_y = tap / 2, tap_x = tap % 2;
          const int cell = corner + tap_y * output_width + 2 * at + tap_x;
          const bool hit = targets[row][at] == (whole ? start : 0) + cell;
          results[tap_y][2 * at + tap_x] = hit ? float(values[row][at]) : 0;
          placed |= hit;
        }
        if (!placed && within(targets[row][at], shape.targets)) *flag = true;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (2 * (top + row) + half < output_height)
          store_run<2 * kWindows>(y + start + corner + half * output_width, output_width - 2 * left,
                                  results[half]);
    }
  }
};

bool doubling_applies(const Call& call) {
  const Tensor &x = call.inputs[0], &y = call.outputs[0];
  const auto both_are = [&](const char* name, int value) {
    const IntList list = call.attributes.list(name, 2);
    return list[0] == value && list[1] == value;
  };
  return x.rank == 4 && both_are("kernel_shape", 2) && both_are("strides", 2) && y[2] >= 2 * x[2] &&
         y[3] >= 2 * x[3] && y[3] % (2 * kWindows) == 0 && y.count(2) < kMaxTunedOffset / 4;
}

void run_doubling(const Call& call) {
  const Geometry shape(call);
  const Tensor &x = call.inputs[0], &y = call.outputs[0];
  reset(call);
  with_feature_type(call, [&]<class T>(T) {
    const int64_t items = y[0] * y[1] * ceil_div(y[2], 2 * kRows) * ceil_div(y[3], 2 * kWindows);
    launch_elements(call, WriteWindows<T>{shape, int(x[2]), int(x[3]), int(y[2]), int(y[3]),
                                          x.as<T>(), call.inputs[1].as<int64_t>(), y.as<T>(),
                                          Workspace(call).flags, items});
  });
  redo_if_flagged(call, 1);
}

}  // namespace

const Kernel kCudaDoubling{"doubling", run_doubling, doubling_applies, workspace};

}  // namespace trt_plugins::unpool
