// The tiling of a row-major, two-dimensional search. Rows of a that lie one vertical step apart
// meet the same rows of b, under different shifts. So a block takes 4 such rows of a and a few of
// b, 64 pixels wide. For each pair of rows it computes a band: of all products of a pixel of a and
// one of b, those near the diagonal, which are the horizontal shifts.
#pragma once

#include "ops/common/pipeline.cuh"
#include "ops/correlation/quads.cuh"

namespace trt_plugins::correlation {

constexpr int kRowsOfA = 4, kBandWidth = 64;

inline bool fits_bands(const std::optional<Pointwise>& shape, int step) {
  return shape && shape->y.shifts >= 3 && shape->y.step > 0 && shape->x.step == step;
}

struct BandGrid {
  Divisor vertical_chunks, horizontal_chunks, across, row_groups, row_phases;
};

// A Layout has these constants:
//   kStep                      the horizontal step of the search
//   kRowsOfB, kWarpsPerRow     a block's rows of b, and the warps on each
//   kBlocks                    blocks per multiprocessor
//   kRun, kChannels, kBuffers  pixels per copy, channels per stage, and stages
//   kChannelGap                how far past a multiple of 64 staged channels lie apart
//   kRowGap                    pixels between the staged rows of a
template <class T, class Layout>
struct Band : Layout {
  using Layout::kStep, Layout::kRowsOfB, Layout::kRun, Layout::kChannels, Layout::kBuffers,
      Layout::kChannelGap;
  static constexpr int kThreads = kRowsOfB * Layout::kWarpsPerRow * kWarp;
  // Horizontal shifts per block: PWC-Net's search at step 1, and FlowNetC's at step 2.
  static constexpr int kShifts = kStep == 1 ? 9 : 21;
  // A staged channel holds the rows of a, then those of b, which start up to `margin` early.
  static constexpr int kPitchOfA = kBandWidth + Layout::kRowGap, kStartOfB = kRowsOfA * kPitchOfA;
  static constexpr int kPitchOfB =
      round_up(kBandWidth + (kShifts - 1) * kStep + kRun - kQuad, kRun);
  static constexpr int kChannelSize =
      round_up(kStartOfB + kRowsOfB * kPitchOfB - kChannelGap, 64) + kChannelGap;
  // Half types are bound by the L2 cache, and blocks of one multiprocessor share some rows.
  static constexpr bool kThroughL1 = sizeof(T) == 2;
  static constexpr size_t kStagedBytes = kBuffers * kChannels * kChannelSize * sizeof(T);

  static void launch_on(const Call& call, const QuadMaps& maps, void (*kernel)(QuadMaps, BandGrid),
                        size_t shared_bytes = kStagedBytes) {
    // Horizontal chunks overlap by one shift, which keeps each of them aligned.
    const BandGrid grid{ceil_div(maps.y.shifts + kRowsOfA - 1, kRowsOfB),
                        std::max(1, ceil_div(maps.x.shifts + maps.extra_shifts - 1, kShifts - 1)),
                        ceil_div(maps.x.input, kBandWidth),
                        ceil_div(maps.y.input, maps.y.step * kRowsOfA),
                        std::min(maps.y.step, maps.y.input)};
    const int64_t blocks = maps.sample_groups * grid.vertical_chunks.value *
                           grid.horizontal_chunks.value * grid.across.value *
                           grid.row_groups.value * grid.row_phases.value;
    launch(kernel, call, {blocks, kThreads, shared_bytes}, maps, grid);
  }

  const QuadMaps& maps;
  int sample_group, top, left, first_u, first_v, end_v;

  __device__ Band(const QuadMaps& quad_maps, const BandGrid& grid)
      : maps(quad_maps), sample_group(blockIdx.x) {
    first_u = take(sample_group, grid.vertical_chunks) * kRowsOfB;
    const int chunk = take(sample_group, grid.horizontal_chunks);
    first_v = chunk * (kShifts - 1) - maps.extra_shifts;
    end_v = chunk + 1 == grid.horizontal_chunks.value ? maps.x.shifts : first_v + kShifts - 1;
    left = take(sample_group, grid.across) * kBandWidth;
    top = take(sample_group, grid.row_groups) * kRowsOfA * maps.y.step;
    top += take(sample_group, grid.row_phases);
  }

