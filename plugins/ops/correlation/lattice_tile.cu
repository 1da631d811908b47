// The two ways to multiply a LatticeTile: on tensor cores, and on CUDA cores.
#include "ops/common/tiles.cuh"
#include "ops/correlation/lattice_tile.cuh"

namespace trt_plugins::correlation {
namespace {

// PWC-Net's search fits the narrow tiles, and FlowNetC's the wide ones.
constexpr int kNarrow = 9, kWide = 21;

// A warp multiplies 2 rows of 8 pixels of a by every pixel of b that any of them meets.
template <int kShifts>
struct OnTensorCores {
  static constexpr int kRows = 4, kHorizontal = kShifts, kVertical = kShifts == kNarrow ? 9 : 7;
  static constexpr int kChunks = 4, kThreads = kRows * kWarp;
  static constexpr int resident_blocks(int) { return kShifts == kNarrow ? 4 : 3; }

  template <class T, class Tile>
  static __device__ __forceinline__ void multiply(const Tile& tile) {
    constexpr int kRowsOfB = kVertical + 1,
                  kPairs = ceil_div(kTileLines + kHorizontal - 1, 2 * kTileLines);
    const int warp = threadIdx.x / kWarp, top = warp / 2 * 2, left = warp % 2 * kTileLines;
    SumTile sums[kRowsOfB][kPairs][2];
    tile.for_each_stage([&](const uint4* stage, int chunks) {
#pragma unroll 1
      for (; chunks > 0; chunks -= 2, stage += 2) {
        const RowTile a = RowTile::load([&](int half, int line, int chunk) {
          return stage + chunk + Tile::place_in_a(top + half, left + line);
        });
#pragma unroll
        for (int row = 0; row < kRowsOfB; ++row)
#pragma unroll
          for (int pair = 0; pair < kPairs; ++pair) {
            ColumnTile b[2];
            ColumnTile::load_pair(
                [&](int which, int line, int chunk) {
                  return stage + chunk + Tile::place_in_b(top, left + which * kTileLines + line) +
                         Tile::place_in_b(row, 2 * pair * kTileLines);
                },
                b);
            sums[row][pair][0].template add_product<T>(a, b[0]);
            sums[row][pair][1].template add_product<T>(a, b[1]);
          }
      }
    });

    const Epilogue epilogue = tile.call.epilogue;
    const int vertical = tile.vertical_shifts(), horizontal = tile.call.shape.x.shifts;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      T* results = tile.results(top + half, left + own_line()) + SumTile::column(0) - own_line();
#pragma unroll
      for (int u = 0; u < kVertical; ++u, results += horizontal) {
        float values[4 * kPairs];
#pragma unroll
        for (int at = 0; at < 4 * kPairs; ++at)
          values[at] = sums[u + half][at / 4][at / 2 % 2].at(half, at % 2);
        epilogue.scale_and_make_leaky(values);
#pragma unroll
        for (int at = 0; at < 4 * kPairs; ++at) {
          const int ahead = at / 2 * kTileLines + at % 2;
          if (u < vertical && within(ahead + SumTile::column(0) - own_line(), horizontal))
            results[ahead] = T(values[at]);
        }
      }
    }
  }
};

// A lane takes 4 pixels under one vertical shift and every horizontal one. Adjacent lanes have
// adjacent rows, under shifts that meet the same row of b, so that they share their reads of it.
template <int kShifts>
struct OnCudaCores {
  static constexpr int kRows = 8, kHorizontal = kShifts, kVertical = kShifts == kNarrow ? 9 : 7;
  static constexpr int kChunks = 2, kThreads = kVertical * kWarp;
  static constexpr int resident_blocks(int element_bytes) {
    return kShifts == kNarrow && element_bytes == 4 ? 3 : 2;
  }

