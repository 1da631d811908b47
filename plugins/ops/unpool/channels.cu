// Channels-last unpooling with any window of up to three axes. The output is cut into cells of one
// stride each, so that cell q starts where source q's window does. A thread writes a run of
// channels of one cell, from that source and from the earlier ones whose windows reach into it.
#include "ops/common/channel_runs.cuh"
#include "ops/unpool/claims.cuh"

namespace trt_plugins::unpool {
namespace {

constexpr int kThreads = 256, kMostChannels = 4;
constexpr int kMostPixelsPerCell = 64, kMostSourcesPerCell = 27;

struct CellAxis {
  int input = 1, output = 1, kernel = 1, stride = 1, pad = 0;
  // How many cells after its own a window reaches into.
  int reach = 0;
  Divisor cells = 1;

  CellAxis(const Call& call, int from_last) {
    const int rank = call.inputs[0].rank - 2, axis = rank - 1 - from_last;
    if (axis < 0) return;
    input = call.inputs[0][2 + axis];
    output = call.outputs[0][2 + axis];
    stride = call.attributes.list("strides", rank)[axis];
    pad = call.attributes.list("pads", 2 * rank)[axis];
    kernel = call.attributes.list("kernel_shape", rank)[axis];
    reach = (kernel - 1) / stride;
    cells = std::max<int64_t>(input, ceil_div(int64_t{output} + pad, stride));
  }

  __device__ int begin(int cell) const { return max(cell * stride - pad, 0); }
  __device__ int end(int cell) const { return min((cell + 1) * stride - pad, output); }
  __device__ bool reaches(int source, int position) const {
    return within(position + pad - source * stride, kernel);
  }
  // The first source whose window may hold this position of the cell.
  __device__ int first_source(int cell, int position) const {
    return cell - reach + (reach > 0 && !reaches(cell - reach, position));
  }
};

struct Cells {
  CellAxis z, y, x;

  explicit Cells(const Call& call) : z(call, 2), y(call, 1), x(call, 0) {}

  double count() const { return 1.0 * z.cells.value * y.cells.value * x.cells.value; }
  double pixels_per_cell() const { return 1.0 * z.stride * y.stride * x.stride; }
  double sources_per_cell() const { return (z.reach + 1.0) * (y.reach + 1) * (x.reach + 1); }
};

struct Position {
  int z, y, x;
};

// A source's target is a pixel of its plane, or one of these.
constexpr int kNoTarget = -1, kOtherPlane = -2;

template <class T, int kCount>
struct Sources {
  Word<sizeof(T)> values[kCount] = {};
  int targets[kCount];
};

template <class T, int kCount>
struct Unpooling {
  Cells cells;
  int channels, pitch, output_pixels;
  Divisor runs, output_width, output_height;
  int items;
  // What an index counts within, and from one plane's indices to the next one's.
  int64_t region_size, index_step;
  const T* x;
  Map<const int64_t> indices;
  bool in_runs;
  T* y;

  explicit Unpooling(const Call& call)
      : cells(call),
        channels(call.inputs[0][1]),
        pitch(call.inputs[0].pitch()),
        output_pixels(call.outputs[0].count(2)),
        runs(pitch / kCount),
        output_width(cells.x.output),
        output_height(cells.y.output),
        items(call.inputs[0][0] * cells.count() * runs.value),
        region_size(Geometry(call).targets),
        index_step(Geometry(call).regions == 1 ? output_pixels : 0),
        x(call.inputs[0].as<T>()),
        indices(call.inputs[1]),
        in_runs(has_index_runs(call.inputs[1], kCount)),
        y(call.outputs[0].as<T>()) {}

  __device__ Sources<T, kCount> load(int sample, int channel, Position source) const {
    Sources<T, kCount> sources;
#pragma unroll
    for (int& target : sources.targets) target = kNoTarget;
    if (!within(source.z, cells.z.input) || !within(source.y, cells.y.input) ||
        !within(source.x, cells.x.input))
      return sources;
    const int pixel = (source.z * cells.y.input + source.y) * cells.x.input + source.x;
    const auto run =
        load_channels<kCount>(x + ((sample * int(indices.pixels) + pixel) * pitch + channel));
    memcpy(sources.values, &run, sizeof run);
    const int64_t* from = &indices(sample, channel, pixel);
    int64_t found[kCount];
    if (kCount > 1 && in_runs && channel < channels) {
#pragma unroll
      for (int c = 0; c + 1 < kCount; c += 2) {
        const longlong2 pair = __ldg(reinterpret_cast<const longlong2*>(from + c));
        found[c] = pair.x;
        found[c + 1] = pair.y;
      }
    } else {
#pragma unroll
      for (int c = 0; c < kCount; ++c)
        found[c] = channel + c < channels ? __ldg(from + c * indices.channel_step) : -1;
    }
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      if (!within(found[c], region_size)) continue;
      const int target = int(found[c]) - (sample * channels + channel + c) * int(index_step);
      sources.targets[c] = within(target, output_pixels) ? target : kOtherPlane;
    }
    return sources;
  }

