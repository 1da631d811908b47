// CARAFE with channels last, on CUDA cores. A thread takes a vector of channels under the outputs
// of two neighbouring feature pixels, and reads their windows through the L1 cache. Its block first
// puts the weights of a tile of pixels into shared memory, where every vector finds them.
//
// This kernel takes window sizes of 3, 5 and 7 at any scale whose weights fit, unless runs.cu or
// channels_last_mma.cu does.
#include "ops/carafe/channels_last.cuh"
#include "ops/carafe/softmax.cuh"

namespace trt_plugins::carafe {
namespace {

constexpr int kThreads = 128, kRun = 2;
constexpr int kMostWeightBytes = 40 << 10;

// A feature pixel has scale² outputs, its phases. A thread takes them in sets of 4, or the only
// one.
int phases_per_set(int scale) { return scale == 1 ? 1 : 4; }

struct Tiling {
  // A tile, in runs of pixels and in rows, and how many tiles cover a map.
  Divisor runs, rows, across, down;
  Divisor groups, scale, phases, sets;
  // A group's channels make up `vectors`. A block finishes one slice of them before the next, so
  // that the windows stay in the cache.
  int vectors;
  Divisor slice;
  int items;
};

// A thread's channels of any pixel. Where pixels are not aligned for whole vectors, they lie kStep
// apart, so that the single loads of that many lanes are still contiguous. A fixed step lets a
// thread's loads share one address. Steps across the whole pixel are a tenth slower in half
// precision, and on average as fast in float32.
template <class T, bool kAligned>
struct Channels {
  static constexpr int kCount = kAligned ? kPerVector<T> : 4;
  using Loaded = std::conditional_t<kAligned, uint4, std::array<T, kCount>>;
  static constexpr int kStep = kAligned ? 1 : 8;
  int first, remaining;

  static int vectors_for(int channels) { return ceil_div(channels, kCount * kStep) * kStep; }

  __device__ Channels(unsigned vector, int channels)
      : first(vector / kStep * kStep * kCount + vector % kStep), remaining(channels - first) {}

  // Zeros unless the pixel `exists`.
  __device__ __forceinline__ Loaded load(const T* from, bool exists) const {
    if constexpr (kAligned) {
      return exists ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
    } else {
      Loaded values;
#pragma unroll
      for (int c = 0; c < kCount; ++c)
        values[c] = exists && c * kStep < remaining ? __ldg(from + c * kStep) : T(0.0f);
      return values;
    }
  }

  static __device__ __forceinline__ void widen_all(const Loaded& loaded, float* values) {
    if constexpr (kAligned) {
      unpack<kCount, T>(loaded, values);
    } else {
#pragma unroll
      for (int c = 0; c < kCount; ++c) values[c] = float(loaded[c]);
    }
  }

  __device__ __forceinline__ void store(T* to, const float* values) const {
    if constexpr (kAligned) {
      store_aligned<kCount>(to, values);
    } else {
#pragma unroll
      for (int c = 0; c < kCount; ++c)
        if (c * kStep < remaining) to[c * kStep] = T(values[c]);
    }
  }
};

// Fills weights[pixel][set][tap][phase of the set]. A thread takes one output at a time.
template <int kTaps, int kPhases, class T>
__device__ __forceinline__ void stage_weights(const Plain<T>& shape, const Tiling& tiling,
                                              const Tile& tile, float* weights) {
  const int phases = tiling.phases.value;
  for (int output = threadIdx.x; output < tiling.runs.value * kRun * tiling.rows.value * phases;
       output += kThreads) {
    int pixel = output;
    const int phase = take(pixel, tiling.phases);
    int row = pixel / kRun, phase_y = phase;
    const int x = tile.left + take(row, tiling.runs) * kRun + pixel % kRun, y = tile.top + row;
    const int phase_x = take(phase_y, tiling.scale);
    if (y >= shape.height || x >= shape.width) continue;
    T masks[kTaps];
    load_masks(shape, tile, y, x, phase_y, phase_x, masks);
    float taps[kTaps][1];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) taps[tap][0] = float(masks[tap]);
    if (shape.from_logits) softmax(taps);
    float* to =
        weights + (pixel * tiling.sets.value + phase / kPhases) * kTaps * kPhases + phase % kPhases;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) to[tap * kPhases] = taps[tap][0];
  }
}