  __device__ int a_row(int r) const { return top + r * maps.y.step; }
  __device__ int b_row(int j) const { return top + maps.y.first + (first_u + j) * maps.y.step; }
  __device__ bool has_b_row(int j) const { return within(b_row(j), maps.y.input); }
  __device__ int b_left() const { return left + maps.x.first + first_v * kStep; }
  __device__ int margin() const { return b_left() & (kRun - kQuad); }
  // Within a staged channel.
  __device__ int a_offset(int r) const { return r * kPitchOfA; }
  __device__ int b_offset(int j) const { return kStartOfB + j * kPitchOfB + margin(); }

  // Where pixel 0 of the tile goes for a pair of rows and the shift first_v, or null if nowhere.
  __device__ T* output(int r, int j) const {
    const int u = first_u + j - r;
    if (!within(u, maps.y.shifts) || a_row(r) >= maps.y.input) return nullptr;
    return static_cast<T*>(maps.output) + maps.output_offset(sample_group, u, first_v) +
           a_row(r) * maps.x.input + left;
  }
  __device__ bool has_shift(int v) const { return within(first_v + v, end_v); }

  // Calls consume(staged) for each run of kChannels, unless every row of b is outside the map.
  template <class Consume>
  __device__ __forceinline__ void for_each_stage(Consume consume) const {
    if (b_row(0) >= maps.y.input || b_row(kRowsOfB - 1) < 0) return;
    constexpr int kRunsOfA = kRowsOfA * kBandWidth / kRun;
    constexpr int kRuns = kRunsOfA + kRowsOfB * kPitchOfB / kRun;
    // A thread copies the same run of every channel, or of half of them if there are threads to
    // spare.
    constexpr int kParts = 2 * kRuns <= kThreads ? 2 : 1, kPart = kChannels / kParts;
    constexpr int kFetches = ceil_div(kParts * kRuns, kThreads);
    const int plane = maps.pitched_plane();
    const T* sources[kFetches];
    int targets[kFetches], available[kFetches];
#pragma unroll
    for (int at = 0; at < kFetches; ++at) {
      const int item = threadIdx.x + at * kThreads, run = item % kRuns,
                first = item / kRuns * kPart;
      const bool of_a = run < kRunsOfA;
      int row = of_a ? run : run - kRunsOfA;
      const int column = (of_a ? take(row, kBandWidth / kRun) : take(row, kPitchOfB / kRun)) * kRun;
      const int y = of_a ? a_row(row) : b_row(row),
                x = column + (of_a ? left : b_left() - margin());
      const bool inside = within(y, maps.y.input) && within(x, maps.pitch);
      sources[at] = static_cast<const T*>(of_a ? maps.a : maps.b) +
                    (int64_t{sample_group} * maps.channels + first) * plane +
                    (inside ? y * maps.pitch + x : 0);
      targets[at] =
          first * kChannelSize + (of_a ? a_offset(row) : b_offset(row) - margin()) + column;
      available[at] = inside ? maps.channels - first : 0;
    }
    auto* stages = dynamic_shared<T[kChannels * kChannelSize]>();
    run_pipeline<kBuffers>(
        ceil_div(maps.channels, kChannels),
        [&](int, int buffer) {
#pragma unroll
          for (int at = 0; at < kFetches; ++at) {
            if (threadIdx.x + at * kThreads >= kParts * kRuns) continue;
            copy_async<kRun * sizeof(T), kPart, kThroughL1>(
                stages[buffer] + targets[at], sources[at], available[at], kChannelSize, plane);
            sources[at] = advanced(sources[at], kChannels, plane);
            available[at] -= kChannels;
          }
        },
        [&](int buffer) { consume(stages[buffer]); });
  }
};

}  // namespace trt_plugins::correlation