  // Whether the target lies in the source's window, and so will look at that source.
  __device__ bool is_found(Position source, int target) const {
    if (target < 0) return target == kNoTarget;
    const int column = take(target, output_width), row = take(target, output_height);
    return cells.x.reaches(source.x, column) & cells.y.reaches(source.y, row) &
           cells.z.reaches(source.z, target);
  }

  // False if the item's own source has a target outside its window.
  template <bool kOverlapping>
  __device__ bool write_cell(int item) const {
    const int channel = take(item, runs) * kCount;
    Position cell;
    cell.x = take(item, cells.x.cells);
    cell.y = take(item, cells.y.cells);
    cell.z = take(item, cells.z.cells);
    const int sample = item;
    const Sources<T, kCount> own = load(sample, channel, cell);
    T* first = y + (sample * output_pixels * pitch + channel);
#pragma unroll 1
    for (int slice = cells.z.begin(cell.z); slice < cells.z.end(cell.z); ++slice)
#pragma unroll 1
      for (int row = cells.y.begin(cell.y); row < cells.y.end(cell.y); ++row)
#pragma unroll 1
        for (int column = cells.x.begin(cell.x); column < cells.x.end(cell.x); ++column) {
          const int pixel = (slice * cells.y.output + row) * cells.x.output + column;
          Word<sizeof(T)> results[kCount] = {};
          const auto place = [&](const Sources<T, kCount>& sources) {
#pragma unroll
            for (int c = 0; c < kCount; ++c)
              if (sources.targets[c] == pixel) results[c] = sources.values[c];
          };
          if constexpr (kOverlapping)
            for_each_earlier(cell, {slice, row, column},
                             [&](Position source) { place(load(sample, channel, source)); });
          place(own);
          __stcs(reinterpret_cast<ChannelRun<T, kCount>*>(first + pixel * pitch),
                 bits_as<ChannelRun<T, kCount>>(results));
        }
    bool all_found = true;
#pragma unroll
    for (int target : own.targets) all_found &= is_found(cell, target);
    return all_found;
  }

  // Calls visit(source) for the other sources whose windows hold this pixel of the cell, in order.
  template <class Visit>
  __device__ void for_each_earlier(Position cell, Position pixel, Visit visit) const {
    Position at;
#pragma unroll 1
    for (at.z = cells.z.first_source(cell.z, pixel.z); at.z <= cell.z; ++at.z)
#pragma unroll 1
      for (at.y = cells.y.first_source(cell.y, pixel.y); at.y <= cell.y; ++at.y) {
        const bool is_own_row = at.z == cell.z && at.y == cell.y;
#pragma unroll 1
        for (at.x = cells.x.first_source(cell.x, pixel.x); at.x <= cell.x - is_own_row; ++at.x)
          visit(at);
      }
  }
};

// Every block sets its flag one way or the other, so the flags need no clearing first.
template <class T, int kCount, bool kOverlapping>
__global__ void __launch_bounds__(kThreads)
    write_cells(const __grid_constant__ Unpooling<T, kCount> unpooling, bool* flags) {
  bool in_doubt = false;
#pragma unroll 1
  for (int item = thread_index(); item < unpooling.items; item += gridDim.x * kThreads)
    in_doubt |= !unpooling.template write_cell<kOverlapping>(item);
  in_doubt = __syncthreads_or(in_doubt);
  if (threadIdx.x == 0) flags[blockIdx.x] = in_doubt;
}

bool applies(const Call& call) {
  const Tensor& x = call.inputs[0];
  if (!has_small_volumes(call) || call.outputs[0].count(2) >= kMaxTunedOffset) return false;
  const Cells cells(call);
  return cells.pixels_per_cell() <= kMostPixelsPerCell &&
         cells.sources_per_cell() <= kMostSourcesPerCell &&
         std::min({cells.z.pad, cells.y.pad, cells.x.pad}) >= 0 &&
         cells.count() * cells.pixels_per_cell() < kMaxTunedOffset &&
         cells.count() * x[0] * x.pitch() < kMaxTunedOffset;
}

void run(const Call& call) {
  bool* flags = flags_in_workspace(call);
  with_channel_run<kMostChannels>(call, [&]<class T, int kCount>(T, Constant<kCount>) {
    const Unpooling<T, kCount> unpooling(call);
    const int rounds = ceil_div(ceil_div(unpooling.items, kThreads), most_shared_flags(call));
    const int blocks = ceil_div(ceil_div(unpooling.items, kThreads), rounds);
    launch(unpooling.cells.sources_per_cell() > 1 ? write_cells<T, kCount, true>
                                                  : write_cells<T, kCount, false>,
           call, {blocks, kThreads}, unpooling, flags);
    resolve_regions(call, {flags, blocks});
  });
}

}  // namespace

const Kernel kCudaChannels{"channels", run, applies, workspace, Layout::ChannelsLast};

}  // namespace trt_plugins::unpool
