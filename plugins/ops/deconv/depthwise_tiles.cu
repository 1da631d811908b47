// Row-major depthwise deconvolution with any kernel, stride, dilation and rank. A block stages the
// inputs of a tile. A thread sums a few outputs of a row that share their weights, so
// that each next tap needs just one more input. The sums pass through shared memory, and so leave
// in whole vectors whatever the width.
//
// This kernel takes the depthwise calls that depthwise.cu does not, if a tile fits in shared
// memory.
#include "ops/common/pipeline.cuh"
#include "ops/convolution/activated.cuh"
#include "ops/deconv/depthwise_tiles_plan.cuh"

namespace trt_plugins::deconv {
namespace {

using namespace depthwise_tiles;

constexpr int kTapsAtOnce = 6;

// An output's first tap along an axis, and the staged input that it meets.
struct FirstTap {
  int tap, input;
};

// Into shared memory, from output `first` on, `step` apart and up to `end`. Written plainly, every
// store works out its address from the start, in eight instructions.
template <bool kHasGaps>
__device__ __forceinline__ void store_spaced(const float (&values)[kOutputs], float* sums,
                                             int first, int step, int end) {
  const unsigned start = shared_address(sums);
  // Without gaps, counting in addresses saves an instruction per store.
  const auto count = [&](int output) { return kHasGaps ? output : start + output * 4; };
  unsigned at = count(first);
#pragma unroll
  for (float value : values) {
    asm volatile("{.reg .pred fits; setp.lt.u32 fits, %2, %3; @fits st.shared.f32 [%0], %1;}" ::"r"(
                     kHasGaps ? start + with_gaps(at) * 4 : at),
                 "f"(value), "r"(at), "r"(count(end))
                 : "memory");
    at += count(step) - count(0);
  }
}

template <int kFirst, bool kDilated>
struct Tile : OutputTile<kFirst> {
  using Base = OutputTile<kFirst>;
  using Base::first_input, Base::first_reach, Base::first_plane, Base::planes, Base::columns;
  // Rows of a volume are short, so a warp stores to many, and their sums would share banks.
  static constexpr bool kHasGaps = kMaxAxes - kFirst > 2;
  const Plan& plan;

  __device__ explicit Tile(const Plan& plan) : Base(plan), plan(plan) {}

  // With zeros around the map.
  template <class T>
  __device__ void stage_inputs(const T* x, float* staged) const {
#pragma unroll 1
    for (int piece = threadIdx.x; piece < planes * int(plan.input_rows) * plan.pieces.value;
         piece += kThreads) {
      int rest = piece;
      const int column = first_input[kLastAxis] + take(rest, plan.pieces) * kPiece;
      int width = plan.axes[kLastAxis].input, step = width, in_plane = column;
#pragma unroll
      for (int at = kLastAxis - 1; at >= kFirst; --at) {
        const int position = first_input[at] + take(rest, plan.axes[at].inputs);
        if (within(position, plan.axes[at].input))
          in_plane += position * step;
        else
          width = 0;
        step *= plan.axes[at].input;
      }
      const T* from = advanced(x + int64_t{first_plane + rest} * step, 1, in_plane);
      T loaded[kPiece];
#pragma unroll
      for (int at = 0; at < kPiece; ++at)
        loaded[at] = within(column + at, width) ? __ldg(from + at) : T(0.0f);
#pragma unroll
      for (int at = 0; at < kPiece; at += 4)
        *reinterpret_cast<float4*>(staged + piece * kPiece + at) = {loaded[at], loaded[at + 1],
                                                                    loaded[at + 2], loaded[at + 3]};
    }
  }

  __device__ int channel_of(int plane) const {
    plane += first_plane;
    return take(plane, plan.channels);
  }

  // Weights are not staged, since a tile may need only a few rows of a large kernel.
  template <class T>
  __device__ void prefetch_weights(const ConvolutionBuffers<T>& buffers) const {
    if (threadIdx.x >= planes) return;
    prefetch(buffers.weight + channel_of(threadIdx.x) * plan.taps);
    if (buffers.bias) prefetch(buffers.bias + channel_of(threadIdx.x));
  }

  // Of the output at this position in the tile. If it has none, the tap lies past the kernel.
  __device__ FirstTap first_tap(int at, int position) const {
    const TiledAxis& axis = plan.axes[at];
#pragma unroll 1
    for (int tap = 0;; ++tap) {
      // From a stride earlier, since an output between two windows may lie before the first input.
      int input = first_reach[at] + position - tap * axis.dilation + axis.stride;
      const int remainder = take(input, axis.by_stride);
      if (!kDilated) return {remainder, input - 1};
      if (remainder == 0) return {tap, input - 1};
      if (tap + 1 == min(plan.steps[at].tap, axis.kernel)) return {axis.kernel, 0};
    }
  }

  template <class T>
  __device__ void add_row(FirstTap first, const float* row, const T* weights,
                          float (&sums)[kOutputs]) const {
    const TiledAxis& axis = plan.axes[kLastAxis];
    const int step = kDilated ? plan.steps[kLastAxis].input : 1;
    row += first.input;
#pragma unroll 1
    for (int tap = first.tap; tap < axis.kernel; row -= kTapsAtOnce * step) {
      float storage[kTapsAtOnce + kOutputs];
      float* values = storage + kTapsAtOnce;
#pragma unroll
      for (int at = 1; at < kOutputs; ++at) values[at] = row[at * step];
#pragma unroll
      for (int back = 0; back < kTapsAtOnce; ++back) {
        values[-back] = row[-back * step];
        const float weight = __ldg(advanced(weights, 1, tap));
#pragma unroll
        for (int at = 0; at < kOutputs; ++at) sums[at] += values[at - back] * weight;
        tap += plan.steps[kLastAxis].tap;
        if (tap >= axis.kernel) return;
      }
    }
  }