template <class T, int kKernel, int kPhases, bool kAligned>
__global__ void __launch_bounds__(kThreads, 4)
    reassemble(const __grid_constant__ Plain<T> shape, const __grid_constant__ Tiling tiling) {
  using OwnChannels = Channels<T, kAligned>;
  constexpr int kTaps = kKernel * kKernel, kSpan = kRun + kKernel - 1;
  Tile tile{int(blockIdx.x)};
  tile.group = take(tile.sample, tiling.groups);
  tile.left = take(tile.sample, tiling.across) * tiling.runs.value * kRun;
  tile.top = take(tile.sample, tiling.down) * tiling.rows.value;
  float* const staged = dynamic_shared<float>();
  stage_weights<kTaps, kPhases>(shape, tiling, tile, staged);
  __syncthreads();

  const int pitch = shape.features.pixel_step, pixel_weights = tiling.sets.value * kTaps * kPhases;
#pragma unroll 1
  for (int item = threadIdx.x; item < tiling.items; item += kThreads) {
    int slice = item;
    int vector = take(slice, tiling.slice);
    const int set = take(slice, tiling.sets), run = take(slice, tiling.runs),
              row = take(slice, tiling.rows);
    const int y = tile.top + row, x = tile.left + run * kRun;
    vector += slice * tiling.slice.value;
    if (vector >= tiling.vectors || y >= shape.height || x >= shape.width) continue;
    const OwnChannels channels(vector, shape.channels);
    const int first_channel = tile.group * shape.channels + channels.first;
    const int64_t first_output = shape.output.offset(tile.sample, first_channel, 0);

    float sums[kRun][kPhases][OwnChannels::kCount] = {};
    // Calls visit(sums, offset, whether it exists) for each of the thread's outputs.
    const auto for_each_output = [&](auto visit) {
#pragma unroll
      for (int at = 0; at < kPhases; ++at) {
        int phase_y = set * kPhases + at;
        const int column = x * shape.scale + take(phase_y, tiling.scale),
                  output_row = y * shape.scale + phase_y;
        const int room = phase_y < shape.scale && output_row < shape.output_height
                             ? shape.output_width - column
                             : 0;
#pragma unroll
        for (int p = 0; p < kRun; ++p)
          visit(sums[p][at], (output_row * shape.output_width + column + p * shape.scale) * pitch,
                p * shape.scale < room);
      }
    };
    if (shape.residual)
      for_each_output([&](float* values, int offset, bool exists) {
        OwnChannels::widen_all(channels.load(shape.residual + first_output + offset, exists),
                               values);
      });

    const T* window = &shape.features(tile.sample, first_channel, 0) +
                      ((y - kKernel / 2) * shape.width + x - kKernel / 2) * pitch;
    const float* weights =
        staged + (row * tiling.runs.value + run) * kRun * pixel_weights + set * kTaps * kPhases;
#pragma unroll(kAligned ? kKernel : 1)
    for (int i = 0; i < kKernel; ++i, window += shape.width * pitch, weights += kKernel * kPhases) {
      const int width = within(y + i - kKernel / 2, shape.height) ? shape.width : 0;
      typename OwnChannels::Loaded loaded[kSpan];
#pragma unroll
      for (int j = 0; j < kSpan; ++j)
        loaded[j] = channels.load(advanced(window, j, pitch), within(x + j - kKernel / 2, width));
#pragma unroll
      for (int j = 0; j < kSpan; ++j) {
        float values[OwnChannels::kCount];
        OwnChannels::widen_all(loaded[j], values);
#pragma unroll
        for (int p = 0; p < kRun; ++p) {
          if (!within(j - p, kKernel)) continue;
          float of_phases[kPhases];
          load_aligned<kPhases>(weights + p * pixel_weights + (j - p) * kPhases, of_phases);
#pragma unroll
          for (int at = 0; at < kPhases; ++at)
#pragma unroll
            for (int c = 0; c < OwnChannels::kCount; ++c)
              sums[p][at][c] += of_phases[at] * values[c];
        }
      }
    }
    for_each_output([&](const float* values, int offset, bool exists) {
      if (exists) channels.store(shape.output.data + first_output + offset, values);
    });
  }
}

