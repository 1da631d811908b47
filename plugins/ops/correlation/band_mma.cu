// The bands of band.cuh, on tensor cores. A row of a against a row of b is a matrix product over
// the channels, of which only a diagonal band is wanted. A warp multiplies 32 pixels of all 4 rows
// of a by one row of b, in tiles of 8 pixels x 2 rows by 8 columns, and sorts the band by shift in
// shared memory. At step 2 a pixel meets only columns of its own parity, so each parity has tiles
// of its own.
//
// This kernel takes half-precision searches with at least 3 vertical shifts and a horizontal step
// of 1 or 2.
#include "ops/common/tiles.cuh"
#include "ops/correlation/band.cuh"
#include "ops/correlation/branchless.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kWarpWidth = 32, kRowPairs = kRowsOfA / 2;

// One shift's results. The padding puts the lanes of a tile in different banks.
template <class T>
struct alignas(16) Shift {
  T rows[kRowsOfA][kWarpWidth], padding[8];
};

// Calls visit(shift, tile, column) for each column of a lane's tiles that lies in the band.
template <class B, int kTiles, class Visit>
__device__ __forceinline__ void for_each_in_band(Visit visit) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile)
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int v = tile * kTileLines + SumTile::column(which) - own_line();
      if (within(v, B::kShifts)) visit(v, tile, which);
    }
}

template <class T, class B>
__device__ __forceinline__ void multiply_adjacent(const B& band, int j, int x, bool active,
                                                  Shift<T>* sorted) {
  // Runs of 8 pixels, and the tiles of b that each one meets.
  constexpr int kRuns = kWarpWidth / kTileLines, kTiles = 2;
  SumTile sums[kRuns][kRowPairs][kTiles];
  band.for_each_stage([&](const T* staged) {
    if (!active) return;
    ColumnTile b[(kRuns + kTiles) / 2][2];
#pragma unroll
    for (int tile = 0; tile < kRuns + kTiles - 1; tile += 2)
      ColumnTile::load_pair_by_depth(
          [&](int which, int channel) {
            return staged +
                   (channel * B::kChannelSize + band.b_offset(j) + x + which * kTileLines) +
                   tile * kTileLines;
          },
          b[tile / 2]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
#pragma unroll
      for (int pair = 0; pair < kRowPairs; ++pair) {
        const RowTile a = RowTile::load_by_depth([&](int half, int channel) {
          return staged + (channel * B::kChannelSize + band.a_offset(half) + x) +
                 (band.a_offset(2 * pair) + run * kTileLines);
        });
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const int of_b = run + tile;
          sums[run][pair][tile].template add_product<T>(a, b[of_b / 2][of_b % 2]);
        }
      }
  });
  with_epilogue(band.maps.finish, [&](auto finish) {
    // pick(tiles, half) gives a pixel's sum under the shift v.
    const auto sort = [&](int v, auto pick) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
#pragma unroll
        for (int r = 0; r < kRowsOfA; ++r)
          sorted[v].rows[r][run * kTileLines + own_line()] =
              T(finish(pick(sums[run][r / 2], r % 2)));
    };
    // Under the first 8 shifts, a pixel meets each column of one of its two tiles.
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int in_first = SumTile::column(which) - own_line();
      sort(in_first >= 0 ? in_first : in_first + kTileLines, [&](const auto& tiles, int half) {
        const float first = tiles[0].at(half, which), second = tiles[1].at(half, which);
        return in_first >= 0 ? first : second;
      });
    }
    // Under the last, it meets the second tile's diagonal.
    if (own_line() / 2 == place_in_line())
      sort(kTileLines, [&](const auto& tiles, int half) {
        const float even = tiles[1].at(half, 0), odd = tiles[1].at(half, 1);
        return own_line() % 2 ? odd : even;
      });
  });
}

template <class T, class B>
__device__ __forceinline__ void multiply_by_parity(const B& band, int j, int x, bool active,
                                                   Shift<T>* sorted) {
  // Runs of 8 pixels of each parity, and the tiles of b that each one meets.
  constexpr int kRunWidth = 2 * kTileLines, kRuns = kWarpWidth / kRunWidth, kTiles = 4;
  SumTile sums[kRuns][kRowPairs][kTiles][2];
  band.for_each_stage([&](const T* staged) {
    if (!active) return;
    ColumnTile b[kRuns + kTiles - 1][2];
#pragma unroll
    for (int tile = 0; tile < kRuns + kTiles - 1; ++tile)
      ColumnTile::load_by_parity(staged + band.b_offset(j) + x + tile * kRunWidth, B::kChannelSize,
                                 b[tile]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
#pragma unroll
      for (int pair = 0; pair < kRowPairs; ++pair) {
        ColumnTile a[2][2];
#pragma unroll
        for (int half = 0; half < 2; ++half)
          ColumnTile::load_by_parity(staged + band.a_offset(2 * pair + half) + x + run * kRunWidth,
                                     B::kChannelSize, a[half]);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile)
#pragma unroll
          for (int parity = 0; parity < 2; ++parity)
            sums[run][pair][tile][parity].template add_product<T>(
                ColumnTile::as_rows(a[0][parity], a[1][parity]), b[run + tile][parity]);
      }
  });
  with_epilogue(band.maps.finish, [&](auto finish) {
    for_each_in_band<B, kTiles>([&](int v, int tile, int which) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
#pragma unroll
        for (int r = 0; r < kRowsOfA; ++r) {
          const auto& [even, odd] = sums[run][r / 2][tile];
          const float pair[] = {finish(even.at(r % 2, which)), finish(odd.at(r % 2, which))};
          reinterpret_cast<unsigned*>(sorted[v].rows[r])[run * kTileLines + own_line()] =
              pack<2, T>(pair);
        }
    });
  });
}

