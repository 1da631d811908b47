// Tensor-core products of two operands that both lie by depth, as row-major pixels lie under their
// channels. Lanes read 8 bytes at once, so a product covers several tiles, which are interleaved.
#pragma once

#include "ops/common/tiles.cuh"

namespace trt_plugins {

// A span is kLength adjacent rows or columns, one product deep. A lane holds part of a run of them.
template <class T>
struct Span {
  static constexpr int kRun = 8 / sizeof(T), kLength = kTileLines * kRun;
  Fragment lines[kRun];

  // From shared memory, where depths lie `pitch` apart.
  static __device__ __forceinline__ Span load(const T* first, int pitch) {
    Span span;
    load_columns<kRun>(first + place_in_line() * pitch + own_line() * kRun, pitch, span.lines);
    return span;
  }

  // Two adjacent elements of every run are the two halves of a tile.
  __device__ __forceinline__ RowTile row_tile(int number) const {
    const Fragment &upper = lines[2 * number], &lower = lines[2 * number + 1];
    return {upper[0], lower[0], upper[1], lower[1]};
  }
  __device__ __forceinline__ ColumnTile column_tile(int number) const {
    return {lines[number][0], lines[number][1]};
  }
};

// The sums of a span of rows times a span of columns. A lane holds kRows x kColumns adjacent ones.
template <class T>
struct SpanSums {
  static constexpr int kRun = Span<T>::kRun, kRows = kRun, kColumns = 2 * kRun;
  SumTile tiles[kRun / 2][kRun];

  static __device__ __forceinline__ int first_row() { return own_line() * kRows; }
  static __device__ __forceinline__ int first_column() { return place_in_line() * kColumns; }
  // Counted from the lane's first row and column.
  __device__ __forceinline__ float at(int row, int column) const {
    const SumTile& tile = tiles[row / 2][column % kRun];
    const int half = row % 2, which = column / kRun;
    return tile.at(half, which);
  }

  __device__ __forceinline__ void add_product(const Span<T>& rows, const Span<T>& columns) {
#pragma unroll
    for (int row = 0; row < kRun / 2; ++row)
#pragma unroll
      for (int column = 0; column < kRun; ++column)
        tiles[row][column].template add_product<T>(rows.row_tile(row), columns.column_tile(column));
  }
};

}  // namespace trt_plugins
