// A warp keeps the features of a few pixels in registers, and walks a box of one level. It adds the
// product with each position of a pixel's window to that pixel's table. OnCudaCores and
// OnTensorCores are the two ways to do so.
#pragma once

#include "ops/common/tiles.cuh"
#include "ops/corr_lookup/pixel_maps.cuh"

namespace trt_plugins::corr_lookup {

// A pixel's table holds one more row and column than its window.
struct TableShape {
  int rows, columns, size;
};

struct Box {
  int top, left, rows, columns;
};

// One walk, as a lane sees it. The warp's lanes are shared evenly among its pixels.
struct Search {
  const PixelMaps& maps;
  const TableShape& table_shape;
  const char *fmap1, *level;
  int level_width;
  Box box;
  // Of the lane's pixel: its number in fmap1, and where the box starts in its table. A pixel that
  // does not take part has the box below its table.
  int own_pixel, down, across;
  // Of all the warp's pixels.
  float* tables;

  __device__ int count() const { return box.rows * box.columns; }
  // For row_and_column().
  __device__ unsigned inverse() const { return (1u << 31) / box.columns + 1; }
  __device__ int2 row_and_column(int number, unsigned inverse) const {
    const int row = __umulhi(2 * number, inverse);
    return {row, number - row * box.columns};
  }
  __device__ int position(int2 at) const {
    return (box.top + at.x) * level_width + box.left + at.y;
  }
  // -1 outside the table.
  __device__ int cell(int row, int column) const {
    return within(row, table_shape.rows) && within(column, table_shape.columns)
               ? row * table_shape.columns + column
               : -1;
  }
  template <class Bits>
  __device__ const Bits* pixel(const char* map, int position) const {
    return reinterpret_cast<const Bits*>(advanced(map, position, maps.pixel_bytes));
  }
};

// Lanes share the channels. Four adjacent ones stand for each pixel, and finish one of four
// positions each.
template <class T>
struct OnCudaCores {
  static constexpr int kPixels = 8, kGroup = kWarp / kPixels, kBlocks = 4;
  // Of a lane's channels in one pass.
  static constexpr int kMostChunks = 2;

  static __device__ __forceinline__ void walk(const Search& search) {
    const int chunks = search.maps.pixel_bytes / sizeof(Chunk<T>);
    for (int first = 0; first < chunks;) {
      const bool is_full = first + kMostChunks * kWarp <= chunks;
      const int own = first + lane_number();
      __syncwarp();
      if (is_full)
        pass<kMostChunks>(search, own, true);
      else
        pass<1>(search, own, own < chunks);
      first += is_full ? kMostChunks * kWarp : kWarp;
    }
  }

 private:
  // The product of the lane's own pixel, summed over every fourth lane. Entry i of `features` is of
  // the pixel i ^ own, which lets lanes swap halves of their sums without choosing which to send.
  template <int kChannels>
  static __device__ __forceinline__ float multiply(const float (&features)[kPixels][kChannels],
                                                   const float (&other)[kChannels]) {
    constexpr int kHalf = kPixels / 2;
    float sums[kHalf] = {};
#pragma unroll
    for (int first = kHalf; first >= 0; first -= kHalf) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
#pragma unroll
        for (int i = 0; i < kHalf; ++i) sums[i] += features[first + i][c] * other[c];
#pragma unroll
      for (int i = 0; first && i < kHalf; ++i)
        sums[i] = __shfl_xor_sync(kWholeWarp, sums[i], kHalf * kGroup);
    }
#pragma unroll
    for (int half = kHalf / 2; half; half /= 2)
#pragma unroll
      for (int i = 0; i < half; ++i)
        sums[i] += __shfl_xor_sync(kWholeWarp, sums[half + i], half * kGroup);
    return sums[0];
  }

  // Over the lane's chunk `own`, and the next at a distance of 32. A lane without one reads zeros.
  template <int kChunks>
  static __device__ __forceinline__ void pass(const Search& search, int own, bool has_chunk) {
    constexpr int kAhead = kGroup / kChunks;
    using Chunks = Chunk<T>[kChunks];
    const char *fmap1 = search.fmap1 + own * sizeof(Chunk<T>),
               *level = search.level + own * sizeof(Chunk<T>);
    const auto fetch = [&](const char* map, int position, Chunks& chunks) {
#pragma unroll
      for (int at = 0; at < kChunks; ++at)
        chunks[at] =
            has_chunk ? __ldg(search.pixel<Chunk<T>>(map, position) + at * kWarp) : Chunk<T>{};
    };
    const auto widen_all = [](const Chunks& chunks, float* values) {
#pragma unroll
      for (int at = 0; at < kChunks; ++at) unpack<kChunk, T>(chunks[at], values + at * kChunk);
    };
    Chunks of_pixels[kPixels], ahead[kAhead];
#pragma unroll
    for (int i = 0; i < kPixels; ++i)
      fetch(fmap1, __shfl_xor_sync(kWholeWarp, search.own_pixel, i * kGroup), of_pixels[i]);

    // Each lane of a group follows one position: where it lies in the level, and in the table.
    const int count = search.count(), number = lane_number() % kGroup,
              corner = search.position({0, 0});
    const unsigned inverse = search.inverse();
    const auto follow = [&](int followed) {
      const auto [row, column] = search.row_and_column(min(followed, count - 1), inverse);
      return int2{corner + row * search.level_width + column,
                  followed < count ? search.cell(row + search.down, column + search.across) : -1};
    };
    int2 next = follow(number);
#pragma unroll
    for (int at = 0; at < kAhead; ++at)
      fetch(level, __shfl_sync(kWholeWarp, next.x, at), ahead[at]);
    float features[kPixels][kChunks * kChunk];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) widen_all(of_pixels[i], features[i]);

