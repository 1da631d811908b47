// A channels-last deconvolution with few outputs, in one launch. The weight already is a matrix:
//
//   products[pixel, column] = Σ x[pixel, channel] * weight[channel, column]
//
// with a column for each tap of each output channel.
//
// A block keeps it in shared memory, and has up to three teams of 8 warps. Each team multiplies
// tiles of pixels straight from global memory, and adds up the products that land on each output.
// Teams share the weight because loads in flight need room in the L1 cache, which is what shared
// memory leaves over.
//
// Pixels may start anywhere in a 16-byte chunk, but every eighth one starts at the same place. So a
// warp takes every eighth pixel, loads aligned chunks, and moves the weight's rows to match.
//
// This kernel takes two-dimensional calls of one group on tensor cores, with up to 96 columns and 4
// taps per output along each axis.
#include "ops/common/barrier.cuh"
#include "ops/deconv/overlap_add_product.cuh"

namespace trt_plugins::deconv {
namespace {

using namespace overlap_add;

struct Corner {
  int sample, top, left;
};

// Two threads share a pixel's outputs, each of which has up to kTaps x kTaps products, and with
// kAllTaps just that many.
template <int kTaps, bool kAllTaps, class T>
__device__ __forceinline__ void add_products(const Plan& plan, const ConvolutionBuffers<T>& buffers,
                                             Corner corner, const float* products) {
  const TileAxis &y = plan.y, &x = plan.x;
  const int row = threadIdx.x % kPixels / kTileWidth, column = threadIdx.x % kTileWidth;
  if (row < y.halo || column < x.halo) return;
  const int to_next_tap_x = x.stride * kColumnPitch - 1;
  const int to_next_tap_y = y.stride * x.kernel * kColumnPitch - kRowPitch;
  const int left = (corner.left + column) * x.stride - x.pad;
  const int first_item = threadIdx.x % kTeamThreads / kPixels;
#pragma unroll 1
  for (int item = first_item; item < plan.out_channels * y.stride; item += kTeamThreads / kPixels) {
    int out = item;
    const int phase_y = take(out, plan.stride_y),
              out_y = (corner.top + row) * y.stride + phase_y - y.pad;
    if (!within(out_y, y.output)) continue;
    const float bias = buffers.bias_of(out);
    T* to =
        buffers.y + (((corner.sample * y.output + out_y) * x.output + left) * plan.y_pitch + out);
    const float* first =
        products + (out * y.kernel + phase_y) * x.kernel * kColumnPitch + row * kRowPitch + column;
#pragma unroll 1
    for (int phase_x = 0; phase_x < x.stride;
         ++phase_x, first += kColumnPitch, to += plan.y_pitch) {
      float sum = bias;
#pragma unroll
      for (int up = 0; up < kTaps; ++up)
#pragma unroll
        for (int back = 0; back < kTaps; ++back)
          if (kAllTaps ||
              (phase_y + up * y.stride < y.kernel && phase_x + back * x.stride < x.kernel))
            sum += first[up * to_next_tap_y + back * to_next_tap_x];
      if (!within(left + phase_x, x.output)) continue;
      *to = T(plan.epilogue.activate(sum));
      if (out > 0 || plan.y_pitch == plan.out_channels) continue;
#pragma unroll 1
      for (int padding = plan.out_channels; padding < plan.y_pitch; ++padding)
        to[padding] = T(0.0f);
    }
  }
}

// A warp takes two pixels of each row of a tile: those whose numbers equal the warp's, modulo 8.
template <class T>
struct Tile : Corner {
  __device__ Tile(const Plan& plan, int number) : Corner{number} {
    left = plan.x.first + take(sample, plan.x.tiles) * plan.x.advance;
    top = plan.y.first + take(sample, plan.y.tiles) * plan.y.advance;
  }

  // In this order, the lanes that store their sums together have adjacent rows.
  static __device__ int row_of_line(int line) { return line / 2 + line % 2 * kLanesPerLine; }
  __device__ int first_pixel(const Plan& plan, int row) const {
    return (sample * plan.y.input + top + row) * plan.x.input + left;
  }
  __device__ int own_column(const Plan& plan, int row, int side) const {
    return (threadIdx.x / kWarp - first_pixel(plan, row)) % kWarps + side * kWarps;
  }

  __device__ PixelReader<T> reader(const Plan& plan, const T* x, int side) const {
    const int row = row_of_line(own_line()), column = own_column(plan, row, side);
    const bool inside = within(top + row, plan.y.input) && within(left + column, plan.x.input);
    return {plan, x, first_pixel(plan, row) + column, inside, shift(plan)};
  }

  template <int kTiles>
  __device__ void store(const Plan& plan, const SumTile (&sums)[kTiles][2], float* products) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int row = row_of_line(SumTile::column(which));
      float* first =
          products + own_line() * kColumnPitch + row * kRowPitch + own_column(plan, row, 0);
#pragma unroll
      for (int at = 0; at < 2 * kTiles; ++at) {
        const int tile = at / 2, half = at % 2;
        if (tile >= kTiles - kTilesPerGroup && at * kTileLines + own_line() >= plan.columns)
          continue;
#pragma unroll
        for (int side = 0; side < 2; ++side)
          first[at * kTileLines * kColumnPitch + side * kWarps] = sums[tile][side].at(half, which);
      }
    }
  }

  static __device__ int shift(const Plan& plan) {
    return threadIdx.x / kWarp * plan.x_pitch % kPerVector<T>;
  }
};

