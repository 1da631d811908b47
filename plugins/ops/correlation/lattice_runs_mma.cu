// Any channels-last search in half precision, straight from global memory. A warp multiplies 16
// pixels of a row of a by a part of one row of b, and keeps a diagonal band of that. It suits
// stereo with large groups, where no row of b is used twice, and takes what the tiled kernels and
// lattice_sliding.cu do not.
#include "ops/common/tiles.cuh"
#include "ops/correlation/lattice_runs.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kThreads = 64, kRun = 2 * kTileLines;
// The tiles of b that a warp takes, for a narrow search and for any other.
constexpr int kFewTiles = 3, kManyTiles = 8;

constexpr HOST_DEVICE int shifts_of(int tiles) { return tiles * kTileLines - kRun + 1; }

template <class T, int kTiles, bool kWholeVectors>
__global__ void __launch_bounds__(kThreads) correlate(const __grid_constant__ RunCall<T> call) {
  constexpr int kVector = kPerVector<T>, kDepth = kLanesPerLine * kVector,
                kShifts = shifts_of(kTiles);
  // So many rounds of channels are loaded before the first is used.
  constexpr int kRounds = !kWholeVectors ? 1 : kTiles == kFewTiles ? 4 : 2;
  const Pointwise& shape = call.shape;
  const Run<T> run(call, kWarp, kShifts);
  if (!run.exists) return;
  const int step = shape.x.step, valid = min(shape.x.shifts - run.first_v, kShifts);
  // Run gives each lane a vector of the first pixel. Here a line of lanes has a pixel of its own.
  const int own = own_line() * (step * call.maps.pixel_step - kDepth);

  SumTile sums[kTiles];
#pragma unroll 1
  for (int first = 0; run.has_b_row && first < shape.channels; first += kRounds * kDepth) {
    const auto load = [&](const T* map, int first_column, int tile, int channel) {
      const T* from = advanced(map + own + channel, tile * kTileLines, step * call.maps.pixel_step);
      const int pixel = tile * kTileLines + own_line(),
                remaining = shape.channels - channel - place_in_line() * kVector;
      const bool inside =
          pixel < kRun + valid - 1 && within(first_column + pixel * step, shape.x.input);
      if constexpr (kWholeVectors)
        return inside && remaining > 0 ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
      else
        return load_elements(from, inside ? remaining : 0);
    };
    uint4 of_a[kRounds][2], of_b[kRounds][kTiles];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        of_a[round][half] = load(run.a, run.x, half, first + round * kDepth);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        of_b[round][tile] = load(run.b, run.b_column, tile, first + round * kDepth);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      RowTile a[2];
      RowTile::from_chunks(of_a[round][0], of_a[round][1], a);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        ColumnTile b[2];
        ColumnTile::from_chunks(of_b[round][tile], b);
        sums[tile].template add_product<T>(a[0], b[0]);
        sums[tile].template add_product<T>(a[1], b[1]);
      }
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int column = run.x + (half * kTileLines + own_line()) * step;
    if (column >= shape.x.input) continue;
    T* pixel = run.output_pixel(call, column);
#pragma unroll
    for (int cell = 0; cell < 2 * (kTiles - 1); ++cell) {
      const int tile = cell / 2, v = tile * kTileLines + SumTile::column(cell % 2) - own_line();
      const float sum = sums[half + tile].at(half, cell % 2);
      store_if(within(v, valid), pixel + run.channel + v,
               T(call.epilogue.leaky(sum * call.epilogue.scale)));
    }
    if (place_in_line() == 0) clear_rest_of_pixel(call, pixel, run.channel + valid);
  }
}

void run(const Call& call) {
  const Pointwise shape = *lattice_shape(call);
  const Tensor &a = call.inputs[0], &b = call.inputs[1];
  const bool whole = has_whole_vectors(a, shape) && has_whole_vectors(b, shape);
  // Loading by elements takes many instructions, so it is done only for few tiles.
  const int tiles = whole && shape.x.shifts > shifts_of(kFewTiles) ? kManyTiles : kFewTiles;
  with_feature_type(call, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      const RunCall<T> runs(call, shape, maps_as_given<T>(a, b, shape), kRun, shifts_of(tiles));
      launch(tiles == kManyTiles ? correlate<T, kManyTiles, true>
             : whole             ? correlate<T, kFewTiles, true>
                                 : correlate<T, kFewTiles, false>,
             call, {ceil_div(int64_t{runs.count} * kWarp, kThreads), kThreads}, runs);
    }
  });
}

bool applies(const Call& call) {
  const auto shape = lattice_shape(call);
  return shape && is_half(call.type()) && device_limits().architecture >= 80 &&
         count_runs(*shape, kRun, shifts_of(kFewTiles)) < kMaxTunedOffset;
}

}  // namespace

const Kernel kCudaLatticeRunsMma{"lattice_runs_mma", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::correlation
