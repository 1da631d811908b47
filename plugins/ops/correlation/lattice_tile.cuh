// A narrow two-dimensional search with channels last. A block takes a tile of lattice pixels of a,
// under every horizontal shift and a few vertical ones. It streams that tile, and the pixels of b
// that it meets, through shared memory. The results pass through it too, and leave in whole
// vectors.
#pragma once

#include "ops/correlation/lattice.cuh"

namespace trt_plugins::correlation {

constexpr int kTileWidth = 16, kBuffers = 2;

// A Shape has these members:
//   kRows                         of the tile
//   kChunks                       a pixel's chunks of 16 bytes in one stage
//   kThreads, resident_blocks()   threads, and blocks per multiprocessor
//   place(width, row, column, chunk)   in a staged tile of that width
template <class Shape>
struct Staged : Shape {
  using Shape::kRows, Shape::place;
  static constexpr int kWidthOfB = kTileWidth + kNarrowSearch - 1,
                       kRowsOfB = kRows + kNarrowSearch - 1;
  // A stage holds the tile of b, then that of a.
  static constexpr int kStartOfA = place(kWidthOfB, kRowsOfB, 0, 0);
  static constexpr int kStageSize = kStartOfA + place(kTileWidth, kRows, 0, 0);

  static __device__ int place_in_a(int row, int column, int chunk = 0) {
    return kStartOfA + place(kTileWidth, row, column, chunk);
  }
  static __device__ int place_in_b(int row, int column, int chunk = 0) {
    return place(kWidthOfB, row, column, chunk);
  }
};

struct TileGrid {
  Divisor vertical_chunks, groups;
  Pieces across, down;
  // Of a group's channels.
  int chunks;
  // A segment is a contiguous part of the output: one pixel's results, or if `joined`, those of a
  // whole row of the tile, with their spare channels. Each has so many vectors of shared memory.
  bool joined;
  int segment_vectors;
};

template <class T>
struct TileCall {
  Pointwise shape;
  PixelMaps<T> maps;
  TileGrid grid;
  Epilogue epilogue;
  Map<T> output;
};

template <class T, class Shape>
struct LatticeTile : Staged<Shape> {
  using S = Staged<Shape>;
  const TileCall<T>& call;
  int sample, first_u, group, left, top;

  __device__ explicit LatticeTile(const TileCall<T>& of_call) : call(of_call), sample(blockIdx.x) {
    first_u = take(sample, call.grid.vertical_chunks) * kNarrowSearch;
    group = take(sample, call.grid.groups);
    left = call.grid.across.take_first_pixel(sample);
    top = call.grid.down.take_first_pixel(sample);
  }

  __device__ int a_row(int row) const { return top + row * call.shape.y.step; }
  __device__ int a_column(int column) const { return left + column * call.shape.x.step; }
  __device__ int b_row(int row) const { return a_row(first_u + row) + call.shape.y.first; }
  __device__ bool has_b_row(int row) const { return within(b_row(row), call.shape.y.input); }
  __device__ int vertical_shifts() const {
    return min(kNarrowSearch, call.shape.y.shifts - first_u);
  }

  // Calls consume(stage, chunks) for each run of channels, unless every row of b is outside the
  // map. A stage's further chunks are 0.
  template <class Consume>
  __device__ __forceinline__ void for_each_stage(Consume consume) const {
    // A thread copies one chunk of a column of pixels, or of a few columns.
    constexpr int kColumns = kTileWidth + S::kWidthOfB,
                  kCopies = ceil_div(kColumns * S::kChunks, S::kThreads);
    const Pointwise& shape = call.shape;
    const int own_chunk = threadIdx.x % S::kChunks, lane = threadIdx.x % kWarp,
              row_step = call.maps.row_step * shape.y.step;
    const unsigned rows_of_a = __ballot_sync(kWholeWarp, a_row(lane) < shape.y.input);
    const unsigned rows_of_b =
        __ballot_sync(kWholeWarp, has_b_row(lane) && lane < S::kRows + vertical_shifts() - 1);
    if (rows_of_b == 0) return;
    const auto column_of = [](int copy) {
      return int(copy * S::kThreads + threadIdx.x) / S::kChunks;
    };
    const T* sources[kCopies];
    unsigned rows[kCopies];
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      const int column = column_of(copy);
      const bool of_a = column < kTileWidth;
      const int x = of_a ? a_column(column) : a_column(column - kTileWidth) + shape.x.first;
      rows[copy] = !within(x, shape.x.input) || column >= 2 * kTileWidth + shape.x.shifts - 1 ? 0
                   : of_a ? rows_of_a
                          : rows_of_b;
      sources[copy] = (of_a ? call.maps.a : call.maps.b) + sample * call.maps.sample_step +
                      int64_t{of_a ? a_row(0) : b_row(0)} * call.maps.row_step +
                      int64_t{x} * call.maps.pixel_step +
                      (group * call.maps.group_step + own_chunk * kPerVector<T>);
    }

