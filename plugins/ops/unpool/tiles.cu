// Row-major unpooling with any window and rank. The sources whose windows meet a block's tile of
// the output claim their targets in shared memory, and the tile then leaves in whole vectors.
//
// This kernel takes the row-major calls that doubling.cu does not, if every window reaches the
// output.
#include "ops/common/output_tiles.cuh"
#include "ops/unpool/claims.cuh"

namespace trt_plugins::unpool {
namespace {

constexpr int kThreads = 256, kSourcesAtOnce = 4;
// Every card grants this much.
constexpr int kMostSharedBytes = 48 << 10;

struct Plan : OutputTiles {
  int input_pixels, output_pixels;
  Divisor output_sizes[kMaxAxes] = {1, 1, 1, 1, 1, 1};
  // What an index counts within, and from one plane's indices to the next one's.
  int64_t region_size, index_step;
  // Shared memory holds a claim per output, then a zero and the sources' values.
  int claims, sources_per_plane;
  double shared_bytes;

  explicit Plan(const Call& call)
      : OutputTiles(window_of(call).axes, call.inputs[0][0] * call.inputs[0][1]),
        input_pixels(call.inputs[0].count(2)),
        output_pixels(call.outputs[0].count(2)),
        region_size(Geometry(call).targets),
        index_step(Geometry(call).regions == 1 ? output_pixels : 0) {
    for (int at = 0; at < kMaxAxes; ++at) output_sizes[at] = axes[at].output;
    constexpr int kLeastOutputs = 2 * kThreads, kMostOutputs = 32 * kThreads,
                  kLeastTilesPerMultiprocessor = 4;
    int outputs = clamp(
        call.outputs[0].count() / kLeastTilesPerMultiprocessor / device_limits().multiprocessors,
        kLeastOutputs, kMostOutputs);
    do cut(outputs, size_of(call.type()));
    while (!fits() && (outputs /= 2) >= kLeastOutputs);
  }

  bool fits() const { return shared_bytes <= kMostSharedBytes; }

 private:
  void cut(int most_outputs, int element_size) {
    TiledAxis& x = axes[kLastAxis];
    x.cut(most_outputs, 1);
    cut_rows(most_outputs / x.outputs.value);
    const int per_vector = 16 / element_size;
    claims = round_up(tile_planes * output_rows * x.outputs.value, per_vector) + per_vector;
    const double sources = 1.0 * input_rows * x.inputs.value;
    shared_bytes = claims * sizeof(unsigned) + (1 + tile_planes * sources) * element_size;
    if (fits()) sources_per_plane = sources;
  }
};

template <class Bits, int kFirst>
struct Source {
  int plane, position[kMaxAxes];
  Bits value = 0;
  int64_t index = -1;

  // Of the tile's sources, which are numbered in row-major order.
  __device__ void load(const Plan& plan, const OutputTile<kFirst>& tile, int number, const Bits* x,
                       const int64_t* indices) {
    int pixel = 0, step = 1;
    bool exists = true;
#pragma unroll
    for (int at = kLastAxis; at >= kFirst; --at) {
      position[at] = tile.first_input[at] + take(number, plan.axes[at].inputs);
      exists &= within(position[at], plan.axes[at].input);
      pixel += position[at] * step;
      step *= plan.axes[at].input;
    }
    plane = tile.first_plane + number;
    if (!exists || number >= tile.planes) return;
    const int64_t offset = int64_t{plane} * plan.input_pixels + pixel;
    value = __ldg(x + offset);
    index = __ldg(indices + offset);
  }

