// The tiling of a two-dimensional search. Rows of a that lie one vertical step apart meet the same
// rows of b, under different shifts. So a block takes 4 such rows of each map, 64 pixels wide, and
// computes the band of horizontal shifts for all 16 pairs.
#pragma once

#include "ops/common/matrix.cuh"
#include "ops/correlation/quads.cuh"

namespace trt_plugins::correlation {

constexpr int kBandRows = 4, kBandWidth = 64;

// Horizontal shifts per block: PWC-Net's search at step 1, and FlowNetC's at step 2.
template <int kStep>
constexpr int kBandShifts = kStep == 1 ? 9 : 21;

inline bool fits_bands(const Call& call) {
  const auto shape = quad_shape(call);
  return shape && shape->y.shifts >= 3 && shape->y.step > 0 &&
         (shape->x.step == 1 || shape->x.step == 2);
}

struct BandGrid {
  int vertical_chunks, horizontal_chunks, across, row_groups, row_classes;

  // Horizontal chunks overlap by one shift, which keeps each of them aligned.
  BandGrid(const QuadMaps& maps, int shifts)
      : vertical_chunks(ceil_div(maps.y.shifts + kBandRows - 1, kBandRows)),
        horizontal_chunks(std::max(1, ceil_div(maps.x.shifts + maps.lead - 1, shifts - 1))),
        across(ceil_div(maps.x.input, kBandWidth)),
        row_groups(ceil_div(maps.y.input, maps.y.step * kBandRows)),
        row_classes(std::min(maps.y.step, maps.y.input)) {}

  int64_t blocks(const QuadMaps& maps) const {
    return maps.slabs * vertical_chunks * horizontal_chunks * across * row_groups * row_classes;
  }
};

template <class T, int kStep, int kChannels, int kBuffers>
struct Band {
  static constexpr int kShifts = kBandShifts<kStep>;
  // A staged channel holds the rows of a, then those of b. The padding spreads channels over banks.
  static constexpr int kPitch = kBandWidth + (kShifts - 1) * kStep;
  static constexpr int kChannelSize = 2 * kBandRows * kPitch + 8;
  static constexpr size_t kSharedBytes = kBuffers * kChannels * kChannelSize * sizeof(T);

  const QuadMaps& maps;
  int slab, top, left, first_u, first_v, end_v;

  __device__ Band(const QuadMaps& quad_maps, const BandGrid& grid)
      : maps(quad_maps), slab(blockIdx.x) {
    first_u = take(slab, grid.vertical_chunks) * kBandRows;
    const int chunk = take(slab, grid.horizontal_chunks);
    first_v = chunk * (kShifts - 1) - maps.lead;
    end_v = chunk + 1 == grid.horizontal_chunks ? maps.x.shifts : first_v + kShifts - 1;
    left = take(slab, grid.across) * kBandWidth;
    top = take(slab, grid.row_groups) * kBandRows * maps.y.step;
    top += take(slab, grid.row_classes);
  }

  __device__ int a_row(int r) const { return top + r * maps.y.step; }
  __device__ int b_row(int j) const { return top + maps.y.first + (first_u + j) * maps.y.step; }
  __device__ bool has_b_row(int j) const { return within(b_row(j), maps.y.input); }

  // Where pixel 0 of the tile goes for a pair of rows and the shift first_v, or null if nowhere.
  __device__ T* output(int r, int j) const {
    const int u = first_u + j - r;
    if (!within(u, maps.y.shifts) || a_row(r) >= maps.y.input) return nullptr;
    return static_cast<T*>(maps.output) + maps.output_offset(slab, u, first_v) +
           a_row(r) * maps.x.input + left;
  }
  __device__ bool has_shift(int v) const { return within(first_v + v, end_v); }

  // Calls consume(staged) for each run of kChannels, unless every row of b is outside the map.
  template <int kThreads, class Consume>
  __device__ __forceinline__ void for_each_step(Consume consume) const {
    if (b_row(0) >= maps.y.input || b_row(kBandRows - 1) < 0) return;
    constexpr int kQuadsOfA = kBandRows * kBandWidth / kQuad;
    constexpr int kQuads = kQuadsOfA + kBandRows * kPitch / kQuad;
    constexpr int kFetches = ceil_div(kQuads, kThreads);
    const int plane = maps.pitched_plane();
    const T* sources[kFetches];
    int targets[kFetches], channels[kFetches];
#pragma unroll
    for (int at = 0; at < kFetches; ++at) {
      const int quad = threadIdx.x + at * kThreads;
      const bool of_a = quad < kQuadsOfA;
      int row = of_a ? quad : quad - kQuadsOfA;
      const int column = (of_a ? take(row, kBandWidth / kQuad) : take(row, kPitch / kQuad)) * kQuad;
      const int y = of_a ? a_row(row) : b_row(row);
      const int x = left + column + (of_a ? 0 : maps.x.first + first_v * kStep);
      const bool inside = within(y, maps.y.input) && within(x, maps.pitch);
      sources[at] = static_cast<const T*>(of_a ? maps.a : maps.b) +
                    int64_t{slab} * maps.channels * plane + (inside ? y * maps.pitch + x : 0);
      targets[at] = (of_a ? row : kBandRows + row) * kPitch + column;
      channels[at] = inside ? maps.channels : 0;
    }
    T* staged = dynamic_shared<T>();
    run_pipeline<kBuffers>(
        ceil_div(maps.channels, kChannels),
        [&](int step, int buffer) {
#pragma unroll
          for (int at = 0; at < kFetches; ++at) {
            if (threadIdx.x + at * kThreads >= kQuads) continue;
#pragma unroll
            for (int c = 0; c < kChannels; ++c, sources[at] += plane)
              copy_async<kQuad * sizeof(T)>(
                  staged + (buffer * kChannels + c) * kChannelSize + targets[at], sources[at],
                  step * kChannels + c < channels[at]);
          }
        },
        [&](int buffer) { consume(staged + buffer * kChannels * kChannelSize); });
  }
};

}  // namespace trt_plugins::correlation
