// CorrLookup on the GPU, for either layout. Neighbouring pixels look at nearly the same window. So
// a warp takes a small tile of pixels, and walks the box around their windows in one level. The
// products at integer positions go into a table per pixel, which is blended once. Pixels far from
// the others are handled in further rounds.
//
// This kernel takes any call whose tables fit in shared memory and whose copy fits the workspace,
// and uses tensor cores for the half types.
//
// On CUDA cores, the needed multiply-adds are 63% of the instructions, and 64% of the issue slots
// are used. Blocks of 1x2, 1x3, 1x4 or 4x1 tiles are no faster, and three blocks per multiprocessor
// with more registers are 3 to 10% slower. Row-major maps cost a tenth more, all of it for the
// copy.
#include "ops/corr_lookup/walks.cuh"

namespace trt_plugins::corr_lookup {
namespace {

// A block is a square of tiles, which share their windows through the L1 cache.
constexpr int kBlockSide = 2, kWarps = kBlockSide * kBlockSide;
// One box serves all pixels if it is no larger than this many windows for every 8 of them.
// Otherwise it serves those within reach of the first.
constexpr int kMostWindows = 3, kReach = 5;

// What blending needs of a pixel.
struct alignas(16) Blend {
  float up, down, right;
  // -1 beyond the map.
  int pixel;
};

struct Tiling {
  int tile_width, tile_height, across, down;
  TableShape table;
  size_t shared_bytes;