// Adjacent lanes write adjacent pieces of a row.
template <int kPiece, class T, class B>
__device__ __forceinline__ void write(const B& band, int j, int x, const Shift<T>* sorted) {
  using Piece = Word<kPiece * sizeof(T)>;
  constexpr int kPieces = kRowsOfA * kWarpWidth / kPiece, kAdvance = ceil_div(kWarp, kPieces);
  const int lane = threadIdx.x % kWarp, first = lane / kPieces, plane = band.maps.plane();
#pragma unroll 1
  for (int piece = lane % kPieces; piece < kPieces; piece += kWarp) {
    int r = piece;
    const int column = take(r, kWarpWidth / kPiece) * kPiece;
    T* to = band.output(r, j);
    if (!to || band.left + x + column >= band.maps.x.input) continue;
    to = advanced(to + x + column, first, plane);
#pragma unroll
    for (int v = 0; v < B::kShifts; v += kAdvance)
      if (first + v < B::kShifts && band.has_shift(first + v))
        __stcs(reinterpret_cast<Piece*>(advanced(to, v, plane)),
               *reinterpret_cast<const Piece*>(&sorted[first + v].rows[r][column]));
  }
}

template <class T, class Layout>
__global__ void __launch_bounds__(Band<T, Layout>::kThreads, Layout::kBlocks)
    correlate(const __grid_constant__ QuadMaps maps, const __grid_constant__ BandGrid grid) {
  using B = Band<T, Layout>;
  static_assert(B::kThreads / kWarp * B::kShifts * sizeof(Shift<T>) <= B::kStagedBytes);
  const B band(maps, grid);
  const int warp = threadIdx.x / kWarp, j = warp / B::kWarpsPerRow,
            x = warp % B::kWarpsPerRow * kWarpWidth;
  const bool active = band.has_b_row(j) && band.left + x < maps.x.input;
  Shift<T>* sorted = dynamic_shared<Shift<T>>() + warp * B::kShifts;
  if constexpr (B::kStep == 1)
    multiply_adjacent(band, j, x, active, sorted);
  else
    multiply_by_parity(band, j, x, active, sorted);
  __syncwarp();
  const T* output = static_cast<T*>(maps.output);
  if (maps.x.input % 8 == 0 && is_aligned<8>(output))
    write<8>(band, j, x, sorted);
  else if (maps.x.input % 4 == 0 && is_aligned<4>(output))
    write<4>(band, j, x, sorted);
  else
    write<1>(band, j, x, sorted);
}

// More rows of b, more buffers or more blocks are no faster on PWC-Net's and FlowNetC's searches.
// The latter waits on shared memory, with 12 warps that issue on 40% of cycles.
struct Adjacent {
  static constexpr int kStep = 1, kRowsOfB = 2, kWarpsPerRow = 2, kBlocks = 4;
  static constexpr int kRun = 4, kChannels = 16, kBuffers = 3, kChannelGap = 8, kRowGap = 8;
};
struct ByParity {
  static constexpr int kStep = 2, kRowsOfB = 2, kWarpsPerRow = 2, kBlocks = 3;
  static constexpr int kRun = 8, kChannels = 16, kBuffers = 2, kChannelGap = 16, kRowGap = 0;
};

template <class Layout>
bool applies(const Call& call) {
  const DeviceLimits& limits = device_limits();
  return is_half(call.type()) && limits.architecture >= 80 &&
         limits.shared_bytes >= Band<__half, Layout>::kStagedBytes &&
         fits_bands(quad_shape(call, Layout::kRun), Layout::kStep);
}

template <class Layout>
void run(const Call& call) {
  const QuadMaps maps = prepare_quads(call, Layout::kRun);
  with_feature_type(call, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) Band<T, Layout>::launch_on(call, maps, correlate<T, Layout>);
  });
}

}  // namespace

const Kernel kCudaBandMma{"band_mma", run<Adjacent>, applies<Adjacent>, quads_workspace};
const Kernel kCudaParityMma{"parity_mma", run<ByParity>, applies<ByParity>, [](const Call& call) {
                              return is_half(call.type()) ? padded_bytes(call, ByParity::kRun) : 0;
                            }};

}  // namespace trt_plugins::correlation
