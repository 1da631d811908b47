// The operands of one tensor-core product, sums[16 x 8] += rows[16 x depth] * columns[depth x 8],
// each spread over a warp. The depth is two chunks of 16 bytes. These types alone know which lane
// holds what.
#pragma once

#include "ops/common/matrix.cuh"

namespace trt_plugins {

__device__ __forceinline__ int lane_number() { return threadIdx.x % kWarp; }

// A lane holds part of one line, that is a row or a column, out of every 8. Four lanes share it.
constexpr int kTileLines = 8, kLanesPerLine = 4;
__device__ __forceinline__ int own_line() { return lane_number() / kLanesPerLine; }
__device__ __forceinline__ int place_in_line() { return lane_number() % kLanesPerLine; }

// The left operand: 16 rows, in two halves of 8.
struct RowTile {
  unsigned words[4];

  // From shared memory, where locate(half, line, chunk) is a chunk of row 8 * half + line.
  template <class Locate>
  static __device__ __forceinline__ RowTile load(Locate locate) {
    RowTile tile;
    const int lane = lane_number(), half = lane / 8 % 2, line = lane % 8, chunk = lane / 16;
    load_matrices(locate(half, line, chunk), tile.words);
    return tile;
  }

  // The same from half-precision elements that are stored by depth: locate(half, depth) is a chunk
  // that holds the 8 rows of that half.
  template <class Locate>
  static __device__ __forceinline__ RowTile load_by_depth(Locate locate) {
    RowTile tile;
    const int lane = lane_number(), half = lane / 8 % 2, depth = lane / 16 * 8 + lane % 8;
    load_matrices<true>(locate(half, depth), tile.words);
    return tile;
  }

  // Two tiles from four chunks of each row, of which every lane has loaded the one at its
  // place_in_line(). That shuffles the depth, but in the same way as ColumnTile::from_chunks.
  // A lane whose chunks are not `wanted` gives zeros. That also makes the compiler put the words in
  // order here, and not again before every product.
  static __device__ __forceinline__ void from_chunks(uint4 upper, uint4 lower, RowTile (&tiles)[2],
                                                     bool wanted = true) {
    const unsigned mask = wanted ? ~0u : 0;
    tiles[0] = {upper.x & mask, lower.x & mask, upper.y & mask, lower.y & mask};
    tiles[1] = {upper.z & mask, lower.z & mask, upper.w & mask, lower.w & mask};
  }
};

// The right operand: 8 columns.
struct ColumnTile {
  unsigned words[2];

  // Two tiles from shared memory, where locate(tile, line, chunk) is a chunk of a column.
  template <class Locate>
  static __device__ __forceinline__ void load_pair(Locate locate, ColumnTile (&tiles)[2]) {
    unsigned words[4];
    const int lane = lane_number(), tile = lane / 16, line = lane % 8, chunk = lane / 8 % 2;
    load_matrices(locate(tile, line, chunk), words);
    tiles[0] = {words[0], words[1]};
    tiles[1] = {words[2], words[3]};
  }

  // The same from half-precision elements that are stored by depth: locate(tile, depth) is a chunk
  // that holds that tile's 8 columns.
  template <class Locate>
  static __device__ __forceinline__ void load_pair_by_depth(Locate locate, ColumnTile (&tiles)[2]) {
    unsigned words[4];
    const int tile = lane_number() / 16, depth = lane_number() % 16;
    load_matrices<true>(locate(tile, depth), words);
    tiles[0] = {words[0], words[1]};
    tiles[1] = {words[2], words[3]};
  }

  // Two tiles, of the even and of the odd columns, from 16 adjacent columns of an operand that is
  // stored by depth, `pitch` elements apart. That shuffles the depth, so the rows must be loaded in
  // this way too, and joined by `as_rows`.
  template <class T>
  static __device__ __forceinline__ void load_by_parity(const T* first, int pitch,
                                                        ColumnTile (&tiles)[2]) {
    Fragment fragments[2];
    load_columns<2>(first + place_in_line() * pitch + 2 * own_line(), pitch, fragments);
    tiles[0] = {fragments[0][0], fragments[0][1]};
    tiles[1] = {fragments[1][0], fragments[1][1]};
  }

  // The columns of two tiles as the halves of one tile of rows.
  static __device__ __forceinline__ RowTile as_rows(ColumnTile upper, ColumnTile lower) {
    return {upper.words[0], lower.words[0], upper.words[1], lower.words[1]};
  }

  static __device__ __forceinline__ void from_chunks(uint4 chunk, ColumnTile (&tiles)[2]) {
    tiles[0] = {chunk.x, chunk.y};
    tiles[1] = {chunk.z, chunk.w};
  }
};

// Tiles of half the depth, 8 half-precision elements.
struct HalfRowTile {
  unsigned words[2];

  // From an operand that is stored by depth. A lane gives 8 elements at each of the depths
  // 2 * place_in_line() and the next. Element 2 * i + half becomes row 8 * half + own_line() of
  // tile i.
  static __device__ __forceinline__ void from_columns(uint4 first, uint4 second,
                                                      HalfRowTile (&tiles)[4]) {
    const auto regroup = [](unsigned of_first, unsigned of_second) {
      return HalfRowTile{__byte_perm(of_first, of_second, 0x5410),
                         __byte_perm(of_first, of_second, 0x7632)};
    };
    tiles[0] = regroup(first.x, second.x);
    tiles[1] = regroup(first.y, second.y);
    tiles[2] = regroup(first.z, second.z);
    tiles[3] = regroup(first.w, second.w);
  }
};

struct HalfColumnTile {
  unsigned word;

  // From 8 adjacent chunks, one for each column.
  static __device__ __forceinline__ HalfColumnTile load(const uint4* columns) {
    return {reinterpret_cast<const unsigned*>(columns)[lane_number()]};
  }
};

// The sums. In each half, a lane holds two adjacent columns of row own_line(). `which` is 0 for the
// left one and 1 for the right.
struct SumTile {
  float cells[4] = {};

  static __device__ __forceinline__ int column(int which) { return 2 * place_in_line() + which; }
  // The sum at row 8 * half + own_line() and column(which).
  __device__ __forceinline__ float at(int half, int which) const { return cells[2 * half + which]; }
  __device__ __forceinline__ void add(int half, int which, float value) {
    cells[2 * half + which] += value;
  }

  template <class T>
  __device__ __forceinline__ void add_product(const RowTile& rows, const ColumnTile& columns) {
    multiply_add<T>(cells, rows.words, columns.words);
  }
  template <class T>
  __device__ __forceinline__ void add_product(const HalfRowTile& rows, HalfColumnTile columns) {
    multiply_add_half_depth<T>(cells, rows.words, columns.word);
  }
};

}  // namespace trt_plugins
