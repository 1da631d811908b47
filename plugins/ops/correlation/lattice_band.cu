// A wide two-dimensional search with channels last. Lattice rows of a meet the same rows of b under
// different vertical shifts. So a block takes 4 rows of each, and computes the band of horizontal
// shifts for all 16 pairs.
//
// This kernel takes searches of at least 3 vertical and more than 9 horizontal shifts, such as
// FlowNetC's. Tiles as in lattice_tile.cu are slower there: they read more of b for each result,
// and skip fewer of the rows that leave the map. lattice.cuh says what a lattice is.
#include "ops/common/tiles.cuh"
#include "ops/correlation/lattice.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kRows = 4, kWidth = 32, kWidthOfB = kWidth + kWideSearch - 1;
constexpr int kThreads = kRows * kWarp;

// A stage holds the rows of b, then those of a. A multiplier says how it wants them:
//   kChunks                 a pixel's chunks of 16 bytes
//   kPitchOfB, kPitchOfA    of the rows, in chunks
//   place(column, chunk)    within a row
template <class Multiplier>
constexpr int kStageSize = kRows * (Multiplier::kPitchOfB + Multiplier::kPitchOfA);

// The sums of one pixel of a. They take the place of the stages.
struct PixelSums {
  float by_row_of_b[kRows][kWideSearch], gap[3];
};
using BlockSums = PixelSums[kRows][kWidth];

// A warp multiplies 8 pixels of each row of a by all pixels of b that any of them meets.
struct OnTensorCores {
  // With 8 chunks only 2 blocks fit, which is 6% slower.
  static constexpr int kBlocks = 3, kBuffers = 3, kChunks = 4;
  static constexpr int kPitchOfB = kWidthOfB * kChunks, kPitchOfA = kWidth * kChunks;
  static constexpr int kTiles = ceil_div(kTileLines + kWideSearch - 1, kTileLines);
  SumTile sums[kRows / 2][kRows][kTiles];

  static __device__ int place(int column, int chunk) { return place_for_tiles(column, chunk); }
  static __device__ int left() { return threadIdx.x / kWarp * kTileLines; }

  template <class T>
  __device__ __forceinline__ void add_stage(const uint4* stage, unsigned rows_of_b) {
#pragma unroll
    for (int first = 0; first < kChunks; first += 2) {
      RowTile a[kRows / 2];
#pragma unroll
      for (int pair = 0; pair < kRows / 2; ++pair)
        a[pair] = RowTile::load([&](int half, int line, int chunk) {
          return stage + (place(left() + line, first + chunk) + half * kPitchOfA) +
                 (kRows * kPitchOfB + 2 * pair * kPitchOfA);
        });
#pragma unroll
      for (int row = 0; row < kRows; ++row)
#pragma unroll
        for (int tile = 0; tile < kTiles; tile += 2) {
          ColumnTile b[2];
          ColumnTile::load_pair(
              [&](int which, int line, int chunk) {
                return stage + place(left() + which * kTileLines + line, first + chunk) +
                       (row * kPitchOfB + tile * kTileLines * kChunks);
              },
              b);
#pragma unroll
          for (int pair = 0; pair < kRows / 2; ++pair) {
            sums[pair][row][tile].template add_product<T>(a[pair], b[0]);
            sums[pair][row][tile + 1].template add_product<T>(a[pair], b[1]);
          }
        }
    }
  }

  __device__ __forceinline__ void store_sums(BlockSums& block) const {
#pragma unroll
    for (int cell = 0; cell < 2 * kTiles; ++cell) {
      const int tile = cell / 2, v = tile * kTileLines + SumTile::column(cell % 2) - own_line();
      if (!within(v, kWideSearch)) continue;
#pragma unroll
      for (int row = 0; row < kRows; ++row)
#pragma unroll
        for (int of_b = 0; of_b < kRows; ++of_b)
          block[row][left() + own_line()].by_row_of_b[of_b][v] =
              sums[row / 2][of_b][tile].at(row % 2, cell % 2);
    }
  }
};

