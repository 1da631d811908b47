// The CUDA kernel of flat_convolution.h, as a matrix product. One launch packs the operands, and a
// second multiplies them. A block takes a tile of 16 or 64 rows at 256 positions, and a warp takes
// patches of that tile, each of 16 rows at 64 positions.
//
// This kernel serves both layouts and any rank, and takes the dense calls that no more specialised
// one does. If the packed input exceeds the workspace, it works in up to kMostPasses passes.
#include "ops/common/warpgroup.cuh"
#include "ops/convolution/flat_tile.cuh"

namespace trt_plugins {
namespace flat {
namespace {

constexpr int kMostPasses = 8;
constexpr size_t kMostStageBytes = 32 << 10;

// Tiles of few rows wait for shared memory rather than for copies, so more blocks serve them better
// than more buffers.
HOST_DEVICE constexpr int buffers_of(int tile_rows) { return tile_rows == kTallRows ? 3 : 2; }

// Whether the block's warps multiply as one warpgroup. A warp's patches then lie side by side, and
// otherwise one below the other.
template <int kPatches, bool kExact>
constexpr bool kByWarpgroup = kHasWarpgroups && kPatches * kPatchRows == kTallRows && !kExact;

// With warpgroups this only starts the products.
template <class T, int kPatches, bool kExact>
__device__ __forceinline__ void multiply_stage(const uint4* stage, const Staging& staging,
                                               const int* tap_offsets, int taps,
                                               Sums<kPatches>& sums) {
  constexpr int kRows = kPatches * kPatchRows;
  const uint4* weights = stage + staging.input_chunks;
#pragma unroll 1
  for (int step = 0; step < staging.steps; ++step)
#pragma unroll 2
    for (int tap = 0; tap < taps; ++tap, weights += kStepChunks * kRows) {
      const uint4* run = stage + step * kStepChunks * staging.run + tap_offsets[tap];
      const unsigned warp = threadIdx.x / kWarp;
      const Operands<kPatches> of_warp{weights, run + warp * kPatchPositions, staging.run};
      if constexpr (kByWarpgroup<kPatches, kExact>) {
        begin_products();
        start_product<T>(sums, describe_operand(weights, kRows),
                         describe_operand(run, staging.run));
      } else if constexpr (!kExact && kHasTensorCores<T>) {
        multiply_on_tensor_cores<T>(of_warp, sums);
      } else {
        multiply_on_cuda_cores<T>(of_warp, sums);
      }
    }
}

template <int kPatches, bool kExact>
constexpr int kResidentBlocks = kPatches == 1 ? 4 : 2 + kByWarpgroup<kPatches, kExact>;

template <class T, int kPatches, bool kExact>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kPatches, kExact>)
    convolve(const __grid_constant__ FlatConvolution shape, const __grid_constant__ Packing packing,
             Staging staging, const __grid_constant__ ConvolutionBuffers<T> buffers) {
  constexpr bool kUsesWarpgroup = kByWarpgroup<kPatches, kExact>;
  Tables& tables = *dynamic_shared<Tables>();
  uint4* stages = reinterpret_cast<uint4*>(&tables + 1);
  const Tile tile(packing, blockIdx.x);
  tables.fill(shape, packing, tile, buffers);

  StageCopier copier(packing, staging, tile);
  Sums<kPatches> sums;
  await_previous_kernel();
  run_pipeline<buffers_of(kPatches * kPatchRows), kUsesWarpgroup>(
      packing.outer_taps * copier.stages_per_tap(),
      [&](int, int buffer) {
        copier.copy_next(shape, packing, staging, stages + buffer * staging.chunks());
      },
      [&](int) {
        if constexpr (kUsesWarpgroup) {
          commit_products();
          finish_products(sums);
          publish_shared();
        }
      },
      [&](int buffer) {
        multiply_stage<T, kPatches, kExact>(stages + buffer * staging.chunks(), staging,
                                            tables.tap_offsets, packing.inner_taps, sums);
      });
  if constexpr (kUsesWarpgroup) {
    commit_products();
    finish_products(sums);
    __syncthreads();
  }

  const int warp = threadIdx.x / kWarp;
  Results<T>& results = reinterpret_cast<Results<T>*>(stages)[warp];
  const auto offsets_of = [&](int patch) {
    return kUsesWarpgroup ? PatchOffsets(tables, warp, patch) : PatchOffsets(tables, patch, warp);
  };
  bool has_nan = false;
#pragma unroll
  for (int patch = 0; patch < kPatches; ++patch) {
    const PatchOffsets offsets = offsets_of(patch);
    has_nan |=
        activate_patch<T>(sums + patch * kPatchTiles, offsets.biases, shape.epilogue, results);
    __syncwarp();
    write_patch<T>(shape, results, offsets, buffers.y);
    __syncwarp();
  }
  if (shape.has_zero_taps && __any_sync(kWholeWarp, has_nan))
    for (int patch = 0; patch < kPatches; ++patch)
      recompute_nans(shape, buffers, offsets_of(patch));
}

int tile_rows_of(double rows) { return rows <= 2 * kPatchRows ? kPatchRows : kTallRows; }

// In floating point, since an unsuitable shape could overflow any integer.
struct PackedSizes {
  double per_position, weights;