    float* const table = search.tables + lane_number() / kGroup * search.table_shape.size;
#pragma unroll 1
    for (int first = 0; first < count; first += kGroup) {
      const int2 now = next;
      next = follow(first + kGroup + number);
      float parts[kGroup];
#pragma unroll
      for (int at = 0; at < kGroup; ++at) {
        float values[kChunks * kChunk];
        widen_all(ahead[at % kAhead], values);
        parts[at] = multiply(features, values);
        fetch(
            level,
            __shfl_sync(kWholeWarp, at + kAhead < kGroup ? now.x : next.x, (at + kAhead) % kGroup),
            ahead[at % kAhead]);
      }
      add_across_lanes<2>(parts, parts + 2, 2);
      add_across_lanes<1>(parts, parts + 1, 1);
      if (now.y >= 0) table[now.y] += parts[0];
    }
  }
};

// 16 pixels times 8 positions at a time, with operands straight from global memory.
template <class T>
struct OnTensorCores {
  static constexpr int kPixels = 2 * kTileLines, kGroup = kWarp / kPixels, kBlocks = 3;
  // A step is one chunk of 16 bytes from each of a line's lanes, so a pass takes 256 channels. The
  // positions of kTiles are fetched together.
  static constexpr int kSteps = 8, kTiles = 2;

  // Of a tile's 16 rows, the one that the lane holds in this half.
  static __device__ int pixel_of(int half) { return half * kTileLines + own_line(); }

  static __device__ __forceinline__ void walk(const Search& search) {
    const int chunks = search.maps.pixel_bytes / sizeof(uint4), count = search.count();
    const unsigned inverse = search.inverse();
    // Of the lane's two rows.
    int pixel_numbers[2], box_tops[2], box_lefts[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int owner = pixel_of(half) * kGroup;
      pixel_numbers[half] = __shfl_sync(kWholeWarp, search.own_pixel, owner);
      box_tops[half] = __shfl_sync(kWholeWarp, search.down, owner);
      box_lefts[half] = __shfl_sync(kWholeWarp, search.across, owner);
    }

    for (int first_chunk = 0; first_chunk < chunks; first_chunk += kSteps * kLanesPerLine) {
      const int own = first_chunk + place_in_line();
      RowTile pixels[kSteps][2];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int chunk = own + step * kLanesPerLine;
        const auto of_row = [&](int half) {
          return __ldg(search.pixel<uint4>(search.fmap1, pixel_numbers[half]) +
                       min(chunk, chunks - 1));
        };
        RowTile::from_chunks(of_row(0), of_row(1), pixels[step], chunk < chunks);
      }

#pragma unroll 1
      for (int first = 0; first < count; first += kTiles * kTileLines) {
        uint4 fetched[kTiles][kSteps];
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const int position = search.position(search.row_and_column(
              min(first + tile * kTileLines + own_line(), count - 1), inverse));
          const uint4* from = search.pixel<uint4>(search.level + own * sizeof(uint4), position);
#pragma unroll
          for (int step = 0; step < kSteps; ++step)
            fetched[tile][step] =
                step * kLanesPerLine < chunks - own ? __ldg(from + step * kLanesPerLine) : uint4{};
        }
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          // Two sums, so that successive products need not wait for each other.
          SumTile sums[2];
#pragma unroll
          for (int step = 0; step < kSteps; ++step) {
            ColumnTile positions[2];
            ColumnTile::from_chunks(fetched[tile][step], positions);
            sums[0].add_product<T>(pixels[step][0], positions[0]);
            sums[1].add_product<T>(pixels[step][1], positions[1]);
          }
#pragma unroll
          for (int which = 0; which < 2; ++which) {
            const int number = first + tile * kTileLines + SumTile::column(which);
            const auto [row, column] = search.row_and_column(number, inverse);
#pragma unroll
            for (int half = 0; half < 2; ++half)
              if (const int cell = search.cell(row + box_tops[half], column + box_lefts[half]);
                  number < count && cell >= 0)
                search.tables[pixel_of(half) * search.table_shape.size + cell] +=
                    sums[0].at(half, which) + sums[1].at(half, which);
          }
        }
      }
    }
  }
};

}  // namespace trt_plugins::corr_lookup
