// Bands on tensor cores. A row of a against a row of b is a matrix product over the channels, of
// which only a diagonal band is wanted. A warp multiplies 32 pixels of all 4 rows of a by one row
// of b, in tiles of 8 pixels x 2 rows by 8 columns, and sorts the band by shift in shared memory.
#include "ops/correlation/band.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kWarpWidth = 32, kTile = 8, kRuns = kWarpWidth / kTile;
constexpr int kThreads = kBandRows * kBandWidth / kWarpWidth * kWarp;
constexpr int kChannels = 16, kBuffers = 3;
constexpr int kSortedPitch = kWarpWidth + kQuad;

template <class T, int kStep>
using MmaBand = Band<T, kStep, kChannels, kBuffers>;

template <class T, int kStep>
__global__ void __launch_bounds__(kThreads, kStep == 1 ? 2 : 1)
    correlate(const __grid_constant__ QuadMaps maps, BandGrid grid) {
  using B = MmaBand<T, kStep>;
  // Tiles of b that one run of 8 pixels meets.
  constexpr int kTiles = 1 + (B::kShifts - 1) * kStep / kTile;
  const B band(maps, grid);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int j = warp % kBandRows, x = warp / kBandRows * kWarpWidth;
  const bool active = band.has_b_row(j) && band.left + x < maps.x.input;

  // A matrix is 8 channels of 8 pixels. Those of a go by row, then channel; those of b the reverse.
  const int matrix = lane / 8;
  const int a_offset = (matrix / 2 * 8 + lane % 8) * B::kChannelSize + matrix % 2 * B::kPitch + x;
  const int b_offset =
      lane % 16 * B::kChannelSize + (kBandRows + j) * B::kPitch + x + matrix / 2 * kTile;
  float sums[kRuns][2][kTiles][4] = {};
  band.template for_each_step<kThreads>([&](const T* staged) {
    if (!active) return;
    unsigned b[kRuns + kTiles][2];
#pragma unroll
    for (int tile = 0; tile < kRuns + kTiles - 1; tile += 2)
      load_matrices<true>(staged + b_offset + tile * kTile, b[tile]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        unsigned a[4];
        load_matrices<true>(staged + a_offset + 2 * pair * B::kPitch + run * kTile, a);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile)
          multiply_add<T>(sums[run][pair][tile], a, b[run + tile]);
      }
  });

  using Sorted = T[kBandRows][B::kShifts][kSortedPitch];
  static_assert(kThreads / kWarp * sizeof(Sorted) <= B::kSharedBytes);
  Sorted& sorted = dynamic_shared<Sorted>()[warp];
  const float scale = maps.float_scale;
  const int pixel = lane / 4;
  // At step 2, just one of a lane's two columns has its pixel's parity.
#pragma unroll
  for (int choice = 0; choice < 2 / kStep; ++choice)
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int column = kStep == 1 ? choice : pixel % 2;
      const int v = (tile * kTile + lane % 4 * 2 + column - pixel) >> (kStep - 1);
      if (!within(v, B::kShifts)) continue;
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
#pragma unroll
        for (int r = 0; r < kBandRows; ++r) {
          const float* row = sums[run][r / 2][tile] + r % 2 * 2;
          sorted[r][v][run * kTile + pixel] = T((column ? row[1] : row[0]) * scale);
        }
    }
  __syncwarp();

  constexpr int kLanesPerRow = kWarpWidth / kQuad;
  const int r = lane / kLanesPerRow, column = lane % kLanesPerRow * kQuad;
  const int valid = maps.x.input - band.left - x - column;
  T* to = band.output(r, j);
  if (!to || valid <= 0) return;
#pragma unroll 3
  for (int v = 0; v < B::kShifts; ++v, to += maps.output_plane()) {
    float values[kQuad];
    load_aligned<kQuad>(&sorted[r][v][column], values);
    if (band.has_shift(v)) store_run<kQuad>(to + x + column, valid, values);
  }
}

bool applies(const Call& call) {
  const DeviceLimits& limits = device_limits();
  return is_half(call.type()) && limits.architecture >= 80 &&
         limits.shared_bytes >= MmaBand<__half, 2>::kSharedBytes && fits_bands(call);
}

void run(const Call& call) {
  const QuadMaps maps = prepare_quads(call);
  with_feature_type(call, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2)
      with_constant<1, 2>(maps.x.step, [&]<int kStep>(Constant<kStep>) {
        const BandGrid grid(maps, kBandShifts<kStep>);
        launch(correlate<T, kStep>, call,
               {grid.blocks(maps), kThreads, MmaBand<T, kStep>::kSharedBytes}, maps, grid);
      });
  });
}

}  // namespace

const Kernel kCudaBandMma{"band_mma", run, applies, quads_workspace};

}  // namespace trt_plugins::correlation
