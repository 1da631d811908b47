#include "ops/convolution/chunked_input.cuh"
#include "ops/convolution/gather_chunks.cuh"

namespace trt_plugins {
namespace {

constexpr int kBlockPixels = 128;

// An item is a chunk. Items walk `side_by_side` chunks of a pixel, then kBlockPixels pixels, then
// the pixels' further chunks.
template <class T>
struct CopyChunks {
  Map<const T> x;
  uint4* copy;
  int in_channels, chunks_per_pixel, all_pixels;
  Divisor side_by_side, runs_per_pixel, chunks_per_group, pixels;
  int64_t count;

  __device__ void operator()(int index) const {
    let_next_kernel_start();
    // Whoever awaits this kernel then awaits the one before it too.
    if (index == count - 1) await_previous_kernel();
    int chunk = take(index, side_by_side), pixel = take(index, kBlockPixels);
    chunk += take(index, runs_per_pixel) * side_by_side.value;
    pixel += index * kBlockPixels;
    if (chunk >= chunks_per_pixel || pixel >= all_pixels) return;
    int group = chunk, sample = pixel;
    const int first = take(group, chunks_per_group) * kPerVector<T>;
    const int pixel_in_sample = take(sample, pixels);
    const T* from = &x(sample, group * in_channels + first, pixel_in_sample);
    uint4 bits[1];
    gather_chunks(bits, from, x.channel_step, in_channels - first);
    copy[pixel * chunks_per_pixel + chunk] = bits[0];
  }
};

}  // namespace

ChunkedInput::ChunkedInput(const Call& call, Remainder remainder) : call_(call) {
  const auto& shape = call.geometry<Convolution>();
  const Tensor& x = call.inputs[0];
  const int element_size = size_of(call.type()), per_chunk = sizeof(uint4) / element_size;
  group_stride = round_up(int64_t{shape.in_channels}, per_chunk);
  pitch = x.pitch();
  const bool may_end_early = shape.groups == 1 && remainder == Remainder::IsMasked;
  if (x.is_channels_last() && pitch % per_chunk == 0 &&
      (group_stride == shape.in_channels || may_end_early))
    return;
  pitch = shape.groups * group_stride;
  copied_bytes = 1.0 * shape.batch * shape.window.inputs * pitch * element_size;
}

bool ChunkedInput::is_possible() const {
  if (copied_bytes == 0) return call_.inputs[0].aligned(sizeof(uint4));
  const double items = copied_bytes / sizeof(uint4) + 1.0 * kBlockPixels * pitch;
  return copied_bytes <= call_.workspace_limit() && items < kMaxTunedOffset;
}

const void* ChunkedInput::prepare(void* memory) const {
  const Tensor& x = call_.inputs[0];
  if (copied_bytes == 0) return x.data;
  const auto& shape = call_.geometry<Convolution>();
  with_feature_type(call_, [&]<class T>(T) {
    const int chunks = pitch / kPerVector<T>, pixels = shape.window.inputs;
    // From row-major, two chunks fill a sector, and leave most lanes to read adjacent pixels.
    const int side_by_side = x.is_channels_last() ? chunks : std::min(chunks, 2);
    const int all_pixels = shape.batch * pixels;
    const CopyChunks<T> copy{
        .x = Map<const T>(x),
        .copy = static_cast<uint4*>(memory),
        .in_channels = shape.in_channels,
        .chunks_per_pixel = chunks,
        .all_pixels = all_pixels,
        .side_by_side = side_by_side,
        .runs_per_pixel = ceil_div(chunks, side_by_side),
        .chunks_per_group = int(group_stride / kPerVector<T>),
        .pixels = pixels,
        .count = int64_t{round_up(all_pixels, kBlockPixels)} * round_up(chunks, side_by_side)};
    // However few its blocks are, they are too brief for crowding to matter.
    const Grid grid{.blocks = ceil_div(copy.count, kElementThreads),
                    .threads = kElementThreads,
                    .starts_early = true,
                    .fills_multiprocessors = true};
    launch(each_element<CopyChunks<T>>, call_, grid, copy);
  });
  return memory;
}

}  // namespace trt_plugins