  Tiling(const Geometry& shape, int pixels)
      : tile_width(shape.along_x ? pixels : 4),
        tile_height(pixels / tile_width),
        across(ceil_div(shape.width, kBlockSide * tile_width)),
        down(ceil_div(shape.height, kBlockSide * tile_height)),
        table{shape.along_x ? 1 : shape.span_y() + 1, shape.span_x() + 1} {
    // An odd number of vectors puts the pixels' tables in different banks.
    table.size = (ceil_div(table.rows * table.columns, 4) | 1) * 4;
    shared_bytes = kWarps * pixels * (sizeof(float) * table.size + sizeof(Blend));
  }
};

template <int kGroup>
__device__ int least_of_pixels(int value) {
#pragma unroll
  for (int distance = kGroup; distance < kWarp; distance *= 2)
    value = min(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

// Lanes follow the order of the output: its channels if they are last, else the pixels.
template <int kPixels, class T>
__device__ __forceinline__ void write_blended(const Geometry& shape, const TableShape& table,
                                              const float* tables, const Blend* blends,
                                              const Map<T>& output, T* first) {
  const auto along_row = [](const float* cell, float right) {
    return cell[0] * (1 - right) + cell[1] * right;
  };
  const int lane = lane_number();
  if (output.channels_last) {
    for (int channel = lane; channel < shape.span_x() * shape.span_y(); channel += kWarp) {
      int column = channel;
      const int row = take(column, shape.span_y());
      const float* cell = tables + row * table.columns + column;
#pragma unroll 4
      for (int pixel = 0; pixel < kPixels; ++pixel, cell += table.size) {
        const Blend blend = blends[pixel];
        const float below = shape.along_x ? 0 : along_row(cell + table.columns, blend.right);
        const float value = along_row(cell, blend.right) * blend.up + below * blend.down;
        if (blend.pixel >= 0) first[blend.pixel * output.pixel_step + channel] = T(value);
      }
    }
    return;
  }
  constexpr int kGroup = kWarp / kPixels;
  const int pixel = lane / kGroup, first_column = lane % kGroup;
  const Blend blend = blends[pixel];
  for (int column = first_column; blend.pixel >= 0 && column < shape.span_x(); column += kGroup) {
    const float* cell = tables + pixel * table.size + column;
    T* to = first + column * shape.span_y() * output.channel_step + blend.pixel;
    float above = along_row(cell, blend.right);
    for (int row = 0; row < shape.span_y(); ++row, to += output.channel_step) {
      cell += table.columns;
      const float below = shape.along_x ? 0 : along_row(cell, blend.right);
      *to = T(above * blend.up + below * blend.down);
      above = below;
    }
  }
}

template <class T, class Walk>
__global__ void __launch_bounds__(kWarps* kWarp, Walk::kBlocks)
    look_up(const __grid_constant__ Geometry shape, const __grid_constant__ Tiling tiling,
            const __grid_constant__ PixelMaps maps, const __grid_constant__ Map<T> output) {
  constexpr int kPixels = Walk::kPixels, kGroup = Walk::kGroup;
  const TableShape& table = tiling.table;
  const int lane = threadIdx.x, warp = threadIdx.z * kBlockSide + threadIdx.y;
  const int pixel_in_warp = lane / kGroup, lane_in_group = lane % kGroup;
  int block = blockIdx.x, row = pixel_in_warp;
  const int x = (take(block, tiling.across) * kBlockSide + threadIdx.y) * tiling.tile_width +
                take(row, tiling.tile_width);
  const int y = (take(block, tiling.down) * kBlockSide + threadIdx.z) * tiling.tile_height + row;
  const int level = take(block, shape.levels), sample = block;
  const bool exists = x < shape.width && y < shape.height;
  const int own_pixel = exists ? y * shape.width + x : 0;
  const Target target = exists ? shape.target(sample, level, own_pixel) : Target{};

  Blend* const blends = dynamic_shared<Blend>() + warp * kPixels;
  float* const tables = reinterpret_cast<float*>(dynamic_shared<Blend>() + kWarps * kPixels) +
                        warp * kPixels * table.size;
  for (int at = lane; at < kPixels * table.size / 4; at += kWarp)
    reinterpret_cast<uint4*>(tables)[at] = {};
  const float norm = rsqrtf(shape.channels);
  if (lane_in_group == 0)
    blends[pixel_in_warp] = {(1 - target.down) * norm, target.down * norm, target.right,
                             exists ? own_pixel : -1};

  const int height = shape.level_heights[level], width = shape.level_widths[level];
  const int top = max(target.top, 0), bottom = min(target.top + table.rows, height);
  const int left = max(target.left, 0), right = min(target.left + table.columns, width);
  const auto bounding_box = [&](bool is_included) {
    Box box{least_of_pixels<kGroup>(is_included ? top : height),
            least_of_pixels<kGroup>(is_included ? left : width)};
    box.rows = -least_of_pixels<kGroup>(is_included ? -bottom : 0) - box.top;
    box.columns = -least_of_pixels<kGroup>(is_included ? -right : 0) - box.left;
    return box;
  };
  bool waiting = target.usable && top < bottom && left < right;
  await_previous_kernel();
  while (const unsigned rest = __ballot_sync(kWholeWarp, waiting)) {
    bool is_included = waiting;
    Box box = bounding_box(is_included);
    if (box.rows * box.columns > kMostWindows * table.size * kPixels / 8) {
      const int dy = target.top - __shfl_sync(kWholeWarp, target.top, __ffs(rest) - 1);
      const int dx = target.left - __shfl_sync(kWholeWarp, target.left, __ffs(rest) - 1);
      box = bounding_box(is_included &= abs(dy) <= kReach && abs(dx) <= kReach);
    }
    __syncwarp();
    Walk::walk({maps, table, maps.of(0, sample), maps.of(1 + level, sample), width, box, own_pixel,
                is_included ? box.top - target.top : table.rows, box.left - target.left, tables});
    waiting &= !is_included;
  }
  __syncwarp();
  const int channels = shape.span_x() * shape.span_y();
  write_blended<kPixels>(shape, table, tables, blends, output,
                         &output(sample, level * channels, 0));
  if (output.channels_last && exists && level == 0)
    for (int spare = output.channels + lane_in_group; spare < output.pixel_step; spare += kGroup)
      output(sample, spare, own_pixel) = T(0.0f);
}

size_t workspace(const Call& call) {
  return std::min(call.inputs[0][0] * copy_bytes(call), call.workspace_limit());
}

template <class Walk>
bool applies(const Call& call) {
  return copy_bytes(call) < kMaxTunedOffset &&
         call.inputs[0][0] * copy_bytes(call) <= call.workspace_limit() &&
         Tiling(Geometry(call), Walk::kPixels).shared_bytes <= device_limits().shared_bytes;
}

bool applies_on_tensor_cores(const Call& call) {
  return is_half(call.type()) && device_limits().architecture >= 80 &&
         applies<OnTensorCores<__half>>(call);
}

template <class T, class Walk>
void run_with(const Call& call) {
  const Geometry shape(call);
  const Tiling tiling(shape, Walk::kPixels);
  const Grid grid{.blocks = int64_t{shape.batch} * shape.levels * tiling.across * tiling.down,
                  .threads = {kWarp, kBlockSide, kBlockSide},
                  .shared_bytes = tiling.shared_bytes,
                  .starts_early = needs_copy(call)};
  launch(look_up<T, Walk>, call, grid, shape, tiling, prepare_maps<T>(call),
         Map<T>(call.outputs[0]));
}

void run_on_cuda_cores(const Call& call) {
  with_feature_type(call, [&]<class T>(T) { run_with<T, OnCudaCores<T>>(call); });
}

void run_on_tensor_cores(const Call& call) {
  with_feature_type(call, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) run_with<T, OnTensorCores<T>>(call);
  });
}

}  // namespace

const Kernel kCudaTiledMma{"tiled_mma", run_on_tensor_cores, applies_on_tensor_cores, workspace};
const Kernel kCudaTiled{"tiled", run_on_cuda_cores, applies<OnCudaCores<float>>, workspace};
const Kernel kCudaChannelsLastMma{"channels_last_mma", run_on_tensor_cores, applies_on_tensor_cores,
                                  workspace, Layout::ChannelsLast};
const Kernel kCudaChannelsLast{"channels_last_fma", run_on_cuda_cores, applies<OnCudaCores<float>>,
                               workspace, Layout::ChannelsLast};

}  // namespace trt_plugins::corr_lookup
