// What happens to one tile of a gathered convolution: it is copied, multiplied and stored.
#pragma once

#include "ops/convolution/activated.cuh"
#include "ops/convolution/gathered_packing.cuh"
#include "ops/convolution/gathered_product.cuh"

namespace trt_plugins::gathered {

constexpr int kCopiers = kRows, kThreads = kMultipliers + kCopiers;
constexpr int kLeastStages = 3, kMostStages = 8;

struct Tiling {
  Divisor column_tiles, products, row_tiles, groups;
  // The depth is split if the tiles alone are too few for the GPU.
  int splits, tiles;

  Tiling(const Plan& plan, int columns, int split_count)
      : column_tiles(ceil_div(plan.columns, columns)),
        products(plan.products),
        row_tiles(ceil_div(plan.positions, kRows)),
        groups(plan.groups),
        splits(split_count),
        tiles(column_tiles.value * products.value * row_tiles.value * groups.value * splits) {}
};

template <class T>
struct Problem {
  Plan plan;
  Packed packed;
  Epilogue epilogue;
  Tiling tiling;
  int stages;
  const T* x;
  T* y;
  // Each split's sums: [split][group][product][row tile][8 columns][multiplying thread].
  float4* partial_sums;
};

template <int kColumns>
struct Tile {
  int group, product, first_column, first_position, split;
  // Among the steps of all products.
  int first_step, steps;

  __device__ Tile(const Plan& plan, const Tiling& tiling, int number) {
    first_column = take(number, tiling.column_tiles) * kColumns;
    // Products differ in length, so they are rotated for each block to get some of each.
    int rotated = take(number, tiling.products);
    rotated += number;
    product = take(rotated, tiling.products);
    first_position = take(number, tiling.row_tiles) * kRows;
    group = take(number, tiling.groups);
    split = number;
    first_step = plan.first_step[product];
    steps = plan.steps(product);
    if (tiling.splits == 1) return;
    const int begin = steps * split / tiling.splits, end = steps * (split + 1) / tiling.splits;
    first_step += begin;
    steps = end - begin;
  }
};

// Each lane works out one of its warp's rows, and gets those that it needs from the others.
__device__ __forceinline__ Masked of_lane(const Masked& own, int lane) {
  return {__shfl_sync(kWholeWarp, own.offset, lane), __shfl_sync(kWholeWarp, own.bits, lane)};
}

// Whether a warp's lanes access a stage themselves, and so must each give it back.
template <class T>
constexpr bool kEachLaneReleases = !kHasWarpgroups || std::is_same_v<T, float>;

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
                                             int count, bool is_issuing_warp) {
  if constexpr (kHasBulkCopies) {
    if (is_issuing_warp && lane_number() == 0)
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
  const int first_chunk = tile.first_step * kStepChunks, steps = tile.steps;
  // A warp reads the table for a few steps at once, and that far ahead.
  const auto read_depths = [&](int step) {
    const int entry = min(step * kStepChunks + lane_number(), steps * kStepChunks - 1);
    return problem.packed.depths[first_chunk + entry];
  };
  Channels depths, next_depths = read_depths(0);
  const Line* weights =
      problem.packed.weights +
      ((tile.group * plan.all_steps() + tile.first_step) * plan.columns + tile.first_column);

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
    const int source_lane = step % kStepsAtOnce * kStepChunks + chunk;
    const Masked depth = of_lane(depths.place, source_lane);
    ring.emptied().wait(ring.round - 1);
    copy_weights(ring, weights, min(plan.columns - tile.first_column, kColumns),
                 step % (kCopiers / kWarp) == warp);
    weights += plan.columns;
    const auto copy_rows = [&](auto copy) {
#pragma unroll
      for (int at = 0; at < kOwnRows; ++at) {
        // Rows that lie eight apart have their chunks in the same order.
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
      const int bytes = __shfl_sync(kWholeWarp, depths.count, source_lane) * sizeof(T);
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
    if (in_use && (kEachLaneReleases<T> || lane_number() == 0)) in_use->arrive();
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
__device__ __forceinline__ void store_vector(T* to, unsigned stride, uint4 vector, int count) {
  const bool is_whole = stride == 1 && count >= kPerVector<T>;
  if (is_whole && is_aligned<kPerVector<T>>(to))
    return __stcs(reinterpret_cast<uint4*>(to), vector);
  const auto elements = bits_as<std::array<T, kPerVector<T>>>(vector);
  if constexpr (sizeof(T) == 2) {
    if (is_whole) {
      // Three aligned pairs, and the two elements that they leave.
      const int skip = !is_aligned<2>(to);
      unsigned* pairs = reinterpret_cast<unsigned*>(to + skip);
      pairs[0] = __funnelshift_r(vector.x, vector.y, 16 * skip);
      pairs[1] = __funnelshift_r(vector.y, vector.z, 16 * skip);
      pairs[2] = __funnelshift_r(vector.z, vector.w, 16 * skip);
      to[skip ? 0 : 6] = skip ? elements[0] : elements[6];
      to[7] = elements[7];
      return;
    }
  }
#pragma unroll
  for (int c = 0; c < kPerVector<T>; ++c, to += stride)
    if (c < count) *to = elements[c];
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
        store_vector(problem.y + (rows[half].offset + vector.channels.place.offset),
                     plan.output_channel_stride, results, vector.channels.count);
    }
  }
}

// Where this thread's first sums of a tile lie. The next ones are kMultipliers further on.
template <class T, int kColumns>
__device__ __forceinline__ float4* partial_sums_of(const Problem<T>& problem,
                                                   const Tile<kColumns>& tile, int split) {
  const Plan& plan = problem.plan;
  const int product = (split * plan.groups + tile.group) * plan.products + tile.product;
  const int row_tile = product * problem.tiling.row_tiles.value + tile.first_position / kRows;
  const int sum_tile = (row_tile * plan.columns + tile.first_column) / kTileLines;
  return problem.partial_sums + sum_tile * kMultipliers + threadIdx.x;
}

template <class T, int kColumns>
__device__ __forceinline__ void store_partial_sums(const Problem<T>& problem,
                                                   const Tile<kColumns>& tile,
                                                   const Sums<kColumns>& sums) {
  float4* to = partial_sums_of(problem, tile, tile.split);
#pragma unroll
  for (int at = 0; at < kColumns / kTileLines; ++at)
    if (tile.first_column + at * kTileLines < problem.plan.columns)
      to[at * kMultipliers] = bits_as<float4>(sums[at]);
}

// Adds the splits in order, so that results are the same in every run.
template <class T, int kColumns>
__device__ __forceinline__ void add_partial_sums(const Problem<T>& problem,
                                                 const Tile<kColumns>& tile, Sums<kColumns>& sums) {
#pragma unroll 4
  for (int split = 0; split < problem.tiling.splits; ++split) {
    const float4* from = partial_sums_of(problem, tile, split);
#pragma unroll
    for (int at = 0; at < kColumns / kTileLines; ++at) {
      const auto partial = bits_as<SumTile>(__ldcg(from + at * kMultipliers));
#pragma unroll
      for (int cell = 0; cell < 4; ++cell) sums[at].cells[cell] += partial.cells[cell];
    }
  }
}

}  // namespace trt_plugins::gathered