// A lane holds 4 pixels of 2 rows of a against one row of b. Adjacent lanes differ only in their
// rows of a, so they share reads of b. Two warps share the channels, which makes blocks short, so
// that they fill the GPU evenly.
//
// On FlowNetC's search, stages of 4 chunks are a tenth slower, and starting the longest blocks
// first gains nothing.
struct OnCudaCores {
  static constexpr int kBlocks = 2, kBuffers = 2, kChunks = 8, kRun = 4;
  static constexpr int kPitchOfB = kWidthOfB * kChunks + kWidthOfB / kRun,
                       kPitchOfA = kWidth * kChunks + kWidth / kRun + 2;
  float sums[2][kRun][kWideSearch] = {};

  // A gap after each run puts the runs in different banks.
  static __device__ int place(unsigned column, int chunk) {
    return column * kChunks + column / kRun + chunk;
  }
  static __device__ int share() { return threadIdx.x / kWarp % 2; }
  static __device__ int top() { return threadIdx.x % 2 * 2; }
  static __device__ int left() { return threadIdx.x / 2 % (kWidth / kRun) * kRun; }
  // Each pair of warps has two rows of b, one for each half of a warp.
  static __device__ int row_of_b() {
    const unsigned warp_pair = threadIdx.x / (2 * kWarp);
    return warp_pair * 2 + lane_number() / (kWarp / 2);
  }

  template <class T>
  __device__ __forceinline__ void add_stage(const uint4* stage, unsigned rows_of_b) {
    if (!(rows_of_b & 1 << row_of_b())) return;
    const uint4 *of_a = stage + kRows * kPitchOfB + top() * kPitchOfA,
                *of_b = stage + row_of_b() * kPitchOfB;
#pragma unroll 1
    for (int chunk = share(); chunk < kChunks; chunk += 2) {
      float a[2][kRun][kPerVector<T>];
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) {
        const int row = i / kRun, pixel = i % kRun;
        unpack<kPerVector<T>, T>(of_a[row * kPitchOfA + place(left(), chunk) + place(pixel, 0)],
                                 a[row][pixel]);
      }
#pragma unroll
      for (int j = 0; j < kRun + kWideSearch - 1; ++j) {
        const uint4 b = of_b[place(left(), chunk) + place(j, 0)];
        add_pixel_products<T>(a[0], b, j, sums[0]);
        add_pixel_products<T>(a[1], b, j, sums[1]);
      }
    }
  }

  __device__ __forceinline__ void store_sums(BlockSums& block) const {
    const auto for_each_sum = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i)
#pragma unroll
        for (int v = 0; v < kWideSearch; ++v) {
          const int row = i / kRun, pixel = i % kRun;
          visit(block[top() + row][left() + pixel].by_row_of_b[row_of_b()][v], sums[row][pixel][v]);
        }
    };
    if (share() == 0) for_each_sum([](float& total, float sum) { total = sum; });
    __syncthreads();
    if (share() == 1) for_each_sum([](float& total, float sum) { total += sum; });
  }
};

struct BandGrid {
  Divisor vertical_chunks, horizontal_chunks, groups;
  Pieces across, down;

  explicit BandGrid(const Pointwise& shape)
      : vertical_chunks(ceil_div(shape.y.shifts + kRows - 1, kRows)),
        horizontal_chunks(ceil_div(shape.x.shifts, kWideSearch)),
        groups(shape.groups),
        across(shape.x, kWidth),
        down(shape.y, kRows) {}

  int64_t blocks_per_group() const {
    return across.count() * down.count() * vertical_chunks.value * horizontal_chunks.value;
  }
};

template <class T>
struct BandCall {
  Pointwise shape;
  PixelMaps<T> maps;
  BandGrid grid;
  int chunks;
  Epilogue epilogue;
  Map<T> output;
};

