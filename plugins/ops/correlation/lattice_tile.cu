// The two ways to multiply a LatticeTile (lattice_tile.cuh): on tensor cores for the half types,
// and on CUDA cores for any. They take channels-last searches of 3 to 9 horizontal and at least 3
// vertical shifts, such as PWC-Net's.
#include "ops/common/tiles.cuh"
#include "ops/correlation/lattice_tile.cuh"

namespace trt_plugins::correlation {
namespace {

// A warp multiplies 2 rows of 8 pixels of a by every pixel of b that any of them meets.
struct OnTensorCores {
  static constexpr int kRows = 4;
  static constexpr int kChunks = 4, kThreads = kRows * kWarp;
  static constexpr int resident_blocks(int) { return 4; }
  static constexpr HOST_DEVICE int place(int width, int row, int column, int chunk) {
    return row * width * kChunks + place_for_tiles(column, chunk);
  }

  template <class T, class Tile>
  static __device__ __forceinline__ void multiply(const Tile& tile) {
    // The rows that the warp's pair meets. In each, its 8 pixels meet two tiles.
    constexpr int kRowsOfB = kNarrowSearch + 1;
    const int warp = threadIdx.x / kWarp, top = warp / 2 * 2, left = warp % 2 * kTileLines;
    SumTile sums[kRowsOfB][2];
    tile.for_each_stage([&](const uint4* stage, int chunks) {
#pragma unroll 1
      for (int first = 0; first < chunks; first += 2) {
        const RowTile a = RowTile::load([&](int half, int line, int chunk) {
          return stage + Tile::place_in_a(top + half, left + line, first + chunk);
        });
#pragma unroll
        for (int row = 0; row < kRowsOfB; ++row) {
          ColumnTile b[2];
          ColumnTile::load_pair(
              [&](int which, int line, int chunk) {
                return stage +
                       Tile::place_in_b(top, left + which * kTileLines + line, first + chunk) +
                       Tile::place_in_b(row, 0);
              },
              b);
          sums[row][0].template add_product<T>(a, b[0]);
          sums[row][1].template add_product<T>(a, b[1]);
        }
      }
    });

    // Under the first 8 shifts, a pixel meets each column of one of the two tiles.
    const int vertical = tile.vertical_shifts(), horizontal = tile.call.shape.x.shifts;
    with_epilogue(tile.call.epilogue, [&](auto finish) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        T* results = tile.results(top + half, left + own_line());
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          const int in_first = SumTile::column(which) - own_line();
          const int v = in_first >= 0 ? in_first : in_first + kTileLines;
#pragma unroll
          for (int u = 0; u < kNarrowSearch; ++u) {
            const float first = sums[u + half][0].at(half, which),
                        second = sums[u + half][1].at(half, which);
            const T value = T(finish(in_first >= 0 ? first : second));
            if (u < vertical && v < horizontal) results[u * horizontal + v] = value;
          }
        }
        // Under the last, it meets the second tile's diagonal.
        if (horizontal == kNarrowSearch && own_line() / 2 == place_in_line())
#pragma unroll
          for (int u = 0; u < kNarrowSearch; ++u) {
            const SumTile& second = sums[u + half][1];
            const T value = T(finish(own_line() % 2 ? second.at(half, 1) : second.at(half, 0)));
            if (u < vertical) results[u * kNarrowSearch + kTileLines] = value;
          }
      }
    });
  }
};

// A lane takes 4 pixels under one vertical shift and every horizontal one. Adjacent lanes have
// adjacent rows, under shifts that meet the same row of b, so that they share their reads of it.
struct OnCudaCores {
  static constexpr int kRows = 8;
  static constexpr int kChunks = 2, kThreads = kNarrowSearch * kWarp;
  static constexpr int resident_blocks(int element_bytes) { return element_bytes == 4 ? 3 : 2; }
  // In chunks, a pixel has an odd pitch, a row's is 4 more than a multiple of 8, and every second
  // row starts one later. Then neither 8 pixels of a row nor 8 of a column share a bank.
  static constexpr HOST_DEVICE int place(int width, int row, int column, int chunk) {
    const int row_pitch = round_up(width * (kChunks + 1) - 4, 8) + 4;
    return row * row_pitch + (row >> 1) + column * (kChunks + 1) + chunk;
  }

