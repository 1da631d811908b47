// Neighbouring pixels look at nearly the same window. A warp keeps the features of 8 pixels in
// registers, a few channels to a lane, and walks the box around their windows in one level. The
// products at integer positions go into a table, which is blended once. Pixels far from the others
// are handled in further rounds.
#include "ops/corr_lookup/channels_last.cuh"

namespace trt_plugins::corr_lookup {
namespace {

// Four adjacent lanes stand for each pixel, and finish one of four positions each.
constexpr int kPixels = 8, kGroup = kWarp / kPixels;
// Of a lane's channels in one walk.
constexpr int kMostChunks = 2;
// A block is a square of tiles, which share their windows through the L1 cache.
constexpr int kBlockSide = 2, kWarps = kBlockSide * kBlockSide;
// One box serves all pixels if it is no larger than this many windows. Otherwise it serves those
// within reach of the first.
constexpr int kMostWindows = 3, kReach = 5;

struct Tiling : ChannelsLast {
  int tile_width, tile_height, across, down;
  // A pixel's table holds one more row and column than its window.
  int table_rows, table_columns, table_size;

  explicit Tiling(const Geometry& shape)
      : ChannelsLast(shape),
        tile_width(shape.along_x ? kPixels : 4),
        tile_height(kPixels / tile_width),
        across(ceil_div(shape.width, kBlockSide * tile_width)),
        down(ceil_div(shape.height, kBlockSide * tile_height)),
        table_rows(shape.along_x ? 1 : shape.span_y() + 1),
        table_columns(shape.span_x() + 1),
        table_size(round_up(table_rows * table_columns, 2 * kGroup) + kGroup) {}

