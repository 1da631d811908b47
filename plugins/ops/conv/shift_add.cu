// A convolution with very few outputs, such as a network's last layer. As columns of a matrix
// product they would be mostly padding, so the taps of the last two axes, the plane, become columns
// too. A block takes a tile of one plane of y, and the pixels of x that the tile reads:
//
//   products[out, plane tap, pixel] = Σ x[outer tap, pixel, channel] * weight[...]
//   y[out, position] = Σ products[out, plane tap, position + shift(plane tap)]
//
// No two warps read the same part of x, so it goes straight from the L2 cache into registers.
//
// This kernel needs tensor cores, and takes calls of either layout with at least 2 input channels
// and fewer than 8 output channels per group. The "outer" taps are those of the axes before the
// plane.
#include "ops/common/tiles.cuh"
#include "ops/conv/conv.h"
#include "ops/convolution/chunked_input.cuh"
#include "ops/convolution/gather_chunks.cuh"

namespace trt_plugins::conv {
namespace {

constexpr int kColumnTiles = 4, kColumns = kColumnTiles * kTileLines;
constexpr int kRowTiles = 2, kLanePixels = 2 * kRowTiles, kWarpPixels = kLanePixels * kTileLines;
constexpr int kMostWarps = 10;
// The depth is every chunk of channels under every outer tap. A lane loads one chunk per step.
constexpr int kStepChunks = kLanesPerLine, kStepsAtOnce = 2, kMostChunks = 2048;
// Each part of the outputs reads x again.
constexpr int kMostParts = 4;
// Two blocks then leave half of Hopper's L1 cache for the weights and the loads under way.
constexpr size_t kMostSharedBytes = 80 << 10;

// What depends on the weight and the attributes alone.
struct Columns {
  int plane_taps, outputs_per_part, parts;
  int chunks_per_tap, chunks, steps;

  static std::optional<Columns> of(const Call& call) {
    const auto& shape = call.geometry<Convolution>();
    const int64_t plane_taps = int64_t{shape.window.y().kernel} * shape.window.x().kernel;
    const int64_t chunks_per_tap = ceil_div(int64_t{shape.in_channels} * size_of(call.type()), 16);
    const double chunks = double(shape.window.taps / plane_taps) * chunks_per_tap;
    if (shape.in_channels < 2 || shape.out_channels < 1 ||
        shape.out_channels > kMostParts * (kColumns / plane_taps) ||
        shape.out_channels >= kTileLines || chunks > kMostChunks)
      return std::nullopt;
    if (shape.groups * chunks * kColumns * kMostParts >= kMaxTunedOffset / 16) return std::nullopt;
    const int parts = ceil_div(shape.out_channels, kColumns / plane_taps);
    return Columns{.plane_taps = int(plane_taps),
                   .outputs_per_part = ceil_div(shape.out_channels, parts),
                   .parts = parts,
                   .chunks_per_tap = int(chunks_per_tap),
                   .chunks = int(chunks),
                   .steps = round_up(ceil_div(int(chunks), kStepChunks), kStepsAtOnce)};
  }

  HOST_DEVICE int used() const { return outputs_per_part * plane_taps; }
  // Of the packed weights, which lie as [group][part][step][column][chunk].
  HOST_DEVICE int64_t chunks_per_part() const { return steps * kColumns * kStepChunks; }
  int64_t packed_chunks(int groups) const { return chunks_per_part() * parts * groups; }
};

struct Plan {
  Convolution shape;
  Columns columns;
  // A tile's outputs along each axis, and the tiles of a plane.
  int height, width, down, across;
  // From one column of the products to the next.
  int product_pitch;
  // In chunks of x.
  int pixel_stride, group_stride;
};

// An item is a chunk.
template <class T>
struct PackWeights {
  Convolution shape;
  Columns columns;
  const T* weight;
  uint4* packed;
  int64_t count;

