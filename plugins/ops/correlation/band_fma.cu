// The bands of band.cuh, on CUDA cores. A warp takes one row of b. A thread holds 4 pixels of 2
// rows of a under every horizontal shift, and adjacent lanes differ only in their rows of a, so
// they share reads of b.
//
// This kernel takes searches with at least 3 vertical shifts and a horizontal step of 1 or 2 that
// band_mma.cu does not, such as those in float32.
#include "ops/correlation/band.cuh"

namespace trt_plugins::correlation {
namespace {

struct StepOne {
  static constexpr int kStep = 1, kRowsOfB = 4, kWarpsPerRow = 1, kBlocks = 4;
  static constexpr int kRun = 4, kChannels = 4, kBuffers = 3, kChannelGap = 0, kRowGap = 8;
};
// Two warps share a row's channels. That makes blocks short, so that they fill the GPU evenly.
struct StepTwo {
  static constexpr int kStep = 2, kRowsOfB = 2, kWarpsPerRow = 2, kBlocks = 2;
  static constexpr int kRun = 4, kChannels = 16, kBuffers = 2, kChannelGap = 0, kRowGap = 8;
};

// The two warps of a row hold their rows of a in opposite order. Each finishes its first.
template <int kThreads, int kShifts>
__device__ __forceinline__ void add_partner(float (&sums)[2][kShifts][kQuad]) {
  auto* parts = dynamic_shared<uint4[kThreads]>();
#pragma unroll
  for (int v = 0; v < kShifts; ++v) parts[v][threadIdx.x] = pack<kQuad, float>(sums[1][v]);
  __syncthreads();
#pragma unroll
  for (int v = 0; v < kShifts; ++v) {
    float part[kQuad];
    unpack<kQuad, float>(parts[v][threadIdx.x ^ kWarp], part);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) sums[0][v][i] += part[i];
  }
}

template <class T, class Layout>
__global__ void __launch_bounds__(Band<T, Layout>::kThreads, Layout::kBlocks)
    correlate(const __grid_constant__ QuadMaps maps, const __grid_constant__ BandGrid grid) {
  using B = Band<T, Layout>;
  constexpr int kStep = B::kStep;
  constexpr int kSpan = kQuad + (B::kShifts - 1) * kStep;
  const B band(maps, grid);
  constexpr int kWarps = B::kWarpsPerRow, kShare = B::kChannels / kWarps;
  const unsigned warp = threadIdx.x / kWarp, row_pair = threadIdx.x % 2,
                 quad = threadIdx.x % kWarp / 2;
  const int j = warp / kWarps, part = warp % kWarps;
  const int r = row_pair * 2 + part, x = quad * kQuad;
  const bool has_b_row = band.has_b_row(j);

  float sums[2][B::kShifts][kQuad] = {};
  band.for_each_stage([&](const T* staged) {
    if (!has_b_row) return;
    staged += part * kShare * B::kChannelSize;
#pragma unroll
    for (int c = 0; c < kShare; ++c, staged += B::kChannelSize) {
      float a[2][kQuad], b[kSpan];
      load_aligned<kQuad>(staged + band.a_offset(r) + x, a[0]);
      load_aligned<kQuad>(staged + band.a_offset(r ^ 1) + x, a[1]);
#pragma unroll
      for (int at = 0; at < kSpan; at += kQuad)
        load_aligned<kQuad>(staged + band.b_offset(j) + x + at, b + at);
#pragma unroll
      for (int v = 0; v < B::kShifts; ++v)
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          sums[0][v][i] += a[0][i] * b[i + v * kStep];
          sums[1][v][i] += a[1][i] * b[i + v * kStep];
        }
    }
  });

  if constexpr (kWarps == 2) add_partner<B::kThreads>(sums);
  const int valid = maps.x.input - band.left - x;
#pragma unroll
  for (int row = 0; row < 2 / kWarps; ++row) {
    T* to = band.output(r + row, j);
    if (!to || valid <= 0) continue;
    to += x;
    const bool whole = maps.x.input % kQuad == 0 && is_aligned<kQuad>(to);
#pragma unroll
    for (auto& quad : sums[row])
#pragma unroll
      for (float& sum : quad) sum *= maps.finish.scale;
    maps.finish.make_leaky(sums[row]);
    const auto store_all = [&](auto store) {
#pragma unroll
      for (int v = 0; v < B::kShifts; ++v)
        if (band.has_shift(v)) store(advanced(to, v, maps.plane()), sums[row][v]);
    };
    if (whole)
      store_all([](T* at, const float* quad) { store_aligned<kQuad>(at, quad); });
    else
      store_all([&](T* at, const float* quad) { store_run<kQuad>(at, valid, quad); });
  }
}

bool applies(const Call& call) {
  const auto shape = quad_shape(call);
  return fits_bands(shape, 1) || fits_bands(shape, 2);
}

template <class Layout>
void run_with(const Call& call, const QuadMaps& maps) {
  with_feature_type(call, [&]<class T>(T) {
    using B = Band<T, Layout>;
    const size_t part_bytes = B::kWarpsPerRow == 2 ? B::kShifts * B::kThreads * sizeof(uint4) : 0;
    B::launch_on(call, maps, correlate<T, Layout>, std::max(B::kStagedBytes, part_bytes));
  });
}

void run(const Call& call) {
  const QuadMaps maps = prepare_quads(call);
  if (maps.x.step == 1) return run_with<StepOne>(call, maps);
  run_with<StepTwo>(call, maps);
}

}  // namespace

const Kernel kCudaBandFma{"band_fma", run, applies, quads_workspace};

}  // namespace trt_plugins::correlation
