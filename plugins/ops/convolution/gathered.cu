// A gathered convolution on tensor cores. A block takes tile after tile of 128 positions. Four of
// its warps copy steps into a ring of stages, running ahead from one tile into the next. The other
// eight multiply them and store the results.
#include "ops/common/barrier.cuh"
#include "ops/convolution/activated.cuh"
#include "ops/convolution/gathered_packing.cuh"
#include "ops/convolution/gathered_product.cuh"

namespace trt_plugins {
namespace gathered {
namespace {

constexpr int kCopiers = kRows, kThreads = kMultipliers + kCopiers;
constexpr int kLeastStages = 3, kMostStages = 8;

template <class T>
struct Problem {
  Plan plan;
  Packed packed;
  Epilogue epilogue;
  Divisor column_tiles, products, row_tiles;
  int tiles, stages;
  const T* x;
  T* y;
};

template <int kColumns>
struct Tile {
  int group, product, first_column, first_position;

  template <class T>
  __device__ Tile(const Problem<T>& problem, int number) {
    first_column = take(number, problem.column_tiles) * kColumns;
    // Products differ in length, so they are rotated for each block to get some of each.
    int rotated = take(number, problem.products);
    rotated += number;
    product = take(rotated, problem.products);
    first_position = take(number, problem.row_tiles) * kRows;
    group = number;
  }
};

// Each lane works out one of its warp's rows, and gets those that it needs from the others.
[[maybe_unused]] __device__ __forceinline__ Masked of_lane(const Masked& own, int lane) {
  return {__shfl_sync(kWholeWarp, own.offset, lane), __shfl_sync(kWholeWarp, own.bits, lane)};
}

struct Barriers {
  Barrier filled[kMostStages], emptied[kMostStages];
};

constexpr size_t kBytesBeforeStages = round_up(sizeof(Barriers), kSwizzleBytes);

// A thread's place in the ring of stages.
template <int kColumns>
struct Ring {
  Barriers* barriers;
  Stage<kColumns>* stages;
  int count, at = 0, round = 0;

  __device__ explicit Ring(int stage_count) : count(stage_count) {
    extern __shared__ __align__(kSwizzleBytes) char aligned_memory[];
    barriers = reinterpret_cast<Barriers*>(aligned_memory);
    stages = reinterpret_cast<Stage<kColumns>*>(aligned_memory + kBytesBeforeStages);
  }