  size_t shared_bytes() const { return kWarps * kPixels * sizeof(float) * table_size; }
};

struct Box {
  int top, left, rows, columns;
};

__device__ int least_of(int value) {
#pragma unroll
  for (int distance = kGroup; distance < kWarp; distance *= 2)
    value = min(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

// A lane's channels of the warp's pixels. Entry i is of the pixel i ^ own, which lets lanes trade
// halves of their sums without choosing which to send.
template <int kChunks>
struct Features {
  float values[kPixels][kChunks * kChunk];

  // The product of the lane's own pixel, summed over every fourth lane.
  __device__ __forceinline__ float multiply(const float (&other)[kChunks * kChunk]) const {
    constexpr int kHalf = kPixels / 2;
    float sums[kHalf] = {};
#pragma unroll
    for (int first = kHalf; first >= 0; first -= kHalf) {
#pragma unroll
      for (int c = 0; c < kChunks * kChunk; ++c)
#pragma unroll
        for (int i = 0; i < kHalf; ++i) sums[i] += values[first + i][c] * other[c];
#pragma unroll
      for (int i = 0; first && i < kHalf; ++i)
        sums[i] = __shfl_xor_sync(kWholeWarp, sums[i], kHalf * kGroup);
    }
#pragma unroll
    for (int half = kHalf / 2; half; half /= 2)
#pragma unroll
      for (int i = 0; i < half; ++i)
        sums[i] += __shfl_xor_sync(kWholeWarp, sums[half + i], half * kGroup);
    return sums[0];
  }
};

// Adds up a group's parts of two products. The lane with `bit` set gets the second.
__device__ __forceinline__ float trade(float first, float second, int bit) {
  const bool upper = threadIdx.x & bit;
  return (upper ? second : first) + __shfl_xor_sync(kWholeWarp, upper ? first : second, bit);
}

template <class T>
struct Search {
  const Tiling& tiling;
  // The sample's maps from the lane's first chunk on. A spare lane has none, and reads zeros.
  const Chunk<T>* maps;
  bool spare;
  int level_start, level_width, place;
  Target target;
  float* table;

  template <int kChunks>
  __device__ __forceinline__ void fetch(unsigned position, Chunk<T> (&chunks)[kChunks]) const {
    const unsigned step = tiling.chunks * sizeof(Chunk<T>);
    const auto* first = reinterpret_cast<const Chunk<T>*>(reinterpret_cast<const char*>(maps) +
                                                          uint64_t{position} * step);
#pragma unroll
    for (int at = 0; at < kChunks; ++at)
      chunks[at] = kChunks == 1 && spare ? Chunk<T>{} : __ldg(first + at * kWarp);
  }

  template <int kChunks>
  static __device__ __forceinline__ void widen_all(const Chunk<T> (&chunks)[kChunks],
                                                   float* values) {
#pragma unroll
    for (int at = 0; at < kChunks; ++at) unpack<kChunk, T>(chunks[at], values + at * kChunk);
  }

  template <int kChunks>
  __device__ __forceinline__ void walk(const Box& box, bool joins) const {
    constexpr int kAhead = kGroup / kChunks;
    Chunk<T> own[kPixels][kChunks], ahead[kAhead][kChunks];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) fetch(__shfl_xor_sync(kWholeWarp, place, i * kGroup), own[i]);

    // Each lane of a group follows one position: where it lies in the maps, and in the table.
    const int count = box.rows * box.columns,
              corner = level_start + box.top * level_width + box.left;
    const int down = joins ? box.top - target.top : tiling.table_rows,
              across = box.left - target.left;
    const unsigned inverse = (1u << 31) / box.columns + 1;
    const auto follow = [&](int number) {
      const int last = min(number, count - 1), row = __umulhi(2 * last, inverse),
                column = last - row * box.columns;
      const bool wanted = number < count && within(row + down, tiling.table_rows) &&
                          within(column + across, tiling.table_columns);
      return int2{corner + row * level_width + column,
                  wanted ? (row + down) * tiling.table_columns + column + across : -1};
    };
    const int number = threadIdx.x % kGroup;
    int2 next = follow(number);
#pragma unroll
    for (int at = 0; at < kAhead; ++at) fetch(__shfl_sync(kWholeWarp, next.x, at), ahead[at]);
    Features<kChunks> features;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) widen_all(own[i], features.values[i]);

#pragma unroll 1
    for (int first = 0; first < count; first += kGroup) {
      const int2 now = next;
      next = follow(first + kGroup + number);
      float parts[kGroup];
#pragma unroll
      for (int at = 0; at < kGroup; ++at) {
        float values[kChunks * kChunk];
        widen_all(ahead[at % kAhead], values);
        parts[at] = features.multiply(values);
        fetch(
            __shfl_sync(kWholeWarp, at + kAhead < kGroup ? now.x : next.x, (at + kAhead) % kGroup),
            ahead[at % kAhead]);
      }
      const float product = trade(trade(parts[0], parts[1], 1), trade(parts[2], parts[3], 1), 2);
      if (now.y >= 0) table[now.y] += product;
    }
  }
};

// One column of a pixel's window.
template <class T>
__device__ __forceinline__ void blend(const Geometry& shape, const Tiling& tiling,
                                      const Target& target, const float* cell, T* to) {
  const float norm = rsqrtf(shape.channels), up = (1 - target.down) * norm,
              down = target.down * norm;
  const auto along_row = [&] { return cell[0] * (1 - target.right) + cell[1] * target.right; };
  float above = along_row();
  for (int j = 0; j < shape.span_y(); ++j, to += shape.plane()) {
    cell += tiling.table_columns;
    const float below = shape.along_x ? 0 : along_row();
    *to = T(above * up + below * down);
    above = below;
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 4)
    look_up(const __grid_constant__ Geometry shape, const __grid_constant__ Tiling tiling,
            const Chunk<T>* __restrict__ maps, T* __restrict__ output) {
  const int lane = threadIdx.x, pixel = lane / kGroup;
  int block = blockIdx.x, row = pixel;
  const int x = (take(block, tiling.across) * kBlockSide + threadIdx.y) * tiling.tile_width +
                take(row, tiling.tile_width);
  const int y = (take(block, tiling.down) * kBlockSide + threadIdx.z) * tiling.tile_height + row;
  const int level = take(block, shape.levels);
  const int64_t sample = block;
  const bool exists = x < shape.width && y < shape.height;
  const int place = exists ? y * shape.width + x : 0;
  const Target target = exists ? shape.target(sample, level, place) : Target{};
  float* table = dynamic_shared<float>() +
                 ((threadIdx.z * kBlockSide + threadIdx.y) * kPixels + pixel) * tiling.table_size;
  for (int at = lane % kGroup; at < tiling.table_size; at += kGroup) table[at] = 0;

  const int height = shape.level_heights[level], width = shape.level_widths[level];
  const int top = max(target.top, 0), bottom = min(target.top + tiling.table_rows, height);
  const int left = max(target.left, 0), right = min(target.left + tiling.table_columns, width);
  const auto around = [&](bool joins) {
    Box box{least_of(joins ? top : height), least_of(joins ? left : width)};
    box.rows = -least_of(joins ? -bottom : 0) - box.top;
    box.columns = -least_of(joins ? -right : 0) - box.left;
    return box;
  };
  bool waiting = target.usable && top < bottom && left < right;
  await_previous_kernel();
  while (const unsigned rest = __ballot_sync(kWholeWarp, waiting)) {
    bool joins = waiting;
    Box box = around(joins);
    if (box.rows * box.columns > kMostWindows * tiling.table_size) {
      const int dy = target.top - __shfl_sync(kWholeWarp, target.top, __ffs(rest) - 1);
      const int dx = target.left - __shfl_sync(kWholeWarp, target.left, __ffs(rest) - 1);
      box = around(joins &= abs(dy) <= kReach && abs(dx) <= kReach);
    }
    for (int first = 0; first < tiling.chunks;) {
      const bool spare = first + lane >= tiling.chunks,
                 is_full = first + kMostChunks * kWarp <= tiling.chunks;
      const Search<T> search{
          tiling, maps + sample * tiling.positions * tiling.chunks + first + (spare ? 0 : lane),
          spare,  tiling.level_starts[level],
          width,  place,
          target, table};
      __syncwarp();
      if (is_full)
        search.template walk<kMostChunks>(box, joins);
      else
        search.template walk<1>(box, joins);
      first += is_full ? kMostChunks * kWarp : kWarp;
    }
    waiting &= !joins;
  }
  __syncwarp();
  for (int i = lane % kGroup; exists && i < shape.span_x(); i += kGroup)
    blend(shape, tiling, target, table + i,
          output +
              ((sample * shape.levels + level) * shape.span_x() + i) * shape.span_y() *
                  shape.plane() +
              place);
}

double needed_bytes(const Call& call) {
  return call.inputs[0][0] * ChannelsLast::sample_bytes(call);
}

size_t workspace(const Call& call) { return std::min(needed_bytes(call), call.workspace_limit()); }

bool applies(const Call& call) {
  return ChannelsLast::sample_bytes(call) < kMaxTunedOffset &&
         needed_bytes(call) <= call.workspace_limit() &&
         Tiling(Geometry(call)).shared_bytes() <= device_limits().shared_bytes;
}

void run(const Call& call) {
  const Geometry shape(call);
  const Tiling tiling(shape);
  const Grid grid{.blocks = int64_t{shape.batch} * shape.levels * tiling.across * tiling.down,
                  .threads = {kWarp, kBlockSide, kBlockSide},
                  .shared_bytes = tiling.shared_bytes(),
                  .starts_early = true};
  with_feature_type(call, [&]<class T>(T) {
    launch(look_up<T>, call, grid, shape, tiling, make_channels_last<T>(call, shape, tiling),
           call.outputs[0].as<T>());
  });
}

}  // namespace

const Kernel kCudaTiled{"tiled", run, applies, workspace};

}  // namespace trt_plugins::corr_lookup