template <class T>
struct LatticeBand {
  const BandCall<T>& call;
  const Pointwise& shape;
  // Row r of a meets row j of b under the vertical shift first_u + j - r.
  int sample, first_u, first_v, group, left, top;

  __device__ explicit LatticeBand(const BandCall<T>& of_call)
      : call(of_call), shape(call.shape), sample(blockIdx.x) {
    first_u = take(sample, call.grid.vertical_chunks) * kRows;
    first_v = take(sample, call.grid.horizontal_chunks) * kWideSearch;
    group = take(sample, call.grid.groups);
    left = call.grid.across.take_first_pixel(sample);
    top = call.grid.down.take_first_pixel(sample);
  }

  __device__ int a_row(int row) const { return top + row * shape.y.step; }
  __device__ int a_column(int column) const { return left + column * shape.x.step; }
  __device__ int b_row(int row) const { return a_row(first_u + row) + shape.y.first; }
  __device__ int b_column(int column) const { return a_column(first_v + column) + shape.x.first; }

  template <class Multiplier>
  __device__ __forceinline__ void multiply(Multiplier& multiplier) const {
    constexpr int kChunks = Multiplier::kChunks, kAtOnce = kThreads / kChunks;
    const int lane = lane_number(), chunk = threadIdx.x % kChunks, column = threadIdx.x / kChunks;
    const unsigned rows_of_a =
        __ballot_sync(kWholeWarp, lane < kRows && a_row(lane) < shape.y.input);
    const unsigned rows_of_b =
        __ballot_sync(kWholeWarp, lane < kRows && within(b_row(lane), shape.y.input));
    if (rows_of_b == 0) return;

    // A thread copies one chunk of a few columns.
    const PixelMaps<T>& maps = call.maps;
    const auto source = [&](const T* map, int y, int x) {
      return map + sample * maps.sample_step + int64_t{y} * maps.row_step +
             int64_t{x} * maps.pixel_step + (group * maps.group_step + chunk * kPerVector<T>);
    };
    const T *a = source(maps.a, a_row(0), a_column(column)),
            *b = source(maps.b, b_row(0), b_column(column));
    // A bit for each row of each of those columns, set if that pixel lies in the map.
    unsigned in_a = 0, in_b = 0;
#pragma unroll
    for (int ahead = 0; ahead < kWidthOfB; ahead += kAtOnce) {
      const int bit = ahead / kAtOnce * kRows;
      if (a_column(column + ahead) < shape.x.input) in_a |= rows_of_a << bit;
      if (within(b_column(column + ahead), shape.x.input)) in_b |= rows_of_b << bit;
    }
    uint4* stages = dynamic_shared<uint4>();
    run_pipeline<Multiplier::kBuffers>(
        ceil_div(call.chunks, kChunks),
        [&](int step, int buffer) {
          const bool has_chunk = step * kChunks + chunk < call.chunks;
          const auto copy_rows = [&](const T* from, int start, int width, int pitch,
                                     unsigned inside) {
            inside = has_chunk ? inside : 0;
#pragma unroll
            for (int ahead = 0; ahead < width; ahead += kAtOnce) {
              if (ahead + kAtOnce > width && column + ahead >= width) break;
              uint4* to = stages + buffer * kStageSize<Multiplier> + start +
                          Multiplier::place(column + ahead, chunk);
              const T* of_column = advanced(from, ahead, maps.pixel_step * shape.x.step);
#pragma unroll
              for (int row = 0; row < kRows; ++row)
                copy_or_clear(to + row * pitch,
                              advanced(of_column, row, maps.row_step * shape.y.step),
                              inside & 1 << (ahead / kAtOnce * kRows + row));
            }
          };
          copy_rows(a, kRows * Multiplier::kPitchOfB, kWidth, Multiplier::kPitchOfA, in_a);
          copy_rows(b, 0, kWidthOfB, Multiplier::kPitchOfB, in_b);
          a += kChunks * kPerVector<T>, b += kChunks * kPerVector<T>;
        },
        [&](int buffer) {
          multiplier.template add_stage<T>(stages + buffer * kStageSize<Multiplier>, rows_of_b);
        });
  }

