// The gradients of a search with many channels, in either layout. For one row of each map they are
// a matrix product: [channel, other pixel] by a band of weights, [other pixel, own pixel]. A block
// keeps the sums of 4 lattice rows (see lattice.cuh), and streams the other map's rows that meet
// them.
//
// This kernel takes groups of more than 8 channels under at least 3 vertical shifts, and in half
// precision also stereo with at least 64. The weights are not prefetched into the L2 cache, which
// is up to a fifth slower.
#include "ops/common/tiles.cuh"
#include "ops/correlation/gather.cuh"

namespace trt_plugins::correlation {
namespace {

// A warp takes a run of 8 pixels in each row.
constexpr int kRows = 4, kRun = kTileLines, kRuns = kGatherWidth / kRun;

// The same address in shared memory, but one that the compiler has to keep. Left to itself, it
// works each address out again at every use, which is then most of a step's instructions.
template <class T>
__device__ __forceinline__ T* in_register(T* shared) {
  return static_cast<T*>(
      __cvta_shared_to_generic(__shfl_sync(kWholeWarp, shared_address(shared), lane_number())));
}

template <class T, int kShiftsGiven>
struct Tiling {
  static constexpr int kShifts = kShiftsGiven;
  // Staging a wide band costs more, so more channels share it.
  static constexpr int kWarpChannels = kShifts == kNarrowSearch ? 32 : 64;
  static constexpr int kWarpsPerRun = kShifts == kNarrowSearch ? 1 : 2;
  static constexpr int kChannels = kWarpsPerRun * kWarpChannels;
  static constexpr int kThreads = kWarpsPerRun * kRuns * kWarp;
  static constexpr int kBlocks = kShifts == kNarrowSearch ? 4 : 2;
  static constexpr int kChunks = kChannels / kPerVector<T>;
  // The pixels that a run meets, and those that the block does.
  static constexpr int kDepth = round_up(kRun + kShifts - 1, sizeof(T) == 2 ? kProductDepth<T> : 4);
  static constexpr int kSpan = kGatherWidth - kRun + kDepth;

  // The gaps spread runs, rows and pixels over the banks.
  struct alignas(16) Band {
    T weights[kDepth][kRun], gap[32 / sizeof(T)];
  };
  struct Stage {
    uint4 other[kSpan][kChunks + 1];
    struct {
      Band runs[kRuns];
      uint4 gap;
    } rows[kRows];
  };
  using Results = T[kRows][kGatherWidth][kChannels + 4 / sizeof(T)];
  static constexpr size_t kSharedBytes = std::max(2 * sizeof(Stage), sizeof(Results));

  static __device__ int run() { return threadIdx.x / kWarp % kRuns; }
  static __device__ int first_channel() { return threadIdx.x / (kRuns * kWarp) * kWarpChannels; }
};

template <class T, class Tile>
struct OnTensorCores {
  static constexpr int kChannelTiles = Tile::kWarpChannels / (2 * kTileLines);
  SumTile sums[kRows][kChannelTiles];

  // `rows` has a bit for each own row that meets the staged one.
  __device__ __forceinline__ void add_stage(const typename Tile::Stage& stage, unsigned rows) {
#pragma unroll
    for (int first = 0; first < Tile::kDepth; first += kProductDepth<T>) {
      RowTile other[kChannelTiles];
#pragma unroll
      for (int tile = 0; tile < kChannelTiles; ++tile)
        other[tile] = RowTile::load_by_depth([&](int half, int depth) {
          return &stage.other[Tile::run() * kRun + first + depth]
                             [Tile::first_channel() / kPerVector<T> + 2 * tile + half];
        });
#pragma unroll
      for (int top = 0; top < kRows; top += 2) {
        ColumnTile weights[2];
        ColumnTile::load_pair_by_depth(
            [&](int which, int depth) {
              return stage.rows[top + which].runs[Tile::run()].weights[first + depth];
            },
            weights);
#pragma unroll
        for (int row = top; row < top + 2; ++row)
          if (rows & 1 << row)
#pragma unroll
            for (int tile = 0; tile < kChannelTiles; ++tile)
              sums[row][tile].template add_product<T>(other[tile], weights[row - top]);
      }
    }
  }

  // Gives the total of the lane's sums, which is NaN if any of them is.
  __device__ __forceinline__ float store_sums(typename Tile::Results& results, float scale) const {
    float total = 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row)
#pragma unroll
      for (int part = 0; part < 2 * kChannelTiles; ++part)
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          const float sum = sums[row][part / 2].at(part % 2, which);
          results[row][Tile::run() * kRun + SumTile::column(which)]
                 [Tile::first_channel() + part * kTileLines + own_line()] = T(sum * scale);
          total += sum;
        }
    return total;
  }
};