  // If so, the tile that holds this pixel of the source's plane looks at the source.
  __device__ bool has_in_window(const Plan& plan, int64_t pixel) const {
    if (!within(pixel, plan.output_pixels)) return false;
    int rest = pixel;
    bool inside = true;
#pragma unroll
    for (int at = kLastAxis; at >= kFirst; --at) {
      const Axis& axis = plan.axes[at];
      const int target = take(rest, plan.output_sizes[at]);
      inside &= within(target + axis.pad - position[at] * axis.stride, axis.kernel);
    }
    return inside;
  }
};

template <class Bits, int kAxes>
__global__ void __launch_bounds__(kThreads)
    unpool_tile(const __grid_constant__ Plan plan, const Bits* x, const int64_t* indices, Bits* y,
                Workspace memory, bool has_own_flag) {
  constexpr int kFirst = kMaxAxes - kAxes;
  const OutputTile<kFirst> tile(plan);
  const AlignedOutputs<Bits> outputs(y + tile.offset, tile.rows * tile.columns);
  // A claim is its source's number plus one, and so the place of its value.
  unsigned* claims = dynamic_shared<unsigned>();
  Bits* values = reinterpret_cast<Bits*>(claims + plan.claims);
#pragma unroll 1
  for (int at = 4 * threadIdx.x; at < plan.claims; at += 4 * kThreads)
    *reinterpret_cast<uint4*>(claims + at) = {};
  if (threadIdx.x == 0) values[0] = 0;
  __syncthreads();

  bool needs_redo = false;
#pragma unroll 1
  for (int first = threadIdx.x; first < tile.planes * plan.sources_per_plane;
       first += kSourcesAtOnce * kThreads) {
    Source<Bits, kFirst> sources[kSourcesAtOnce];
#pragma unroll
    for (int at = 0; at < kSourcesAtOnce; ++at)
      sources[at].load(plan, tile, first + at * kThreads, x, indices);
#pragma unroll
    for (int at = 0; at < kSourcesAtOnce; ++at) {
      const auto& source = sources[at];
      if (!within(source.index, plan.region_size)) continue;
      const int64_t pixel = source.index - source.plane * plan.index_step;
      const int64_t in_tile = int64_t{source.plane} * plan.output_pixels + pixel - tile.offset;
      if (within(in_tile, outputs.end - outputs.begin)) {
        const int claim = first + at * kThreads + 1;
        values[claim] = source.value;
        atomicMax(claims + outputs.begin + int(in_tile), claim);
      } else if (!source.has_in_window(plan, pixel)) {
        needs_redo = true;
      }
    }
  }
  needs_redo = __syncthreads_or(needs_redo);
  if (threadIdx.x == 0 && (has_own_flag || needs_redo))
    memory.flags[has_own_flag ? blockIdx.x : 0] = needs_redo;
  if (thread_index() == 0) *memory.progress = {};

  outputs.template write<kThreads>(
      [&](int at) {
        Bits found[kPerVector<Bits>];
#pragma unroll
        for (int part = 0; part < kPerVector<Bits>; part += 4) {
          const auto winners =
              bits_as<std::array<unsigned, 4>>(*reinterpret_cast<const uint4*>(claims + at + part));
#pragma unroll
          for (int which = 0; which < 4; ++which) found[part + which] = values[winners[which]];
        }
        return bits_as<uint4>(found);
      },
      [&](int at) { return values[claims[at]]; });
}

bool applies(const Call& call) {
  const Tensor &x = call.inputs[0], &y = call.outputs[0];
  if (std::max({x[0] * x[1], x.count(2), y.count(2)}) >= kMaxTunedOffset / 2 ||
      call.inputs[1].is_channels_last())
    return false;
  // No tile would look at a source whose window misses the output.
  const auto meets_output = [](const Axis& axis) {
    return axis.kernel > axis.pad && (axis.input - 1.0) * axis.stride - axis.pad < axis.output;
  };
  if (!std::ranges::all_of(window_of(call).axes, meets_output)) return false;
  const Plan plan(call);
  return plan.fits() && plan.count <= INT32_MAX;
}

void run(const Call& call) {
  const Plan plan(call);
  const int rank = call.inputs[0].rank - 2;
  // Flags that every block sets one way or the other need no clearing first.
  const bool own_flags = plan.count <= most_flags(call);
  if (!own_flags) reset(call);
  // Values are only moved, so bfloat16 takes the code of float16.
  with_constant<2, 4>(size_of(call.type()), [&]<int kBytes>(Constant<kBytes>) {
    using Bits = Word<kBytes>;
    launch(rank <= 2   ? unpool_tile<Bits, 2>
           : rank == 3 ? unpool_tile<Bits, 3>
                       : unpool_tile<Bits, kMaxAxes>,
           call, {plan.count, kThreads, size_t(plan.shared_bytes)}, plan, call.inputs[0].as<Bits>(),
           call.inputs[1].as<int64_t>(), call.outputs[0].as<Bits>(), Workspace(call), own_flags);
  });
  redo_if_flagged(call, own_flags ? plan.count : 1);
}

}  // namespace

const Kernel kCudaTiles{"tiles", run, applies, workspace};

}  // namespace trt_plugins::unpool
