// A channels-last deconvolution with few outputs, in one launch. The weight already is a matrix:
//
//   products[pixel, output channel x tap] = Σ x[pixel, channel] * weight[channel, output channel x
//   tap]
//
// A block keeps it in shared memory. Each of its teams multiplies tiles of pixels straight from
// global memory, and adds up the products that land on each output. Teams share the weight because
// loads in flight need room in the L1 cache, which is what shared memory leaves over.
//
// Pixels may start anywhere in a 16-byte chunk, but every eighth one starts at the same place. So a
// warp takes every eighth pixel, loads aligned chunks, and moves the weight's rows to match.
#include "ops/common/barrier.cuh"
#include "ops/common/channel_runs.cuh"
#include "ops/common/tiles.cuh"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv {
namespace {

constexpr int kWarps = 8, kTeamThreads = kWarps * kWarp, kMostTeams = 3;
constexpr int kTileHeight = kTileLines, kTileWidth = 2 * kWarps;
[[maybe_unused]] constexpr int kPixels = kTileHeight * kTileWidth;
// In floats, between the products of adjacent rows of pixels and of adjacent columns of the weight.
// With these a warp's accesses share no bank.
[[maybe_unused]] constexpr int kRowPitch = kTileWidth + 1, kColumnPitch = 140;
// Per output and axis.
constexpr int kMostTaps = 4;
// The weight's columns are the rows of the products, and are taken in whole groups of tiles.
constexpr int kTileColumns = 2 * kTileLines, kTilesPerGroup = 2, kMostGroups = 3;
constexpr int kGroupColumns = kTilesPerGroup * kTileColumns;

// Lanes read rows of the staged weight that lie a chunk of channels apart. With these gaps, they
// share no bank.
HOST_DEVICE constexpr int row_offset(int row, int groups, int element_size) {
  const int row_bytes = groups * kGroupColumns * element_size + (element_size == 2 ? 16 : 0);
  return row * row_bytes + row / (16 / element_size) * 32;
}

// Pixel p gives the outputs from p * stride - pad on, with the `halo` pixels before it.
struct TileAxis : Axis {
  int halo, first, advance;
  Divisor tiles;

  TileAxis(const Axis& axis, int tile_size)
      : Axis(axis),
        halo((kernel - 1) / stride),
        first(pad / stride - halo),
        advance(tile_size - halo),
        tiles(ceil_div((output - 1 + pad) / stride + 1 - pad / stride, advance)) {}
};

struct Plan {
  TileAxis y, x;
  Divisor stride_y;
  Epilogue epilogue;
  int in_channels, out_channels, x_pitch, y_pitch, x_count;
  int tiles, columns, groups;
  // A step is a chunk of each pixel for each of the lanes that share it.
  int steps;
  // The staged weight has zeros before its first row and after its last.
  int weight_rows, weight_bytes, product_bytes, teams;
  bool has_partial_chunks;
  // Per row, the chunks if they are aligned, else the elements.
  bool has_weight_chunks;
  Divisor weight_pieces = 1;

  Plan(const Call& call, const Convolution& shape)
      : y(shape.window.y(), kTileHeight),
        x(shape.window.x(), kTileWidth),
        stride_y(y.stride),
        epilogue(shape.epilogue),
        in_channels(shape.in_channels),
        out_channels(shape.out_channels),
        x_pitch(call.inputs[0].pitch()),
        y_pitch(call.outputs[0].pitch()),
        x_count(call.inputs[0].stored_count()),
        tiles(shape.batch * y.tiles.value * x.tiles.value),
        columns(call.inputs[1].count(1)),
        groups(ceil_div(columns, kGroupColumns)) {
    const int size = size_of(call.type()), per_vector = 16 / size;
    const int most_shift = x_pitch % per_vector ? per_vector - 1 : 0;
    has_partial_chunks = most_shift > 0 || in_channels % per_vector != 0;
    steps = ceil_div(in_channels + most_shift, kLanesPerLine * per_vector);
    weight_rows = (steps * kLanesPerLine + 1) * per_vector;
    weight_bytes = row_offset(weight_rows, groups, size);
    product_bytes = columns * kColumnPitch * sizeof(float);
    teams =
        clamp((int(device_limits().shared_bytes) - fixed_bytes()) / product_bytes, 0, kMostTeams);
    has_weight_chunks = columns % per_vector == 0 && call.inputs[1].aligned(16);
    weight_pieces = has_weight_chunks ? columns / per_vector : columns;
  }

