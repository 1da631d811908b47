// The gradients of any pointwise search, and above all of group-wise stereo volumes, whose groups
// have too few channels for a matrix product. A slice is 8 channels of a group. A warp takes 32
// lattice pixels of 4 slices, and a lane a run of 4 pixels of one.
//
// This kernel serves both layouts, and takes what gather.cu and gather_quads.cu do not.
#include "ops/correlation/gather.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kWarps = 4, kSlices = 4, kChannels = 8, kRun = 4;
// The shifts whose weights a warp stages at once.
constexpr int kShifts = 16;

struct SliceGrid {
  Divisor slices_per_group, warps_across_slices;
  int slices, warps;
};

// A warp's shared memory. The gaps spread shifts, slices and pixels over the banks.
template <class T>
union alignas(16) Scratch {
  struct {
    T by_shift[kShifts][kGatherWidth + kRun], gap[32 / sizeof(T)];
  } weights[kSlices];
  T results[kGatherWidth][kSlices * kChannels + 4 / sizeof(T)];
};

template <class T>
struct SliceGather {
  const GatherCall<T>& call;
  const SliceGrid& grid;
  const Pointwise& shape;
  int sample, first_slice, left, y;

  __device__ SliceGather(const GatherCall<T>& of_call, const SliceGrid& of_grid, int warp)
      : call(of_call), grid(of_grid), shape(call.shape), sample(warp) {
    first_slice = take(sample, grid.warps_across_slices) * kSlices;
    left = call.across.take_first_pixel(sample);
    y = call.down.take_first_pixel(sample);
  }

  static __device__ int lane() { return threadIdx.x % kWarp; }
  static __device__ int own_slice() { return lane() % kSlices; }
  static __device__ int first_pixel() { return lane() / kSlices * kRun; }

  struct Slice {
    int group, first_channel;
  };
  // The last slice stands in for any beyond it.
  __device__ Slice slice(int number) const {
    int group = min(first_slice + number, grid.slices - 1);
    const int first_channel = take(group, grid.slices_per_group) * kChannels;
    return {group, first_channel};
  }
  __device__ int own_column(int i) const { return left + i * shape.x.step; }
  __device__ int other_column(int j) const { return own_column(j) + shape.x.first; }

  __device__ __forceinline__ void stage_weights(Scratch<T>& scratch, int u, int first_v) const {
    using Bits = Word<sizeof(T)>;
    const Bits* first[kSlices];
#pragma unroll
    for (int at = 0; at < kSlices; ++at)
      first[at] =
          reinterpret_cast<const Bits*>(call.first_weight(sample, slice(at).group, y, left)) +
          (int64_t{u} * call.weight_u_step + int64_t{first_v} * call.weight_v_step);
    // A lane's weights lie along a line: from shift to shift, or from pixel to pixel.
    const auto [first_i, own_v] = call.template weight_index<kShifts>(lane());
    const int i_step = call.grad.channels_last ? kWarp / kShifts : 0,
              v_step = !call.grad.channels_last;
    // Bits for the pixels, and the other map's pixels, that exist.
    const unsigned pixels = __ballot_sync(kWholeWarp, own_column(lane()) < shape.x.input);
    const auto other_bits = [&](int first) -> uint64_t {
      return __ballot_sync(kWholeWarp,
                           within(other_column(first_v + first + lane()), shape.x.input));
    };
    const uint64_t other = other_bits(0) | other_bits(kWarp) << kWarp;
    __syncwarp();
    // All at once needs too many registers.
    constexpr int kAtOnce = kShifts / 2;
#pragma unroll 1
    for (int first_turn = 0; first_turn < kShifts; first_turn += kAtOnce) {
      unsigned values[kAtOnce][kSlices];
      Bits* targets[kAtOnce];
#pragma unroll
      for (int turn = 0; turn < kAtOnce; ++turn) {
        const int i = (first_i + (first_turn + turn) * i_step) & (kGatherWidth - 1),
                  v = own_v + (first_turn + turn) * v_step;
        const bool exists = first_v + v < shape.x.shifts && (pixels >> i & other >> (i + v) & 1);
        const int offset = i * call.weight_pixel_step + v * call.weight_v_step;
        targets[turn] = reinterpret_cast<Bits*>(&scratch.weights[0].by_shift[v][i]);
#pragma unroll
        for (int at = 0; at < kSlices; ++at)
          values[turn][at] = load_if(exists, advanced(first[at], 1, offset));
      }
#pragma unroll
      for (int turn = 0; turn < kAtOnce; ++turn)
#pragma unroll
        for (int at = 0; at < kSlices; ++at)
          targets[turn][at * sizeof(scratch.weights[0]) / sizeof(T)] = values[turn][at];
    }
    __syncwarp();
  }

