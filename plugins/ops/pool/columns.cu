// Pooling with large windows, in two steps. A block takes some rows of the output. For each, it
// reduces the windows' part of every input column into shared memory, and then merges the columns
// of each window. Overlapping windows share the first step, and a huge one gets many threads.
//
// This kernel serves either layout and any rank. is_worth_two_steps() says when it is chosen.
#include "ops/pool/plane_group.cuh"

namespace trt_plugins::pool {
namespace {

constexpr int kThreads = 256;
// Of a channels-last tile: a whole sector of half-precision values.
constexpr int kTileChannels = 16;
// Every card grants this much.
constexpr int kMostSharedBytes = 48 << 10;

struct Plan : PlaneGroups {
  // The output's rows, in all groups of all samples.
  int rows, tile_rows;
  // A tile's input columns and outputs per row, and how many tiles lie side by side.
  Divisor columns = 1, outputs = 1, across = 1;
  // A tile's columns in all its rows and lanes.
  int64_t items;

  Plan(const Call& call, int planes) : PlaneGroups(call, planes, kTileChannels / planes) {
    const Axis& x = axes[kMaxAxes - 1];
    const int span = (x.kernel - 1) * x.dilation + 1;
    const int most_columns = std::max(kThreads / lanes.value, span + span / 2);
    across = x.input <= most_columns ? 1 : ceil_div(x.output, (most_columns - span) / x.stride + 1);
    outputs = ceil_div(x.output, across.value);
    columns = std::min((outputs.value - 1) * x.stride + span, x.input);
    rows = call.outputs[0].count(2) / x.output * samples * groups.value;
    const int64_t row_items = int64_t{columns.value} * lanes.value;
    tile_rows = std::max<int64_t>(kThreads / row_items, 1);
    items = tile_rows * row_items;
  }
};

template <class T, class Reduction, int kPlanes>
__global__ void __launch_bounds__(kThreads, sizeof(Reduction[kPlanes]) > 32 ? 3 : 4)
    pool_columns(const __grid_constant__ Plan plan, const __grid_constant__ PoolMaps<T> maps) {
  const PoolAxis& axis = plan.axes[kMaxAxes - 1];
  int tile = blockIdx.x;
  const int first_output = take(tile, plan.across) * plan.outputs.value;
  const int first_column =
      clamp(first_output * axis.stride - axis.pad, 0, axis.input - plan.columns.value);
  const int first_row = tile * plan.tile_rows, rows = min(plan.tile_rows, plan.rows - first_row);
  // As [plane][row][column][lane].
  Reduction* columns = dynamic_shared<Reduction>();
  const int items = plan.items;

#pragma unroll 1
  for (int item = threadIdx.x; item < rows * plan.columns.value * plan.lanes.value;
       item += blockDim.x) {
    int number = item;
    const int lane = take(number, plan.lanes), column = first_column + take(number, plan.columns);
    number += first_row;
    const WindowTaps<kMaxAxes - 2> taps(plan, number);
    PlaneGroup<T, Reduction, kPlanes> group(plan, maps, number, lane);
    if (!group.exists(0)) continue;
    group.reduce(taps, axis.input, column);
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane)
      columns[plane * items + item] = group.reductions[plane];
  }
  __syncthreads();

#pragma unroll 1
  for (int item = threadIdx.x; item < rows * plan.outputs.value * plan.lanes.value;
       item += blockDim.x) {
    int row = item;
    const int lane = take(row, plan.lanes), output = first_output + take(row, plan.outputs);
    int number = first_row + row;
    const WindowTaps<kMaxAxes - 2> taps(plan, number);
    PlaneGroup<T, Reduction, kPlanes> group(plan, maps, number, lane);
    if (!group.exists(0) || output >= axis.output) continue;
    const Inside inside = axis.inside(output);
    int column = row * plan.columns.value + inside.first_input - first_column;
#pragma unroll(kMostPlanes / kPlanes)
    for (int left = inside.count; left > 0; --left, column += axis.dilation)
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane)
        group.reductions[plane].merge(columns[plane * items + column * plan.lanes.value + lane]);

    const int pixel = (first_row + row) * axis.output + output - number * int(maps.y.pixels);
    const int counted = plan.counts_padding ? axis.padded_taps(output) : inside.count;
    group.store(pixel, taps.counted * counted, taps.cells * inside.count > 0);
  }
}

int choose_planes(const Call& call) {
  const Window& window = call.geometry<Geometry>().window;
  const int planes = planes_per_group(call, window.outputs / window.x().output * window.x().input);
  return Plan(call, planes).items * planes * sizeof(IndexedMaximum) <= kMostSharedBytes
             ? planes
             : kFewPlanes;
}

void run(const Call& call) {
  const int planes = choose_planes(call);
  const Plan plan(call, planes);
  with_plane_group(
      call, planes, [&]<class T, class Reduction, int kPlanes>(T, Reduction, Constant<kPlanes>) {
        const Grid grid{int64_t{ceil_div(plan.rows, plan.tile_rows)} * plan.across.value,
                        unsigned(std::min<int>(round_up(plan.items, kWarp), kThreads)),
                        plan.items * sizeof(Reduction[kPlanes])};
        launch(pool_columns<T, Reduction, kPlanes>, call, grid, plan, PoolMaps<T>(call));
      });
}

// Small windows are faster tap by tap, unless a small call waits for each tap in turn, or row-major
// ones read each value many times.
bool is_worth_two_steps(const Call& call, const Window& window) {
  constexpr int kLargeWindow = 25, kSmallWindow = 9, kSmallCall = 1 << 18;
  if (window.x().kernel == 1 || window.x().kernel == window.taps) return false;
  const bool rereads =
      window.x().stride == 1 && call.layout() == Layout::RowMajor && call.outputs.size() == 1;
  return window.taps >=
         (rereads || call.outputs[0].count() <= kSmallCall ? kSmallWindow : kLargeWindow);
}

bool applies(const Call& call) {
  if (!is_worth_two_steps(call, call.geometry<Geometry>().window) || !Windows::fit(call) ||
      call.outputs[0].count() >= kMaxTunedOffset)
    return false;
  return Plan(call, kFewPlanes).items * sizeof(IndexedMaximum[kFewPlanes]) <= kMostSharedBytes;
}

}  // namespace

const Kernel kCudaColumns{"columns", run, applies};
const Kernel kCudaChannelColumns{"channel_columns", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::pool