  __device__ void operator()(int index) const {
    let_next_kernel_start();
    int group = index;
    int outer_tap = take(group, kStepChunks), out = take(group, kColumns);
    outer_tap += take(group, columns.steps) * kStepChunks;
    const bool is_used = out < columns.used() && outer_tap < columns.chunks;
    const int first = take(outer_tap, columns.chunks_per_tap) * kPerVector<T>;
    const int tap = outer_tap * columns.plane_taps + take(out, columns.plane_taps);
    out += take(group, columns.parts) * columns.outputs_per_part;
    uint4 chunk[1];
    gather_chunks(chunk, weight + shape.kernel_offset(group, out, first) + tap, shape.window.taps,
                  is_used && out < shape.out_channels ? shape.in_channels - first : 0);
    packed[index] = as_operand<T>(chunk[0]);
  }
};

HOST_DEVICE int reach_of(const Axis& axis) { return (axis.kernel - 1) * axis.dilation; }

// A tile's outputs along one axis, and the inputs that they read.
struct Extent {
  int first_output, outputs, first_input, inputs;

  __device__ Extent(const Axis& axis, int tile, int size)
      : first_output(tile * size), outputs(min(size, axis.output - first_output)) {
    const int start = first_output * axis.stride - axis.pad;
    const int end = start + (outputs - 1) * axis.stride + reach_of(axis) + 1;
    first_input = max(start, 0);
    inputs = max(min(end, axis.input) - first_input, 0);
  }

