// The CUDA side of transposed.h: copies between the two layouts, and the kernel that uses them.
#include "ops/common/transposed.h"
#include "ops/common/vector.cuh"

namespace trt_plugins {
namespace {

constexpr int kThreads = 256, kPerThread = 16, kTile = kThreads * kPerThread;

// A block reads a tile in the order of one layout, and writes it in the order of the other. The
// tile has kChannels, and as many pixels as then fit.
template <class Bits, int kChannels, bool kToChannelsLast>
__global__ void __launch_bounds__(kThreads)
    transpose(const Map<Bits> from, const Map<Bits> to, const Divisor down, const Divisor across) {
  constexpr int kPixels = kTile / kChannels;
  // A gap after each channel spreads the channels over the banks.
  __shared__ Bits tile[kChannels][kPixels + (sizeof(Bits) == 2 ? 2 : 1)];
  int sample = blockIdx.x;
  const int first_channel = take(sample, down) * kChannels,
            first_pixel = take(sample, across) * kPixels;
  const int channels = from.channels - first_channel, pixels = from.pixels - first_pixel;

  // Calls visit(number, the map's element, channel, pixel) for the thread's part of the tile.
  const auto for_each_element = [&]<bool kChannelsLast>(std::bool_constant<kChannelsLast>,
                                                        const Map<Bits>& map, int stored_channels,
                                                        auto visit) {
    constexpr int kLine = kChannelsLast ? kChannels : kPixels;
    const int step = kChannelsLast ? map.pixel_step : map.channel_step;
    const int own_line = threadIdx.x / kLine, own_in_line = threadIdx.x % kLine;
    Bits* first = advanced(&map(sample, first_channel, first_pixel) + own_in_line, own_line, step);
#pragma unroll
    for (int number = 0; number < kPerThread; ++number) {
      const int lines = number * kThreads / kLine, along_line = number * kThreads % kLine;
      const int line = own_line + lines, in_line = own_in_line + along_line;
      const int channel = kChannelsLast ? in_line : line, pixel = kChannelsLast ? line : in_line;
      if (channel < stored_channels && pixel < pixels)
        visit(number, advanced(first, lines, step) + along_line, channel, pixel);
    }
  };
  constexpr std::bool_constant<kToChannelsLast> kOfTarget;
  constexpr std::bool_constant<!kToChannelsLast> kOfSource;
  Bits values[kPerThread];
  for_each_element(kOfSource, from, channels,
                   [&](int number, Bits* source, int, int) { values[number] = __ldg(source); });
  for_each_element(kOfSource, from, channels, [&](int number, Bits*, int channel, int pixel) {
    tile[channel][pixel] = values[number];
  });
  __syncthreads();
  for_each_element(kOfTarget, to, kToChannelsLast ? to.pixel_step - first_channel : channels,
                   [&](int, Bits* target, int channel, int pixel) {
                     *target = channel < channels ? tile[channel][pixel] : Bits{};
                   });
}

void copy(const Call& call, const Tensor& from, const Tensor& to) {
  const int channels = to.pitch() <= 4 ? 4 : to.pitch() <= 16 ? 16 : 64;
  const int down = ceil_div(to.pitch(), channels), across = ceil_div(to.count(2), kTile / channels);
  with_constant<2, 4, 8>(size_of(to.type), [&]<int kBytes>(Constant<kBytes>) {
    with_constant<4, 16, 64>(channels, [&]<int kChannels>(Constant<kChannels>) {
      using Bits = Word<kBytes>;
      launch(to.is_channels_last() ? transpose<Bits, kChannels, true>
                                   : transpose<Bits, kChannels, false>,
             call, {to[0] * across * down, kThreads}, Map<Bits>(from), Map<Bits>(to), down, across);
    });
  });
}

size_t workspace(const Call& call) {
  const RowMajorCopies copies(call, nullptr);
  const Call row_major = copies.call_like(call, call.launch);
  const size_t of_kernel = workspace_bound(call.op.cuda, row_major);
  // Only packed weights may take the call past its limit.
  const bool has_weight = std::ranges::any_of(
      call.op.inputs, [](const Port& port) { return std::string_view(port.name) == "weight"; });
  const double excess = has_weight ? std::max(of_kernel - row_major.workspace_limit(), 0.0) : 0;
  return std::min<double>(copies.bytes + of_kernel, call.workspace_limit() + excess);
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

bool applies(const Call& call) {
  const auto fits_32_bits = [](const Tensor& map) {
    return std::max(map.pitch(), map.count(2)) < kMaxTunedOffset;
  };
  return std::ranges::all_of(call.inputs, fits_32_bits) &&
         std::ranges::all_of(call.outputs, fits_32_bits) && row_major_kernel(call);
}

void run(const Call& call) {
  const RowMajorCopies copies(call, call.launch.workspace);
  Launch rest = call.launch;
  rest.workspace = static_cast<char*>(rest.workspace) + copies.bytes;
  rest.workspace_bytes -= copies.bytes;
  copies.run(call, *row_major_kernel(call), rest, copy);
}

}  // namespace

const Kernel kCudaTransposed{"transposed", run, applies, workspace, Layout::ChannelsLast};

}  // namespace trt_plugins
