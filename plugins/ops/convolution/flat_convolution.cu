// A flat convolution as a matrix product. A block takes 16 or 64 rows at 256 positions, a warp 64
// of the positions. Results pass through shared memory, where a transposed convolution's phases are
// interleaved again, so that a warp's stores are contiguous.
#include "ops/common/warpgroup.cuh"
#include "ops/convolution/flat_packing.cuh"
#include "ops/convolution/flat_product.cuh"

namespace trt_plugins {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp, kBuffers = 3;
constexpr int kPositions = kWarps * kWarpPositions;
constexpr int kTallRows = 64, kMostInnerTaps = 32, kMostPasses = 8;
constexpr size_t kMostStageBytes = 32 << 10;
constexpr int kResultPitch = kWarpPositions + 8;

struct alignas(16) Tables {
  Place positions[kPositions], rows[kTallRows];
  float biases[kTallRows];
  int tap_offsets[kMostInnerTaps];
};

struct Staging {
  // Steps per stage, and the positions staged of each chunk.
  int steps, run;
  int frame_chunks, weight_chunks;

  Staging(int stage_steps, int span, int inner_taps, int tile_rows)
      : steps(stage_steps),
        run(kPositions + round_up(span, kMatrixPositions)),
        frame_chunks(2 * steps * run),
        weight_chunks(2 * steps * inner_taps * tile_rows) {}

