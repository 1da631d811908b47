// Channels-last unpooling with any window of up to three axes. The output is cut into cells of one
// stride each, so that cell q starts where source q's window does. A thread writes a run of
// channels of one cell, from that source and from the earlier ones whose windows reach into it.
//
// This kernel takes calls with up to 64 pixels and 9 sources per cell. claims.cuh says what happens
// if an index lies outside its window.
#include "ops/common/channel_runs.cuh"
#include "ops/unpool/claims.cuh"

namespace trt_plugins::unpool {
namespace {

constexpr int kThreads = 256, kMostChannels = 4;
// With more sources, the row-major kernel is faster, even between copies.
constexpr int kMostPixelsPerCell = 64, kMostSourcesPerCell = 9;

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
};

struct Position {
  int z, y, x;
};

struct Cells {
  CellAxis z, y, x;

  explicit Cells(const Call& call) : z(call, 2), y(call, 1), x(call, 0) {}

  double count() const { return 1.0 * z.cells.value * y.cells.value * x.cells.value; }
  double pixels_per_cell() const { return 1.0 * z.stride * y.stride * x.stride; }
  double sources_per_cell() const { return (z.reach + 1.0) * (y.reach + 1) * (x.reach + 1); }
};

// A source's target is a pixel of its plane, or one of these.
constexpr int kNoTarget = -1, kOtherPlane = -2;

template <class T, int kCount>
struct Source {
  ChannelRun<T, kCount> values = {};
  int64_t indices[kCount];
};

template <class T, int kCount>
struct Unpooling {
  Cells cells;
  // How far before a cell each of its sources lies, from the last in row-major order to the first.
  Position source_offsets[kMostSourcesPerCell] = {};
  int source_count;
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
        source_count(cells.sources_per_cell()),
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
        y(call.outputs[0].as<T>()) {
    for (int at = 0; at < source_count; ++at) {
      int rest = at;
      source_offsets[at].x = take(rest, cells.x.reach + 1);
      source_offsets[at].y = take(rest, cells.y.reach + 1);
      source_offsets[at].z = rest;
    }
  }

  // Nothing here waits for a load, so that those of all sources are in flight together.
  __device__ Source<T, kCount> load(int sample, int channel, Position at) const {
    Source<T, kCount> source;
#pragma unroll
    for (int64_t& index : source.indices) index = -1;
    if (!within(at.z, cells.z.input) || !within(at.y, cells.y.input) ||
        !within(at.x, cells.x.input))
      return source;
    const int pixel = (at.z * cells.y.input + at.y) * cells.x.input + at.x;
    source.values =
        load_channels<kCount>(x + ((sample * int(indices.pixels) + pixel) * pitch + channel));
    const int64_t* from = &indices(sample, channel, pixel);
    if (kCount > 1 && in_runs && channel < channels) {
#pragma unroll
      for (int c = 0; c + 1 < kCount; c += 2) {
        const longlong2 pair = __ldg(reinterpret_cast<const longlong2*>(from + c));
        source.indices[c] = pair.x;
        source.indices[c + 1] = pair.y;
      }
    } else {
#pragma unroll
      for (int c = 0; c < kCount; ++c)
        if (channel + c < channels) source.indices[c] = __ldg(from + c * indices.channel_step);
    }
    return source;
  }

  __device__ int target_of(int64_t index, int plane) const {
    const int target = int(index) - plane * int(index_step);
    return !within(index, region_size)     ? kNoTarget
           : within(target, output_pixels) ? target
                                           : kOtherPlane;
  }

  // Whether the target lies in the source's window, and so will look at that source.
  __device__ bool is_found(Position source, int target) const {
    if (target < 0) return target == kNoTarget;
    const int column = take(target, output_width), row = take(target, output_height);
    return cells.x.reaches(source.x, column) & cells.y.reaches(source.y, row) &
           cells.z.reaches(source.z, target);
  }

