// A network's last layer has too few outputs to pay for repacking its input. Here the vertical taps
// add to the depth of a matrix product over pixels as they lie in memory, and the horizontal taps
// to its columns:
//
//   products[pixel, output x vertical phase x horizontal tap] = Σ x[channel, row + tap] * weight
//
// A block multiplies a tile of pixels, and then adds up the products that land on each output.
#include "ops/common/padded_rows.cuh"
#include "ops/deconv/few_outputs_plan.cuh"

namespace trt_plugins::deconv {
namespace {

using namespace few_outputs;

constexpr int kProductPitch = kPixels + 4;

// Slices per stage, pixels per warp, stages, and blocks per multiprocessor.
struct Shallow {
  static constexpr int kSlices = 1, kWarpPixels = 64, kBuffers = 2, kBlocks = 5;
};
struct Deep {
  static constexpr int kSlices = 2, kWarpPixels = 32, kBuffers = 3, kBlocks = 2;
};
// Inputs of this many slices count as deep.
constexpr int kDeepSlices = 16;

template <class Layout>
constexpr int kThreadsOf = kPixels / Layout::kWarpPixels * kWarp;

template <class T, int kPairs, int kSlices>
struct Stage {
  static constexpr int kDepth = kSlices * kProductDepth<T>, kPitch = kStagedPixels + 32 / sizeof(T);
  T pixels[kDepth][kPitch];
  uint4 weights[kSlices * kMostTaps * kPairs * kWarp];
};

template <class T, int kPairs, class Layout>
constexpr size_t kSharedBytes = Layout::kBuffers * sizeof(Stage<T, kPairs, Layout::kSlices>);

// Written plainly, the store is split into single floats, which share banks.
template <int kCount>
__device__ __forceinline__ void store_shared(float* to, const float (&values)[kCount]) {
  if constexpr (kCount == 4)
    asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(to)), "f"(values[0]),
                 "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
  else
    asm volatile("st.shared.v2.f32 [%0], {%1,%2};" ::"r"(shared_address(to)), "f"(values[0]),
                 "f"(values[1])
                 : "memory");
}

struct Pixel {
  int sample, row, x;

  __device__ Pixel moved(const Plan& plan, int place) const {
    return {sample, row + (place >> plan.width_bits), x + (place & ((1 << plan.width_bits) - 1))};
  }
};

// A pixel owns the outputs that its first taps land on, and the last of a row owns the rest as
// well.
struct Owned {
  int origin, begin, end, top;