  HOST_DEVICE int chunks() const { return frame_chunks + weight_chunks; }
};

template <class T>
__device__ __noinline__ void recompute_nans(const FlatConvolution& shape,
                                            const ConvolutionBuffers<T>& buffers,
                                            const Place* positions, const Place* rows) {
  for (int at = threadIdx.x % kWarp; at < kWarpPositions * kMatrixRows; at += kWarp) {
    const Place position = positions[at % kWarpPositions], row = rows[at / kWarpPositions];
    const int64_t index = position.offset + row.offset;
    if (!(position.edges & row.edges) && isnan(float(buffers.y[index])))
      shape.recompute(buffers, index);
  }
}

// Writes 16 rows of a warp's results. Adjacent lanes take kPhases adjacent rows of one position.
template <int kPhases, class T>
__device__ __forceinline__ void write_rows(const T* results, const Place* positions,
                                           const Place* rows, T* y) {
  const int lane = threadIdx.x % kWarp, phase = lane % kPhases;
  Place row_places[kMatrixRows / kPhases];
#pragma unroll
  for (int at = 0; at < kMatrixRows / kPhases; ++at) row_places[at] = rows[at * kPhases + phase];
#pragma unroll 1
  for (int position = lane / kPhases; position < kWarpPositions; position += kWarp / kPhases) {
    const Place place = positions[position];
#pragma unroll
    for (int at = 0; at < kMatrixRows / kPhases; ++at) {
      const T value = results[(at * kPhases + phase) * kResultPitch + position];
      if (!(place.edges & row_places[at].edges)) y[place.offset + row_places[at].offset] = value;
    }
  }
}

// A warp then holds 16 rows of all positions, rather than all rows of 64 positions.
template <int kRowTiles, bool kExact>
constexpr bool kByWarpgroup = kHasWarpgroups && kRowTiles * kMatrixRows == kTallRows && !kExact;

template <class T, int kRowTiles, bool kExact>
__global__ void __launch_bounds__(kThreads, kRowTiles == 1                    ? 4
                                            : kByWarpgroup<kRowTiles, kExact> ? 3
                                                                              : 2)
    convolve(const __grid_constant__ FlatConvolution shape, const __grid_constant__ Packing packing,
             Staging staging, const __grid_constant__ ConvolutionBuffers<T> buffers) {
  constexpr int kRows = kRowTiles * kMatrixRows;
  constexpr bool kTogether = kByWarpgroup<kRowTiles, kExact>;
  Tables& tables = *dynamic_shared<Tables>();
  uint4* stages = reinterpret_cast<uint4*>(&tables + 1);
  const int warp = threadIdx.x / kWarp;
  int block = blockIdx.x;
  const int row_tile = take(block, packing.row_tiles);
  const int64_t first_slot = int64_t{take(block, packing.computed / kPositions)} * kPositions;
  const int64_t first_position = packing.first_position + first_slot;
  const int64_t group = block;

  for (int at = threadIdx.x; at < kPositions; at += kThreads)
    tables.positions[at] = shape.position_place(first_position + at);
  if (const int row = row_tile * kRows + threadIdx.x; threadIdx.x < kRows) {
    tables.rows[threadIdx.x] = shape.row_place(group, row);
    tables.biases[threadIdx.x] =
        row < shape.rows ? buffers.bias_of(group * shape.out_channels + row / shape.out_phases) : 0;
  } else if (const int tap = kThreads - 1 - threadIdx.x; tap < packing.inner_taps) {
    tables.tap_offsets[tap] = shape.tap_offset(tap);
  }

  const uint4* group_frame =
      packing.frame + group * 2 * packing.steps * packing.positions + first_slot;
  const uint4* frame = group_frame;
  const uint4* weights =
      packing.weights + (group * packing.row_tiles + row_tile) * packing.weight_chunks();
  const int stages_per_tap = packing.steps / staging.steps;
  int outer_tap = 0, stages_left = stages_per_tap;
  Sums<T, kRowTiles> sums;
  await_previous_kernel();
  run_pipeline<kBuffers, kTogether>(
      packing.outer_taps * stages_per_tap,
      [&](int, int buffer) {
        if (stages_left-- == 0) {
          stages_left = stages_per_tap - 1;
          frame = group_frame + shape.tap_offset(++outer_tap * packing.inner_taps);
        }
        uint4* to = stages + buffer * staging.chunks();
#pragma unroll 1
        for (int chunk = 0; chunk < 2 * staging.steps;
             ++chunk, frame += packing.positions, to += staging.run) {
#pragma unroll
          for (int at = 0; at < kPositions; at += kThreads)
            copy_async<16>(to + at + threadIdx.x, frame + at + threadIdx.x);
#pragma unroll 1
          for (int at = kPositions + threadIdx.x; at < staging.run; at += kThreads)
            copy_async<16>(to + at, frame + at);
        }
#pragma unroll 2
        for (int at = threadIdx.x; at < staging.weight_chunks; at += kThreads)
          copy_async<16>(to + at, weights + at);
        weights += staging.weight_chunks;
      },
      [&](int) {
        if constexpr (kTogether) {
          commit_products();
          finish_products(sums);
          publish_shared();
        }
      },
      [&](int buffer) {
        const uint4* stage = stages + buffer * staging.chunks();
        const uint4* a = stage + staging.frame_chunks;
#pragma unroll 1
        for (int step = 0; step < staging.steps; ++step)
#pragma unroll 2
          for (int tap = 0; tap < packing.inner_taps; ++tap, a += 2 * kRows) {
            const uint4* run = stage + 2 * step * staging.run + tables.tap_offsets[tap];
            const uint4* b = run + warp * kWarpPositions;
            if constexpr (kTogether) {
              begin_products();
              start_product<T>(sums, describe_operand(a, kRows),
                               describe_operand(run, staging.run));
            } else if constexpr (!kExact && kHasTensorCores<T>) {
              multiply_on_tensor_cores<T, kRowTiles>(a, b, staging.run, sums);
            } else {
              multiply_on_cuda_cores<T, kRowTiles>(a, b, staging.run, sums);
            }
          }
      });
  if constexpr (kTogether) {
    commit_products();
    finish_products(sums);
    __syncthreads();
  }

  T* results = reinterpret_cast<T*>(stages) + warp * kMatrixRows * kResultPitch;
  const auto first_row = [&](int tile) { return (kTogether ? warp : tile) * kMatrixRows; };
  const auto positions_of = [&](int tile) {
    return tables.positions + (kTogether ? tile : warp) * kWarpPositions;
  };
  const int phases = shape.flat[kMaxAxes - 1].out_phases;
  bool has_nan = false;
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half * kTileLines + own_line();
      const float bias = tables.biases[first_row(tile) + row];
#pragma unroll
      for (int at = 0; at < kPositionTiles; ++at) {
        const SumTile& sum = sums[tile * kPositionTiles + at];
        const float values[] = {shape.epilogue.activate(sum.at(half, 0) + bias),
                                shape.epilogue.activate(sum.at(half, 1) + bias)};
        has_nan |= isnan(values[0]) || isnan(values[1]);
        *reinterpret_cast<Word<2 * sizeof(T)>*>(results + row * kResultPitch +
                                                at * kMatrixPositions + SumTile::column(0)) =
            pack<2, T>(values);
      }
    }
    __syncwarp();
    const Place *rows = tables.rows + first_row(tile), *positions = positions_of(tile);
    if (phases % 2 == 0)
      write_rows<2>(results, positions, rows, buffers.y);
    else
      write_rows<1>(results, positions, rows, buffers.y);
    __syncwarp();
  }
  if (shape.has_zero_taps && __any_sync(kWholeWarp, has_nan))
    for (int tile = 0; tile < kRowTiles; ++tile)
      recompute_nans(shape, buffers, positions_of(tile), tables.rows + first_row(tile));
}

int tile_rows_of(double rows) { return rows <= 2 * kMatrixRows ? kMatrixRows : kTallRows; }

// In floating point, since an unsuitable shape could overflow any integer.
struct PackedSizes {
  double per_position, weights;

  PackedSizes(const Call& call, const Convolution& shape) {
    const auto whole = [](double value, int multiple) {
      return std::ceil(value / multiple) * multiple;
    };
    const FlatWeights sizes = flat_weights(shape);
    per_position = shape.groups * whole(sizes.depth * size_of(call.type()), 2 * sizeof(uint4));
    weights = per_position * whole(sizes.rows, tile_rows_of(sizes.rows)) * sizes.taps;
  }
};