  // The weight is followed by x's last chunk, and by each team's products.
  HOST_DEVICE int fixed_bytes() const { return weight_bytes + sizeof(uint4); }
};

template <class T, int kGroups>
__device__ __forceinline__ void stage_weight(const Plan& plan, const T* weight, char* staged) {
  constexpr int kCount = kPerVector<T>;
  const auto for_each_piece = [&](int piece_size, auto copy) {
#pragma unroll 4
    for (int at = threadIdx.x; at < plan.weight_rows * plan.weight_pieces.value; at += blockDim.x) {
      int row = at;
      const int column = take(row, plan.weight_pieces) * piece_size, channel = row - kCount;
      copy(reinterpret_cast<T*>(staged + row_offset(row, kGroups, sizeof(T))) + column,
           weight + (channel * plan.columns + column), within(channel, plan.in_channels));
    }
  };
  if (plan.has_weight_chunks)
    for_each_piece(kCount,
                   [](T* to, const T* from, bool exists) { copy_async<16>(to, from, exists); });
  else
    for_each_piece(1,
                   [](T* to, const T* from, bool exists) { *to = exists ? __ldg(from) : T(0.0f); });
  commit_copies();
}

// A lane's view of the staged weight, for pixels that start `shift` elements into a chunk.
template <class T, int kGroups>
struct WeightReader {
  static constexpr int kCount = kPerVector<T>;
  const char* rows[sizeof(T) == 2 ? 2 : 4];
  static constexpr int kStepBytes = row_offset(kLanesPerLine * kCount, kGroups, sizeof(T));

  __device__ WeightReader(const char* staged, int shift) {
    const auto row_of = [&](int chunk, int element) {
      return staged + row_offset((chunk + 1) * kCount + element - shift, kGroups, sizeof(T));
    };
    if constexpr (sizeof(T) == 2) {
      // A matrix holds one word of the four chunks, in half of a tile's columns.
      const int matrix = lane_number() / 8, line = lane_number() % 8;
#pragma unroll
      for (int part = 0; part < 2; ++part)
        rows[part] = row_of(line / 2, 2 * (2 * part + matrix / 2) + line % 2) +
                     matrix % 2 * sizeof(T[kTileLines]);
    } else {
#pragma unroll
      for (int element = 0; element < 4; ++element)
        rows[element] = row_of(place_in_line(), element) + own_line() * sizeof(T);
    }
  }

  // One of the two parts of a step, with its depth in the order of ColumnTile::from_chunks.
  __device__ RowTile load(int step, int part, int tile) const {
    const int offset = step * kStepBytes + tile * sizeof(T[kTileColumns]);
    RowTile result;
    if constexpr (sizeof(T) == 2) {
      load_matrices<true>(rows[part] + offset, result.words);
    } else {
#pragma unroll
      for (int at = 0; at < 4; ++at)
        result.words[at] = round_to_tf32(reinterpret_cast<const unsigned*>(
            rows[2 * part + at / 2] + offset)[at % 2 * kTileLines]);
    }
    return result;
  }
};

// A lane's chunks of one pixel. A pixel outside the map is all zeros.
template <class T>
struct PixelReader {
  static constexpr int kCount = kPerVector<T>, kStep = kLanesPerLine * kCount;
  const T* first;
  // Of the first chunk's first element, which may belong to the pixel before.
  int channel;
  // Chunks that start before these channels are part of the pixel, and lie wholly inside x.
  int real_end, safe_end;

  __device__ PixelReader(const Plan& plan, const T* x, int pixel, bool inside, int shift)
      : channel(place_in_line() * kCount - shift) {
    const int start = inside ? pixel * plan.x_pitch : 0;
    first = x + (start + channel);
    real_end = inside ? plan.in_channels : -kCount;
    safe_end = min(real_end, plan.x_count - start - kCount + 1);
  }

  __device__ uint4 load(int step) const {
    return channel + step * kStep < safe_end ? load_channels<kCount>(first + step * kStep)
                                             : uint4{};
  }