size_t weight_bytes_per_pixel(const Geometry& shape) {
  return round_up(shape.scale * shape.scale, phases_per_set(shape.scale)) * shape.kernel *
         shape.kernel * sizeof(float);
}

// Tiles shrink until their weights fit, and then until there are enough to fill the GPU evenly.
Tiling choose_tiling(const Geometry& shape, int vectors, bool aligned) {
  constexpr int kMostSlice = 32, kEnoughTilesPerMultiprocessor = 7;
  const int phases = shape.scale * shape.scale,
            sets = ceil_div(phases, phases_per_set(shape.scale));
  // Slices of unaligned pixels would each write parts of the same sectors.
  const int slices = aligned ? ceil_div(vectors, kMostSlice) : 1, slice = ceil_div(vectors, slices);
  int runs = 4, rows = 4;
  const auto across = [&] { return ceil_div(shape.width, runs * kRun); };
  const auto down = [&] { return ceil_div(shape.height, rows); };
  const auto items = [&] { return slices * slice * sets * runs * rows; };
  const auto are_few = [&] {
    return int64_t{across()} * down() * shape.batch * shape.groups <
           kEnoughTilesPerMultiprocessor * device_limits().multiprocessors;
  };
  while (runs * rows > 1 &&
         (runs * kRun * rows * weight_bytes_per_pixel(shape) > kMostWeightBytes ||
          (are_few() && items() >= 2 * kThreads)))
    (rows > runs ? rows : runs) /= 2;
  return {runs,   rows, across(), down(), shape.groups, shape.scale,
          phases, sets, vectors,  slice,  items()};
}

bool applies(const Call& call) {
  const Geometry shape(call);
  return shape.kernel >= 3 && shape.kernel <= 7 && has_32_bit_offsets(call) &&
         kRun * weight_bytes_per_pixel(shape) <= kMostWeightBytes;
}

template <class T, int kKernel, int kPhases>
void run_with(const Call& call) {
  const Plain<T> shape(call);
  // The last vector of the only group may run into the padding, which is cleared afterwards.
  const bool aligned = has_aligned_vectors(call);
  const int vectors = aligned ? Channels<T, true>::vectors_for(shape.channels)
                              : Channels<T, false>::vectors_for(shape.channels);
  const Tiling tiling = choose_tiling(shape, vectors, aligned);
  const Grid grid{int64_t{tiling.across.value} * tiling.down.value * shape.batch * shape.groups,
                  kThreads,
                  tiling.runs.value * kRun * tiling.rows.value * weight_bytes_per_pixel(shape)};
  launch(aligned ? reassemble<T, kKernel, kPhases, true> : reassemble<T, kKernel, kPhases, false>,
         call, grid, shape, tiling);
  clear_padding(call);
}

void run(const Call& call) {
  const Geometry shape(call);
  with_feature_type(call, [&]<class T>(T) {
    with_constant<3, 5, 7>(shape.kernel, [&]<int kKernel>(Constant<kKernel>) {
      with_constant<1, 4>(phases_per_set(shape.scale), [&]<int kPhases>(Constant<kPhases>) {
        run_with<T, kKernel, kPhases>(call);
      });
    });
  });
}

}  // namespace

const Kernel kCudaVectors{"vectors", run, applies, nullptr, Layout::ChannelsLast};

}  // namespace trt_plugins::carafe
