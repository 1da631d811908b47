// A gathered convolution on tensor cores. A block takes tile after tile of 128 positions. Four of
// its warps copy steps into a ring of stages, running ahead from one tile into the next. The other
// eight multiply them and store the results.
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
      for (int number = blockIdx.x; number < problem.tiles; number += gridDim.x)
        copy_tile(problem, Tile<kColumns>(problem, number), ring, warp - kMultipliers / kWarp);
      commit_copies();
      await_copies<0>();
    } else {
      if constexpr (kMovesRegisters) raise_registers_to<208>();
#pragma unroll 1
      for (int number = blockIdx.x; number < problem.tiles; number += gridDim.x) {
        const Tile<kColumns> tile(problem, number);
        Sums<kColumns> sums;
        multiply_tile<T>(problem.plan.steps(tile.product), ring, sums, warp);
        store_tile(problem, tile, sums);
      }
    }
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

// Wide tiles copy less for each product, and narrow ones spread over more multiprocessors.
int choose_columns(const Plan& plan) {
  constexpr int kFixedCostInColumns = 64;
  const auto cost = [&](int columns) {
    return ceil_div(count_tiles(plan, columns), device_limits().multiprocessors) *
           (columns + kFixedCostInColumns);
  };
  int best = 64;
  for (int columns : {128, 256})
    if (stages_of(columns) >= kLeastStages && cost(columns) <= cost(best)) best = columns;
  return best;
}

// With few channels, most of a tile is padding. The row-major kernel then does better, all the more
// with many taps, for which it reads x only once.
bool has_enough_channels(const Call& call) {
  constexpr int kLeastInputs = 4, kLeastColumns = 8, kManyTaps = 128, kLeastColumnsForManyTaps = 24;
  const auto& shape = call.geometry<Convolution>();
  const Sizes sizes(shape, size_of(call.type()));
  const bool has_many_taps = shape.window.taps / sizes.phases > kManyTaps;
  return shape.in_channels >= kLeastInputs &&
         shape.out_channels * sizes.phases / sizes.products >=
             (has_many_taps ? kLeastColumnsForManyTaps : kLeastColumns);
}

// The chunks of the copy of x, which is made only if x's own are not aligned.
double copied_chunks(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const int per_vector = 16 / size_of(call.type());
  const int64_t group_stride = shape.groups > 1 ? shape.in_channels : call.inputs[0].pitch();
  if (group_stride % per_vector == 0 && call.inputs[0].pitch() % per_vector == 0) return 0;
  return 1.0 * shape.batch * shape.window.inputs * shape.groups *
         ceil_div(int64_t{shape.in_channels}, per_vector);
}

double packed_bytes(const Call& call) {
  return Sizes(call.geometry<Convolution>(), size_of(call.type())).packed_bytes();
}

double copied_bytes(const Call& call) { return copied_chunks(call) * sizeof(uint4); }

std::optional<PlanAndTaps> plan_of(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  if (copied_chunks(call) == 0)
    return PlanAndTaps::of(call, call.inputs[0].pitch(), shape.in_channels);
  const int group_stride = round_up(shape.in_channels, 16 / size_of(call.type()));
  return PlanAndTaps::of(call, int64_t{shape.groups} * group_stride, group_stride);
}

size_t workspace(const Call& call) {
  if (!has_enough_channels(call) || packed_bytes(call) >= kMaxTunedOffset) return 0;
  return packed_bytes(call) + std::min(copied_bytes(call), call.workspace_limit());
}

bool applies(const Call& call) {
  if (!has_tensor_cores(call) || !has_enough_channels(call) || !call.inputs[0].aligned(16) ||
      copied_bytes(call) > call.workspace_limit() || copied_chunks(call) > INT32_MAX ||
      stages_of(64) < kLeastStages)
    return false;
  const auto planned = plan_of(call);
  return planned && count_tiles(planned->plan, 64) < kMaxTunedOffset;
}

template <class T>
const T* aligned_input(const Call& call, const Plan& plan) {
  const Tensor& x = call.inputs[0];
  const int64_t count = copied_chunks(call);
  if (count == 0) return x.as<T>();
  uint4* copy =
      static_cast<uint4*>(call.launch.workspace) + int64_t(packed_bytes(call)) / sizeof(uint4);
  launch_elements(call, AlignChunks<T>{x.as<T>(), copy, plan.in_channels, int(x.pitch()),
                                       plan.chunks, plan.groups, count});
  return reinterpret_cast<const T*>(copy);
}

void run(const Call& call) {
  const PlanAndTaps planned = *plan_of(call);
  const Plan& plan = planned.plan;
  const int columns = choose_columns(plan), tiles = count_tiles(plan, columns);
  const Grid grid{.blocks = std::min(tiles, device_limits().multiprocessors),
                  .threads = kThreads,
                  .shared_bytes = kBytesBeforeStages + stages_of(columns) * stage_bytes(columns),
                  .starts_early = true,
                  .fills_multiprocessors = true};
  with_feature_type(call, [&]<class T>(T) {
    const T* x = aligned_input<T>(call, plan);
    const Packing<T> packing(call, planned);
    launch(pack_operands<T>, call,
           {packing.weight_blocks + ceil_div(packing.vectors, kPackThreads), kPackThreads},
           packing);
    const Problem<T> problem{plan,
                             packing.packed,
                             call.geometry<Convolution>().epilogue,
                             ceil_div(plan.columns, columns),
                             plan.products,
                             ceil_div(plan.positions, kRows),
                             tiles,
                             stages_of(columns),
                             x,
                             call.outputs[0].as<T>()};
    with_constant<64, 128, 256>(columns, [&]<int kColumns>(Constant<kColumns>) {
      launch(convolve<T, kColumns>, call, grid, problem);
    });
  });
  clear_padding(call);
}

}  // namespace
}  // namespace gathered

const Kernel kGatheredCuda{"gathered_mma", gathered::run, gathered::applies, gathered::workspace,
                           Layout::ChannelsLast};

}  // namespace trt_plugins
