// The row-major kernel of few_outputs_plan.cuh. A block takes a tile of 256 pixels, and streams
// them and the weights through shared memory. A warp multiplies a few runs of 16 pixels.
//
// This kernel takes calls that can_tile() allows. Rows that are not whole vectors are first copied
// to the workspace, with padding.
#include "ops/common/padded_rows.cuh"
#include "ops/deconv/few_outputs_product.cuh"

namespace trt_plugins::deconv {
namespace {

using namespace few_outputs;

// A tile's pixels, and a row for each tap after the first.
constexpr int kStagedPixels = 384;
// Tiles start at whole vectors of every type.
constexpr int kAlignment = 8;

// Slices per stage, runs per warp, stages, and blocks per multiprocessor. With few channels, a
// fifth block spills registers, and a third stage makes half precision a quarter slower.
struct FewChannels {
  static constexpr int kSlices = 1, kRuns = 4, kBuffers = 2, kBlocks = 4;
};
struct ManyChannels {
  static constexpr int kSlices = 2, kRuns = 2, kBuffers = 3, kBlocks = 2;
};
// ManyChannels is chosen from this many slices on.
constexpr int kManySlices = 16;

template <class Tuning>
constexpr int kThreadsOf = kPixels / (Tuning::kRuns * kRunPixels) * kWarp;

template <class T, int kBands, int kSlices>
struct Stage {
  // The gap spreads the channels over the banks.
  static constexpr int kChannels = kSlices * kProductDepth<T>, kPitch = kStagedPixels + 8;
  T pixels[kChannels][kPitch];
  uint4 weights[kSlices * kMostTaps * kBands * kWarp];

  // Float32 pixels are read in pairs, so a run's tiles hold its even and its odd ones.
  static constexpr bool kInterleaved = std::is_same_v<T, float>;

  __device__ __forceinline__ Run<1> load_run(int slice, int tile_pixel) const {
    const auto* channels = pixels + slice * kProductDepth<T>;
    if constexpr (kInterleaved) {
      const auto pair_in = [&](int chunk) {
        const T* run = channels[chunk * kLanesPerLine + place_in_line()] + tile_pixel;
        return reinterpret_cast<const uint2*>(run)[own_line()];
      };
      const uint2 first = pair_in(0), second = pair_in(1);
      return {first.x, second.x, first.y, second.y};
    } else {
      const int channel = lane_number() % kProductDepth<T>, side = lane_number() / kProductDepth<T>;
      unsigned words[4];
      load_matrices<true>(channels[channel] + tile_pixel + side * kTileLines, words);
      return bits_as<Run<1>>(words);
    }
  }
};

template <class T, int kBands, class Tuning>
constexpr size_t kSharedBytes = std::max(
    Tuning::kBuffers * sizeof(Stage<T, kBands, Tuning::kSlices>), sizeof(Products<kBands>));

// The rows of `x` lie `pitch` apart, which is a whole number of vectors.
template <class T, int kBands, class Tuning>
__global__ void __launch_bounds__(kThreadsOf<Tuning>, Tuning::kBlocks)
    multiply(const __grid_constant__ Plan plan,
             const __grid_constant__ ConvolutionBuffers<T> buffers, const T* __restrict__ x,
             int pitch, const uint4* __restrict__ packed) {
  constexpr int kSlices = Tuning::kSlices, kThreads = kThreadsOf<Tuning>;
  using Staged = Stage<T, kBands, kSlices>;
  Staged* stages = dynamic_shared<Staged>();
  const int height = plan.window.y().input, plane = height * pitch;
  const Pixel corner = plan.corner_of(blockIdx.x);

  // Three threads in four copy the same vector of a few channels. The others copy the weights.
  constexpr int kCopiers = kThreads * 3 / 4, kVectors = kStagedPixels / kPerVector<T>,
                kCopiedChannels = Staged::kChannels * kVectors / kCopiers;
  const int tile_pixel = threadIdx.x % kVectors * kPerVector<T>,
            channel = threadIdx.x / kVectors * kCopiedChannels;
  const Pixel copied = plan.input_at(corner, tile_pixel);
  const T* source = x + (int64_t{copied.sample} * plan.in_channels + channel) * plane +
                    copied.row * pitch + copied.x;
  const bool inside = within(copied.row, height) && copied.x < pitch &&
                      tile_pixel < kPixels + (plan.taps - 1) * plan.width();
  int channels_left = inside ? plan.in_channels - channel : 0;
  const auto fetch = [&](int stage, int buffer) {
    if (threadIdx.x < kCopiers) {
      copy_async<16, kCopiedChannels, sizeof(T) == 2>(&stages[buffer].pixels[channel][tile_pixel],
                                                      source, channels_left, Staged::kPitch, plane);
      source = advanced(source, Staged::kChannels, plane);
      channels_left -= Staged::kChannels;
      return;
    }
    await_previous_kernel();
    const int count = kSlices * plan.slice_tiles(), first = stage * count;
#pragma unroll 1
    for (int at = threadIdx.x - kCopiers; at < count; at += kThreads - kCopiers)
      copy_async<16>(stages[buffer].weights + at, packed + (first + at),
                     first + at < plan.slices * plan.slice_tiles());
  };

  const float bias = buffers.bias_of(min(int(threadIdx.x), plan.out_channels - 1));
  const int first_pixel = plan.first_pixel(Tuning::kRuns);
  WarpSums<T, Tuning::kRuns, kBands> sums;
  run_pipeline<Tuning::kBuffers>(ceil_div(plan.slices, kSlices), fetch, [&](int buffer) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const uint4* weights = stages[buffer].weights + slice * plan.slice_tiles() + lane_number();
      sums.template add_slices<1>(
          plan.taps,
          [&](int run) {
            return stages[buffer].load_run(slice, first_pixel + (run << plan.run_step_bits));
          },
          [&](int, int tap, int band) {
            const uint4 words = weights[(tap * kBands + band) * kWarp];
            return RowTile{words.x, words.y, words.z, words.w};
          });
    }
  });