  __device__ __forceinline__ void add_shifts(const Scratch<T>& scratch, int other_row, int first_v,
                                             float (&sums)[kRun][kChannels]) const {
    constexpr int kVector = kPerVector<T>, kVectors = kChannels / kVector;
    // How many pixels are loaded ahead of their use.
    constexpr int kAhead = 8 / kVectors;
    const auto [group, first_channel] = slice(own_slice());
    const int column = other_column(first_v + first_pixel());
    const T* from = call.other_pixel(sample, group, other_row, column) + first_channel;
    uint4 ahead[kAhead][kVectors];
    float window[kRun][kChannels];
    // Called for one pixel after the other.
    const auto load = [&](int j) {
      const bool inside = within(column + j * shape.x.step, shape.x.input);
      const uint4* pixel = reinterpret_cast<const uint4*>(from);
      ahead[j % kAhead][0] = load_if(inside, pixel);
      if constexpr (kVectors == 2)
        ahead[j % kAhead][1] =
            load_if<1>(inside && first_channel + kVector < shape.channels, pixel);
      from = advanced(from, 1, call.other.pixel_step * shape.x.step);
    };
    const auto move_window_to = [&](int j) {
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector)
        unpack<kVector, T>(ahead[j % kAhead][vector], window[j % kRun] + vector * kVector);
      if (j + kAhead < kShifts + kRun - 1) load(j + kAhead);
    };
#pragma unroll
    for (int j = 0; j < kAhead; ++j) load(j);
#pragma unroll
    for (int j = 0; j < kRun - 1; ++j) move_window_to(j);
#pragma unroll
    for (int v = 0; v < kShifts; ++v) {
      if (first_v + v >= shape.x.shifts) return;
      move_window_to(v + kRun - 1);
      float weights[kRun];
      load_aligned<kRun>(&scratch.weights[own_slice()].by_shift[v][first_pixel()], weights);
#pragma unroll
      for (int i = 0; i < kRun; ++i)
#pragma unroll
        for (int c = 0; c < kChannels; ++c) sums[i][c] += weights[i] * window[(v + i) % kRun][c];
    }
  }

  __device__ __forceinline__ void write(Scratch<T>& scratch,
                                        const float (&sums)[kRun][kChannels]) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRun; ++i)
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        scratch.results[first_pixel() + i][own_slice() * kChannels + c] =
            T(sums[i][c] * call.scale);
    __syncwarp();
    const int written_slice = lane() / kChannels, channel_in_slice = lane() % kChannels;
    const auto [group, first_channel] = slice(written_slice);
    const int x = own_column(lane()), channel = first_channel + channel_in_slice;
    const bool has_channel = first_slice + written_slice < grid.slices && channel < shape.channels;
    call.write_square(scratch.results[0], sizeof(scratch.results[0]) / sizeof(T), sample, y,
                      x < shape.x.input ? x : -1,
                      has_channel ? group * shape.channels + channel : -1);
  }
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 4)
    gather_runs(const __grid_constant__ GatherCall<T> call,
                const __grid_constant__ SliceGrid grid) {
  __shared__ Scratch<T> of_warps[kWarps];
  Scratch<T>& scratch = of_warps[threadIdx.x / kWarp];
  const int warp = blockIdx.x * kWarps + threadIdx.x / kWarp;
  if (warp >= grid.warps) return;
  const SliceGather<T> gather(call, grid, warp);
  const Pointwise& shape = call.shape;
  if (gather.y >= shape.y.input) return;
  float sums[kRun][kChannels] = {};
#pragma unroll 1
  for (int u = 0; u < shape.y.shifts; ++u) {
    const int other_row = gather.y + shape.y.first + u * shape.y.step;
    if (!within(other_row, shape.y.input)) continue;
#pragma unroll 1
    for (int first_v = 0; first_v < shape.x.shifts; first_v += kShifts) {
      gather.stage_weights(scratch, u, first_v);
      gather.add_shifts(scratch, other_row, first_v, sums);
    }
  }
  gather.write(scratch, sums);
}

bool applies(const Call& call) { return lattice_shape(call) && has_room_to_pack(call); }

void run(const Call& call) {
  with_feature_type(call, [&]<class T>(T) {
    const GatherCall<T> gathered(call, 1);
    const int per_group = ceil_div(gathered.shape.channels, kChannels),
              slices = per_group * gathered.shape.groups, across_slices = ceil_div(slices, kSlices);
    const int warps =
        call.outputs[0][0] * across_slices * gathered.across.count() * gathered.down.count();
    launch(gather_runs<T>, call, {ceil_div(warps, kWarps), kWarps * kWarp}, gathered,
           {per_group, across_slices, slices, warps});
  });
}

}  // namespace

const Kernel kCudaGatherRuns{"gather_runs", run, applies, packing_workspace};
const Kernel kCudaLatticeGatherRuns{"lattice_gather_runs", run, applies, packing_workspace,
                                    Layout::ChannelsLast};

}  // namespace trt_plugins::correlation
