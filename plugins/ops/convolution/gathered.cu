// A gathered convolution on tensor cores. A block takes tile after tile of 128 positions. Four of
// its warps copy steps into a ring of stages, running ahead from one tile into the next. The other
// eight multiply them and store the results.
//
// This kernel needs tensor cores and enough channels to fill a tile. beats_flat() says when it is
// preferred to flat_convolution.cu. gathered_plan.cuh has the formula.
#include "ops/convolution/flat_convolution.h"
#include "ops/convolution/gathered_tile.cuh"

namespace trt_plugins {
namespace gathered {
namespace {

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, 1)
    convolve(const __grid_constant__ Problem<T> problem) {
  if constexpr (kHasAmpere) {
    // The widest tile's sums need more than an even share of the registers.
    constexpr bool kMovesRegisters = kHasWarpgroups && kColumns == 256;
    Ring<kColumns> ring(problem.stages);
    if (threadIdx.x < kMostStages) {
      ring.barriers->filled[threadIdx.x].initialize(kCopiers);
      ring.barriers->emptied[threadIdx.x].initialize(kEachLaneReleases<T> ? kMultipliers
                                                                          : kMultipliers / kWarp);
      if constexpr (kHasBulkCopies) publish_shared();
    }
    __syncthreads();
    await_previous_kernel();
    // The shuffle tells the compiler that a warp stays together.
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0);
    if (warp >= kMultipliers / kWarp) {
      if constexpr (kMovesRegisters) lower_registers_to<88>();
#pragma unroll 1
      for (int number = blockIdx.x; number < problem.tiling.tiles; number += gridDim.x)
        copy_tile(problem, Tile<kColumns>(problem.plan, problem.tiling, number), ring,
                  warp - kMultipliers / kWarp);
      commit_copies();
      await_copies<0>();
    } else {
      if constexpr (kMovesRegisters) raise_registers_to<208>();
#pragma unroll 1
      for (int number = blockIdx.x; number < problem.tiling.tiles; number += gridDim.x) {
        const Tile<kColumns> tile(problem.plan, problem.tiling, number);
        Sums<kColumns> sums;
        multiply_tile<T>(tile.steps, ring, sums, warp);
        if (problem.tiling.splits == 1)
          store_tile(problem, tile, sums);
        else
          store_partial_sums(problem, tile, sums);
      }
    }
  }
}

// Ends a convolution whose depth was split. Its tiles are narrow, so that they are many.
template <class T>
__global__ void __launch_bounds__(kMultipliers)
    add_splits(const __grid_constant__ Problem<T> problem, const __grid_constant__ Tiling narrow) {
  if constexpr (kHasAmpere) {
    const Tile<kColumnMultiple> tile(problem.plan, narrow, blockIdx.x);
    Sums<kColumnMultiple> sums;
    add_partial_sums(problem, tile, sums);
    store_tile(problem, tile, sums);
  }
}

size_t stage_bytes(int columns) { return (kRows + columns) * kStepChunks * sizeof(uint4); }

int stages_of(int columns) {
  return std::min<int>((device_limits().shared_bytes - kBytesBeforeStages) / stage_bytes(columns),
                       kMostStages);
}

int64_t count_tiles(const Plan& plan, int columns) {
  return int64_t{plan.groups} * plan.products * ceil_div(plan.positions, kRows) *
         ceil_div(plan.columns, columns);
}

double bytes_per_split(const Plan& plan) {
  return 1.0 * count_tiles(plan, kColumnMultiple) * kColumnMultiple * kRows * sizeof(float);
}

struct Choice {
  int columns, splits;
};

// Roughly, in Hopper's cycles. Wide tiles copy less for each product. Narrow ones and splits spread
// over more multiprocessors.
double estimate_time(const Plan& plan, const Choice& choice) {
  const double per_step = 400 + 3 * choice.columns, per_tile = 500 + 8 * choice.columns;
  constexpr double kToAddSplits = 3000, kBytesPerCycle = 1200;
  int longest = 0;
  for (int product = 0; product < plan.products; ++product)
    longest = std::max(longest, plan.steps(product));
  const int64_t rounds =
      ceil_div(count_tiles(plan, choice.columns) * choice.splits, device_limits().multiprocessors);
  const double steps =
      (longest + (rounds - 1.0) * plan.all_steps() / plan.products) / choice.splits;
  const double time = steps * per_step + rounds * per_tile;
  if (choice.splits == 1) return time;
  return time + kToAddSplits + choice.splits * bytes_per_split(plan) / kBytesPerCycle;
}

// `room` is the bytes that partial sums may take.
Choice choose_tiles(const Plan& plan, double room) {
  constexpr int kMostSplits = 16;
  int most_splits = clamp(room / bytes_per_split(plan), 1, kMostSplits);
  for (int product = 0; product < plan.products; ++product)
    most_splits = std::min(most_splits, plan.steps(product));
  Choice best{64, 1};
  double least = INFINITY;
  for (int columns : {256, 128, 64})
    for (int splits = 1; splits <= most_splits && stages_of(columns) >= kLeastStages; ++splits)
      if (const double time = estimate_time(plan, {columns, splits}); time < least)
        std::tie(least, best) = std::pair(time, Choice{columns, splits});
  return best;
}

// With few channels, most of a tile is padding. The flat kernel then does better, all the more
// with many taps, for which it reads x only once.
bool has_enough_channels(const Call& call) {
  constexpr int kLeastInputs = 4, kLeastColumns = 8, kManyTaps = 64, kLeastColumnsForManyTaps = 24;
  const auto& shape = call.geometry<Convolution>();
  const Sizes sizes(shape, size_of(call.type()));
  const bool has_many_taps = shape.window.taps / sizes.phases > kManyTaps;
  return shape.in_channels >= kLeastInputs &&
         shape.out_channels * sizes.phases / sizes.products >=
             (has_many_taps ? kLeastColumnsForManyTaps : kLeastColumns);
}

// The flat kernel stores through shared memory, which suits any layout. This one stores from
// registers, which is fast only for several whole vectors of channels, so otherwise it needs
// another advantage. Writing row-major results by way of a channels-last copy is no faster.
bool beats_flat(const Call& call) {
  constexpr int kDeep = 128, kMostFeaturesPerWeight = 10;
  const auto& shape = call.geometry<Convolution>();
  if (call.layout() == Layout::ChannelsLast) {
    const Sizes sizes(shape, size_of(call.type()));
    const double depth = shape.window.taps / sizes.phases * shape.in_channels;
    const double columns = shape.out_channels * sizes.phases / sizes.products;
    const bool stores_fast =
        sizes.padded_outputs == shape.out_channels && columns >= kColumnMultiple;
    return stores_fast || depth >= kDeep;
  }
  const int64_t features = call.inputs[0].count() + call.outputs[0].count();
  const bool has_small_map = features <= kMostFeaturesPerWeight * call.inputs[1].count();
  const auto has_uneven_phases = [](const Axis& axis) { return axis.kernel % axis.stride != 0; };
  const bool skips_zero_taps = std::ranges::any_of(shape.window.axes, has_uneven_phases);
  return has_small_map || (skips_zero_taps && shape.in_channels > kDeep);
}

double packed_bytes(const Call& call) {
  return Sizes(call.geometry<Convolution>(), size_of(call.type())).packed_bytes();
}

// It holds the packed weights, any copy of x, and partial sums. Splits pay where the weights are
// large beside the maps, so the room for them follows the weights.
size_t workspace(const Call& call) {
  constexpr double kMostPartialBytes = 32 << 20;
  const double packed = packed_bytes(call);
  if (!has_enough_channels(call) || packed >= kMaxTunedOffset) return 0;
  const double copy = ChunkedInput(call, Remainder::IsMasked).copied_bytes;
  return packed + std::min(copy + std::min(2 * packed, kMostPartialBytes), call.workspace_limit());
}

bool applies(const Call& call) {
  const ChunkedInput x(call, Remainder::IsMasked);
  if (!has_tensor_cores(call) || !has_enough_channels(call) || !x.is_possible() ||
      stages_of(64) < kLeastStages || (!beats_flat(call) && kFlatCuda.applies(call)))
    return false;
  const auto planned = PlanAndTaps::of(call, x);
  return planned && count_tiles(planned->plan, kColumnMultiple) < kMaxTunedOffset;
}

void run(const Call& call) {
  const ChunkedInput input(call, Remainder::IsMasked);
  const PlanAndTaps planned = *PlanAndTaps::of(call, input);
  const Plan& plan = planned.plan;
  const int64_t copy_start = packed_bytes(call), sums_start = copy_start + input.copied_bytes;
  char* memory = static_cast<char*>(call.launch.workspace);
  const Choice choice = choose_tiles(plan, workspace(call) - sums_start);
  const Tiling tiling(plan, choice.columns, choice.splits);
  const int stages = stages_of(choice.columns);
  const Grid grid{.blocks = std::min(tiling.tiles, device_limits().multiprocessors),
                  .threads = kThreads,
                  .shared_bytes = kBytesBeforeStages + stages * stage_bytes(choice.columns),
                  .starts_early = true,
                  .fills_multiprocessors = true};
  with_feature_type(call, [&]<class T>(T) {
    const Packing<T> packing(call, planned);
    launch(pack_operands<T>, call,
           {packing.weight_blocks + ceil_div(packing.vectors, kPackThreads), kPackThreads},
           packing);
    const void* x = input.prepare(memory + copy_start);
    const Problem<T> problem{.plan = plan,
                             .packed = packing.packed,
                             .epilogue = call.geometry<Convolution>().epilogue,
                             .tiling = tiling,
                             .stages = stages,
                             .x = static_cast<const T*>(x),
                             .y = call.outputs[0].as<T>(),
                             .partial_sums = reinterpret_cast<float4*>(memory + sums_start)};
    with_constant<64, 128, 256>(choice.columns, [&]<int kColumns>(Constant<kColumns>) {
      launch(convolve<T, kColumns>, call, grid, problem);
    });
    if (choice.splits == 1) return;
    const Tiling narrow(plan, kColumnMultiple, 1);
    launch(add_splits<T>, call, {.blocks = narrow.tiles, .threads = kMultipliers}, problem, narrow);
  });
  clear_padding(call);
}

}  // namespace
}  // namespace gathered

const Kernel kGatheredCuda{"gathered_mma", gathered::run, gathered::applies, gathered::workspace,
                           Layout::ChannelsLast};
const Kernel kGatheredRowsCuda{"gathered_rows_mma", gathered::run, gathered::applies,
                               gathered::workspace};

}  // namespace trt_plugins