size_t workspace(const Call& call) {
  const auto& convolution = call.geometry<Convolution>();
  if (convolution.in_channels == 1 && convolution.out_channels == 1 && convolution.groups > 1)
    return 0;
  const PackedSizes bytes(call, convolution);
  if (bytes.weights >= kMaxTunedOffset) return 0;
  const double frame = bytes.per_position * (flat_frame_bound(convolution) + 2 * kPositions);
  return bytes.weights + std::min(frame, call.workspace_limit());
}

// How many positions one pass can compute, in whole blocks.
int64_t positions_per_pass(const Call& call, const FlatConvolution& shape) {
  const PackedSizes bytes(call, shape);
  const double room = (workspace(call) - bytes.weights) / bytes.per_position;
  return (std::max<int64_t>(room - round_up(shape.reach, kMatrixPositions), 0)) / kPositions *
         kPositions;
}

// The largest stage that fits: most inner taps first, then enough steps to be worth a barrier.
// A block that is `alone` on its multiprocessor has nothing to do at one, and all the memory.
Staging choose_staging(const FlatConvolution& shape, Packing& packing, bool alone) {
  const size_t all = (device_limits().shared_bytes - sizeof(Tables)) / kBuffers;
  const size_t room = alone ? all : std::min(kMostStageBytes, all);
  const auto fits = [&](const Staging& staging) {
    return staging.chunks() * sizeof(uint4) <= room;
  };
  Staging best(1, 0, packing.inner_taps = 1, packing.tile_rows);
  for (int at = kMaxAxes - 1; at >= 0; --at) {
    const int taps = packing.inner_taps * shape.flat[at].taps;
    const int64_t span = shape.tap_offset(taps - 1);
    if (taps > kMostInnerTaps ||
        span > kPositions * (shape.flat[at].taps - 1) + best.run - kPositions ||
        !fits(Staging(1, span, taps, packing.tile_rows)))
      break;
    best = Staging(1, span, packing.inner_taps = taps, packing.tile_rows);
  }
  packing.outer_taps = shape.taps / packing.inner_taps;
  const bool is_short = packing.inner_taps * packing.tile_rows < 4 * kTallRows;
  const int most_steps = alone ? 4 : is_short ? 2 : 1;
  for (int steps = 2; steps <= most_steps && packing.steps % steps == 0; steps *= 2)
    if (const Staging longer(steps, best.run - kPositions, packing.inner_taps, packing.tile_rows);
        fits(longer))
      best = longer;
  return best;
}

bool applies(const Call& call) {
  const auto shape = FlatConvolution::of(call.geometry<Convolution>());
  return shape && workspace(call) > 0 &&
         kMostPasses * positions_per_pass(call, *shape) >= shape->length;
}

void run(const Call& call) {
  const FlatConvolution shape = *FlatConvolution::of(call.geometry<Convolution>());
  with_feature_type(call, [&]<class T>(T) {
    const int64_t passes = ceil_div(shape.length, positions_per_pass(call, shape));
    Packing packing{};
    packing.steps = ceil_div(shape.depth, 2 * kPerVector<T>);
    packing.tile_rows = tile_rows_of(shape.rows);
    packing.row_tiles = ceil_div(shape.rows, packing.tile_rows);
    packing.computed = round_up(ceil_div(shape.length, passes), kPositions);
    packing.positions = packing.computed + round_up(shape.reach, kMatrixPositions);
    packing.tf32 = call.attributes.integer("allow_tf32");
    packing.frame = static_cast<uint4*>(call.launch.workspace);
    packing.weights = packing.frame + packing.positions * 2 * packing.steps * shape.groups;
    const int64_t blocks = packing.computed / kPositions * packing.row_tiles * shape.groups;
    const Staging staging =
        choose_staging(shape, packing, blocks <= device_limits().multiprocessors);
    const Grid grid{.blocks = blocks,
                    .threads = kThreads,
                    .shared_bytes = sizeof(Tables) + kBuffers * staging.chunks() * sizeof(uint4),
                    .starts_early = true};
    with_constant<1, kTallRows / kMatrixRows>(
        packing.tile_rows / kMatrixRows, [&]<int kRowTiles>(Constant<kRowTiles>) {
          constexpr bool kIsFloat = std::is_same_v<T, float>;
          for (; packing.first_position < shape.length;
               packing.first_position += packing.computed) {
            launch_packing<T>(call, shape, packing);
            launch(packing.tf32 ? convolve<T, kRowTiles, false> : convolve<T, kRowTiles, kIsFloat>,
                   call, grid, shape, packing, staging, ConvolutionBuffers<T>(call));
          }
        });
  });
}

}  // namespace

const Kernel kFlatCuda{"flat", run, applies, workspace};

}  // namespace trt_plugins
