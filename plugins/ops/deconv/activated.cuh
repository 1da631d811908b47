#pragma once

#include "ops/common/epilogue.h"
#include "ops/common/vector.cuh"

namespace trt_plugins::deconv {

// One vector of outputs. Rounding keeps their order, and 0 and 6, so halves are clamped in pairs.
template <class T>
__device__ __forceinline__ uint4 pack_activated(float (&sums)[kPerVector<T>],
                                                const Epilogue& epilogue) {
  epilogue.make_leaky(sums);
  if constexpr (std::is_same_v<T, float> || !kHasAmpere) {
#pragma unroll
    for (float& sum : sums) sum = epilogue.clamped(sum);
    return pack<kPerVector<T>, T>(sums);
  } else {
    const auto limit = [&](T value) { return PairOf<T>(value, value); };
    PairOf<T> pairs[4];
#pragma unroll
    for (int at = 0; at < 4; ++at)
      pairs[at] = __hmin2_nan(
          __hmax2_nan(bits_as<PairOf<T>>(pack<2, T>(sums + 2 * at)), limit(epilogue.low)),
          limit(epilogue.high));
    return bits_as<uint4>(pairs);
  }
}

}  // namespace trt_plugins::deconv