  auto& products = *dynamic_shared<Products<kBands>>();
  sums.template store<Staged::kInterleaved>(plan, products);
  if (threadIdx.x < plan.out_channels) products.biases[threadIdx.x] = bias;
  __syncthreads();
  write_outputs<Tuning::kRuns>(plan, buffers, corner, products);
}

// Of the input with padded rows, which follows the packed weights.
double padded_bytes(const Call& call) {
  const Tensor& x = call.inputs[0];
  const int64_t width = x[x.rank - 1];
  const double rows = 1.0 * x[0] * x[1] * call.geometry<Convolution>().window.y().input;
  return rows * round_up(width * size_of(x.type), 16);
}

size_t workspace(const Call& call) {
  if (!has_few_outputs(call.geometry<Convolution>())) return 0;
  return packed_bytes(call) + std::min(padded_bytes(call), call.workspace_limit());
}

bool applies(const Call& call) {
  return can_tile(call) && padded_bytes(call) <= call.workspace_limit() &&
         device_limits().shared_bytes >= kSharedBytes<__half, kMostBands, FewChannels>;
}

template <class T, class Tuning>
void run_tuned(const Call& call) {
  const Window& window = call.geometry<Convolution>().window;
  const Axis &along_y = window.y(), &along_x = window.x();
  const int rows_below = std::max((along_y.kernel - 1) / along_y.stride, 1);
  const Plan plan(call, std::min(kPixels / Tuning::kRuns, (kStagedPixels - kPixels) / rows_below),
                  kAlignment);
  const ConvolutionBuffers<T> buffers(call);
  const PackWeights<T> packing{plan, buffers.weight, static_cast<uint4*>(call.launch.workspace)};
  const int pitch = round_up(along_x.input, kPerVector<T>);
  const T* x = buffers.x;
  if (pitch != along_x.input || !call.inputs[0].aligned(16)) {
    T* copy = reinterpret_cast<T*>(packing.packed + packing.count);
    copy_padded<T, 1>(call,
                      {int64_t{plan.batch} * plan.in_channels, along_y.input, along_x.input, pitch,
                       window.inputs, along_x.input, 1},
                      {buffers.x}, copy);
    x = copy;
  }
  // After the padding, since only the threads that copy weights await the previous kernel.
  launch_elements(call, packing);
  with_constant<1, kMostBands>(plan.bands, [&]<int kBands>(Constant<kBands>) {
    const Grid grid{.blocks = plan.tiles(),
                    .threads = kThreadsOf<Tuning>,
                    .shared_bytes = kSharedBytes<T, kBands, Tuning>,
                    .starts_early = true};
    launch(multiply<T, kBands, Tuning>, call, grid, plan, buffers, x, pitch, packing.packed);
  });
}

void run(const Call& call) {
  with_feature_type(call, [&]<class T>(T) {
    if (count_slices(call) >= kManySlices &&
        device_limits().shared_bytes >= kSharedBytes<T, kMostBands, ManyChannels>)
      run_tuned<T, ManyChannels>(call);
    else
      run_tuned<T, FewChannels>(call);
  });
}

}  // namespace

const Kernel kCudaFewOutputsMma{"few_outputs_mma", run, applies, workspace};

}  // namespace trt_plugins::deconv