  __device__ Owned(const Plan& plan, const Pixel& pixel) {
    const Axis& x = plan.window.x();
    origin = pixel.x * x.stride - x.pad;
    begin = max(-origin, 0);
    end = min(pixel.x == x.input - 1 ? INT32_MAX : x.stride, x.output - origin);
    top = pixel.row * plan.window.y().stride - plan.crop;
  }
};

// A zero weight for a tap that a phase lacks turns an infinite feature into NaN.
template <class T>
__device__ __noinline__ void recompute_nans(const Plan& plan, const ConvolutionBuffers<T>& buffers,
                                            Pixel pixel) {
  const Axis &y = plan.window.y(), &x = plan.window.x();
  const Owned owned(plan, pixel);
  for (int out = 0; out < plan.out_channels; ++out)
    for (int row = max(owned.top, 0); row < min(owned.top + y.stride, y.output); ++row)
      for (int tap = owned.begin; tap < owned.end; ++tap) {
        const int64_t index =
            ((int64_t{pixel.sample} * plan.out_channels + out) * y.output + row) * x.output +
            owned.origin + tap;
        if (isnan(float(buffers.y[index]))) convolve_one<true>(plan, buffers, index);
      }
}

template <class T>
__device__ __forceinline__ void add_products(const Plan& plan, const ConvolutionBuffers<T>& buffers,
                                             const Pixel& pixel, const float* products,
                                             const float* biases) {
  const Axis &y = plan.window.y(), &x = plan.window.x();
  const Owned owned(plan, pixel);
  const int plane = plan.window.outputs, to_next_tap = x.stride * kProductPitch - 1,
            to_next_row = x.kernel * kProductPitch;
  T* first = buffers.y + int64_t{pixel.sample} * plan.out_channels * plane + owned.origin;
  // NaN if any output is.
  float total = 0;
#pragma unroll 1
  for (int tap = owned.begin; tap < owned.end; ++tap) {
    bool meets[kMostTaps];
#pragma unroll
    for (int back = 0; back < kMostTaps; ++back)
      meets[back] = back <= pixel.x && tap + back * x.stride < x.kernel;
#pragma unroll 1
    for (int out = 0; out < plan.out_channels; ++out) {
      const int begin = max(owned.top, 0), end = min(owned.top + y.stride, y.output);
      const float *product = products + tap * kProductPitch +
                             (out * y.stride + begin - owned.top) * to_next_row,
                  bias = biases[out];
      T* to = first + (int64_t{out} * plane + tap);
#pragma unroll 1
      for (int row = begin * x.output; row < end * x.output;
           row += x.output, product += to_next_row) {
        float sum = bias;
#pragma unroll
        for (int back = 0; back < kMostTaps; ++back)
          if (meets[back]) sum += product[back * to_next_tap];
        *advanced(to, 1, row) = T(plan.epilogue.activate(sum));
        total += sum;
      }
    }
  }
  if (isnan(total) && plan.taps * y.stride != y.kernel) recompute_nans(plan, buffers, pixel);
}

template <class T, int kPairs, class Layout>
__global__ void __launch_bounds__(kThreadsOf<Layout>, Layout::kBlocks)
    multiply(const __grid_constant__ Plan plan,
             const __grid_constant__ ConvolutionBuffers<T> buffers, const T* __restrict__ padded,
             const uint4* __restrict__ fragments) {
  constexpr int kSlices = Layout::kSlices, kThreads = kThreadsOf<Layout>;
  using S = Stage<T, kPairs, kSlices>;
  // A lane reads runs of 8 bytes, and the warp's 8 runs are a span.
  constexpr int kRun = 8 / sizeof(T), kSpan = 8 * kRun, kSpans = Layout::kWarpPixels / kSpan;
  S* stages = dynamic_shared<S>();
  const int width = 1 << plan.width_bits, height = plan.window.y().input,
            plane = height * plan.pitch;
  Pixel corner{int(blockIdx.x)};
  corner.x = take(corner.sample, plan.across) * (width - kOverlap);
  corner.row = take(corner.sample, plan.down) * (kPixels >> plan.width_bits);

  // Three threads in four copy the same vector of a few channels. The others copy the weights.
  constexpr int kCopiers = kThreads * 3 / 4, kVectors = kStagedPixels / kPerVector<T>,
                kPart = S::kDepth * kVectors / kCopiers;
  const int place = threadIdx.x % kVectors * kPerVector<T>, part = threadIdx.x / kVectors * kPart;
  const Pixel copied = corner.moved(plan, place);
  const int row = copied.row - plan.lead;
  const T* source = padded + (int64_t{copied.sample} * plan.in_channels + part) * plane +
                    row * plan.pitch + copied.x;
  const bool inside =
      within(row, height) && copied.x < plan.pitch && place < kPixels + (plan.taps - 1) * width;
  int available = inside ? plan.in_channels - part : 0;

  const int lane = threadIdx.x % kWarp,
            pixel = threadIdx.x / kWarp * Layout::kWarpPixels + lane / 4 * kRun;
  const float bias = buffers.bias_of(min(int(threadIdx.x), plan.out_channels - 1));
  float sums[kSpans][kRun / 2][2 * kPairs][4] = {};
  run_pipeline<Layout::kBuffers>(
      ceil_div(plan.slices, kSlices),
      [&](int stage, int buffer) {
        if (threadIdx.x < kCopiers) {
          copy_async<16, kPart, sizeof(T) == 2>(&stages[buffer].pixels[part][place], source,
                                                available, S::kPitch, plane);
          source = advanced(source, S::kDepth, plane);
          available -= S::kDepth;
          return;
        }
        await_previous_kernel();
        const int count = kSlices * plan.slice_fragments(),
                  end = plan.slices * plan.slice_fragments() - stage * count;
#pragma unroll 1
        for (int at = threadIdx.x - kCopiers; at < count; at += kThreads - kCopiers)
          copy_async<16>(stages[buffer].weights + at, fragments + (stage * count + at), at < end);
      },
      [&](int buffer) {
        const T* pixels = &stages[buffer].pixels[lane % 4][pixel];
        const uint4* weights = stages[buffer].weights + lane;
#pragma unroll 1
        for (int tap = 0; tap < plan.taps; ++tap, pixels += width, weights += kPairs * kWarp)
#pragma unroll
          for (int slice = 0; slice < kSlices; ++slice) {
            Fragment a[kSpans][kRun];
#pragma unroll
            for (int span = 0; span < kSpans; ++span)
              load_columns<kRun>(pixels + slice * kProductDepth<T> * S::kPitch + span * kSpan,
                                 S::kPitch, a[span]);
#pragma unroll
            for (int pair = 0; pair < kPairs; ++pair) {
              const uint4 both = weights[(slice * plan.taps * kPairs + pair) * kWarp];
              const Fragment b[] = {{both.x, both.y}, {both.z, both.w}};
#pragma unroll
              for (int at = 0; at < kSpans * kRun; ++at) {
                const int span = at / kRun, two = at % kRun / 2, tile = at % 2;
                multiply_add<T>(sums[span][two][2 * pair + tile], a[span][2 * two],
                                a[span][2 * two + 1], b[tile]);
              }
            }
          }
      });

  static_assert((kPairs * kPairColumns + 1) * sizeof(float[kProductPitch]) <=
                kSharedBytes<T, kPairs, Layout>);
  auto* products = dynamic_shared<float[kProductPitch]>();
#pragma unroll
  for (int at = 0; at < kSpans * 4 * kPairs; ++at) {
    const int span = at % kSpans, tile = at / kSpans / 2, column = at / kSpans % 2;
    float values[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = sums[span][i / 2][tile][i % 2 * 2 + column];
    store_shared(&products[tile * 8 + lane % 4 * 2 + column][pixel + span * kSpan], values);
  }
  if (threadIdx.x < plan.out_channels) products[kPairs * kPairColumns][threadIdx.x] = bias;
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < kPixels; at += kThreads) {
    const Pixel own = corner.moved(plan, at);
    if (own.x < plan.window.x().input && (corner.x == 0 || own.x >= corner.x + kOverlap))
      add_products(plan, buffers, own, products[0] + at, products[kPairs * kPairColumns]);
  }
}

// What depends on the weight and the attributes alone.
bool has_few_outputs(const Convolution& shape) {
  const Axis &y = shape.window.y(), &x = shape.window.x();
  return shape.window.rank <= 2 && shape.groups == 1 && y.dilation == 1 && x.dilation == 1 &&
         double(shape.out_channels) * y.stride * x.kernel <= kMostPairs * kPairColumns &&
         ceil_div(x.kernel, x.stride) <= kMostTaps && ceil_div(y.kernel, y.stride) <= kMostTaps &&
         shape.in_channels <= kMaxExtent;
}

// The weights' fragments, then the input with padded rows.
double needed_bytes(const Call& call, const Convolution& shape) {
  const Axis &y = shape.window.y(), &x = shape.window.x();
  const int size = size_of(call.type());
  const double slices = ceil_div(shape.in_channels, 32 / size);
  return slices * ceil_div(y.kernel, y.stride) * kMostPairs * kWarp * sizeof(uint4) +
         double(shape.batch) * shape.in_channels * y.input * round_up(int64_t{x.input} * size, 16);
}

size_t workspace(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  return has_few_outputs(shape) ? std::min(needed_bytes(call, shape), call.workspace_limit()) : 0;
}

bool applies(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const Axis &y = shape.window.y(), &x = shape.window.x();
  return has_tensor_cores(call) && has_few_outputs(shape) && y.pad >= 0 && x.pad >= 0 &&
         double(shape.batch) * (y.output + 2.0 * y.stride + y.input + y.pad) *
                 (x.output + double(x.input) * x.stride + kOverlap) <
             kMaxTunedOffset &&
         needed_bytes(call, shape) <= call.workspace_limit() &&
         device_limits().shared_bytes >= kSharedBytes<__half, kMostPairs, Shallow>;
}

void run(const Call& call) {
  const Plan plan(call.geometry<Convolution>(), size_of(call.type()));
  const Axis &y = plan.window.y(), &x = plan.window.x();
  with_feature_type(call, [&]<class T>(T) {
    const ConvolutionBuffers<T> buffers(call);
    const PackWeights<T> packing{plan, buffers.weight, static_cast<uint4*>(call.launch.workspace)};
    const T* padded = buffers.x;
    if (plan.pitch != x.input || !call.inputs[0].aligned(16)) {
      T* copy = reinterpret_cast<T*>(packing.fragments + packing.count);
      copy_padded<T, 1>(call,
                        {int64_t{plan.batch} * plan.in_channels, y.input, x.input, plan.pitch,
                         plan.window.inputs, x.input, 1},
                        {buffers.x}, copy);
      padded = copy;
    }
    // After the padding, since only the threads that copy weights await the previous kernel.
    launch_elements(call, packing);
    with_constant<1, kMostPairs>(plan.pairs, [&]<int kPairs>(Constant<kPairs>) {
      const auto run_with = [&]<class Layout>(Layout) {
        const Grid grid{.blocks = plan.batch * plan.across * plan.down,
                        .threads = kThreadsOf<Layout>,
                        .shared_bytes = kSharedBytes<T, kPairs, Layout>,
                        .starts_early = true};
        launch(multiply<T, kPairs, Layout>, call, grid, plan, buffers, padded, packing.fragments);
      };
      if (plan.slices >= kDeepSlices &&
          device_limits().shared_bytes >= kSharedBytes<T, kPairs, Deep>)
        run_with(Deep{});
      else
        run_with(Shallow{});
    });
  });
}

}  // namespace

const Kernel kCudaFewOutputsMma{"few_outputs_mma", run, applies, workspace};

}  // namespace trt_plugins::deconv