  // A warp writes one row of a. Adjacent lanes have adjacent shifts.
  __device__ __forceinline__ void write(const BlockSums& block) const {
    constexpr int kAtOnce = 16;
    const int row = threadIdx.x / kWarp, lane = lane_number();
    if (a_row(row) >= shape.y.input) return;
    const unsigned columns = __ballot_sync(kWholeWarp, a_column(lane) < shape.x.input);
    const int step = call.output.pixel_step * shape.x.step;
#pragma unroll 1
    for (int item = lane; item < kRows * kWideSearch; item += kWarp) {
      const int of_b = item / kWideSearch, v = item % kWideSearch, u = first_u + of_b - row;
      if (!within(u, shape.y.shifts) || first_v + v >= shape.x.shifts) continue;
      T* to = &call.output(sample, (group * shape.y.shifts + u) * shape.x.shifts + first_v + v,
                           a_row(row) * shape.x.input + left);
#pragma unroll 1
      for (int first = 0; first < kWidth; first += kAtOnce) {
        float sums[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) sums[i] = block[row][first + i].by_row_of_b[of_b][v];
        call.epilogue.scale_and_make_leaky(sums);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i, to += step)
          store_if(columns >> first & 1u << i, to, T(sums[i]));
      }
    }
  }
};

template <class T, class Multiplier>
__global__ void __launch_bounds__(kThreads, Multiplier::kBlocks)
    correlate(const __grid_constant__ BandCall<T> call) {
  const LatticeBand<T> band(call);
  BlockSums& block = *dynamic_shared<BlockSums>();
  Multiplier multiplier;
  band.multiply(multiplier);
  multiplier.store_sums(block);
  __syncthreads();
  band.write(block);
}

template <class Multiplier>
constexpr size_t kSharedBytes =
    std::max(Multiplier::kBuffers * kStageSize<Multiplier> * sizeof(uint4), sizeof(BlockSums));

template <bool kTensorCores>
bool applies(const Call& call) {
  const auto shape = lattice_shape(call);
  using Multiplier = std::conditional_t<kTensorCores, OnTensorCores, OnCudaCores>;
  return shape && is_half(call.type()) == kTensorCores &&
         kSharedBytes<Multiplier> <= device_limits().shared_bytes &&
         (!kTensorCores || device_limits().architecture >= 80) && shape->y.shifts >= 3 &&
         shape->x.shifts > kNarrowSearch && has_room_to_pack(call) &&
         shape->sample_groups * BandGrid(*shape).blocks_per_group() < kMaxTunedOffset;
}

void run(const Call& call) {
  const Pointwise shape = *lattice_shape(call);
  const BandGrid grid(shape);
  with_feature_type(call, [&]<class T>(T) {
    using Multiplier = std::conditional_t<sizeof(T) == 2, OnTensorCores, OnCudaCores>;
    launch(correlate<T, Multiplier>, call,
           {shape.sample_groups * grid.blocks_per_group(), kThreads, kSharedBytes<Multiplier>},
           {shape, maps_of_whole_vectors<T>(call, shape, call.inputs[0], call.inputs[1]), grid,
            chunks_of(call), shape.whole_epilogue(), Map<T>(call.outputs[0])});
  });
  clear_channels(call, shape.volume_channels());
}

}  // namespace

const Kernel kCudaLatticeBandMma{"lattice_band_mma", run, applies<true>, packing_workspace,
                                 Layout::ChannelsLast};
const Kernel kCudaLatticeBandFma{"lattice_band_fma", run, applies<false>, packing_workspace,
                                 Layout::ChannelsLast};

}  // namespace trt_plugins::correlation
