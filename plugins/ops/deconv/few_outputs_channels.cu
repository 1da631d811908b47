// The channels-last kernel of few_outputs_plan.cuh, for pixels of whole chunks. These already are
// operands, so a warp multiplies them straight from global memory.
//
// A block takes a tile of 256 pixels, and a warp 4 runs of 16. This kernel takes calls that
// can_tile() allows, and overlap_add.cu leaves it those with many pixels of few channels.
#include "ops/common/channel_runs.cuh"
#include "ops/deconv/few_outputs_product.cuh"

namespace trt_plugins::deconv {
namespace {

using namespace few_outputs;

// Two runs per warp, with more warps, are 6% slower. Prefetching the tile gains nothing.
constexpr int kRuns = 4, kThreads = kPixels / (kRuns * kRunPixels) * kWarp, kTileWidth = 32;
// A step is a chunk of each pixel for each of the lanes that share it.
constexpr int kStepSlices = 2;

template <class T, int kBands>
__global__ void __launch_bounds__(kThreads, kBands == 1 ? 4 : 3)
    multiply(const __grid_constant__ Plan plan,
             const __grid_constant__ ConvolutionBuffers<T> buffers, const uint4* packed) {
  constexpr int kCount = kPerVector<T>;
  __shared__ __align__(16) Products<kBands> products;
  const int height = plan.window.y().input, width = plan.window.x().input;
  const int pitch = buffers.x_strides.pixel_step;
  const Pixel corner = plan.corner_of(blockIdx.x);
  const int first_pixel = plan.first_pixel(kRuns) + own_line();
  const T* sample = buffers.x + corner.sample * buffers.x_strides.sample_step;
  if (threadIdx.x < plan.out_channels) products.biases[threadIdx.x] = buffers.bias_of(threadIdx.x);

  WarpSums<T, kRuns, kBands> sums;
  const uint4* weights = packed + lane_number();
#pragma unroll 1
  for (int slice = 0; slice < plan.slices; slice += kStepSlices) {
    const int channel = slice * kProductDepth<T> + place_in_line() * kCount;
    const int real_width = channel < plan.in_channels ? width : 0;
    const auto load_run = [&](int number) {
      const Pixel pixel = plan.input_at(corner, first_pixel + (number << plan.run_step_bits));
      Run<kStepSlices> run;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int column = pixel.x + side * kTileLines;
        uint4 chunk = {};
        if (within(pixel.row, height) && column < real_width)
          chunk = load_channels<kCount>(sample + ((pixel.row * width + column) * pitch + channel));
        ColumnTile tiles[kStepSlices];
        ColumnTile::from_chunks(chunk, tiles);
        run.tiles[0][side] = tiles[0];
        run.tiles[1][side] = tiles[1];
      }
      return run;
    };
    sums.template add_slices<kStepSlices>(plan.taps, load_run, [&](int part, int tap, int band) {
      if (part + tap + band == 0) await_previous_kernel();
      const uint4 words = weights[part * plan.slice_tiles() + (tap * kBands + band) * kWarp];
      return RowTile{words.x, words.y, words.z, words.w};
    });
    weights += kStepSlices * plan.slice_tiles();
  }
  sums.template store<false>(plan, products);
  __syncthreads();
  write_outputs<kRuns>(plan, buffers, corner, products);
}

size_t workspace(const Call& call) {
  return has_few_outputs(call.geometry<Convolution>()) ? packed_bytes(call) : 0;
}

bool applies(const Call& call) {
  const Tensor &x = call.inputs[0], &y = call.outputs[0];
  const int per_vector = 16 / size_of(x.type);
  return can_tile(call) && x[1] % per_vector == 0 && x.pitch() % per_vector == 0 && x.aligned(16) &&
         std::max(x.count(2) * x.pitch(), y.count(2) * y.pitch()) < kMaxTunedOffset;
}

void run(const Call& call) {
  const Plan plan(call, kTileWidth, 1);
  const Grid grid{.blocks = plan.tiles(), .threads = kThreads, .starts_early = true};
  with_feature_type(call, [&]<class T>(T) {
    const ConvolutionBuffers<T> buffers(call);
    const PackWeights<T> packing{plan, buffers.weight, static_cast<uint4*>(call.launch.workspace)};
    launch_elements(call, packing);
    launch(plan.bands == 1 ? multiply<T, 1> : multiply<T, kMostBands>, call, grid, plan, buffers,
           packing.packed);
  });
}

}  // namespace

const Kernel kCudaFewOutputsChannelsMma{"few_outputs_channels_mma", run, applies, workspace,
                                        Layout::ChannelsLast};

}  // namespace trt_plugins::deconv
