// Row-major CARAFE at scale 2, on tensor cores. band.cuh says what a patch and a band are. 16
// channels of a patch's outputs are a product of [channel, row x column] features and the bands,
// which a warp keeps in registers while it loops over the channels.
//
// A block takes a tile that is 16 feature pixels wide, in some of the channels, and a warp one or
// two of its rows. This kernel takes half-precision calls with a window size of 3, 5 or 7 and at
// least 8 channels per group.
#include "ops/carafe/band.cuh"

namespace trt_plugins::carafe {
namespace {

constexpr int kChannels = 16;
constexpr int kWarps = 4, kThreads = kWarps * kWarp, kTileWidth = kWarp / kScale;
constexpr int kBlocksPerMultiprocessor = 3, kSetupCost = 16;
// Pairs of pixels between two staged channels: an odd multiple of 4, so a tile meets each bank
// once.
constexpr int kStagedPairs = 124;

template <int kKernel>
struct Layout : Patch<kKernel> {
  using P = Patch<kKernel>;
  // A warp takes some rows of the block's tile, as patches side by side and matrices below them.
  static constexpr int kWarpRows = kKernel <= 5 ? 2 : 1, kTileRows = kWarps * kWarpRows;
  static constexpr int kOutputRows = kWarpRows * kScale;
  static constexpr int kPatches = kTileWidth / P::kPixels, kMatricesDown = kOutputRows / P::kHeight;
  static constexpr int kRowPairs = (kTileWidth - P::kPixels + kTileLines) / 2;
  static constexpr int kResultPairs = kOutputRows * kTileWidth + 4;

