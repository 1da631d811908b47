// Group-wise stereo volumes with channels last. A group has so few channels that a lane, or a few
// of them, can hold 8 pixels of b. They slide that window along a row, and write 8 shifts per
// pixel.
//
// This kernel takes groups of up to 16 channels, where the tiled kernels do not apply.
#include "ops/correlation/lattice_runs.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kThreads = 128, kBlocks = 3, kShifts = 8, kMostChannels = 16;

// Where every 8 shifts are aligned in the output, and there is no slope. Each of a group's lanes
// writes its part of them.
template <class T, int kLanes>
struct VectorWriter {
  // How many pixels a thread loads ahead.
  static constexpr int kAhead = 8, kPart = kShifts / kLanes;
  T* to;
  int width;

  static __device__ int lanes(int) { return kLanes; }

  __device__ VectorWriter(const RunCall<T>& call, const Run<T>& run, int)
      : to(run.output_pixel(call, run.x) + run.channel + threadIdx.x % kLanes * kPart),
        width(run.exists ? call.shape.x.input : 0) {}

  __device__ __forceinline__ void write_next(const RunCall<T>& call, float (&sums)[kShifts],
                                             int x) {
    if constexpr (kLanes >= 2) add_across_lanes<kShifts / 2>(sums, sums + kShifts / 2, kLanes / 2);
    if constexpr (kLanes == 4) add_across_lanes<kPart>(sums, sums + kPart, 1);
    float results[kPart];
#pragma unroll
    for (int v = 0; v < kPart; ++v) results[v] = sums[v];
    // The test of the slope slows the half types down. Without it, float32 spills registers.
    if constexpr (sizeof(T) == 2)
      for (float& result : results) result *= call.epilogue.scale;
    else
      call.epilogue.scale_and_make_leaky(results);
    if (within(x, width)) store_aligned<kPart>(to, results);
    to = advanced(to, 1, call.shape.x.step * call.output.pixel_step);
  }
};

// For any other, a warp exchanges results so that adjacent lanes write adjacent ones.
template <class T>
struct ExchangingWriter {
  static constexpr int kAhead = 4;
  T* to;
  int sharing_lanes;
  // Of each result that the lane writes, how far its address and its pixel are from the lane's own.
  int offsets[kShifts], columns[kShifts];

  static __device__ int lanes(int given) { return given; }

  __device__ ExchangingWriter(const RunCall<T>& call, const Run<T>& run, int lanes)
      : to(run.output_pixel(call, run.x) + run.channel), sharing_lanes(lanes) {
    const int lane = threadIdx.x % kWarp, v = lane % kShifts;
    const int valid = run.exists ? call.shape.x.shifts - run.first_v : 0;
    const int own_offset = to - call.output.data;
#pragma unroll
    for (int i = 0; i < kShifts; ++i) {
      const int owner = (i * kWarp + lane) / kShifts * lanes;
      offsets[i] = unsigned(__shfl_sync(kWholeWarp, own_offset, owner)) - own_offset + v;
      columns[i] = __shfl_sync(kWholeWarp, run.x, owner) - run.x;
      if (v >= __shfl_sync(kWholeWarp, valid, owner) || owner >= kWarp)
        columns[i] = kMaxTunedOffset;
    }
  }

  __device__ __forceinline__ void write_next(const RunCall<T>& call, float (&sums)[kShifts],
                                             int x) {
    constexpr int kVector = kPerVector<T>;
    __shared__ uint4 results[kThreads / kWarp][kWarp * kShifts / kVector];
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int bit = 1; bit < sharing_lanes; bit *= 2)
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
    call.epilogue.scale_and_make_leaky(sums);
    uint4* own = results[warp] + (lane >> (__ffs(sharing_lanes) - 1)) * (kShifts / kVector);
    __syncwarp();
#pragma unroll
    for (int v = 0; v < kShifts; v += kVector)
      if ((lane & (sharing_lanes - 1)) == 0) own[v / kVector] = pack<kVector, T>(sums + v);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kShifts; ++i)
      store_if(within(x + columns[i], call.shape.x.input), advanced(to, 1, offsets[i]),
               reinterpret_cast<const T*>(results[warp])[i * kWarp + lane]);
    to = advanced(to, 1, call.shape.x.step * call.output.pixel_step);
  }
};