  // Clears what a loaded chunk holds of other pixels and of padding. The chunk that overhangs x was
  // not loaded, and is taken from `last_chunk`.
  __device__ uint4 trimmed(uint4 chunk, int step, const uint4* last_chunk) const {
    const int begin = channel + step * kStep;
    if (begin >= real_end) return chunk;
    if (begin >= safe_end) chunk = *last_chunk;
    auto elements = bits_as<std::array<Word<sizeof(T)>, kCount>>(chunk);
#pragma unroll
    for (int c = 0; c < kCount; ++c) elements[c] = within(begin + c, real_end) ? elements[c] : 0;
    return bits_as<uint4>(elements);
  }
};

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
#pragma unroll 1
  for (int item = threadIdx.x % kTeamThreads / kPixels; item < plan.out_channels * y.stride;
       item += kTeamThreads / kPixels) {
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

template <class T, int kGroups, int kTiles>
__device__ __forceinline__ void multiply(const Plan& plan, const PixelReader<T> (&pixels)[2],
                                         const WeightReader<T, kGroups>& weight,
                                         const uint4* last_chunk, SumTile (&sums)[kTiles][2]) {
  // As many steps are loaded at once as the sums leave registers for.
  constexpr int kBatch = kGroups == 1 ? 4 : 2;
#pragma unroll 1
  for (int first = 0; first < plan.steps; first += kBatch) {
    uint4 chunks[kBatch][2];
#pragma unroll
    for (int at = 0; at < 2 * kBatch; ++at)
      chunks[at / 2][at % 2] = pixels[at % 2].load(first + at / 2);
#pragma unroll
    for (int at = 0; at < kBatch; ++at) {
      const int step = first + at;
      if (step >= plan.steps) break;
      // Only a pixel's first and last chunk may be partial, and the latter is in one of two steps.
      if (plan.has_partial_chunks && (step == 0 || step + 2 >= plan.steps)) {
        chunks[at][0] = pixels[0].trimmed(chunks[at][0], step, last_chunk);
        chunks[at][1] = pixels[1].trimmed(chunks[at][1], step, last_chunk);
      }
      ColumnTile columns[2][2];
      ColumnTile::from_chunks(as_operand<T>(chunks[at][0]), columns[0]);
      ColumnTile::from_chunks(as_operand<T>(chunks[at][1]), columns[1]);
#pragma unroll
      for (int part = 0; part < 2; ++part)
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const RowTile rows = weight.load(step, part, tile);
          sums[tile][0].template add_product<T>(rows, columns[0][part]);
          sums[tile][1].template add_product<T>(rows, columns[1][part]);
        }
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

template <class T, int kGroups>
__global__ void __launch_bounds__(kMostTeams* kTeamThreads, 1)
    overlap_add(const __grid_constant__ Plan plan,
                const __grid_constant__ ConvolutionBuffers<T> buffers) {
  if constexpr (kHasAmpere) {
    constexpr int kTiles = kGroups * kTilesPerGroup;
    const int team = threadIdx.x / kTeamThreads, first_tile = team * gridDim.x + blockIdx.x;
    char* staged = dynamic_shared<char>();
    uint4* last_chunk = reinterpret_cast<uint4*>(staged + plan.weight_bytes);
    float* products =
        reinterpret_cast<float*>(staged + plan.fixed_bytes() + team * plan.product_bytes);
    stage_weight<T, kGroups>(plan, buffers.weight, staged);
    if (const int overhang = plan.x_count % kPerVector<T>; threadIdx.x < overhang)
      reinterpret_cast<T*>(last_chunk)[threadIdx.x] =
          buffers.x[plan.x_count - overhang + threadIdx.x];
    const WeightReader<T, kGroups> weight(staged, Tile<T>::shift(plan));
    await_copies<0>();
    __syncthreads();

#pragma unroll 1
    for (int number = first_tile; number < plan.tiles; number += plan.teams * gridDim.x) {
      const Tile<T> tile(plan, number);
      SumTile sums[kTiles][2];
      multiply(plan, {tile.reader(plan, buffers.x, 0), tile.reader(plan, buffers.x, 1)}, weight,
               last_chunk, sums);

      synchronize_team<kTeamThreads>(team);
      tile.store(plan, sums, products);
      synchronize_team<kTeamThreads>(team);
      const auto has_taps = [&](int taps) {
        return plan.y.kernel == taps * plan.y.stride && plan.x.kernel == taps * plan.x.stride;
      };
      if (has_taps(2))
        add_products<2, true>(plan, buffers, tile, products);
      else if (has_taps(3))
        add_products<3, true>(plan, buffers, tile, products);
      else if (max(plan.y.halo, plan.x.halo) < 2)
        add_products<2, false>(plan, buffers, tile, products);
      else
        add_products<kMostTaps, false>(plan, buffers, tile, products);
    }
  }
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
         Volume(shape.window.axes).is_modest() &&
         std::max(call.inputs[0].stored_count(), call.outputs[0].stored_count()) <
             kMaxTunedOffset &&
         call.inputs[0].aligned(16) && Plan(call, shape).teams > 0;
}

void run(const Call& call) {
  const Plan plan(call, call.geometry<Convolution>());
  const Grid grid{std::min(plan.tiles, device_limits().multiprocessors),
                  unsigned(plan.teams * kTeamThreads),
                  size_t(plan.fixed_bytes() + plan.teams * plan.product_bytes)};
  with_feature_type(call, [&]<class T>(T) {
    with_constant<1, 2, kMostGroups>(plan.groups, [&]<int kGroups>(Constant<kGroups>) {
      launch(overlap_add<T, kGroups>, call, grid, plan, ConvolutionBuffers<T>(call));
    });
  });
}

}  // namespace

const Kernel kCudaOverlapAddMma{"overlap_add_mma", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::deconv
