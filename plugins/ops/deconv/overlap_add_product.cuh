// How overlap_add.cu reads its weight and its pixels, and multiplies them.
#pragma once

#include "ops/common/channel_runs.cuh"
#include "ops/deconv/overlap_add_plan.cuh"

namespace trt_plugins::deconv::overlap_add {

template <class T, int kGroups>
__device__ __forceinline__ void stage_weight(const Plan& plan, const T* weight, char* staged) {
  constexpr int kCount = kPerVector<T>;
  const auto for_each_piece = [&](int piece_size, auto copy) {
#pragma unroll 4
    for (int at = threadIdx.x; at < plan.weight_rows * plan.weight_pieces.value; at += blockDim.x) {
      int row = at;
      const int column = take(row, plan.weight_pieces) * piece_size, channel = row - kCount;
      copy(reinterpret_cast<T*>(staged + row_offset(row, kGroups, sizeof(T))) + column,
           weight + (channel * plan.columns + column), within(channel, plan.in_channels));
    }
  };
  if (plan.has_weight_chunks)
    for_each_piece(kCount,
                   [](T* to, const T* from, bool exists) { copy_async<16>(to, from, exists); });
  else
    for_each_piece(1,
                   [](T* to, const T* from, bool exists) { *to = exists ? __ldg(from) : T(0.0f); });
  commit_copies();
}

// After the whole weight has arrived.
__device__ inline void round_weight(const Plan& plan, char* staged) {
  uint4* chunks = reinterpret_cast<uint4*>(staged);
#pragma unroll 2
  for (int at = threadIdx.x; at < plan.weight_bytes / sizeof(uint4); at += blockDim.x)
    chunks[at] = as_operand<float>(chunks[at]);
  __syncthreads();
}

// A lane's view of the staged weight, for pixels that start `shift` elements into a chunk.
template <class T, int kGroups>
struct WeightReader {
  static constexpr int kCount = kPerVector<T>;
  const char* rows[sizeof(T) == 2 ? 2 : 4];
  static constexpr int kStepBytes = row_offset(kLanesPerLine * kCount, kGroups, sizeof(T));

  __device__ WeightReader(const char* staged, int shift) {
    const auto row_of = [&](int chunk, int element) {
      return staged + row_offset((chunk + 1) * kCount + element - shift, kGroups, sizeof(T));
    };
    if constexpr (sizeof(T) == 2) {
      // A matrix holds one word of the four chunks, in half of a tile's columns.
      const int matrix = lane_number() / kTileLines, line = lane_number() % kTileLines;
      const int chunk = line / 2, place_in_word = line % 2;
      const int word_in_part = matrix / 2, column_half = matrix % 2;
#pragma unroll
      for (int part = 0; part < 2; ++part)
        rows[part] = row_of(chunk, 2 * (2 * part + word_in_part) + place_in_word) +
                     column_half * sizeof(T[kTileLines]);
    } else {
#pragma unroll
      for (int element = 0; element < 4; ++element)
        rows[element] = row_of(place_in_line(), element) + own_line() * sizeof(T);
    }
  }

  // One of the two parts of a step, with its depth in the order of ColumnTile::from_chunks.
  __device__ RowTile load(int step, int part, int tile) const {
    const int offset = step * kStepBytes + tile * sizeof(T[kTileColumns]);
    RowTile result;
    if constexpr (sizeof(T) == 2) {
      load_matrices<true>(rows[part] + offset, result.words);
    } else {
#pragma unroll
      for (int at = 0; at < 4; ++at)
        result.words[at] = reinterpret_cast<const unsigned*>(rows[2 * part + at / 2] +
                                                             offset)[at % 2 * kTileLines];
    }
    return result;
  }
};

// A lane's chunks of one pixel. A pixel outside the map is all zeros.
template <class T>
struct PixelReader {
  static constexpr int kCount = kPerVector<T>, kStep = kLanesPerLine * kCount;
  const T* first;
  // Of the first chunk's first element, which may belong to the pixel before.
  int channel;
  // Chunks that start before these channels are part of the pixel, and lie wholly inside x.
  int real_end, safe_end;

  PixelReader() = default;
  __device__ PixelReader(const Plan& plan, const T* x, int pixel, bool inside, int shift)
      : channel(place_in_line() * kCount - shift) {
    const int start = inside ? pixel * plan.x_pitch : 0;
    first = x + (start + channel);
    real_end = inside ? plan.in_channels : -kCount;
    safe_end = min(real_end, plan.x_count - start - kCount + 1);
  }

  __device__ uint4 load(int step) const {
    return channel + step * kStep < safe_end ? load_channels<kCount>(first + step * kStep)
                                             : uint4{};
  }

  // Clears what a loaded chunk holds of other pixels and of padding. The chunk that overhangs x was
  // not loaded, and is taken from `last_chunk`.
  __device__ uint4 trimmed(uint4 chunk, int step, const uint4* last_chunk) const {
    const int begin = channel + step * kStep;
    if (begin >= real_end) return chunk;
    if (begin >= safe_end) chunk = *last_chunk;
    auto elements = bits_as<std::array<Word<sizeof(T)>, kCount>>(chunk);
#pragma unroll
    for (int c = 0; c < kCount; ++c) elements[c] = within(begin + c, real_end) ? elements[c] : 0;
    return bits_as<uint4>(elements);
  }
};

// A lane's two pixels, whose chunks are loaded a few steps before they are multiplied.
template <class T, int kGroups>
struct PixelStream {
  // As many as the sums leave registers for.
  static constexpr int kAhead = kGroups == 1 || most_teams(kGroups, sizeof(T)) < kMostTeams ? 4 : 2;
  PixelReader<T> pixels[2];
  uint4 chunks[kAhead][2];

  __device__ __forceinline__ void load(int slot, int step) {
    chunks[slot][0] = pixels[0].load(step);
    chunks[slot][1] = pixels[1].load(step);
  }

  __device__ __forceinline__ void start(int first_step) {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) load(slot, first_step + slot);
  }

  template <int kTiles>
  __device__ __forceinline__ void multiply(const Plan& plan, int first_step, int end_step,
                                           const WeightReader<T, kGroups>& weight,
                                           const uint4* last_chunk, SumTile (&sums)[kTiles][2]) {
#pragma unroll 1
    for (int step = first_step; step < end_step;)
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot, ++step) {
        if (step >= end_step) break;
        // Only a pixel's first and last chunk may be partial, and the latter is in one of two
        // steps.
        if (plan.has_partial_chunks && (step == 0 || step + 2 >= plan.steps)) {
          chunks[slot][0] = pixels[0].trimmed(chunks[slot][0], step, last_chunk);
          chunks[slot][1] = pixels[1].trimmed(chunks[slot][1], step, last_chunk);
        }
        ColumnTile columns[2][2];
        ColumnTile::from_chunks(as_operand<T>(chunks[slot][0]), columns[0]);
        ColumnTile::from_chunks(as_operand<T>(chunks[slot][1]), columns[1]);
#pragma unroll
        for (int part = 0; part < 2; ++part)
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) {
            const RowTile rows = weight.load(step, part, tile);
            sums[tile][0].template add_product<T>(rows, columns[0][part]);
            sums[tile][1].template add_product<T>(rows, columns[1][part]);
          }
        if (step + kAhead < end_step) load(slot, step + kAhead);
      }
  }
};

}  // namespace trt_plugins::deconv::overlap_add