  // False if the item's own source has a target outside its window.
  template <int kSources>
  __device__ bool write_cell(int item) const {
    const int channel = take(item, runs) * kCount;
    Position cell;
    cell.x = take(item, cells.x.cells);
    cell.y = take(item, cells.y.cells);
    cell.z = take(item, cells.z.cells);
    const int sample = item;
    Source<T, kCount> sources[kSources];
    sources[0] = load(sample, channel, cell);
#pragma unroll
    for (int at = 1; at < kSources; ++at) {
      const Position source{cell.z - source_offsets[at].z, cell.y - source_offsets[at].y,
                            cell.x - source_offsets[at].x};
      sources[at] = load(sample, channel, at < source_count ? source : Position{-1});
    }
    int targets[kSources][kCount];
#pragma unroll
    for (int at = 0; at < kSources; ++at)
#pragma unroll
      for (int c = 0; c < kCount; ++c)
        targets[at][c] = target_of(sources[at].indices[c], sample * channels + channel + c);
    T* first = y + (sample * output_pixels * pitch + channel);
#pragma unroll 1
    for (int slice = cells.z.begin(cell.z); slice < cells.z.end(cell.z); ++slice)
#pragma unroll 1
      for (int row = cells.y.begin(cell.y); row < cells.y.end(cell.y); ++row)
#pragma unroll 1
        for (int column = cells.x.begin(cell.x); column < cells.x.end(cell.x); ++column) {
          const int pixel = (slice * cells.y.output + row) * cells.x.output + column;
          T results[kCount] = {};
#pragma unroll
          for (int at = kSources - 1; at >= 0; --at)
#pragma unroll
            for (int c = 0; c < kCount; ++c)
              if (targets[at][c] == pixel)
                results[c] = bits_as<std::array<T, kCount>>(sources[at].values)[c];
          __stcs(reinterpret_cast<ChannelRun<T, kCount>*>(first + pixel * pitch),
                 bits_as<ChannelRun<T, kCount>>(results));
        }
    bool all_found = true;
#pragma unroll
    for (int target : targets[0]) all_found &= is_found(cell, target);
    return all_found;
  }
};

// Every block sets its flag one way or the other, so the flags need no clearing first.
template <class T, int kCount, int kSources>
__global__ void __launch_bounds__(kThreads, kSources == 1            ? 0
                                            : kSources * kCount > 16 ? 2
                                                                     : 3)
    write_cells(const __grid_constant__ Unpooling<T, kCount> unpooling, Workspace memory) {
  bool needs_redo = false;
#pragma unroll 1
  for (int item = thread_index(); item < unpooling.items; item += gridDim.x * kThreads)
    needs_redo |= !unpooling.template write_cell<kSources>(item);
  needs_redo = __syncthreads_or(needs_redo);
  if (threadIdx.x == 0) memory.flags[blockIdx.x] = needs_redo;
  if (thread_index() == 0) *memory.progress = {};
}

bool applies(const Call& call) {
  const Tensor& x = call.inputs[0];
  if (!has_32_bit_volumes(call) || call.outputs[0].count(2) >= kMaxTunedOffset) return false;
  const Cells cells(call);
  return cells.pixels_per_cell() <= kMostPixelsPerCell &&
         cells.sources_per_cell() <= kMostSourcesPerCell &&
         std::min({cells.z.pad, cells.y.pad, cells.x.pad}) >= 0 &&
         cells.count() * cells.pixels_per_cell() < kMaxTunedOffset &&
         cells.count() * x[0] * x.pitch() < kMaxTunedOffset;
}

void run(const Call& call) {
  with_channel_run<kMostChannels>(call, [&]<class T, int kCount>(T, Constant<kCount>) {
    // Values are only moved, so bfloat16 takes the code of float16.
    using Bits = Word<sizeof(T)>;
    const Unpooling<Bits, kCount> unpooling(call);
    const int rounds = ceil_div(ceil_div(unpooling.items, kThreads), most_flags(call));
    const int blocks = ceil_div(ceil_div(unpooling.items, kThreads), rounds);
    launch(unpooling.source_count == 1   ? write_cells<Bits, kCount, 1>
           : unpooling.source_count <= 4 ? write_cells<Bits, kCount, 4>
                                         : write_cells<Bits, kCount, kMostSourcesPerCell>,
           call, {blocks, kThreads}, unpooling, Workspace(call));
    redo_if_flagged(call, blocks);
  });
}

}  // namespace

const Kernel kCudaChannels{"channels", run, applies, workspace, Layout::ChannelsLast};

}  // namespace trt_plugins::unpool