// A lane holds one row's run, in one or two vectors of channels. Adjacent lanes differ only in
// their rows, so they share reads of the other map's pixels.
template <class T, class Tile>
struct OnCudaCores {
  static constexpr int kVector = kPerVector<T>, kLanesPerRow = kWarp / kRows,
                       kVectors = Tile::kWarpChannels / kVector / kLanesPerRow;
  float sums[kRun][kVectors * kVector] = {};

  static __device__ int row() { return lane_number() % kRows; }
  static __device__ int chunk(int vector) {
    return Tile::first_channel() / kVector + vector * kLanesPerRow + lane_number() / kRows;
  }

  __device__ __forceinline__ void add_stage(const typename Tile::Stage& stage, unsigned rows) {
    if (!(rows & 1 << row())) return;
    const auto& band = stage.rows[row()].runs[Tile::run()];
#pragma unroll
    for (int depth = 0; depth < kRun + Tile::kShifts - 1; ++depth) {
      float other[kVectors * kVector], weights[kRun];
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector)
        unpack<kVector, T>(stage.other[Tile::run() * kRun + depth][chunk(vector)],
                           other + vector * kVector);
#pragma unroll
      for (int i = 0; i < kRun; i += kVector)
        load_aligned<kVector>(&band.weights[depth][i], weights + i);
#pragma unroll
      for (int i = 0; i < kRun; ++i)
#pragma unroll
        for (int c = 0; c < kVectors * kVector; ++c)
          if (within(depth - i, Tile::kShifts)) sums[i][c] += weights[i] * other[c];
    }
  }

  // Gives the total of the lane's sums, which is NaN if any of them is.
  __device__ __forceinline__ float store_sums(typename Tile::Results& results, float scale) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
#pragma unroll
      for (int c = 0; c < kVectors * kVector; ++c) {
        results[row()][Tile::run() * kRun + i][chunk(c / kVector) * kVector + c % kVector] =
            sums[i][c] * scale;
        total += sums[i][c];
      }
    return total;
  }
};

struct BlockGrid {
  Divisor channel_blocks, groups;
};

template <class T, class Tile>
struct Gather {
  using Stage = typename Tile::Stage;
  const GatherCall<T>& call;
  const Pointwise& shape;
  int sample, first_channel, group, left, top;

  __device__ Gather(const GatherCall<T>& of_call, const BlockGrid& grid)
      : call(of_call), shape(call.shape), sample(blockIdx.x) {
    first_channel = take(sample, grid.channel_blocks) * Tile::kChannels;
    group = take(sample, grid.groups);
    left = call.across.take_first_pixel(sample);
    top = call.down.take_first_pixel(sample);
  }

  // Row r meets row j under the vertical shift j - r, and likewise for columns.
  __device__ int own_row(int r) const { return top + r * shape.y.step; }
  __device__ int own_column(int i) const { return left + i * shape.x.step; }
  __device__ int other_row(int j) const { return own_row(j) + shape.y.first; }
  __device__ int other_column(int j) const { return own_column(j) + shape.x.first; }

  __device__ const T* other_pixel(int y, int x) const {
    return call.other_pixel(sample, group, y, x) + first_channel;
  }

  // A thread's part in moving one row's weights into their bands.
  struct WeightCopier {
    static constexpr int kPerRow = Tile::kThreads / kRows,
                         kCopies = ceil_div(kGatherWidth * Tile::kShifts, kPerRow);
    const T* first;
    T* bands;
    // A target of -1 is a weight that stays 0. Its source is one that is safe to read.
    int sources[kCopies], targets[kCopies];
    Word<sizeof(T)> values[kCopies];

    static __device__ int row() { return threadIdx.x / kPerRow; }

    __device__ WeightCopier(const Gather& block, Stage& stage, int first_v)
        : first(
              block.call.first_weight(block.sample, block.group, block.own_row(row()), block.left)),
          bands(in_register(stage.rows[row()].runs[0].weights[0])) {
      constexpr int kBandSize = sizeof(typename Tile::Band) / sizeof(T);
      const GatherCall<T>& call = block.call;
      const int to_row_start =
          -(call.of_b ? block.other_column(0) : block.left) * int(call.grad.pixel_step);
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) {
        const int item = copy * kPerRow + threadIdx.x % kPerRow;
        const auto [i, v] = call.template weight_index<Tile::kShifts>(item);
        const bool exists = item < kGatherWidth * Tile::kShifts &&
                            first_v + v < call.shape.x.shifts &&
                            block.own_column(i) < call.shape.x.input &&
                            within(block.other_column(first_v + v + i), call.shape.x.input);
        sources[copy] =
            exists ? i * call.weight_pixel_step + (first_v + v) * call.weight_v_step : to_row_start;
        // In the band of the pixel's run, at weights[i % kRun + v][i % kRun].
        targets[copy] = exists ? i / kRun * kBandSize + (i % kRun + v) * kRun + i % kRun : -1;
      }
    }

