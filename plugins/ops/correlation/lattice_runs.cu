// Runs of 4 pixels under 8 or 9 shifts, for any channels-last search. That suits stereo, where no
// row of b is met twice, and maps too small to fill the GPU with tiles.
#include "ops/correlation/lattice_runs.cuh"

namespace trt_plugins::correlation {
namespace {

constexpr int kThreads = 128, kRun = 4;
// So many lanes share a group's channels, unless it has only a few.
constexpr int kSharingLanes = 2 * kRun, kMostUnsharedChannels = 24;

// Small groups are bound by their stores, which are then whole vectors. Large ones hold a 9-wide
// search.
template <int kLanes>
constexpr int kShiftsOf = kLanes == 1 ? 8 : 9;

template <class T, int kLanes, bool kWholeVectors>
__global__ void __launch_bounds__(kThreads, kWholeVectors ? 4 : 3)
    correlate(const __grid_constant__ RunCall<T> call) {
  constexpr int kVector = kPerVector<T>, kShifts = kShiftsOf<kLanes>, kSpan = kRun + kShifts - 1;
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

  if constexpr (kLanes == kSharingLanes) {
    // Each of the first lanes ends with the totals of one pixel.
    add_across_lanes<kShifts>(sums[0], sums[1], 1);
    add_across_lanes<kShifts>(sums[2], sums[3], 1);
    add_across_lanes<kShifts>(sums[0], sums[2], 2);
#pragma unroll
    for (float& sum : sums[0]) sum += __shfl_xor_sync(kWholeWarp, sum, kRun);
  }
  if (!run.exists || lane >= kRun) return;
  const int valid = shape.x.shifts - run.first_v;
  const bool is_last =
      valid <= kShifts && run.channel + valid + shape.spare_channels == call.output.channels;
#pragma unroll
  for (int i = 0; i < (kLanes == 1 ? kRun : 1); ++i) {
    const int column = run.x + (lane + i) * step;
    if (column >= width) continue;
    T* pixel = run.output_pixel(call, column);
    call.epilogue.scale_and_make_leaky(sums[i]);
    store_run<kVector>(pixel + run.channel, valid, sums[i]);
    if constexpr (kShifts > kVector)
      store_run<kShifts - kVector>(pixel + run.channel + kVector, valid - kVector,
                                   sums[i] + kVector);
#pragma unroll 1
    for (int spare = run.channel + valid; is_last && spare < call.output.pixel_step; ++spare)
      pixel[spare] = T(0.0f);
  }
}

void run(const Call& call) {
  const Pointwise shape = *lattice_shape(call);
  with_feature_type(call, [&]<class T>(T) {
    with_constant<1, kSharingLanes>(
        shape.channels <= kMostUnsharedChannels ? 1 : kSharingLanes,
        [&]<int kLanes>(Constant<kLanes>) {
          const RunCall<T> runs(call, shape, kRun, kShiftsOf<kLanes>);
          launch(has_whole_vectors(call, shape) ? correlate<T, kLanes, true>
                                                : correlate<T, kLanes, false>,
                 call, {ceil_div(int64_t{runs.count} * kLanes, kThreads), kThreads}, runs);
        });
  });
}

bool applies(const Call& call) {
  const auto shape = lattice_shape(call);
  return shape && count_runs(*shape, kRun, kShiftsOf<1>) < kMaxTunedOffset;
}

bool is_small_map(const Call& call) {
  constexpr int kMostPixelsPerMultiprocessor = 32;
  const auto& shape = call.geometry<Geometry>();
  return shape.slabs * shape.output_plane() <=
             kMostPixelsPerMultiprocessor * device_limits().multiprocessors &&
         applies(call);
}

}  // namespace

const Kernel kCudaLatticeRuns{"lattice_runs", run, applies, nullptr, Layout::ChannelsLast};
const Kernel kCudaSmallLattice{"small_lattice", run, is_small_map, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::correlation
