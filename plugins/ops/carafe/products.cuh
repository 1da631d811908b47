// What the two gradients on tensor cores share. They serve scale 2 with a window size of up to 5,
// in every type and layout, from Ampere on.
#pragma once

#include "ops/carafe/band.cuh"
#include "ops/carafe/channels_last.cuh"
#include "ops/carafe/gradients.h"
#include "ops/common/tiles.cuh"

namespace trt_plugins::carafe::products {

// A smaller window counts as the middle of this one.
constexpr int kWindow = 5, kRadius = kWindow / 2;

// Some channels of a rectangle of a map, in shared memory and in the map's own layout. Outside the
// map it holds zeros. In a row-major one, the channels lie kGap elements apart.
template <class T, bool kChannelsLast, int kRows, int kColumns, int kChunks, int kGap = 0>
struct alignas(128) Staged {
  static constexpr int kVector = kPerVector<T>, kChannels = kChunks * kVector;
  static constexpr int kPixels = kRows * kColumns;
  static constexpr int kPitch = kChannelsLast ? kChannels : kPixels + kGap;

  T elements[kChannelsLast ? kPixels : kChannels][kPitch];

  __device__ __forceinline__ T* at(unsigned channel, int row, unsigned column) {
    const int pixel = row * kColumns + column;
    if (!kChannelsLast) return &elements[channel][pixel];
    // A pixel's chunks are permuted, so that those of 8 adjacent pixels share no bank. A plane for
    // each chunk does that too, but makes the copies twice as slow.
    const unsigned swizzle = column * kChunks / kTileLines % kChunks * kVector;
    return &elements[pixel][channel ^ swizzle];
  }

  // Starts to copy up to `channels` from `first` on. A row-major map goes kRun pixels at a time.
  template <int kThreads, int kRun = 1>
  __device__ __forceinline__ void fetch(const Map<const T>& map, int height, int width, int sample,
                                        int first, int channels, int top, int left) {
    constexpr int kPerRow = kChannelsLast ? kColumns * kChunks : kColumns / kRun;
    constexpr int kAdvance = kThreads / kPerRow < kRows ? kThreads / kPerRow : kRows;
    // Threads that are left over share the channels of a row-major map.
    constexpr int kShares = kThreads / (kPerRow * kAdvance), kShare = kChannels / kShares;
    const int piece = threadIdx.x % kPerRow, own_row = threadIdx.x / kPerRow % kAdvance;
    const int share = threadIdx.x / (kPerRow * kAdvance);
    const int column = kChannelsLast ? piece / kChunks : piece * kRun;
    const int channel = kChannelsLast ? piece % kChunks * kVector : share * kShare;
    if (share >= kShares) return;
    if (!within(left + column, width)) channels = 0;
    const int row_step = width * map.pixel_step;
    const T* from = &map(sample, first + channel, (top + own_row) * width + left + column);
    T* to = at(channel, own_row, column);
#pragma unroll
    for (int down = 0; down < kRows; down += kAdvance) {
      if (kRows % kAdvance && own_row + down >= kRows) break;
      const int readable = within(top + own_row + down, height) ? channels - channel : 0;
      if constexpr (kChannelsLast)
        copy_part_of_line(to + down * kColumns * kChannels, advanced(from, down, row_step),
                          readable > 0);
      else
        copy_async<kRun * sizeof(T), kShare>(to + down * kColumns, advanced(from, down, row_step),
                                             readable, kPitch, map.channel_step);
    }
  }

  // The same for the output's gradient, in the widest pieces that its rows allow. `left` is a
  // multiple of kRun.
  template <int kThreads, int kRun>
  __device__ __forceinline__ void fetch_grad(const Gradient<T>& shape, int sample, int first,
                                             int channels, int top, int left) {
    const int height = shape.height * kScale, width = shape.width * kScale;
    if (kChannelsLast || (width % kRun == 0 && is_aligned<kRun>(shape.grad.data)))
      fetch<kThreads, kRun>(shape.grad, height, width, sample, first, channels, top, left);
    else
      fetch<kThreads, 2>(shape.grad, height, width, sample, first, channels, top, left);
  }

 private:
  // Later steps want the rest of the cache line, and memory is slow to give it in pieces.
  __device__ __forceinline__ static void copy_part_of_line(T* to, const T* from, bool exists) {
    if constexpr (kHasAmpere)
      asm volatile(
          "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
          "l"(from), "r"(exists ? 16 : 0));
  }
};

// A lane's words of four matrices, each of 8 lines and one chunk deep. locate(matrix, line, depth)
// is an element in shared memory, where either the depth or the lines are contiguous.
template <class T, bool kAlongDepth, class Locate>
__device__ __forceinline__ void load_four(Locate locate, unsigned (&words)[4]) {
  const int matrix = lane_number() / kTileLines, place = lane_number() % kTileLines;
  if constexpr (kAlongDepth) {
    load_matrices(locate(matrix, place, 0), words);
  } else if constexpr (sizeof(T) == 2) {
    load_matrices<true>(locate(matrix, 0, place), words);
  } else {
#pragma unroll
    for (int at = 0; at < 4; ++at)
      words[at] = __float_as_uint(*locate(at, own_line(), place_in_line()));
  }
}

// What tensor cores drop of each float. Volatile, so that it is not kept in more registers.
template <class Operand>
__device__ __forceinline__ Operand remainder_of(Operand operand) {
#pragma unroll
  for (unsigned& word : operand.words) {
    unsigned read;
    asm volatile("and.b32 %0, %1, 0xffffe000;" : "=r"(read) : "r"(word));
    word = __float_as_uint(__uint_as_float(word) - __uint_as_float(read));
  }
  return operand;
}

// An operand with its remainder. Three TF32 products then give float32's precision, but turn an
// infinity into NaN.
template <class T, class Operand>
struct Exact {
  Operand whole, remainder;

  __device__ __forceinline__ Exact(Operand operand)
      : whole(operand), remainder(sizeof(T) == 4 ? remainder_of(operand) : operand) {}
};

template <class T>
__device__ __forceinline__ void add_product(SumTile& sums, const Exact<T, RowTile>& rows,
                                            const Exact<T, ColumnTile>& columns) {
  if constexpr (sizeof(T) == 4) {
    sums.add_product<T>(rows.remainder, columns.whole);
    sums.add_product<T>(rows.whole, columns.remainder);
  }
  sums.add_product<T>(rows.whole, columns.whole);
}

inline bool applies(const Call& call) {
  constexpr size_t kSharedBytes = 96 << 10;
  const Geometry shape(call);
  const Tensor &features = call.inputs[0], &grad = call.inputs[2];
  const int size = size_of(call.type());
  const bool is_aligned = grad.is_channels_last()
                              ? shape.channels * size % 16 == 0 &&
                                    features.pitch() * size % 16 == 0 && features.aligned(16) &&
                                    grad.aligned(16)
                              : grad.aligned(2 * size) && call.inputs[1].aligned(4);
  return is_aligned && shape.scale == kScale && shape.kernel <= kWindow &&
         has_32_bit_offsets(call) && device_limits().architecture >= 80 &&
         device_limits().shared_bytes >= kSharedBytes;
}

}  // namespace trt_plugins::carafe::products
