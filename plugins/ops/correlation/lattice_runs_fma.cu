// Any channels-last search on CUDA cores, straight from global memory. Eight lanes share the
// channels of a run of 4 pixels under 9 shifts.
//
// This kernel is listed twice: first for maps too small to fill the GPU with tiles, and again after
// the tiled kernels. There it takes stereo with large groups, where no row of b is used twice.
#include "ops/correlation/lattice_runs.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kThreads = 128, kRun = 4, kShifts = kNarrowSearch, kSpan = kRun + kShifts - 1;

// So many lanes share a group's channels. 16 are no faster, even on small maps.
constexpr int kLanes = 2 * kRun;

template <class T, bool kWholeVectors>
__global__ void __launch_bounds__(kThreads, kWholeVectors ? 4 : 3)
    correlate(const __grid_constant__ RunCall<T> call) {
  constexpr int kVector = kPerVector<T>;
  const Pointwise& shape = call.shape;
  Run<T> run(call, kLanes, kShifts);
  const int lane = threadIdx.x % kLanes, step = shape.x.step, width = shape.x.input;

  float sums[kRun][kShifts] = {};
#pragma unroll 1
  for (int remaining = run.has_b_row ? shape.channels - lane * kVector : 0; remaining > 0;
       remaining -= kLanes * kVector, run.a += kLanes * kVector, run.b += kLanes * kVector) {
    const auto load = [&](const T* first, int first_column, int i) {
      const T* from = advanced(first, i, step * call.maps.pixel_step);
      const bool inside = within(first_column + i * step, width);
      if constexpr (kWholeVectors)
        return inside ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
      else
        return load_elements(from, inside ? remaining : 0);
    };
    uint4 a[kRun], b[kSpan];
#pragma unroll
    for (int i = 0; i < kRun; ++i) a[i] = load(run.a, run.x, i);
#pragma unroll
    for (int j = 0; j < kSpan; ++j) b[j] = load(run.b, run.b_column, j);
    float of_a[kRun][kVector];
#pragma unroll
    for (int i = 0; i < kRun; ++i) unpack<kVector, T>(a[i], of_a[i]);
#pragma unroll
    for (int j = 0; j < kSpan; ++j) add_pixel_products<T>(of_a, b[j], j, sums);
  }

  // Each of the first lanes ends with the totals of one pixel.
  add_across_lanes<kShifts>(sums[0], sums[1], 1);
  add_across_lanes<kShifts>(sums[2], sums[3], 1);
  add_across_lanes<kShifts>(sums[0], sums[2], 2);
#pragma unroll
  for (float& sum : sums[0]) sum += __shfl_xor_sync(kWholeWarp, sum, kRun);
  const int column = run.x + lane * step, valid = min(shape.x.shifts - run.first_v, kShifts);
  if (!run.exists || lane >= kRun || column >= width) return;
  T* pixel = run.output_pixel(call, column);
  call.epilogue.scale_and_make_leaky(sums[0]);
#pragma unroll
  for (int v = 0; v < kShifts; ++v) store_if(v < valid, pixel + run.channel + v, T(sums[0][v]));
  clear_rest_of_pixel(call, pixel, run.channel + valid);
}

void run(const Call& call) {
  const Pointwise shape = *lattice_shape(call);
  const Tensor &a = call.inputs[0], &b = call.inputs[1];
  const bool whole = has_whole_vectors(a, shape) && has_whole_vectors(b, shape);
  with_feature_type(call, [&]<class T>(T) {
    const RunCall<T> runs(call, shape, maps_as_given<T>(a, b, shape), kRun, kShifts);
    launch(whole ? correlate<T, true> : correlate<T, false>, call,
           {ceil_div(int64_t{runs.count} * kLanes, kThreads), kThreads}, runs);
  });
}

bool applies(const Call& call) {
  const auto shape = lattice_shape(call);
  return shape && count_runs(*shape, kRun, kShifts) < kMaxTunedOffset;
}

// Whether tiles would leave so much of the GPU idle that they lose. For such a map, tensor cores
// are no faster than this kernel.
bool applies_to_small_map(const Call& call) {
  const auto& shape = call.geometry<Geometry>();
  const double most_pixels = (is_half(call.type()) ? 24 : 96) * device_limits().multiprocessors;
  const double searches =
      std::max(1.0, double(shape.y.shifts) * shape.x.shifts / (kNarrowSearch * kNarrowSearch));
  return shape.y.shifts >= 3 &&
         searches * shape.sample_groups * shape.output_plane() <= most_pixels && applies(call);
}

}  // namespace

const Kernel kCudaLatticeRunsFma{"lattice_runs_fma", run, applies, nullptr, Layout::ChannelsLast};
const Kernel kCudaSmallLattice{"small_lattice", run, applies_to_small_map, nullptr,
                               Layout::ChannelsLast};

}  // namespace trt_plugins::correlation