    __device__ __forceinline__ void load(const GatherCall<T>& call, int u) {
      const auto* from =
          reinterpret_cast<const Word<sizeof(T)>*>(first) + int64_t{u} * call.weight_u_step;
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy)
        values[copy] = __ldg(advanced(from, 1, sources[copy]));
    }

    __device__ __forceinline__ void store(int buffer) const {
      auto* to =
          reinterpret_cast<Word<sizeof(T)>*>(bands + buffer * int(sizeof(Stage) / sizeof(T)));
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy)
        if (targets[copy] >= 0) to[targets[copy]] = values[copy];
    }
  };

  // A thread's part in copying the other map's pixels, one row after the other.
  struct PixelCopier {
    static constexpr int kAtOnce = Tile::kThreads / Tile::kChunks;
    const T* from;
    uint4* to;
    unsigned inside = 0;

    static __device__ int first() { return threadIdx.x / Tile::kChunks; }

    __device__ PixelCopier(const Gather& block, Stage& stage, int j, int first_v) {
      const int chunk = threadIdx.x % Tile::kChunks;
      from = block.other_pixel(block.other_row(j), block.other_column(first_v + first())) +
             chunk * kPerVector<T>;
      to = in_register(&stage.other[first()][chunk]);
      if (block.first_channel / kPerVector<T> + chunk >= block.call.chunks) return;
#pragma unroll
      for (int ahead = 0; ahead < Tile::kSpan; ahead += kAtOnce)
        inside |= within(block.other_column(first_v + first() + ahead), block.shape.x.input)
                  << ahead / kAtOnce;
    }

    __device__ __forceinline__ void fetch_next(const GatherCall<T>& call, int buffer) {
#pragma unroll
      for (int ahead = 0; ahead < Tile::kSpan; ahead += kAtOnce)
        if (ahead + kAtOnce <= Tile::kSpan || first() + ahead < Tile::kSpan)
          copy_or_clear(
              to + buffer * int(sizeof(Stage) / sizeof(uint4)) + ahead * (Tile::kChunks + 1),
              advanced(from, ahead, call.other.pixel_step * call.shape.x.step),
              inside & 1 << ahead / kAtOnce);
      from = advanced(from, 1, call.other.row_step * call.shape.y.step);
    }
  };

  template <class Multiplier>
  __device__ __forceinline__ void multiply(Multiplier& multiplier, int first_v) const {
    int first = 0, end = shape.y.shifts + kRows - 1;
    while (first < end && !within(other_row(first), shape.y.input)) ++first;
    while (first < end && !within(other_row(end - 1), shape.y.input)) --end;
    // Under how many vertical shifts a row meets others.
    const auto shifts_of = [&](int r) { return own_row(r) < shape.y.input ? shape.y.shifts : 0; };

    Stage* stages = in_register(dynamic_shared<Stage>());
    constexpr int kBandVectors = sizeof(Stage::rows) / sizeof(uint4);
#pragma unroll 1
    for (int at = threadIdx.x; at < kBandVectors; at += Tile::kThreads)
      reinterpret_cast<uint4*>(stages[0].rows)[at] =
          reinterpret_cast<uint4*>(stages[1].rows)[at] = {};
    WeightCopier weights(*this, stages[0], first_v);
    PixelCopier pixels(*this, stages[0], first, first_v);
    const int copied_shifts = shifts_of(weights.row()), lane_shifts = shifts_of(lane_number());
    __syncthreads();
    const bool has_channels = first_channel + Tile::first_channel() < shape.channels;
    int j = first;
    run_pipeline<2>(
        end - first,
        [&](int step, int buffer) {
          const int u = first + step - weights.row();
          if (within(u, copied_shifts)) weights.load(call, u);
          pixels.fetch_next(call, buffer);
        },
        [&](int buffer) {
          if (within(j - weights.row(), copied_shifts)) weights.store(buffer);
        },
        [&](int buffer) {
          const unsigned rows = __ballot_sync(kWholeWarp, within(j++ - lane_number(), lane_shifts));
          if (has_channels) multiplier.add_stage(stages[buffer], rows);
        });
  }

  // A warp writes one row, in its share of the channels.
  __device__ __forceinline__ void write(const typename Tile::Results& results) const {
    const int r = threadIdx.x / kWarp % kRows, x = own_column(lane_number());
    if (own_row(r) >= shape.y.input) return;
#pragma unroll 1
    for (int square = 0; square < Tile::kWarpChannels; square += kWarp) {
      const int first = Tile::first_channel() + square,
                channel = first_channel + first + lane_number();
      call.write_square(&results[r][0][first], sizeof(results[r][0]) / sizeof(T), sample,
                        own_row(r), x < shape.x.input ? x : -1,
                        channel < shape.channels ? group * shape.channels + channel : -1);
    }
  }

  // The zeros around a band turn a pixel's NaN or infinity into NaN for others that never meet it.
  // So each NaN is computed again, by the formula.
  __device__ void recompute_nans(typename Tile::Results& results) const {
#pragma unroll 1
    for (int item = threadIdx.x; item < kRows * kGatherWidth * Tile::kChannels;
         item += Tile::kThreads) {
      int r = item;
      const int channel = take(r, Tile::kChannels), i = take(r, kGatherWidth);
      T& result = results[r][i][channel];
      if (result == result || own_row(r) >= shape.y.input || own_column(i) >= shape.x.input ||
          first_channel + channel >= shape.channels)
        continue;
      const T* weights = call.first_weight(sample, group, own_row(r), own_column(i));
      float sum = 0;
#pragma unroll 1
      for (int u = 0; u < shape.y.shifts; ++u)
#pragma unroll 1
        for (int v = 0; v < shape.x.shifts && sum == sum; ++v)
          if (shape.pixel(other_row(r + u), other_column(i + v)) >= 0)
            sum +=
                float(weights[int64_t{u} * call.weight_u_step + int64_t{v} * call.weight_v_step]) *
                float(other_pixel(other_row(r + u), other_column(i + v))[channel]);
      result = T(sum * call.scale);
    }
    __syncthreads();
  }
};

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    gather(const __grid_constant__ GatherCall<T> call, const __grid_constant__ BlockGrid grid) {
  const Gather<T, Tile> block(call, grid);
  std::conditional_t<sizeof(T) == 2, OnTensorCores<T, Tile>, OnCudaCores<T, Tile>> multiplier;
#pragma unroll 1
  for (int first_v = 0; first_v < call.shape.x.shifts; first_v += Tile::kShifts)
    block.multiply(multiplier, first_v);
  auto& results = *dynamic_shared<typename Tile::Results>();
  const float total = multiplier.store_sums(results, call.scale);
  if (__syncthreads_or(total != total)) block.recompute_nans(results);
  block.write(results);
}

