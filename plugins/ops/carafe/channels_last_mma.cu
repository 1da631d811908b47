// CARAFE at scale 2 with channels last, on tensor cores. A warp takes 64 channels of a patch (see
// band.cuh), a few rows high. A lane loads a vector of channels of two columns, and regroups them
// into matrix rows. The products leave it with the same vector of two outputs, so features never
// pass through shared memory.
//
// A block takes 4 x 8 feature pixels. This kernel takes half-precision calls with a window size of
// 3, 5 or 7, whose groups are at least two whole vectors of channels.
#include "ops/carafe/band.cuh"
#include "ops/carafe/channels_last.cuh"

namespace trt_plugins::carafe {
namespace {

// A block's tile, in feature pixels. It has one output for each thread.
constexpr int kColumns = 8, kRows = 4, kOutputWidth = kColumns * kScale,
              kOutputRows = kRows * kScale;
constexpr int kThreads = kOutputWidth * kOutputRows;
constexpr int kVector = 8, kWarpChannels = kTileLines * kVector;

template <int kKernel>
constexpr int kPatches = kColumns / Patch<kKernel>::kPixels;
template <int kKernel>
constexpr int kBlockChannels = kThreads / kWarp / kPatches<kKernel> * kWarpChannels;

struct Tiling {
  // On a small map, several blocks share the channels of a tile.
  Divisor shares, groups, across, down;
};

// The band's zeros turn an infinite or NaN feature into NaN in outputs that never read it.
template <class P, class T>
__device__ __noinline__ void recompute(const Plain<T>& plain, Tile tile, int channel, int x) {
  const int end = min(tile.top * kScale + kOutputRows, plain.output_height);
  for (int y = tile.top * kScale + P::own_y(); y < end; y += P::kHeight)
    for (int at = 0; at < 2 * kVector; ++at)
      if (x + at / kVector < plain.output_width)
        plain.template compute<1>(int64_t{tile.sample} * plain.groups + tile.group,
                                  channel + at % kVector, y, x + at / kVector);
}

template <class T, int kKernel, bool kResidual>
__global__ void __launch_bounds__(kThreads, kResidual      ? 2
                                            : kKernel == 7 ? 3
                                                           : 4)
    reassemble(const __grid_constant__ Plain<T> shape, const Tiling tiling) {
  using P = Patch<kKernel>;
  // A patch has this many matrices, one below the other.
  constexpr int kMatricesDown = kOutputRows / P::kHeight;
  __shared__ uint4 bands[kMatricesDown][kKernel][kPatches<kKernel> * kTileLines];
  Tile tile{int(blockIdx.x)};
  const int share = take(tile.sample, tiling.shares);
  tile.group = take(tile.sample, tiling.groups);
  tile.left = take(tile.sample, tiling.across) * kColumns;
  tile.top = take(tile.sample, tiling.down) * kRows;

  // Warps take the patches in turn, and then further channels.
  const int warp = threadIdx.x / kWarp, patch = warp % kPatches<kKernel>,
            pitch = shape.features.pixel_step;
  const int left = tile.left + patch * P::kPixels;
  const int column = left - kKernel / 2 + SumTile::column(0);
  int channel = share * kBlockChannels<kKernel> + warp / kPatches<kKernel> * kWarpChannels +
                own_line() * kVector;
  uint4 loaded[kRows + kKernel - 1][2];
  const auto load_features = [&] {
    const T* from = &shape.features(tile.sample, tile.group * shape.channels + channel, 0) +
                    ((tile.top - kKernel / 2) * shape.width + column) * pitch;
#pragma unroll
    for (int at = 0; at < 2 * (kRows + kKernel - 1); ++at) {
      const int row = at / 2, which = at % 2;
      const bool inside = channel < shape.channels &&
                          within(tile.top - kKernel / 2 + row, shape.height) &&
                          within(column + which, shape.width);
      loaded[row][which] = inside ? __ldg(reinterpret_cast<const uint4*>(
                                        advanced(from + which * pitch, row, shape.width * pitch)))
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
      bands[y / P::kHeight][i][P::column_of(y, x)] = band_row<kKernel>(masks + i * kKernel, x);
  }
  __syncthreads();

  if (left * kScale >= shape.output_width) return;
  const int x = left * kScale + P::own_x(), y = tile.top * kScale + P::own_y();
  while (channel - own_line() * kVector < shape.channels) {
    HalfRowTile features[kRows + kKernel - 1][kVector / 2];
#pragma unroll
    for (int row = 0; row < kRows + kKernel - 1; ++row)
      HalfRowTile::from_columns(loaded[row][0], loaded[row][1], features[row]);

    const int64_t start = shape.output.offset(tile.sample, tile.group * shape.channels + channel,
                                              y * shape.output_width + x);
    const int columns = channel < shape.channels ? shape.output_width - x : 0,
              rows = shape.output_height - y;
    const auto vector_at = [&](const T* map, int matrix_row, int which) {
      return reinterpret_cast<uint4*>(advanced(const_cast<T*>(map) + start + which * pitch,
                                               matrix_row * P::kHeight,
                                               shape.output_width * pitch));
    };
    uint4 residuals[kMatricesDown][2];
#pragma unroll
    for (int at = 0; kResidual && at < 2 * kMatricesDown; ++at) {
      const int matrix_row = at / 2, which = at % 2;
      residuals[matrix_row][which] = matrix_row * P::kHeight < rows && which < columns
                                         ? __ldcs(vector_at(shape.residual, matrix_row, which))
                                         : uint4{};
    }

    bool wrote_nan = false;
#pragma unroll
    for (int matrix_row = 0; matrix_row < kMatricesDown; ++matrix_row) {
      SumTile sums[kVector / 2];
#pragma unroll
      for (int i = 0; i < kKernel; ++i) {
        const HalfColumnTile band = HalfColumnTile::load(&bands[matrix_row][i][patch * kTileLines]);
#pragma unroll
        for (int pair = 0; pair < kVector / 2; ++pair)
          sums[pair].add_product<T>(features[matrix_row * P::kHeight / kScale + i][pair], band);
      }
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        float values[kVector] = {};
        if constexpr (kResidual) unpack<kVector, T>(residuals[matrix_row][which], values);
#pragma unroll
        for (int c = 0; c < kVector; ++c)
          values[c] =
              kResidual ? values[c] + sums[c / 2].at(c % 2, which) : sums[c / 2].at(c % 2, which);
        const uint4 packed = pack<kVector, T>(values);
        if (matrix_row * P::kHeight >= rows || which >= columns) continue;
        wrote_nan |= has_nan<T>(packed);
        __stcs(vector_at(shape.output.data, matrix_row, which), packed);
      }
    }
    if (wrote_nan) recompute<P>(shape, tile, channel, x);
    __syncwarp();
    channel += tiling.shares.value * kBlockChannels<kKernel>;
    load_features();
  }
}

bool applies(const Call& call) {
  const Geometry shape(call);
  return fits_bands(call) && has_32_bit_offsets(call) && has_aligned_vectors(call) &&
         shape.channels % kVector == 0 && shape.channels >= 2 * kVector;
}

void run(const Call& call) {
  const Geometry shape(call);
  const int across = ceil_div(shape.width, kColumns), down = ceil_div(shape.height, kRows);
  const int64_t tiles = int64_t{across} * down * shape.batch * shape.groups;
  const bool are_few = tiles < 2 * device_limits().multiprocessors;
  with_feature_type(call, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2)
      with_constant<3, 5, 7>(shape.kernel, [&]<int kKernel>(Constant<kKernel>) {
        const Plain<T> plain(call);
        const int shares = are_few ? ceil_div(shape.channels, kBlockChannels<kKernel>) : 1;
        launch(plain.residual ? reassemble<T, kKernel, true> : reassemble<T, kKernel, false>, call,
               {tiles * shares, kThreads}, plain, {shares, shape.groups, across, down});
      });
  });
  clear_padding(call);
}

}  // namespace

const Kernel kCudaVectorsMma{"vectors_mma", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::carafe