  // Adds the taps of the axes from kAxis on. `row` and `tap_row` count along those before.
  template <int kAxis, class T>
  __device__ void add_taps(const FirstTap (&first)[kMaxAxes], int row, int tap_row,
                           const float* inputs, const T* weights, float (&sums)[kOutputs]) const {
    const TiledAxis& axis = plan.axes[kAxis];
    if constexpr (kAxis == kLastAxis) {
      add_row(first[kLastAxis], inputs + row * plan.pieces.value * kPiece,
              advanced(weights, 1, tap_row * axis.kernel), sums);
    } else {
#pragma unroll 1
      for (FirstTap at = first[kAxis]; at.tap < axis.kernel;
           at.tap += plan.steps[kAxis].tap, at.input -= plan.steps[kAxis].input)
        add_taps<kAxis + 1>(first, row * axis.inputs.value + at.input,
                            tap_row * axis.kernel + at.tap, inputs, weights, sums);
    }
  }

  // `begin` is the number of the tile's first output.
  template <class T>
  __device__ void sum_item(int item, const float* inputs, const ConvolutionBuffers<T>& buffers,
                           float* results, int begin) const {
    const int period = plan.period, phase = take(item, plan.phases);
    const int column = take(item, plan.runs) * kOutputs * period + phase;
    const int row_start = begin + item * columns;
    FirstTap first[kMaxAxes];
    first[kLastAxis] = first_tap(kLastAxis, column);
#pragma unroll
    for (int at = kLastAxis - 1; at >= kFirst; --at)
      first[at] = first_tap(at, take(item, plan.axes[at].outputs));
    const int plane = item, channel = channel_of(plane);
    if (column >= columns) return;

    const float bias = buffers.bias_of(channel);
    float sums[kOutputs];
#pragma unroll
    for (float& sum : sums) sum = bias;
    add_taps<kFirst>(first, plane, channel, inputs, buffers.weight, sums);
    store_spaced<kHasGaps>(sums, results, row_start + column, period, row_start + columns);
  }
};

template <class T, int kAxes, bool kDilated>
__global__ void __launch_bounds__(kThreads)
    deconvolve(const __grid_constant__ Plan plan,
               const __grid_constant__ ConvolutionBuffers<T> buffers) {
  float* sums = dynamic_shared<float>();
  float* inputs = sums + plan.inputs_start;
  const Tile<kMaxAxes - kAxes, kDilated> tile(plan);
  tile.prefetch_weights(buffers);
  tile.stage_inputs(buffers.x, inputs);
  __syncthreads();
  const AlignedOutputs<T> outputs(buffers.y + tile.offset, tile.rows * tile.columns);
#pragma unroll 1
  for (int item = threadIdx.x; item < tile.rows * plan.runs.value * plan.phases.value;
       item += kThreads)
    tile.sum_item(item, inputs, buffers, sums, outputs.begin);
  __syncthreads();
  const auto sum_at = [&](int at) { return sums + (tile.kHasGaps ? with_gaps(at) : at); };
  outputs.template write<kThreads>(
      [&](int at) {
        float values[kPerVector<T>];
#pragma unroll
        for (int part = 0; part < kPerVector<T>; part += 4)
          load_aligned<4>(sum_at(at) + part, values + part);
        return pack_activated<T>(values, plan.epilogue);
      },
      [&](int at) { return T(plan.epilogue.activate(*sum_at(at))); });
}

bool applies(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const Window& window = shape.window;
  const auto fits_32_bits = [](const Axis& axis) {
    return (1.0 * axis.kernel + kOutputs * axis.stride) * axis.dilation + std::abs(axis.pad) <
           kMaxTunedOffset / 4;
  };
  if (shape.in_channels != 1 || shape.out_channels != 1 ||
      !std::ranges::all_of(window.axes, fits_32_bits) ||
      std::max({window.inputs, window.outputs, call.inputs[1].count(),
                int64_t{shape.batch} * shape.groups}) >= kMaxTunedOffset)
    return false;
  const Plan plan(shape);
  return plan.fits() && plan.count <= INT32_MAX;
}

void run(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const Plan plan(shape);
  const bool is_dilated =
      std::ranges::any_of(plan.axes, [](const Axis& axis) { return axis.dilation > 1; });
  with_feature_type(call, [&]<class T>(T) {
    launch(is_dilated || shape.window.rank > 3 ? deconvolve<T, kMaxAxes, true>
           : shape.window.rank == 3            ? deconvolve<T, 3, false>
                                               : deconvolve<T, 2, false>,
           call, {plan.count, kThreads, size_t(plan.shared_bytes)}, plan,
           ConvolutionBuffers<T>(call));
  });
}

}  // namespace

const Kernel kCudaDepthwiseTiles{"depthwise_tiles", run, applies};

}  // namespace trt_plugins::deconv
