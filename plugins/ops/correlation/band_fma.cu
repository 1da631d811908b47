// Bands on CUDA cores. A warp takes one row of b. A thread holds 4 pixels of 2 rows of a under
// every horizontal shift, and adjacent lanes differ only in their rows of a, so they share reads of
// b.
#include "ops/correlation/band.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kThreads = kBandRows * kWarp, kChannels = 4, kBuffers = 3;

template <class T, int kStep>
using FmaBand = Band<T, kStep, kChannels, kBuffers>;

template <class T, int kStep>
__global__ void __launch_bounds__(kThreads, kStep == 1 ? 4 : 2)
    correlate(const __grid_constant__ QuadMaps maps, BandGrid grid) {
  using B = FmaBand<T, kStep>;
  constexpr int kSpan = kQuad + (B::kShifts - 1) * kStep;
  const B band(maps, grid);
  const int j = threadIdx.x / kWarp, r = threadIdx.x % 2 * 2, x = threadIdx.x % kWarp / 2 * kQuad;
  const bool has_b_row = band.has_b_row(j);

  float sums[2][B::kShifts][kQuad] = {};
  band.template for_each_step<kThreads>([&](const T* staged) {
    if (!has_b_row) return;
#pragma unroll
    for (int c = 0; c < kChannels; ++c, staged += B::kChannelSize) {
      float a[2][kQuad], b[kSpan];
      load_aligned<kQuad>(staged + r * B::kPitch + x, a[0]);
      load_aligned<kQuad>(staged + (r + 1) * B::kPitch + x, a[1]);
#pragma unroll
      for (int at = 0; at < kSpan; at += kQuad)
        load_aligned<kQuad>(staged + (kBandRows + j) * B::kPitch + x + at, b + at);
#pragma unroll
      for (int v = 0; v < B::kShifts; ++v)
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          sums[0][v][i] += a[0][i] * b[i + v * kStep];
          sums[1][v][i] += a[1][i] * b[i + v * kStep];
        }
    }
  });

  const float scale = maps.float_scale;
  const int valid = maps.x.input - band.left - x;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    T* to = band.output(r + row, j);
    if (!to || valid <= 0) continue;
#pragma unroll
    for (int v = 0; v < B::kShifts; ++v, to += maps.output_plane()) {
#pragma unroll
      for (float& sum : sums[row][v]) sum *= scale;
      if (band.has_shift(v)) store_run<kQuad>(to + x, valid, sums[row][v]);
    }
  }
}

void run(const Call& call) {
  const QuadMaps maps = prepare_quads(call);
  with_feature_type(call, [&]<class T>(T) {
    with_constant<1, 2>(maps.x.step, [&]<int kStep>(Constant<kStep>) {
      const BandGrid grid(maps, kBandShifts<kStep>);
      launch(correlate<T, kStep>, call,
             {grid.blocks(maps), kThreads, FmaBand<T, kStep>::kSharedBytes}, maps, grid);
    });
  });
}

}  // namespace

const Kernel kCudaBandFma{"band_fma", run, fits_bands, quads_workspace};

}  // namespace trt_plugins::correlation