  template <class T, class Tile>
  static __device__ __forceinline__ void multiply(const Tile& tile) {
    constexpr int kRun = kRows * kTileWidth / kWarp;
    const int row = lane_number() % kRows, left = lane_number() / kRows * kRun;
    const int u = (threadIdx.x / kWarp + row % 2 * (kNarrowSearch - 1)) % kNarrowSearch;
    const bool is_wanted = u < tile.vertical_shifts();
    const bool has_work =
        is_wanted && tile.a_row(row) < tile.call.shape.y.input && tile.has_b_row(row + u);
    float sums[kRun][kNarrowSearch] = {};
    tile.for_each_stage([&](const uint4* stage, int chunks) {
#pragma unroll 1
      for (; has_work && chunks > 0; --chunks, ++stage) {
        float a[kRun][kPerVector<T>];
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          unpack<kPerVector<T>, T>(stage[Tile::place_in_a(row, left + i)], a[i]);
#pragma unroll
        for (int j = 0; j < kRun + kNarrowSearch - 1; ++j)
          add_pixel_products<T>(a, stage[Tile::place_in_b(row + u, left + j)], j, sums);
      }
    });

    const int horizontal = tile.call.shape.x.shifts;
#pragma unroll
    for (int i = 0; is_wanted && i < kRun; ++i) {
      T* results = tile.results(row, left + i) + u * horizontal;
      tile.call.epilogue.scale_and_make_leaky(sums[i]);
#pragma unroll
      for (int v = 0; v < kNarrowSearch; ++v)
        if (v < horizontal) results[v] = T(sums[i][v]);
    }
  }
};

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::resident_blocks(sizeof(T)))
    correlate(const __grid_constant__ TileCall<T> call) {
  const LatticeTile<T, Shape> tile(call);
  Shape::template multiply<T>(tile);
  tile.write_results();
}

struct TileLaunch {
  TileGrid tiles;
  Grid grid;
};

template <class Shape>
TileLaunch plan_tiles(const Call& call, const Pointwise& shape) {
  using S = Staged<Shape>;
  const int chunks = chunks_of(call), element = size_of(call.type()),
            pitch = call.outputs[0].pitch();
  const size_t staged_bytes =
      std::min(kBuffers, ceil_div(chunks, S::kChunks)) * S::kStageSize * sizeof(uint4);
  const bool joined = shape.x.step == 1 && shape.groups == 1 && shape.y.shifts <= kNarrowSearch;
  const int segment =
      joined ? kTileWidth * pitch : std::min(kNarrowSearch, shape.y.shifts) * shape.x.shifts;
  // There is room for any misalignment, and an odd number spreads the segments over the banks.
  const int vectors = ceil_div(segment * element + 16 - element, 16) | 1;
  const TileGrid tiles{ceil_div(shape.y.shifts, kNarrowSearch),
                       shape.groups,
                       Pieces(shape.x, kTileWidth),
                       Pieces(shape.y, S::kRows),
                       chunks,
                       joined,
                       vectors};
  const size_t result_bytes = S::kRows * (joined ? 1 : kTileWidth) * vectors * sizeof(uint4);
  return {tiles,
          {shape.sample_groups * tiles.vertical_chunks.value * tiles.across.count() *
               tiles.down.count(),
           S::kThreads, std::max(staged_bytes, result_bytes)}};
}

template <class Shape>
bool applies(const Call& call) {
  const auto shape = lattice_shape(call);
  if (!shape || shape->y.shifts < 3 || shape->x.shifts < 3 || shape->x.shifts > kNarrowSearch ||
      !has_room_to_pack(call))
    return false;
  if (std::is_same_v<Shape, OnTensorCores> &&
      !(is_half(call.type()) && device_limits().architecture >= 80))
    return false;
  const Grid grid = plan_tiles<Shape>(call, *shape).grid;
  return grid.shared_bytes <= device_limits().shared_bytes && grid.blocks < kMaxTunedOffset;
}

template <class Shape>
void run(const Call& call) {
  const Pointwise shape = *lattice_shape(call);
  const auto [tiles, grid] = plan_tiles<Shape>(call, shape);
  with_feature_type(call, [&]<class T>(T) {
    if constexpr (std::is_same_v<Shape, OnCudaCores> || sizeof(T) == 2)
      launch(correlate<T, Shape>, call, grid,
             {shape, maps_of_whole_vectors<T>(call, shape, call.inputs[0], call.inputs[1]), tiles,
              shape.whole_epilogue(), Map<T>(call.outputs[0])});
  });
  if (!tiles.joined) clear_channels(call, shape.volume_channels());
}

}  // namespace

const Kernel kCudaLatticeMma{"lattice_mma", run<OnTensorCores>, applies<OnTensorCores>,
                             packing_workspace, Layout::ChannelsLast};
const Kernel kCudaLatticeFma{"lattice_fma", run<OnCudaCores>, applies<OnCudaCores>,
                             packing_workspace, Layout::ChannelsLast};

}  // namespace trt_plugins::correlation
