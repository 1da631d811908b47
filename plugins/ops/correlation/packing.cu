// Packed copies of maps, for the kernels that read each pixel's channels in vectors.
#include "ops/correlation/lattice.cuh"

namespace trt_plugins::correlation {
namespace {

// An item is one vector of a, and one of b unless that is null.
template <class Bits>
struct Pack {
  PixelMaps<Bits> from;
  int channel_step, channels, vectors_per_pixel;
  // Adjacent threads take a run of a pixel's vectors, and then that run of the next pixel.
  Divisor run, width, height, runs, chunks;
  uint4 *copy_of_a, *copy_of_b;
  int64_t count;

  __device__ void operator()(int sample) const {
    const int in_run = take(sample, run), x = take(sample, width), y = take(sample, height);
    const int vector = take(sample, runs) * run.value + in_run;
    if (vector >= vectors_per_pixel) return;
    int group = vector;
    const int first = take(group, chunks) * kPerVector<Bits>;
    const int64_t source =
        sample * from.sample_step +
        (y * from.row_step + x * from.pixel_step + group * from.group_step + first * channel_step);
    const int target = ((sample * height.value + y) * width.value + x) * vectors_per_pixel + vector;
    const uint4 a = load_elements(from.a + source, channels - first, channel_step);
    if (copy_of_b)
      copy_of_b[target] = load_elements(from.b + source, channels - first, channel_step);
    copy_of_a[target] = a;
  }
};

double packed_bytes(const Call& call) {
  const auto& shape = call.geometry<Geometry>();
  const double maps = is_gradient(call) ? 1 : 2;
  return maps * shape.sample_groups * std::min(shape.plane(), shape.output_plane()) *
         chunks_of(call) * sizeof(uint4);
}

}  // namespace

size_t packing_workspace(const Call& call) {
  return std::min(packed_bytes(call), call.workspace_limit());
}

bool has_room_to_pack(const Call& call) {
  return packed_bytes(call) <= call.workspace_limit() &&
         packed_bytes(call) < kMaxTunedOffset * sizeof(uint4);
}

PixelMaps<void> pack_maps(const Call& call, const Pointwise& shape, const Tensor& a,
                          const Tensor& b) {
  const int chunks = chunks_of(call), vectors_per_pixel = chunks * shape.groups;
  // From a row-major map, runs of two make both reads and writes whole sectors of 32 bytes.
  const int run = a.is_channels_last() ? vectors_per_pixel : 2,
            runs = ceil_div(vectors_per_pixel, run);
  const int64_t pixels = a[0] * shape.plane();
  uint4* copy_of_a = static_cast<uint4*>(call.launch.workspace);
  uint4* copy_of_b = a.data == b.data ? nullptr : copy_of_a + pixels * vectors_per_pixel;
  with_constant<2, 4>(size_of(a.type), [&]<int kBytes>(Constant<kBytes>) {
    using Bits = Word<kBytes>;
    launch_elements(
        call, Pack<Bits>{maps_as_given<Bits>(a, b, shape), int(Strides(a).channel_step),
                         shape.channels, vectors_per_pixel, run, shape.x.input, shape.y.input, runs,
                         chunks, copy_of_a, copy_of_b, pixels * runs * run});
  });
  const int group_step = chunks * sizeof(uint4) / size_of(a.type),
            pixel_step = group_step * shape.groups;
  return {{pixel_step * shape.plane(), pixel_step, pixel_step * shape.x.input, group_step},
          copy_of_a,
          copy_of_b ? copy_of_b : copy_of_a};
}

}  // namespace trt_plugins::correlation