    int remaining = call.grid.chunks;
    run_pipeline<kBuffers>(
        ceil_div(call.grid.chunks, S::kChunks),
        [&](int step, int buffer) {
          uint4* stage = memory() + buffer * S::kStageSize;
#pragma unroll
          for (int copy = 0; copy < kCopies; ++copy) {
            const int column = column_of(copy);
            const unsigned present =
                step * S::kChunks + own_chunk < call.grid.chunks ? rows[copy] : 0;
            const auto copy_row = [&](int row, int place) {
              copy_or_clear(stage + place, advanced(sources[copy], row, row_step),
                            present & 1 << row);
            };
            if (column < kTileWidth) {
#pragma unroll
              for (int row = 0; row < S::kRows; ++row)
                copy_row(row, S::place_in_a(row, column, own_chunk));
            } else if (column < kColumns) {
#pragma unroll
              for (int row = 0; row < S::kRowsOfB; ++row)
                copy_row(row, S::place_in_b(row, column - kTileWidth, own_chunk));
            }
            sources[copy] += S::kChunks * kPerVector<T>;
          }
        },
        [&](int buffer) {
          consume(memory() + buffer * S::kStageSize, min(remaining, S::kChunks));
          remaining -= S::kChunks;
        });
  }

  // After the stages: where a pixel's results go, as [vertical shift][horizontal shift].
  __device__ T* results(int row, int column) const {
    const bool joined = call.grid.joined;
    const int segment = joined ? row : row * kTileWidth + column;
    return reinterpret_cast<T*>(memory() + segment * call.grid.segment_vectors) +
           misalignment(destination(row, joined ? 0 : column)) + (joined ? column * pitch() : 0);
  }

  __device__ __forceinline__ void write_results() const {
    const bool joined = call.grid.joined;
    const int computed = vertical_shifts() * call.shape.x.shifts;
    // Two threads clear a pixel's spare channels and padding, if there are any.
    for (int item = threadIdx.x; joined && pitch() > computed && item < 2 * S::kRows * kTileWidth;
         item += S::kThreads) {
      T* of_pixel = results(item / 2 / kTileWidth, item / 2 % kTileWidth);
#pragma unroll 1
      for (int spare = computed + item % 2; spare < pitch(); spare += 2) of_pixel[spare] = T(0.0f);
    }
    __syncthreads();

    const int length = joined ? min(kTileWidth, call.shape.x.input - left) * pitch() : computed;
    const int lane = threadIdx.x % kWarp;
#pragma unroll 2
    for (int segment = threadIdx.x / kWarp; segment < S::kRows * (joined ? 1 : kTileWidth);
         segment += S::kThreads / kWarp) {
      const int row = joined ? segment : segment / kTileWidth,
                column = joined ? 0 : segment % kTileWidth;
      if (a_row(row) < call.shape.y.input && a_column(column) < call.shape.x.input)
        copy_out(memory() + segment * call.grid.segment_vectors, destination(row, column), length,
                 lane);
    }
  }

 private:
  static __device__ uint4* memory() { return dynamic_shared<uint4>(); }

  // A warp writes a segment: its whole vectors, and then the elements before and after them.
  static __device__ __forceinline__ void copy_out(const uint4* from, T* to, int length, int lane) {
    constexpr unsigned kVector = kPerVector<T>;
    const unsigned begin = misalignment(to), end = begin + length;
    const unsigned first_whole = ceil_div(begin, kVector),
                   end_whole = max(end / kVector, first_whole);
    to -= begin;
#pragma unroll 1
    for (unsigned vector = first_whole + lane; vector < end_whole; vector += kWarp)
      __stcs(reinterpret_cast<uint4*>(to) + vector, from[vector]);
    const unsigned element = lane < kVector ? begin + lane : end_whole * kVector + lane - kVector;
    if (element < (lane < kVector ? min(first_whole * kVector, end) : end))
      to[element] = reinterpret_cast<const T*>(from)[element];
  }

  __device__ int pitch() const { return call.output.pixel_step; }

  __device__ T* destination(int row, int column) const {
    const Pointwise& shape = call.shape;
    // Unsigned, since this is also asked of pixels beyond the map.
    const unsigned pixel = unsigned(a_row(row)) * shape.x.input + a_column(column);
    return call.output.data + sample * call.output.sample_step +
           (pixel * pitch() + (group * shape.y.shifts + first_u) * shape.x.shifts);
  }

  // A segment starts as far into a vector in shared memory as it does in the output.
  static __device__ int misalignment(const T* address) {
    return reinterpret_cast<uintptr_t>(address) % 16 / sizeof(T);
  }
};

}  // namespace trt_plugins::correlation