  using Bands = HalfColumnTile[kMatricesDown][kKernel][kPatches];
  union OfWarp {
    uint4 columns[kKernel][kPatches * kTileLines];
    unsigned results[kChannels][kResultPairs];
  };
};

struct Tiling {
  int across, down, channels, chunks;
};

// Two rows of the window make one product of the full depth.
__device__ __forceinline__ RowTile joined(const HalfRowTile& first, const HalfRowTile& second) {
  return {first.words[0], first.words[1], second.words[0], second.words[1]};
}

__device__ __forceinline__ ColumnTile joined(HalfColumnTile first, HalfColumnTile second) {
  return {first.word, second.word};
}

// A lane reads the masks of one column of outputs, so that loads are contiguous and a softmax stays
// within the lane. They become tiles on their way through `scratch`.
template <class T, int kKernel, class L = Layout<kKernel>>
__device__ __forceinline__ void load_bands(const Geometry& shape, const T* masks,
                                           int64_t sample_group, int first_y, int first_x,
                                           typename L::OfWarp& scratch, typename L::Bands& bands) {
  constexpr int kOutputRows = L::kOutputRows, kPerLoad = kWarp / kTileLines;
  const int lane = threadIdx.x % kWarp, step = shape.output_plane();
  T own[kOutputRows][kKernel * kKernel];
#pragma unroll
  for (int y = 0; y < kOutputRows; ++y) {
    const T* from =
        masks + shape.mask_offset(sample_group, min(first_y + y, shape.height * kScale - 1),
                                  min(first_x + lane, shape.width * kScale - 1));
#pragma unroll
    for (int tap = 0; tap < kKernel * kKernel; ++tap, from += step) own[y][tap] = __ldg(from);
  }
#pragma unroll
  for (int y = 0; y < kOutputRows; ++y) {
    if (shape.from_logits) normalize(own[y]);
#pragma unroll
    for (int i = 0; i < kKernel; ++i)
      scratch.columns[i][L::column_of(y, lane)] = band_row<kKernel>(own[y] + i * kKernel, lane);
    if ((y + 1) % L::kHeight) continue;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kKernel; ++i)
#pragma unroll
      for (int first = 0; first < L::kPatches; first += kPerLoad) {
        unsigned words[kPerLoad];
        load_matrices(&scratch.columns[i][first * kTileLines + lane], words);
#pragma unroll
        for (int at = 0; at < kPerLoad; ++at) bands[y / L::kHeight][i][first + at] = {words[at]};
      }
    __syncwarp();
  }
}

// A warp's outputs of some channels, which start at (channel, y, x).
struct Corner {
  int64_t sample_group;
  int channel, channels, y, x;
};

// The band's zeros turn an infinite or NaN feature into NaN in outputs that never read it.
template <class T>
__device__ __noinline__ void recompute(const Plain<T>& plain, Corner corner, int rows) {
  const int x = corner.x + threadIdx.x % kWarp, end_y = min(corner.y + rows, plain.output_height);
  for (int c = 0; x < plain.output_width && c < corner.channels; ++c)
    for (int y = corner.y; y < end_y; ++y)
      plain.template compute<1>(corner.sample_group, corner.channel + c, y, x);
}

// Adjacent lanes write adjacent pieces of a row, so that each store fills whole sectors. Says
// whether the lane met a NaN. A residual is added to the rounded result, as a separate layer would.
template <int kPiece, bool kResidual, class L, class T>
__device__ __forceinline__ bool write(const Plain<T>& plain, const Corner& corner,
                                      const unsigned (*results)[L::kResultPairs]) {
  constexpr int kOutputRows = L::kOutputRows;
  using Piece = Word<kPiece * sizeof(T)>;
  constexpr int kPerRow = kTileWidth * kScale / kPiece, kPerChannel = kPerRow * kOutputRows;
  constexpr int kAdvance = ceil_div(kWarp, kPerChannel);
  // The residuals of this many channels are fetched together.
  constexpr int kBatch = kResidual ? 4 * kAdvance : kChannels;
  const int width = plain.output_width, height = plain.output_height, plane = width * height;
  bool wrote_nan = false;
#pragma unroll
  for (int piece = threadIdx.x % kWarp, end = piece + kPerChannel; piece < end; piece += kWarp) {
    const int first = piece / kPerChannel, x = corner.x + piece % kPerRow * kPiece,
              y = corner.y + piece / kPerRow % kOutputRows;
    const int channels = x < width && y < height ? corner.channels : 0;
    const int64_t start =
        (corner.sample_group * plain.channels + corner.channel + first) * plane + y * width + x;
    T* to = plain.output.data + start;
    const T* residual = plain.residual + start;
#pragma unroll(kResidual ? 1 : 2)
    for (int batch = 0; batch < kChannels; batch += kBatch) {
      Piece addends[kBatch / kAdvance];
#pragma unroll
      for (int c = 0; kResidual && c < kBatch; c += kAdvance, residual += kAdvance * plane)
        if (first + batch + c < channels)
          addends[c / kAdvance] = __ldcs(reinterpret_cast<const Piece*>(residual));
#pragma unroll
      for (int c = 0; c < kBatch; c += kAdvance, to += kAdvance * plane) {
        const Piece packed =
            reinterpret_cast<const Piece*>(results[first + batch + c])[piece % kPerChannel];
        if (first + batch + c >= channels) continue;
        wrote_nan |= has_nan<T>(packed);
        __stcs(reinterpret_cast<Piece*>(to),
               kResidual ? add_packed<T>(packed, addends[c / kAdvance]) : packed);
      }
    }
  }
  return wrote_nan;
}

template <class T, int kKernel, bool kResidual>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    reassemble(const __grid_constant__ Plain<T> plain, Tiling tiling) {
  using L = Layout<kKernel>;
  constexpr int kWarpRows = L::kWarpRows, kTileRows = L::kTileRows, kRowPairs = L::kRowPairs;
  __shared__ unsigned staged[2][kChannels][kStagedPairs];
  __shared__ typename L::OfWarp of_warp[kWarps];
  Geometry shape = plain;
  shape.scale = kScale;
  const int warp = threadIdx.x / kWarp;
  int block = blockIdx.x;
  const int first_channel = take(block, tiling.chunks) * tiling.channels;
  const int left = take(block, tiling.across) * kTileWidth,
            top = take(block, tiling.down) * kTileRows;
  const int64_t sample_group = block, first_plane = sample_group * shape.channels + first_channel;
  const int channels = min(tiling.channels, shape.channels - first_channel);
  const int plane = shape.plane(), output_width = plain.output_width;

  // Each thread fetches the same pair of pixels of every channel.
  const unsigned staged_row = threadIdx.x / kRowPairs, pair = threadIdx.x % kRowPairs;
  const int row = top + staged_row - kKernel / 2, column = left + pair * 2 - kKernel / 2;
  const bool fetches = threadIdx.x < (kTileRows + kKernel - 1) * kRowPairs,
             has_row = fetches && within(row, shape.height);
  const bool has_low = has_row && within(column, shape.width),
             has_high = has_row && within(column + 1, shape.width);
  const auto* source = reinterpret_cast<const unsigned short*>(plain.features.data) +
                       first_plane * plane + row * shape.width + column;
  const bool paired =
      kKernel / 2 % 2 == 0 && shape.width % 2 == 0 && is_aligned<2>(plain.features.data);
  unsigned fetched[kChannels];
  const auto fetch = [&](int remaining) {
    if (paired) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c, source += plane)
        fetched[c] =
            has_low && c < remaining ? __ldg(reinterpret_cast<const unsigned*>(source)) : 0;
      return;
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c, source += plane)
      fetched[c] = (has_low && c < remaining ? __ldg(source) : 0u) |
                   (has_high && c < remaining ? __ldg(source + 1) : 0u) << 16;
  };
  fetch(channels);

  const int first_y = (top + warp * kWarpRows) * kScale;
  typename L::Bands bands;
  load_bands<T, kKernel>(shape, plain.masks.data, sample_group, first_y, left * kScale,
                         of_warp[warp], bands);
  auto& results = of_warp[warp].results;

  bool wrote_nan = false;
  for (int channel = 0, buffer = 0; channel < channels; channel += kChannels, buffer ^= 1) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      if (fetches) staged[buffer][c][threadIdx.x] = fetched[c];
    __syncthreads();
    if (channel + kChannels < channels) fetch(channels - channel - kChannels);