  PackedSizes(const Call& call, const Convolution& shape) {
    const auto whole = [](double value, int multiple) {
      return std::ceil(value / multiple) * multiple;
    };
    const FlatWeights sizes = flat_weights(shape);
    per_position =
        shape.groups * whole(sizes.depth * size_of(call.type()), kStepChunks * sizeof(uint4));
    weights = per_position * whole(sizes.rows, tile_rows_of(sizes.rows)) * sizes.taps;
  }
};

size_t workspace(const Call& call) {
  const auto& convolution = call.geometry<Convolution>();
  if (convolution.in_channels == 1 && convolution.out_channels == 1 && convolution.groups > 1)
    return 0;
  const PackedSizes bytes(call, convolution);
  if (bytes.weights >= kMaxTunedOffset) return 0;
  const double input_bytes = bytes.per_position * (flat_length_bound(convolution) + 2 * kPositions);
  return bytes.weights + std::min(input_bytes, call.workspace_limit());
}

// How many positions one pass can compute, in whole blocks.
int64_t positions_per_pass(const Call& call, const FlatConvolution& shape) {
  const PackedSizes bytes(call, shape);
  const double room = (workspace(call) - bytes.weights) / bytes.per_position;
  return (std::max<int64_t>(room - round_up(shape.reach, kTileLines), 0)) / kPositions * kPositions;
}

// The largest stage that fits: most inner taps first, then enough steps to be worth a barrier. A
// block that is `alone` on its multiprocessor leaves it idle at each barrier, and may use all its
// shared memory.
Staging choose_staging(const FlatConvolution& shape, Packing& packing, bool alone) {
  const size_t all =
      (device_limits().shared_bytes - sizeof(Tables)) / buffers_of(packing.tile_rows);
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
  const auto shape = FlatConvolution::of(call);
  return shape && workspace(call) > 0 &&
         kMostPasses * positions_per_pass(call, *shape) >= shape->length;
}

void run(const Call& call) {
  const FlatConvolution shape = *FlatConvolution::of(call);
  with_feature_type(call, [&]<class T>(T) {
    const int64_t passes = ceil_div(shape.length, positions_per_pass(call, shape));
    Packing packing{};
    packing.steps = ceil_div(shape.depth, kProductDepth<T>);
    packing.tile_rows = tile_rows_of(shape.rows);
    packing.row_tiles = ceil_div(shape.rows, packing.tile_rows);
    packing.computed = round_up(ceil_div(shape.length, passes), kPositions);
    packing.positions = packing.computed + round_up(shape.reach, kTileLines);
    packing.tf32 = call.attributes.integer("allow_tf32");
    packing.input = static_cast<uint4*>(call.launch.workspace);
    packing.weights = packing.input + packing.positions * packing.depth_chunks() * shape.groups;
    const int64_t blocks = packing.computed / kPositions * packing.row_tiles * shape.groups;
    const Staging staging =
        choose_staging(shape, packing, blocks <= device_limits().multiprocessors);
    const size_t stage_bytes = buffers_of(packing.tile_rows) * staging.chunks() * sizeof(uint4);
    const Grid grid{
        .blocks = blocks,
        .threads = kThreads,
        .shared_bytes = sizeof(Tables) + std::max(stage_bytes, kWarps * sizeof(Results<T>)),
        .starts_early = true};
    with_constant<1, kTallRows / kPatchRows>(
        packing.tile_rows / kPatchRows, [&]<int kPatches>(Constant<kPatches>) {
          constexpr bool kIsFloat = std::is_same_v<T, float>;
          for (; packing.first_position < shape.length;
               packing.first_position += packing.computed) {
            launch_packing<T>(call, shape, packing);
            launch(packing.tf32 ? convolve<T, kPatches, false> : convolve<T, kPatches, kIsFloat>,
                   call, grid, shape, packing, staging, ConvolutionBuffers<T>(call));
          }
        });
  });
  clear_padding(call);
}

}  // namespace
}  // namespace flat

const Kernel kFlatCuda{"flat", flat::run, flat::applies, flat::workspace};
const Kernel kFlatChannelsCuda{"flat_channels", flat::run, flat::applies, flat::workspace,
                               Layout::ChannelsLast};

}  // namespace trt_plugins
