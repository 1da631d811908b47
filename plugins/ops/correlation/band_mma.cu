// Bands on tensor cores. A row of a against a row of b is a matrix product over the channels, of
// which only a diagonal band is wanted. A warp multiplies 32 pixels of all 4 rows of a by one row
// of b, in tiles of 8 pixels x 2 rows by 8 columns, and sorts the band by shift in shared memory.
// At step 2 a pixel meets only columns of its own parity, so each parity has tiles of its own.
#include "ops/common/matrix.cuh"
#include "ops/correlation/band.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kWarpWidth = 32, kTile = 8;

// One shift's results. The padding puts the lanes of a tile in different banks.
template <class T>
struct alignas(16) Shift {
  T rows[kRowsOfA][kWarpWidth], padding[8];
};

// Calls visit(shift, run, row of a, tile, cell of that tile's sums) for a lane's wanted products.
template <class B, int kRuns, int kTiles, class Visit>
__device__ __forceinline__ void for_each_in_band(int lane, Visit visit) {
  const int pixel = lane / 4;
#pragma unroll
  for (int at = 0; at < 2 * kTiles; ++at) {
    const int tile = at / 2, column = at % 2, v = tile * kTile + lane % 4 * 2 + column - pixel;
    if (!within(v, B::kShifts)) continue;
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
#pragma unroll
      for (int r = 0; r < kRowsOfA; ++r) visit(v, run, r, tile, r % 2 * 2 + column);
  }
}

template <class T, class B>
__device__ __forceinline__ void multiply_adjacent(const B& band, int j, int x, bool active,
                                                  Shift<T>* sorted) {
  // Runs of 8 pixels, and the tiles of b that each one meets.
  constexpr int kRuns = kWarpWidth / kTile, kTiles = 2;
  // A matrix is 8 channels of 8 pixels. Those of a go by row, then channel; those of b the reverse.
  const int lane = threadIdx.x % kWarp, matrix = lane / 8, pixel = lane / 4;
  const int of_a = (matrix / 2 * 8 + lane % 8) * B::kChannelSize + band.a_offset(matrix % 2) + x;
  const int of_b = lane % 16 * B::kChannelSize + band.b_offset(j) + x + matrix / 2 * kTile;
  float sums[kRuns][2][kTiles][4] = {};
  band.for_each_stage([&](const T* staged) {
    if (!active) return;
    Fragment b[kRuns + kTiles];
#pragma unroll
    for (int tile = 0; tile < kRuns + kTiles - 1; tile += 2)
      load_matrices<true>(staged + of_b + tile * kTile, b[tile]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        unsigned a[4];
        load_matrices<true>(staged + of_a + band.a_offset(2 * pair) + run * kTile, a);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile)
          multiply_add<T>(sums[run][pair][tile], a, b[run + tile]);
      }
  });
  band.maps.finish.make_leaky(sums);
  for_each_in_band<B, kRuns, kTiles>(lane, [&](int v, int run, int r, int tile, int cell) {
    sorted[v].rows[r][run * kTile + pixel] =
        T(sums[run][r / 2][tile][cell] * band.maps.finish.scale);
  });
}

template <class T, class B>
__device__ __forceinline__ void multiply_by_parity(const B& band, int j, int x, bool active,
                                                   Shift<T>* sorted) {
  // Runs of 8 pixels of each parity, and the tiles of b that each one meets.
  constexpr int kRunWidth = 2 * kTile, kRuns = kWarpWidth / kRunWidth, kTiles = 4;
  const int lane = threadIdx.x % kWarp, pixel = lane / 4;
  const int own = lane % 4 * B::kChannelSize + x + 2 * pixel, of_b = own + band.b_offset(j);
  float sums[kRuns][2][kTiles][2][4] = {};
  band.for_each_stage([&](const T* staged) {
    if (!active) return;
    Fragment b[kRuns + kTiles - 1][2];
#pragma unroll
    for (int tile = 0; tile < kRuns + kTiles - 1; ++tile)
      load_columns<2>(staged + of_b + tile * kRunWidth, B::kChannelSize, b[tile]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        Fragment a[2][2];
#pragma unroll
        for (int r = 0; r < 2; ++r)
          load_columns<2>(staged + own + band.a_offset(2 * pair + r) + run * kRunWidth,
                          B::kChannelSize, a[r]);
#pragma unroll
        for (int at = 0; at < 2 * kTiles; ++at) {
          const int tile = at / 2, parity = at % 2;
          multiply_add<T>(sums[run][pair][tile][parity], a[0][parity], a[1][parity],
                          b[run + tile][parity]);
        }
      }
  });
  band.maps.finish.make_leaky(sums);
  for_each_in_band<B, kRuns, kTiles>(lane, [&](int v, int run, int r, int tile, int cell) {
    const auto& parities = sums[run][r / 2][tile];
    const float pair[] = {parities[0][cell] * band.maps.finish.scale,
                          parities[1][cell] * band.maps.finish.scale};
    reinterpret_cast<unsigned*>(sorted[v].rows[r])[run * kTile + pixel] = pack<2, T>(pair);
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

struct Adjacent {
  static constexpr int kStep = 1, kRowsOfB = 2, kWarpsPerRow = 2, kBlocks = 4;
  static constexpr int kRun = 4, kChannels = 16, kBuffers = 3, kSkew = 8;
};
struct ByParity {
  static constexpr int kStep = 2, kRowsOfB = 2, kWarpsPerRow = 2, kBlocks = 3;
  static constexpr int kRun = 8, kChannels = 16, kBuffers = 2, kSkew = 16;
};

template <class Layout>
bool takes(const Call& call) {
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

const Kernel kCudaBandMma{"band_mma", run<Adjacent>, takes<Adjacent>, quads_workspace};
const Kernel kCudaParityMma{"parity_mma", run<ByParity>, takes<ByParity>, [](const Call& call) {
                              return is_half(call.type()) ? padded_bytes(call, ByParity::kRun) : 0;
                            }};

}  // namespace trt_plugins::correlation
