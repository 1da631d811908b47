#include "ops/common/transposed.h"
#include "ops/common/vector.cuh"

namespace trt_plugins {
namespace {

constexpr int kThreads = 256, kTileBits = 12, kMostChannelBits = 6;
constexpr int kTile = 1 << kTileBits, kPerThread = kTile / kThreads;

// A tile has as few channels as cover the map's, up to 64, and as many pixels as then fit.
struct Tiling {
  int channel_bits;
  int64_t across, down;
};

// A block reads a tile in the order of one layout, and writes it in the order of the other.
template <class Bits>
__global__ void __launch_bounds__(kThreads)
    transpose(const Map<Bits> from, const Map<Bits> to, const Tiling tiling) {
  // Each channel's pixels are followed by a gap, which spreads the channels over the banks.
  constexpr int kGap = sizeof(Bits) == 2 ? 2 : 1;
  __shared__ Bits tile[kTile + (kGap << kMostChannelBits)];
  const int channel_bits = tiling.channel_bits, pixel_bits = kTileBits - channel_bits;
  unsigned sample = blockIdx.x;
  const int64_t first_channel = int64_t{take(sample, tiling.down)} << channel_bits;
  const int64_t first_pixel = int64_t{take(sample, tiling.across)} << pixel_bits;
  const int channels = min(from.channels - first_channel, int64_t{kTile});
  const int pixels = min(from.pixels - first_pixel, int64_t{kTile});

  // Calls visit(number, the map's element, its place in the tile, whether it is padding).
  const auto for_each_element = [&](const Map<Bits>& map, int stored_channels, auto visit) {
    Bits* corner = &map(sample, first_channel, first_pixel);
#pragma unroll
    for (int number = 0; number < kPerThread; ++number) {
      const int at = number * kThreads + threadIdx.x;
      const int channel = map.channels_last ? at & ((1 << channel_bits) - 1) : at >> pixel_bits;
      const int pixel = map.channels_last ? at >> channel_bits : at & ((1 << pixel_bits) - 1);
      if (channel < stored_channels && pixel < pixels)
        visit(number, corner + map.offset(0, channel, pixel),
              (channel << pixel_bits) + channel * kGap + pixel, channel >= channels);
    }
  };
  Bits values[kPerThread];
  for_each_element(from, channels,
                   [&](int number, Bits* source, int, bool) { values[number] = __ldg(source); });
  for_each_element(from, channels,
                   [&](int number, Bits*, int place, bool) { tile[place] = values[number]; });
  __syncthreads();
  const int stored =
      to.channels_last ? min(to.pixel_step - first_channel, int64_t{kTile}) : channels;
  for_each_element(to, stored, [&](int, Bits* target, int place, bool is_padding) {
    *target = is_padding ? Bits{} : tile[place];
  });
}

void copy(const Call& call, const Tensor& from, const Tensor& to) {
  const int channel_bits =
      std::min<int>(std::bit_width(uint64_t(to.pitch() - 1)), kMostChannelBits);
  const Tiling tiling{channel_bits, ceil_div(to.count(2), kTile >> channel_bits),
                      ceil_div(to.pitch(), 1 << channel_bits)};
  with_constant<2, 4, 8>(size_of(to.type), [&]<int kBytes>(Constant<kBytes>) {
    using Bits = Word<kBytes>;
    launch(transpose<Bits>, call, {to[0] * tiling.across * tiling.down, kThreads}, Map<Bits>(from),
           Map<Bits>(to), tiling);
  });
}

size_t workspace(const Call& call) {
  const RowMajorCopies copies(call, nullptr);
  return std::min<double>(
      copies.bytes + workspace_bound(call.op.cuda, copies.call_like(call, call.launch)),
      call.workspace_limit());
}

// Null if there is none but the plain one, which needs no copies.
const Kernel* row_major_kernel(const Call& call) {
  const RowMajorCopies copies(call, nullptr);
  const size_t room = workspace(call);
  if (room < copies.bytes) return nullptr;
  const Kernel* kernel =
      choose_kernel(call.op.cuda, copies.call_like(call, call.launch), room - copies.bytes);
  return kernel->is_plain() ? nullptr : kernel;
}

void run(const Call& call) {
  const RowMajorCopies copies(call, call.launch.workspace);
  Launch rest = call.launch;
  rest.workspace = static_cast<char*>(rest.workspace) + copies.bytes;
  rest.workspace_bytes -= copies.bytes;
  copies.run(call, *row_major_kernel(call), rest, copy);
}

}  // namespace

const Kernel kCudaTransposed{"transposed", run,
                             [](const Call& call) { return row_major_kernel(call) != nullptr; },
                             workspace, Layout::ChannelsLast};

}  // namespace trt_plugins