template <class T, class Writer>
__global__ void __launch_bounds__(kThreads, kBlocks)
    slide(const __grid_constant__ RunCall<T> call, int sharing_lanes) {
  constexpr int kVector = kPerVector<T>, kAhead = Writer::kAhead;
  const Pointwise& shape = call.shape;
  const int lanes = Writer::lanes(sharing_lanes);
  const Run<T> run(call, lanes, kShifts);
  const int step = shape.x.step, stride = step * call.maps.pixel_step;
  const bool has_channels = (threadIdx.x & (lanes - 1)) * kVector < shape.channels;
  const int readable = run.has_b_row && has_channels ? shape.x.input : 0;
  const auto load = [&](const T* first, int first_column, int i) {
    return within(first_column + i * step, readable)
               ? __ldg(reinterpret_cast<const uint4*>(advanced(first, i, stride)))
               : uint4{};
  };

  uint4 first_window[kShifts - 1], a_ahead[kAhead], b_ahead[kAhead];
#pragma unroll
  for (int j = 0; j < kShifts - 1; ++j) first_window[j] = load(run.b, run.b_column, j);
  const T *a = run.a, *b = advanced(run.b, kShifts - 1, stride);
  int x = run.x;
  const int b_distance = run.b_column - x + (kShifts - 1) * step;
#pragma unroll
  for (int i = 0; i < kAhead; ++i)
    a_ahead[i] = load(a, x, i), b_ahead[i] = load(b, x + b_distance, i);
  Writer writer(call, run, lanes);
  float window[kShifts][kVector];
#pragma unroll
  for (int j = 0; j < kShifts - 1; ++j) unpack<kVector, T>(first_window[j], window[j]);

#pragma unroll 1
  for (int done = 0; done < call.runs.length; done += kShifts) {
#pragma unroll
    for (int i = 0; i < kShifts; ++i) {
      float of_a[kVector], sums[kShifts] = {};
      unpack<kVector, T>(a_ahead[i % kAhead], of_a);
      unpack<kVector, T>(b_ahead[i % kAhead], window[(i + kShifts - 1) % kShifts]);
      a_ahead[i % kAhead] = load(a, x, i + kAhead);
      b_ahead[i % kAhead] = load(b, x + b_distance, i + kAhead);
#pragma unroll
      for (int c = 0; c < kVector; ++c)
#pragma unroll
        for (int v = 0; v < kShifts; ++v) sums[v] += of_a[c] * window[(i + v) % kShifts][c];
      writer.write_next(call, sums, x + i * step);
    }
    a = advanced(a, kShifts, stride), b = advanced(b, kShifts, stride), x += kShifts * step;
  }
}

bool applies(const Call& call) {
  const auto shape = lattice_shape(call);
  return shape && shape->channels <= kMostChannels && has_room_to_pack(call) &&
         count_runs(*shape, kShifts, kShifts) < kMaxTunedOffset;
}

// The pixels that a thread slides over, such that the blocks fill their last wave.
int length_of(const Pointwise& shape, int lanes, Type type) {
  // Filling the window, and waiting for the first loads, costs as much as so many pixels.
  constexpr int kStartCost = 8;
  // Longer runs are slower.
  const int longest = is_half(type) ? 80 : 32;
  const int width = ceil_div(shape.x.input, std::abs(shape.x.step));
  const int64_t blocks = ceil_div(count_runs(shape, width, kShifts) * lanes, kThreads);
  return std::min(items_per_block(width, kShifts, blocks, kBlocks, kStartCost), longest);
}

void run(const Call& call) {
  const Pointwise shape = *lattice_shape(call);
  const Tensor& output = call.outputs[0];
  const int lanes = std::bit_ceil(unsigned(chunks_of(call)));
  with_feature_type(call, [&]<class T>(T) {
    // The lanes of 8 channels, as in GwcNet. IGEV's 12 take twice as many.
    constexpr int kUsual = 8 / kPerVector<T>;
    auto kernel = slide<T, ExchangingWriter<T>>;
    if (shape.x.shifts % kShifts == 0 && output.pitch() % kShifts == 0 && output.aligned(16) &&
        shape.epilogue.slope == 1)
      with_constant<kUsual, 2 * kUsual>(
          lanes, [&]<int kLanes>(Constant<kLanes>) { kernel = slide<T, VectorWriter<T, kLanes>>; });
    const RunCall<T> runs(call, shape,
                          maps_of_whole_vectors<T>(call, shape, call.inputs[0], call.inputs[1]),
                          length_of(shape, lanes, call.type()), kShifts);
    launch(kernel, call, {ceil_div(int64_t{runs.count} * lanes, kThreads), kThreads}, runs, lanes);
  });
  clear_channels(call, shape.volume_channels());
}

}  // namespace

const Kernel kCudaLatticeSliding{"lattice_sliding", run, applies, packing_workspace,
                                 Layout::ChannelsLast};

}  // namespace trt_plugins::correlation