  template <class T, class Tile>
  static __device__ __forceinline__ void multiply(const Tile& tile) {
    constexpr int kRun = kRows * kTileWidth / kWarp;
    const int row = lane_number() % kRows, left = lane_number() / kRows * kRun;
    const int u = (threadIdx.x / kWarp + row % 2 * (kVertical - 1)) % kVertical;
    const bool is_wanted = u < tile.vertical_shifts();
    const bool has_work =
        is_wanted && tile.a_row(row) < tile.call.shape.y.input && tile.has_b_row(row + u);
    float sums[kRun][kHorizontal] = {};
    tile.for_each_stage([&](const uint4* stage, int chunks) {
#pragma unroll 1
      for (; has_work && chunks > 0; --chunks, ++stage) {
        float a[kRun][kPerVector<T>];
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          unpack<kPerVector<T>, T>(stage[Tile::place_in_a(row, left + i)], a[i]);
#pragma unroll
        for (int j = 0; j < kRun + kHorizontal - 1; ++j)
          add_pixel_products<T>(a, stage[Tile::place_in_b(row + u, left + j)], j, sums);
      }
    });

    const int horizontal = tile.call.shape.x.shifts;
#pragma unroll
    for (int i = 0; is_wanted && i < kRun; ++i) {
      T* results = tile.results(row, left + i) + u * horizontal;
      tile.call.epilogue.scale_and_make_leaky(sums[i]);
#pragma unroll
      for (int v = 0; v < kHorizontal; ++v)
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

// Copies both maps so that each group of a pixel is whole vectors, filled with zeros. An item is a
// vector of each.
template <class T>
struct PadGroups {
  PixelMaps<T> from;
  int channels, chunks, groups, width, height;
  uint4* copies;
  int64_t count;

  __device__ void operator()(int64_t index) const {
    unsigned sample = index;
    const int first = take(sample, chunks) * kPerVector<T>, group = take(sample, groups);
    const int x = take(sample, width), y = take(sample, height);
    const int64_t offset = sample * from.sample_step + (y * from.row_step + x * from.pixel_step +
                                                        group * from.group_step + first);
    const uint4 a = load_elements(from.a + offset, channels - first),
                b = load_elements(from.b + offset, channels - first);
    copies[index] = a;
    copies[count + index] = b;
  }
};

int chunks_of(const Call& call) {
  return ceil_div(int64_t{call.geometry<Geometry>().channels} * size_of(call.type()), 16);
}

double copy_bytes(const Call& call) {
  const auto& shape = call.geometry<Geometry>();
  return 2.0 * shape.slabs * std::min(shape.plane(), shape.output_plane()) * chunks_of(call) *
         sizeof(uint4);
}

size_t workspace(const Call& call) { return std::min(copy_bytes(call), call.workspace_limit()); }

// The inputs themselves if their groups are whole, aligned vectors, else copies in the workspace.
template <class T>
PixelMaps<T> prepare_maps(const Call& call, const Pointwise& shape) {
  PixelMaps<T> maps(call, shape);
  if (has_whole_vectors(call, shape)) return maps;
  const int chunks = chunks_of(call);
  const PadGroups<T> pad{maps,
                         shape.channels,
                         chunks,
                         shape.groups,
                         shape.x.input,
                         shape.y.input,
                         static_cast<uint4*>(call.launch.workspace),
                         shape.slabs * shape.plane() * chunks};
  launch_elements(call, pad);
  maps.a = reinterpret_cast<T*>(pad.copies);
  maps.b = reinterpret_cast<T*>(pad.copies + pad.count);
  maps.group_step = chunks * kPerVector<T>;
  maps.pixel_step = maps.group_step * shape.groups;
  maps.row_step = maps.pixel_step * shape.x.input;
  maps.sample_step = int64_t{maps.row_step} * shape.y.input;
  return maps;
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
  const bool joined = shape.x.step == 1 && shape.groups == 1 && shape.y.shifts <= S::kVertical;
  const int segment =
      joined ? kTileWidth * pitch : std::min(S::kVertical, shape.y.shifts) * shape.x.shifts;
  // There is room for any misalignment, and an odd number spreads the segments over the banks.
  const int vectors = ceil_div(segment * element + 16 - element, 16) | 1;
  const TileGrid tiles{ceil_div(shape.y.shifts, S::kVertical),
                       shape.groups,
                       Pieces(shape.x, kTileWidth),
                       Pieces(shape.y, S::kRows),
                       chunks,
                       joined,
                       vectors};
  const size_t result_bytes = S::kRows * (joined ? 1 : kTileWidth) * vectors * sizeof(uint4);
  return {tiles,
          {shape.slabs * tiles.vertical_chunks.value * tiles.across.count() * tiles.down.count(),
           S::kThreads, std::max(staged_bytes, result_bytes)}};
}

// Calls body(Shape{}) with the narrowest tiles that hold the search.
template <bool kTensorCores, class Body>
auto with_shape(const Pointwise& shape, Body body) {
  const bool is_narrow = shape.x.shifts <= kNarrow;
  if constexpr (kTensorCores)
    return is_narrow ? body(OnTensorCores<kNarrow>{}) : body(OnTensorCores<kWide>{});
  else
    return is_narrow ? body(OnCudaCores<kNarrow>{}) : body(OnCudaCores<kWide>{});
}

template <bool kTensorCores>
bool applies(const Call& call) {
  const auto shape = lattice_shape(call);
  if (!shape || shape->y.shifts < 3 || shape->x.shifts < 3 || shape->x.shifts > kWide ||
      copy_bytes(call) > std::min<double>(call.workspace_limit(), kMaxTunedOffset * sizeof(uint4)))
    return false;
  if (kTensorCores && !(is_half(call.type()) && device_limits().architecture >= 80)) return false;
  return with_shape<kTensorCores>(*shape, [&]<class Shape>(Shape) {
    const Grid grid = plan_tiles<Shape>(call, *shape).grid;
    return grid.shared_bytes <= device_limits().shared_bytes && grid.blocks < kMaxTunedOffset;
  });
}

template <bool kTensorCores>
void run(const Call& call) {
  const Pointwise shape = *lattice_shape(call);
  with_feature_type(call, [&]<class T>(T) {
    if constexpr (!kTensorCores || sizeof(T) == 2)
      with_shape<kTensorCores>(shape, [&]<class Shape>(Shape) {
        const auto [tiles, grid] = plan_tiles<Shape>(call, shape);
        launch(correlate<T, Shape>, call, grid,
               {shape, prepare_maps<T>(call, shape), tiles, shape.whole_epilogue(),
                Map<T>(call.outputs[0])});
        if (!tiles.joined) clear_channels(call, shape.volume_channels());
      });
  });
}

}  // namespace

const Kernel kCudaLatticeMma{"lattice_mma", run<true>, applies<true>, workspace,
                             Layout::ChannelsLast};
const Kernel kCudaLatticeFma{"lattice_fma", run<false>, applies<false>, workspace,
                             Layout::ChannelsLast};

}  // namespace trt_plugins::correlation
