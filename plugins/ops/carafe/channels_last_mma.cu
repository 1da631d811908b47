// Doubling with channels last, on tensor cores. A warp takes 64 channels of a quad, a few rows
// high. A lane loads a vector of channels of two columns, and regroups them into matrix rows. The
// products leave it with the same vector of two outputs, so features never pass through shared
// memory.
#include "ops/carafe/band.cuh"
#include "ops/carafe/channels_last.cuh"
#include "ops/common/tiles.cuh"

namespace trt_plugins::carafe {
namespace {

// A block's tile, in feature pixels. It has one output for each thread.
constexpr int kQuads = 2, kRows = 4, kOutputWidth = kQuads * kQuad * kScale,
              kOutputRows = kRows * kScale;
constexpr int kThreads = kOutputWidth * kOutputRows;
constexpr int kVector = 8, kWarpChannels = kTileLines * kVector,
              kBlockChannels = kThreads / kWarp / kQuads * kWarpChannels;

struct Tiling {
  // On a small map, several blocks share the channels of a tile.
  Divisor shares, groups, across, down;
};

// The band's zeros turn an infinite or NaN feature into NaN in outputs that never read it.
template <class T>
__device__ __noinline__ void recompute(const Plain<T>& plain, Tile tile, int channel, int x) {
  for (int y = tile.top * kScale; y < min(tile.top * kScale + kOutputRows, plain.output_height);
       ++y)
    for (int at = 0; at < 2 * kVector; ++at)
      if (x + at / kVector < plain.output_width)
        plain.template compute<1>(int64_t{tile.sample} * plain.groups + tile.group,
                                  channel + at % kVector, y, x + at / kVector);
}

template <class T, int kKernel, bool kResidual>
__global__ void __launch_bounds__(kThreads, kResidual ? 2 : 4)
    reassemble(const __grid_constant__ Plain<T> shape, const Tiling tiling) {
  __shared__ uint4 bands[kOutputRows][kKernel][kOutputWidth];
  Tile tile{int(blockIdx.x)};
  const int share = take(tile.sample, tiling.shares);
  tile.group = take(tile.sample, tiling.groups);
  tile.left = take(tile.sample, tiling.across) * kQuads * kQuad;
  tile.top = take(tile.sample, tiling.down) * kRows;

  // Warps take the quads in turn, and then further channels.
  const int warp = threadIdx.x / kWarp, quad = warp % kQuads, pitch = shape.features.pixel_step;
  const int column = tile.left + quad * kQuad - kKernel / 2 + SumTile::column(0);
  int channel = share * kBlockChannels + warp / kQuads * kWarpChannels + own_line() * kVector;
  uint4 loaded[kRows + kKernel - 1][2];
  const auto load_features = [&] {
    const T* from = &shape.features(tile.sample, tile.group * shape.channels + channel, 0) +
                    ((tile.top - kKernel / 2) * shape.width + column) * pitch;
#pragma unroll
    for (int at = 0; at < 2 * (kRows + kKernel - 1); ++at) {
      const bool inside = channel < shape.channels &&
                          within(tile.top - kKernel / 2 + at / 2, shape.height) &&
                          within(column + at % 2, shape.width);
      loaded[at / 2][at % 2] = inside ? __ldg(reinterpret_cast<const uint4*>(advanced(
                                            from + at % 2 * pitch, at / 2, shape.width * pitch)))
                                      : uint4{};
    }
  };
  load_features();

  {
    const int y = threadIdx.x / kOutputWidth, x = threadIdx.x % kOutputWidth;
    T masks[kKernel * kKernel];
    load_masks(shape, tile, min(tile.top + y / kScale, shape.height - 1),
               min(tile.left + x / kScale, shape.width - 1), y % kScale, x % kScale, masks);
    if (shape.from_logits) normalize(masks);
#pragma unroll
    for (int i = 0; i < kKernel; ++i)
      bands[y][i][x] = band_row<kKernel>(masks + i * kKernel, x / kScale % kQuad);
  }
  __syncthreads();

  const int x = (tile.left + quad * kQuad) * kScale + SumTile::column(0);
  if (x - SumTile::column(0) >= shape.output_width) return;
  while (channel - own_line() * kVector < shape.channels) {
    HalfRowTile features[kRows + kKernel - 1][kVector / 2];
#pragma unroll
    for (int row = 0; row < kRows + kKernel - 1; ++row)
      HalfRowTile::from_columns(loaded[row][0], loaded[row][1], features[row]);

    const int64_t start = shape.output.offset(tile.sample, tile.group * shape.channels + channel,
                                              tile.top * kScale * shape.output_width + x);
    const int columns = channel < shape.channels ? shape.output_width - x : 0,
              rows = shape.output_height - tile.top * kScale;
    const auto vector_at = [&](const T* map, int y, int which) {
      return reinterpret_cast<uint4*>(
          advanced(const_cast<T*>(map) + start + which * pitch, y, shape.output_width * pitch));
    };
    uint4 residuals[kOutputRows][2];
#pragma unroll
    for (int at = 0; kResidual && at < 2 * kOutputRows; ++at)
      residuals[at / 2][at % 2] = at / 2 < rows && at % 2 < columns
                                      ? __ldcs(vector_at(shape.residual, at / 2, at % 2))
                                      : uint4{};

    bool spoiled = false;
#pragma unroll
    for (int y = 0; y < kOutputRows; ++y) {
      SumTile sums[kVector / 2];
#pragma unroll
      for (int i = 0; i < kKernel; ++i) {
        const HalfColumnTile band = HalfColumnTile::load(&bands[y][i][quad * kTileLines]);
#pragma unroll
        for (int pair = 0; pair < kVector / 2; ++pair)
          sums[pair].add_product<T>(features[y / kScale + i][pair], band);
      }
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        float values[kVector] = {};
        if constexpr (kResidual) unpack<kVector, T>(residuals[y][which], values);
#pragma unroll
        for (int c = 0; c < kVector; ++c)
          values[c] =
              kResidual ? values[c] + sums[c / 2].at(c % 2, which) : sums[c / 2].at(c % 2, which);
        const uint4 packed = pack<kVector, T>(values);
        if (y >= rows || which >= columns) continue;
        spoiled |= has_nan<T>(packed);
        __stcs(vector_at(shape.output.data, y, which), packed);
      }
    }
    if (spoiled) recompute(shape, tile, channel, x);
    __syncwarp();
    channel += tiling.shares.value * kBlockChannels;
    load_features();
  }
}

bool applies(const Call& call) {
  const Geometry shape(call);
  return fits_bands(call) && has_narrow_offsets(call) && has_aligned_vectors(call) &&
         shape.channels % kVector == 0 && shape.channels >= 2 * kVector;
}

void run(const Call& call) {
  const Geometry shape(call);
  const int across = ceil_div(shape.width, kQuads * kQuad), down = ceil_div(shape.height, kRows);
  const int64_t tiles = int64_t{across} * down * shape.batch * shape.groups;
  const int shares =
      tiles < 2 * device_limits().multiprocessors ? ceil_div(shape.channels, kBlockChannels) : 1;
  const Tiling tiling{shares, shape.groups, across, down};
  const Grid grid{tiles * shares, kThreads};
  with_feature_type(call, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2)
      with_constant<3, 5>(shape.kernel, [&]<int kKernel>(Constant<kKernel>) {
        const Plain<T> plain(call);
        launch(plain.residual ? reassemble<T, kKernel, true> : reassemble<T, kKernel, false>, call,
               grid, plain, tiling);
      });
  });
  clear_padding(call);
}

}  // namespace

const Kernel kCudaVectorsMma{"vectors_mma", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::carafe