  __device__ Stage<kColumns>& stage() const { return stages[at]; }
  __device__ Barrier& filled() const { return barriers->filled[at]; }
  __device__ Barrier& emptied() const { return barriers->emptied[at]; }
  __device__ void advance() {
    if (++at < count) return;
    at = 0;
    ++round;
  }
};

// Columns from `count` on keep what they held, since their sums are dropped.
template <int kColumns>
__device__ __forceinline__ void copy_weights(const Ring<kColumns>& ring, const Line* weights,
                                             int count, bool has_turn) {
  if constexpr (kHasBulkCopies) {
    if (has_turn && lane_number() == 0)
      ring.filled().load_bulk(ring.stage().weights[0], weights[0], count * sizeof(Line));
  } else {
    constexpr int kAtOnce = kCopiers / kStepChunks;
    const int copier = threadIdx.x % kCopiers;
#pragma unroll
    for (int column = 0; column < kColumns; column += kAtOnce)
      if (column < count)
        copy_async<16>(ring.stage().weights[column] + copier, weights[column] + copier);
  }
}

// A thread copies the same chunk of a few rows.
template <class T, int kColumns>
__device__ __forceinline__ void copy_tile(const Problem<T>& problem, const Tile<kColumns>& tile,
                                          Ring<kColumns>& ring, int warp) {
  constexpr int kRowsAtOnce = kWarp / kStepChunks, kOwnRows = kWarp / kRowsAtOnce;
  constexpr int kStepsAtOnce = kWarp / kStepChunks;
  const Plan& plan = problem.plan;
  const int copier = threadIdx.x % kCopiers, chunk = copier % kStepChunks, first_row = warp * kWarp;
  const int first_chunk = plan.first_step[tile.product] * kStepChunks;
  const int steps = plan.steps(tile.product);
  // A warp reads the table for a few steps at once, and that far ahead.
  const auto read_depths = [&](int step) {
    return problem.packed
        .depths[first_chunk + min(step * kStepChunks + lane_number(), steps * kStepChunks - 1)];
  };
  Channels depths, next_depths = read_depths(0);
  const Line* weights =
      problem.packed.weights +
      ((tile.group * plan.all_steps() + plan.first_step[tile.product]) * plan.columns +
       tile.first_column);

  Masked own = plan.input_of(tile.first_position + copier), rows[kOwnRows];
  own.offset += tile.group * plan.group_stride;
  const auto row_in_warp = [](int at) { return at * kRowsAtOnce + lane_number() / kStepChunks; };
#pragma unroll
  for (int at = 0; at < kOwnRows; ++at) rows[at] = of_lane(own, row_in_warp(at));

#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    if (step % kStepsAtOnce == 0) {
      depths = next_depths;
      next_depths = read_depths(step + kStepsAtOnce);
    }
    const int holder = step % kStepsAtOnce * kStepChunks + chunk;
    const Masked depth = of_lane(depths.place, holder);
    ring.emptied().wait(ring.round - 1);
    copy_weights(ring, weights, min(plan.columns - tile.first_column, kColumns),
                 step % (kCopiers / kWarp) == warp);
    weights += plan.columns;
    const auto copy_rows = [&](auto copy) {
#pragma unroll
      for (int at = 0; at < kOwnRows; ++at) {
        // Rows that lie eight apart are shuffled alike.
        uint4* to =
            &chunk_of(ring.stage().rows + first_row + at / 2 * 8, row_in_warp(at % 2), chunk);
        copy(to, problem.x + (rows[at].offset + depth.offset), rows[at].missing(depth));
      }
    };
    // Copies of whole chunks take half the instructions.
    if (plan.in_channels % kPerVector<T> == 0) {
      copy_rows(
          [](uint4* to, const T* from, unsigned missing) { copy_chunk_async(to, from, missing); });
    } else {
      const int bytes = __shfl_sync(kWholeWarp, depths.count, holder) * sizeof(T);
      copy_rows([&](uint4* to, const T* from, unsigned missing) {
        copy_start_async(to, from, missing ? 0 : bytes);
      });
    }
    ring.filled().arrive_after_copies();
  }
}

template <class T, int kColumns>
__device__ __forceinline__ void multiply_tile(int steps, Ring<kColumns>& ring, Sums<kColumns>& sums,
                                              int warp) {
  // A stage is free once its products are done, which for a warpgroup is a step later.
  Barrier* in_use = nullptr;
  const auto release = [&] {
    __syncwarp();
    if (in_use && lane_number() == 0) in_use->arrive();
  };
#pragma unroll 1
  for (; steps > 0; --steps, ring.advance()) {
    ring.filled().wait(ring.round);
    multiply<T>(ring.stage(), sums, warp / 4);
    if constexpr (kHasWarpgroups) {
      await_products<1>();
      release();
    }
    in_use = &ring.emptied();
    if constexpr (!kHasWarpgroups) release();
  }
  if constexpr (kHasWarpgroups) {
    finish_products(sums);
    release();
  }
}

template <class T>
__device__ __forceinline__ void store_vector(T* to, uint4 vector, int count) {
  if (count >= kPerVector<T> && is_aligned<kPerVector<T>>(to))
    return __stcs(reinterpret_cast<uint4*>(to), vector);
  const auto elements = bits_as<std::array<T, kPerVector<T>>>(vector);
#pragma unroll
  for (int c = 0; c < kPerVector<T>; ++c)
    if (c < count) to[c] = elements[c];
}

template <class T, int kColumns>
__device__ __forceinline__ void store_tile(const Problem<T>& problem, const Tile<kColumns>& tile,
                                           const Sums<kColumns>& sums) {
  constexpr int kCount = kPerVector<T>, kVectorsAtOnce = kLanesPerLine;
  const Plan& plan = problem.plan;
  const Masked own =
      plan.output_of(tile.first_position + first_row_of_warp() + threadIdx.x % kWarpRows);
  const Masked rows[] = {of_lane(own, own_line()), of_lane(own, kTileLines + own_line())};
  const int first_vector =
      ((tile.group * plan.products + tile.product) * plan.columns + tile.first_column) / kCount +
      place_in_line();
  struct Vector {
    Channels channels;
    float biases[kCount];
  };
  const auto describe = [&](int at) {
    const bool exists = tile.first_column + at * kVectorsAtOnce * kCount < plan.columns;
    const int number = first_vector + (exists ? at * kVectorsAtOnce : 0);
    Vector vector{problem.packed.columns[number]};
    if (!exists) vector.channels.place.bits = kNever;
#pragma unroll
    for (int c = 0; c < kCount; c += 4)
      load_aligned<4>(problem.packed.biases + number * kCount + c, vector.biases + c);
    return vector;
  };
  constexpr int kVectors = kColumns / kCount / kVectorsAtOnce;
  Vector next = describe(0);
#pragma unroll
  for (int at = 0; at < kVectors; ++at) {
    const Vector vector = next;
    if (at + 1 < kVectors) next = describe(at + 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float values[kCount];
#pragma unroll
      for (int c = 0; c < kCount; ++c)
        values[c] = sums[at * kTilesPerVector<T> + c / 2].at(half, c % 2) + vector.biases[c];
      const uint4 results = pack_activated<T>(values, problem.epilogue);
      if (rows[half].allows(vector.channels.place))
        store_vector(problem.y + (rows[half].offset + vector.channels.place.offset), results,
                     vector.channels.count);
    }
  }
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, 1)
    convolve(const __grid_constant__ Problem<T> problem) {
  if constexpr (kHasAmpere) {
    // The widest tile's sums need more than an even share of the registers.
    constexpr bool kMovesRegisters = kHasWarpgroups && kColumns == 256;
    Ring<kColumns> ring(problem.stages);
    if (threadIdx.x < kMostStages) {
      ring.barriers->filled[threadIdx.x].initialize(kCopiers);
      ring.barriers->emptied[threadIdx.x].initialize(kMultipliers / kWarp);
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

double needed_bytes(const Call& call) {
  return packed_bytes(call) + copied_chunks(call) * sizeof(uint4);
}

std::optional<PlanAndTaps> plan_of(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  if (copied_chunks(call) == 0)
    return PlanAndTaps::of(call, call.inputs[0].pitch(), shape.in_channels);
  const int group_stride = round_up(shape.in_channels, 16 / size_of(call.type()));
  return PlanAndTaps::of(call, int64_t{shape.groups} * group_stride, group_stride);
}

size_t workspace(const Call& call) {
  return has_enough_channels(call) ? std::min(needed_bytes(call), call.workspace_limit()) : 0;
}

bool applies(const Call& call) {
  if (!has_tensor_cores(call) || !has_enough_channels(call) || !call.inputs[0].aligned(16) ||
      needed_bytes(call) > call.workspace_limit() || copied_chunks(call) > INT32_MAX ||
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