#pragma unroll
    for (int patch = 0; patch < L::kPatches; ++patch) {
      // A tile's rows are channels, and its depth is the 8 columns that the patch reads.
      HalfRowTile rows[kWarpRows + kKernel - 1];
#pragma unroll
      for (int row = 0; row < kWarpRows + kKernel - 1; ++row) {
        const int pair =
            (warp * kWarpRows + row) * kRowPairs + patch * L::kPixels / 2 + place_in_line();
        rows[row] = {staged[buffer][own_line()][pair],
                     staged[buffer][kTileLines + own_line()][pair]};
      }
#pragma unroll
      for (int matrix_row = 0; matrix_row < L::kMatricesDown; ++matrix_row) {
        const int y = matrix_row * L::kHeight;
        const HalfRowTile* window = rows + y / kScale;
        SumTile sums;
#pragma unroll
        for (int i = 0; i + 1 < kKernel; i += 2)
          sums.add_product<T>(joined(window[i], window[i + 1]),
                              joined(bands[matrix_row][i][patch], bands[matrix_row][i + 1][patch]));
        sums.add_product<T>(window[kKernel - 1], bands[matrix_row][kKernel - 1][patch]);
        const int pair = (y + L::own_y()) * kTileWidth + (patch * L::kWidth + L::own_x()) / 2;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float outputs[] = {sums.at(half, 0), sums.at(half, 1)};
          results[half * kTileLines + own_line()][pair] = pack<2, T>(outputs);
        }
      }
    }
    __syncwarp();

    const Corner corner{sample_group, first_channel + channel, min(kChannels, channels - channel),
                        first_y, left * kScale};
    wrote_nan |= output_width % 8 == 0   ? write<8, kResidual, L>(plain, corner, results)
                 : output_width % 4 == 0 ? write<4, kResidual, L>(plain, corner, results)
                                         : write<2, kResidual, L>(plain, corner, results);
  }
  if (__any_sync(kWholeWarp, wrote_nan)) {
    __syncwarp();
    recompute(plain, {sample_group, first_channel, channels, first_y, left * kScale},
              L::kOutputRows);
  }
}

bool applies(const Call& call) {
  const Geometry shape(call);
  return fits_bands(call) && call.outputs[0].aligned(16) && call.outputs[0][3] % 2 == 0 &&
         (call.inputs.size() < 3 || call.inputs[2].aligned(16)) &&
         within(shape.channels - kChannels / 2, kMaxTunedOffset) &&
         shape.output_plane() * shape.kernel * shape.kernel < kMaxTunedOffset;
}

template <class T, int kKernel>
void run_with(const Call& call) {
  const Plain<T> shape(call);
  Tiling tiling{ceil_div(shape.width, kTileWidth),
                ceil_div(shape.height, Layout<kKernel>::kTileRows)};
  const int64_t tiles = int64_t{tiling.across} * tiling.down * shape.batch * shape.groups;
  tiling.channels =
      items_per_block(shape.channels, kChannels, tiles, kBlocksPerMultiprocessor, kSetupCost);
  tiling.chunks = ceil_div(shape.channels, tiling.channels);
  launch(shape.residual ? reassemble<T, kKernel, true> : reassemble<T, kKernel, false>, call,
         {tiles * tiling.chunks, kThreads}, shape, tiling);
}

void run(const Call& call) {
  with_feature_type(call, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2)
      with_constant<3, 5, 7>(Geometry(call).kernel,
                             [&]<int kKernel>(Constant<kKernel>) { run_with<T, kKernel>(call); });
  });
}

}  // namespace

const Kernel kCudaMma{"mma", run, applies};

}  // namespace trt_plugins::carafe