// Adds the other teams' products of a shared tile to the first team's.
[[maybe_unused]] __device__ void merge_products(const Plan& plan, float* products) {
  const int count = plan.columns * kColumnPitch;
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += blockDim.x) {
    float sum = products[at];
#pragma unroll
    for (int team = 1; team < kMostTeams; ++team)
      if (team < plan.teams) sum += products[team * count + at];
    products[at] = sum;
  }
  __syncthreads();
}

template <class T>
__device__ __forceinline__ void write_outputs(const Plan& plan,
                                              const ConvolutionBuffers<T>& buffers, Corner corner,
                                              const float* products) {
  const auto has_taps = [&](int taps) {
    return plan.y.kernel == taps * plan.y.stride && plan.x.kernel == taps * plan.x.stride;
  };
  if (has_taps(2))
    add_products<2, true>(plan, buffers, corner, products);
  else if (has_taps(3))
    add_products<3, true>(plan, buffers, corner, products);
  else if (max(plan.y.halo, plan.x.halo) < 2)
    add_products<2, false>(plan, buffers, corner, products);
  else
    add_products<kMostTaps, false>(plan, buffers, corner, products);
}

template <class T, int kGroups>
__global__ void __launch_bounds__(most_teams(kGroups, sizeof(T)) * kTeamThreads, 1)
    deconvolve(const __grid_constant__ Plan plan,
               const __grid_constant__ ConvolutionBuffers<T> buffers) {
  if constexpr (kHasAmpere) {
    const int team = __shfl_sync(kWholeWarp, threadIdx.x / kTeamThreads, 0);
    const int first_step = plan.shares_tiles ? team * plan.steps_per_team : 0;
    const int end_step = min(first_step + plan.steps_per_team, plan.steps);
    char* staged = dynamic_shared<char>();
    uint4* last_chunk = reinterpret_cast<uint4*>(staged + plan.weight_bytes);
    const auto products_of = [&](int owner) {
      return reinterpret_cast<float*>(staged + plan.fixed_bytes() + owner * plan.product_bytes);
    };

    int number = blockIdx.x + (plan.shares_tiles ? 0 : team * gridDim.x);
    PixelStream<T, kGroups> stream;
    const auto start_tile = [&] {
      if (number >= plan.tiles) return;
      const Tile<T> tile(plan, number);
      stream.pixels[0] = tile.reader(plan, buffers.x, 0);
      stream.pixels[1] = tile.reader(plan, buffers.x, 1);
      stream.start(first_step);
    };
    start_tile();
    stage_weight<T, kGroups>(plan, buffers.weight, staged);
    if (const int overhang = plan.x_count % kPerVector<T>; threadIdx.x < overhang)
      reinterpret_cast<T*>(last_chunk)[threadIdx.x] =
          buffers.x[plan.x_count - overhang + threadIdx.x];
    await_copies<0>();
    __syncthreads();
    if constexpr (std::is_same_v<T, float>) round_weight(plan, staged);
    const WeightReader<T, kGroups> weight(staged, Tile<T>::shift(plan));

    while (number < plan.tiles) {
      SumTile sums[kGroups * kTilesPerGroup][2];
      stream.multiply(plan, first_step, end_step, weight, last_chunk, sums);
      const Tile<T> tile(plan, number);
      synchronize_team<kTeamThreads>(team);
      tile.store(plan, sums, products_of(team));
      if (plan.shares_tiles) {
        merge_products(plan, products_of(0));
        if (team > 0) return;
      } else {
        synchronize_team<kTeamThreads>(team);
      }
      number += plan.teams * gridDim.x;
      start_tile();
      write_outputs(plan, buffers, tile, products_of(team));
    }
  }
}

// The kernel of few_outputs_channels.cu has a second launch and does not split the channels, but
// far fewer products to add.
bool suits_few_outputs_channels(const Call& call) {
  constexpr int kMostPixelBytes = 256, kLeastPixelsPerMultiprocessor = 256;
  const Tensor& x = call.inputs[0];
  return x[1] * size_of(x.type) <= kMostPixelBytes &&
         x[0] * x.count(2) >= kLeastPixelsPerMultiprocessor * device_limits().multiprocessors &&
         kCudaFewOutputsChannelsMma.applies(call);
}

bool applies(const Call& call) {
  constexpr int kMostStride = 16;
  const auto& shape = call.geometry<Convolution>();
  const auto is_usual = [](const Axis& axis) {
    return axis.dilation == 1 && axis.pad >= 0 && axis.stride <= kMostStride &&
           axis.kernel <= kMostTaps * axis.stride;
  };
  return has_tensor_cores(call) && shape.window.rank == 2 && shape.groups == 1 &&
         call.inputs[1].count(1) <= kMostGroups * kGroupColumns &&
         shape.in_channels <= kMaxExtent && std::ranges::all_of(shape.window.axes, is_usual) &&
         Volume(shape.window.axes).fits_32_bits() &&
         std::max(call.inputs[0].stored_count(), call.outputs[0].stored_count()) <
             kMaxTunedOffset &&
         call.inputs[0].aligned(16) && Plan(call, shape).teams > 0 &&
         !suits_few_outputs_channels(call);
}

void run(const Call& call) {
  const Plan plan(call, call.geometry<Convolution>());
  const Grid grid{std::min(plan.tiles, device_limits().multiprocessors),
                  unsigned(plan.teams * kTeamThreads),
                  size_t(plan.fixed_bytes() + plan.teams * plan.product_bytes)};
  with_feature_type(call, [&]<class T>(T) {
    with_constant<1, 2, kMostGroups>(plan.groups, [&]<int kGroups>(Constant<kGroups>) {
      launch(deconvolve<T, kGroups>, call, grid, plan, ConvolutionBuffers<T>(call));
    });
  });
}

}  // namespace

const Kernel kCudaOverlapAddMma{"overlap_add_mma", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::deconv