  // Among those inputs, the one under the first tap of one of those outputs.
  __device__ int origin(const Axis& axis, int output) const {
    return (first_output + output) * axis.stride - axis.pad - first_input;
  }
};

// Where a chunk of the depth lies, relative to its pixel in the first plane, or -1 for zeros.
__device__ int locate_chunk(const Plan& plan, int output_plane, int number) {
  const Window& window = plan.shape.window;
  bool inside = number < plan.columns.chunks;
  int offset = take(number, plan.columns.chunks_per_tap);
  int stride = window.y().input * window.x().input * plan.pixel_stride;
#pragma unroll 1
  for (int at = kMaxAxes - 3; at >= kMaxAxes - window.rank; --at) {
    const Axis& axis = window.axes[at];
    const int input = take(output_plane, axis.output) * axis.stride - axis.pad +
                      take(number, axis.kernel) * axis.dilation;
    inside &= within(input, axis.input);
    offset += inside ? input * stride : 0;
    stride *= axis.input;
  }
  return inside ? offset : -1;
}

// A warp's pixels, of which each lane knows those on its own lines, times the whole depth.
template <class T>
__device__ __forceinline__ void multiply(const uint4* x, const int (&pixels)[kLanePixels],
                                         const int* chunk_offsets, const uint4* weights, int steps,
                                         SumTile (&sums)[kRowTiles][kColumnTiles]) {
#pragma unroll 1
  for (int first = 0; first < steps; first += kStepsAtOnce) {
    uint4 chunks[kStepsAtOnce][kLanePixels];
#pragma unroll
    for (int step = 0; step < kStepsAtOnce; ++step) {
      const int offset = chunk_offsets[(first + step) * kStepChunks + place_in_line()];
#pragma unroll
      for (int at = 0; at < kLanePixels; ++at)
        chunks[step][at] = offset < 0 ? uint4{} : __ldcg(x + (offset + pixels[at]));
    }
#pragma unroll
    for (int step = 0; step < kStepsAtOnce; ++step) {
      RowTile rows[kRowTiles][2];
#pragma unroll
      for (int row = 0; row < kRowTiles; ++row)
        RowTile::from_chunks(as_operand<T>(chunks[step][2 * row]),
                             as_operand<T>(chunks[step][2 * row + 1]), rows[row]);
#pragma unroll
      for (int column = 0; column < kColumnTiles; ++column, weights += kWarp) {
        ColumnTile columns[2];
        ColumnTile::from_chunks(weights[lane_number()], columns);
#pragma unroll
        for (int half = 0; half < 2; ++half)
#pragma unroll
          for (int row = 0; row < kRowTiles; ++row)
            sums[row][column].template add_product<T>(rows[row][half], columns[half]);
      }
    }
  }
}

__device__ __forceinline__ void store_products(const Plan& plan,
                                               const SumTile (&sums)[kRowTiles][kColumnTiles],
                                               float* products) {
#pragma unroll
  for (int tile = 0; tile < kColumnTiles; ++tile)
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int column = tile * kTileLines + SumTile::column(which);
      if (column >= plan.columns.used()) continue;
#pragma unroll
      for (int at = 0; at < kLanePixels; ++at)
        products[column * plan.product_pitch + at * kTileLines + own_line()] =
            sums[at / 2][tile].at(at % 2, which);
    }
}

// One output of the tile, from its channel's products.
__device__ float add_shifted(const Plan& plan, const Extent& rows, const Extent& columns, int row,
                             int column, const float* products) {
  const Axis &y = plan.shape.window.y(), &x = plan.shape.window.x();
  const int top = rows.origin(y, row), left = columns.origin(x, column);
  float sum = 0;
  for (int i = 0; i < y.kernel; ++i)
    for (int j = 0; j < x.kernel; ++j, products += plan.product_pitch) {
      const int input_row = top + i * y.dilation, input_column = left + j * x.dilation;
      if (within(input_row, rows.inputs) && within(input_column, columns.inputs))
        sum += products[input_row * columns.inputs + input_column];
    }
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kMostWarps* kWarp, 2)
    convolve(const __grid_constant__ Plan plan,
             const __grid_constant__ ConvolutionBuffers<T> buffers, const uint4* x,
             const uint4* weights) {
  if constexpr (kHasAmpere) {
    const Convolution& shape = plan.shape;
    const Axis &down = shape.window.y(), &across = shape.window.x();
    const int plane_outputs = down.output * across.output;
    int sample = blockIdx.x;
    const int part = take(sample, plan.columns.parts), group = take(sample, shape.groups);
    const Extent columns(across, take(sample, plan.across), plan.width);
    const Extent rows(down, take(sample, plan.down), plan.height);
    const int plane = take(sample, int(shape.window.outputs) / plane_outputs);

    int* chunk_offsets = dynamic_shared<int>();
    float* products = dynamic_shared<float>() + plan.columns.steps * kStepChunks;
    for (int at = threadIdx.x; at < plan.columns.steps * kStepChunks; at += blockDim.x)
      chunk_offsets[at] = locate_chunk(plan, plane, at);
    x += sample * shape.window.inputs * plan.pixel_stride + group * plan.group_stride;
    weights += (group * plan.columns.parts + part) * plan.columns.chunks_per_part();
    __syncthreads();
    await_previous_kernel();

    const int pixel_count = rows.inputs * columns.inputs;
    static_assert(kWarpPixels == kWarp);
    for (int first = threadIdx.x - lane_number(); first < pixel_count; first += blockDim.x) {
      int pixels[kLanePixels];
#pragma unroll
      for (int at = 0; at < kLanePixels; ++at) {
        int row = min(first + at * kTileLines + own_line(), pixel_count - 1);
        const int column = columns.first_input + take(row, columns.inputs);
        pixels[at] = ((rows.first_input + row) * across.input + column) * plan.pixel_stride;
      }
      SumTile sums[kRowTiles][kColumnTiles];
      multiply<T>(x, pixels, chunk_offsets, weights, plan.columns.steps, sums);
      store_products(plan, sums, products + first);
    }
    __syncthreads();

    const int first_out = part * plan.columns.outputs_per_part;
    const int outs = min(plan.columns.outputs_per_part, shape.out_channels - first_out);
    for (int at = threadIdx.x; at < outs * rows.outputs * columns.outputs; at += blockDim.x) {
      int out = at;
      const int column = take(out, columns.outputs), row = take(out, rows.outputs);
      const float sum = add_shifted(plan, rows, columns, row, column,
                                    products + out * plan.columns.plane_taps * plan.product_pitch);
      const int channel = group * shape.out_channels + first_out + out;
      const int pixel = plane * plane_outputs + (rows.first_output + row) * across.output +
                        columns.first_output + column;
      buffers.y[buffers.y_strides.offset(sample, channel, pixel)] =
          T(shape.epilogue(sum, buffers.bias_of(channel)));
    }
  }
}

// The outputs of each of the fewest equal tiles that read at most `inputs`. 0 if there are none.
int tile_size(const Axis& axis, int inputs) {
  if (inputs >= axis.input) return axis.output;
  if (inputs <= reach_of(axis)) return 0;
  const int most = (inputs - reach_of(axis) - 1) / axis.stride + 1;
  return ceil_div(axis.output, ceil_div(axis.output, most));
}

int inputs_of(const Axis& axis, int outputs) {
  return std::min((outputs - 1) * axis.stride + reach_of(axis) + 1, axis.input);
}

// Lanes store columns two apart, which this puts eight banks apart.
constexpr int kProductGap = 4;

std::optional<Plan> plan_of(const Call& call) {
  const auto& shape = call.geometry<Convolution>();
  const auto columns = Columns::of(call);
  const ChunkedInput input(call, Remainder::MustBeZero);
  const int per_chunk = 16 / size_of(call.type());
  if (!columns || !input.is_possible() || !shape.axes_fit_32_bits() ||
      double(shape.window.inputs) * input.pitch >= kMaxTunedOffset ||
      call.outputs[0].count() >= kMaxTunedOffset)
    return std::nullopt;

  constexpr int kMostPixels = 3 * kMostWarps * kWarpPixels, kUsualWidth = 40;
  const Axis &y = shape.window.y(), &x = shape.window.x();
  const int room = std::min(kMostSharedBytes, device_limits().shared_bytes) / sizeof(float) -
                   columns->steps * kStepChunks;
  const int pixels =
      std::min((room / columns->used() - kProductGap) / kWarpPixels * kWarpPixels, kMostPixels);
  const int width = tile_size(x, std::max(kUsualWidth, pixels / y.input));
  if (width == 0) return std::nullopt;
  const int height = tile_size(y, pixels / inputs_of(x, width));
  if (height == 0) return std::nullopt;
  return Plan{.shape = shape,
              .columns = *columns,
              .height = height,
              .width = width,
              .down = ceil_div(y.output, height),
              .across = ceil_div(x.output, width),
              .product_pitch =
                  round_up(inputs_of(y, height) * inputs_of(x, width), kWarpPixels) + kProductGap,
              .pixel_stride = int(input.pitch / per_chunk),
              .group_stride = int(input.group_stride / per_chunk)};
}

size_t workspace(const Call& call) {
  const auto columns = Columns::of(call);
  if (!columns) return 0;
  return columns->packed_chunks(call.geometry<Convolution>().groups) * sizeof(uint4) +
         std::min(ChunkedInput(call, Remainder::MustBeZero).copied_bytes, call.workspace_limit());
}

bool applies(const Call& call) { return has_tensor_cores(call) && plan_of(call); }

void run(const Call& call) {
  const Plan plan = *plan_of(call);
  const Convolution& shape = plan.shape;
  const int64_t packed_chunks = plan.columns.packed_chunks(shape.groups);
  uint4* packed = static_cast<uint4*>(call.launch.workspace);

  const int64_t planes = shape.window.outputs / shape.window.y().output / shape.window.x().output;
  const int warp_loads = plan.product_pitch / kWarpPixels;
  const int warps = ceil_div(warp_loads, ceil_div(warp_loads, kMostWarps));
  const Grid grid{
      .blocks = shape.batch * planes * plan.down * plan.across * shape.groups * plan.columns.parts,
      .threads = unsigned(warps * kWarp),
      .shared_bytes = plan.columns.steps * kStepChunks * sizeof(int) +
                      plan.columns.used() * plan.product_pitch * sizeof(float),
      .starts_early = true};
  with_feature_type(call, [&]<class T>(T) {
    const ConvolutionBuffers<T> buffers(call);
    launch_elements(call,
                    PackWeights<T>{shape, plan.columns, buffers.weight, packed, packed_chunks});
    const void* x = ChunkedInput(call, Remainder::MustBeZero).prepare(packed + packed_chunks);
    launch(convolve<T>, call, grid, plan, buffers, static_cast<const uint4*>(x), packed);
  });
  clear_padding(call);
}

}  // namespace

const Kernel kCudaShiftAddMma{"shift_add_mma", run, applies, workspace};
const Kernel kCudaShiftAddChannelsMma{"shift_add_channels_mma", run, applies, workspace,
                                      Layout::ChannelsLast};

}  // namespace trt_plugins::conv