// Wide tiles need more shared memory than Turing has. Narrow ones then take the shifts in turns.
template <class T>
int shifts_at_once(const Pointwise& shape) {
  const bool is_wide = shape.x.shifts > kNarrowSearch &&
                       shape.channels > Tiling<T, kNarrowSearch>::kChannels &&
                       Tiling<T, kWideSearch>::kSharedBytes <= device_limits().shared_bytes;
  return is_wide ? kWideSearch : kNarrowSearch;
}

template <bool kTensorCores>
bool applies(const Call& call) {
  // In stereo a staged row meets only one of ours. Only tensor cores make up for that.
  constexpr int kLeastChannels = 9, kLeastForStereo = kTensorCores ? 64 : INT32_MAX;
  const auto shape = lattice_shape(call);
  return shape && is_half(call.type()) == kTensorCores &&
         (!kTensorCores || device_limits().architecture >= 80) &&
         shape->channels >= (shape->y.shifts >= 3 ? kLeastChannels : kLeastForStereo) &&
         has_room_to_pack(call);
}

void run(const Call& call) {
  with_feature_type(call, [&]<class T>(T) {
    const GatherCall<T> gathered(call, kRows);
    const Pointwise& shape = gathered.shape;
    with_constant<kNarrowSearch, kWideSearch>(
        shifts_at_once<T>(shape), [&]<int kShifts>(Constant<kShifts>) {
          using Tile = Tiling<T, kShifts>;
          const int channel_blocks = ceil_div(shape.channels, Tile::kChannels);
          const int64_t blocks = shape.sample_groups * channel_blocks * gathered.across.count() *
                                 gathered.down.count();
          launch(gather<T, Tile>, call, {blocks, Tile::kThreads, Tile::kSharedBytes}, gathered,
                 {channel_blocks, shape.groups});
        });
  });
}

}  // namespace

const Kernel kCudaGatherMma{"gather_mma", run, applies<true>, packing_workspace};
const Kernel kCudaGatherFma{"gather_fma", run, applies<false>, packing_workspace};
const Kernel kCudaLatticeGatherMma{"lattice_gather_mma", run, applies<true>, packing_workspace,
                                   Layout::ChannelsLast};
const Kernel kCudaLatticeGatherFma{"lattice_gather_fma", run, applies<false>, packing_workspace,
                                   Layout::ChannelsLast};

}  // namespace trt_plugins::correlation
