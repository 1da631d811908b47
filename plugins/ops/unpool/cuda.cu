// Colliding values must resolve the same way on every run, so the plain kernel has sources claim
// their targets with an atomic maximum of their positions. The tuned one writes whole 2 x 2 windows
// on the guess that each index lies in its own, and leaves regions where one does not to the plain.
#include "ops/common/vector.cuh"
#include "ops/unpool/unpool.h"

namespace trt_plugins::unpool {
namespace {

constexpr int kClaimThreads = 1024, kMostClaimBlocks = 256;
constexpr int kWindows = 2, kRows = 2;

// The workspace: claims on half a region for each block, which keeps it no larger than the output,
// then a flag byte per region.
struct Claims : Geometry {
  int64_t blocks, targets_per_round;

  explicit Claims(const Call& call)
      : Geometry(call),
        blocks(std::min<int64_t>(regions, kMostClaimBlocks)),
        targets_per_round(ceil_div(targets, 2)) {}

  size_t claim_bytes() const { return blocks * targets_per_round * sizeof(unsigned); }
};

template <class T>
__global__ void __launch_bounds__(kClaimThreads)
    resolve(Claims shape, Map<const T> x, Map<const int64_t> indices, Map<T> y, unsigned* claims,
            const bool* flags) {
  // Positions are claimed in 32 bits, so a larger region takes its sources in batches.
  constexpr int64_t kBatch = UINT32_MAX;
  claims += blockIdx.x * shape.targets_per_round;
  for (int64_t region = blockIdx.x; region < shape.regions; region += gridDim.x) {
    if (flags && !flags[region]) continue;
    for (int64_t first = 0; first < shape.targets; first += shape.targets_per_round)
      for (int64_t batch = 0; batch == 0 || batch < shape.sources; batch += kBatch) {
        const int64_t targets = min(shape.targets_per_round, shape.targets - first);
        const int64_t source = region * shape.sources + batch,
                      sources = min(kBatch, shape.sources - batch);
        for (int64_t at = threadIdx.x; at < targets; at += kClaimThreads) claims[at] = 0;
        __syncthreads();
        for (int64_t at = threadIdx.x; at < sources; at += kClaimThreads)
          if (const int64_t target = indices.row_major(source + at);
              target >= first && target - first < targets)
            atomicMax(claims + (target - first), at + 1);
        __syncthreads();
        for (int64_t at = threadIdx.x; at < targets; at += kClaimThreads)
          if (const unsigned claim = __ldcg(claims + at); claim || batch == 0)
            y.row_major(region * shape.targets + first + at) =
                claim ? x.row_major(source + claim - 1) : T(0.0f);
      }
  }
}

void resolve_regions(const Call& call, const bool* flags) {
  const Claims shape(call);
  with_feature_type(call, [&]<class T>(T) {
    launch(resolve<T>, call, {shape.blocks, kClaimThreads}, shape, Map<const T>(call.inputs[0]),
           Map<const int64_t>(call.inputs[1]), Map<T>(call.outputs[0]),
           static_cast<unsigned*>(call.launch.workspace), flags);
  });
  clear_padding(call);
}

template <class T>
struct WriteWindows {
  Geometry shape;
  int height, width, output_height, output_width;
  const T* x;
  const int64_t* indices;
  T* y;
  bool* flags;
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
          const int cell = corner + tap / 2 * output_width + 2 * at + tap % 2;
          const bool hit = targets[row][at] == (whole ? start : 0) + cell;
          results[tap / 2][2 * at + tap % 2] = hit ? float(values[row][at]) : 0;
          placed |= hit;
        }
        if (!placed && within(targets[row][at], shape.targets)) flags[whole ? 0 : plane] = true;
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
         y[3] >= 2 * x[3] && y.count(2) < kMaxTunedOffset / 4;
}

void run_doubling(const Call& call) {
  const Claims shape(call);
  const Tensor &x = call.inputs[0], &y = call.outputs[0];
  bool* flags = static_cast<bool*>(call.launch.workspace) + shape.claim_bytes();
  clear(call, flags, shape.regions);
  with_feature_type(call, [&]<class T>(T) {
    const int64_t items = y[0] * y[1] * ceil_div(y[2], 2 * kRows) * ceil_div(y[3], 2 * kWindows);
    launch_elements(call,
                    WriteWindows<T>{shape, int(x[2]), int(x[3]), int(y[2]), int(y[3]), x.as<T>(),
                                    call.inputs[1].as<int64_t>(), y.as<T>(), flags, items});
  });
  resolve_regions(call, flags);
}

size_t workspace(const Call& call) {
  const Claims shape(call);
  return call.outputs[0].count() ? shape.claim_bytes() + shape.regions : 0;
}

}  // namespace

const Kernel kCudaDoubling{"doubling", run_doubling, doubling_applies, workspace};
const Kernel kCudaPlain{"plain", [](const Call& call) { resolve_regions(call, nullptr); }, nullptr,
                        workspace};

}  // namespace trt_plugins::unpool
