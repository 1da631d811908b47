// For channels-last kernels in which a thread takes a run of adjacent channels as one word.
#pragma once

#include "ops/common/vector.cuh"
#include "ops/common/window.h"

namespace trt_plugins {

template <class T, int kCount>
using ChannelRun = Word<kCount * sizeof(T)>;

// The longest run, of up to `most` channels, that is aligned in every pixel of x and y.
inline int channels_per_run(const Call& call, int most = 8) {
  const Tensor &x = call.inputs[0], &y = call.outputs[0];
  const int size = size_of(call.type());
  int count = std::min(most, 16 / size);
  while (x.pitch() % count || !x.aligned(count * size) || !y.aligned(count * size)) count /= 2;
  return count;
}

// Calls body(T{}, Constant<channels_per_run(call, kMost)>{}) with the call's feature type.
template <int kMost = 8, class Body>
void with_channel_run(const Call& call, Body body) {
  with_feature_type(call, [&]<class T>(T type) {
    with_constant<1, 2, 4, 8>(channels_per_run(call, kMost),
                              [&]<int kCount>(Constant<kCount> count) {
                                if constexpr (kCount <= std::min(kMost, kPerVector<T>))
                                  body(type, count);
                              });
  });
}

template <int kCount, class T>
__device__ __forceinline__ ChannelRun<T, kCount> load_channels(const T* from) {
  return __ldg(reinterpret_cast<const ChannelRun<T, kCount>*>(from));
}

template <class T, int kCount>
__device__ __forceinline__ ChannelRun<T, kCount> repeated(float value) {
  float values[kCount];
#pragma unroll
  for (float& each : values) each = value;
  return pack<kCount, T>(values);
}

// Channels from `real` on are padding, and are set to zero.
template <int kCount, class T>
__device__ __forceinline__ void store_channels(T* to, ChannelRun<T, kCount> run, int real) {
  if (real < kCount) {
    auto elements = bits_as<std::array<Word<sizeof(T)>, kCount>>(run);
#pragma unroll
    for (int c = 0; c < kCount; ++c) elements[c] = c < real ? elements[c] : 0;
    run = bits_as<ChannelRun<T, kCount>>(elements);
  }
  __stcs(reinterpret_cast<ChannelRun<T, kCount>*>(to), run);
}

// Whether runs of `count` channels of pooling indices are adjacent, whole and aligned.
inline bool has_index_runs(const Tensor& indices, int count) {
  return indices.is_channels_last() && indices[1] % count == 0 && indices.aligned(16);
}

// The last three axes of a window, which is all of them up to rank 3.
struct Volume {
  Axis z, y, x;

  explicit Volume(const Axis (&axes)[kMaxAxes])
      : z(axes[kMaxAxes - 3]), y(axes[kMaxAxes - 2]), x(axes[kMaxAxes - 1]) {}

  // Whether every position that a window reaches, inside the map or not, fits an int.
  bool fits_32_bits() const {
    return std::ranges::all_of(std::array{z, y, x}, [](const Axis& axis) {
      return 1.0 * axis.kernel * axis.dilation + 8.0 * axis.stride + std::abs(axis.pad) +
                 std::max(axis.input, axis.output) <
             kMaxTunedOffset / 4;
    });
  }
};

// Whether x and y have at most three spatial axes, and their offsets fit an int.
inline bool has_32_bit_volumes(const Call& call) {
  const Tensor &x = call.inputs[0], &y = call.outputs[0];
  return x.rank <= 5 && std::max(x.stored_count(), y.stored_count()) < INT32_MAX;
}

}  // namespace trt_plugins
