#pragma once

#include "ops/common/epilogue.h"
#include "ops/common/vector.cuh"

namespace trt_plugins {

// Activates a few adjacent outputs, and packs them into one word. Rounding keeps the order of
// values, and the limits 0 and 6 exactly, so half types are clamped afterwards, in pairs.
template <class T, int kCount>
__device__ __forceinline__ Word<kCount * sizeof(T)> pack_activated(float (&sums)[kCount],
                                                                   const Epilogue& epilogue) {
  epilogue.make_leaky(sums);
  if constexpr (std::is_same_v<T, float> || kCount == 1 || !kHasAmpere) {
#pragma unroll
    for (float& sum : sums) sum = epilogue.clamped(sum);
    return pack<kCount, T>(sums);
  } else {
    const auto limit = [&](T value) { return PairOf<T>(value, value); };
    PairOf<T> pairs[kCount / 2];
#pragma unroll
    for (int at = 0; at < kCount / 2; ++at)
      pairs[at] = __hmin2_nan(
          __hmax2_nan(bits_as<PairOf<T>>(pack<2, T>(sums + 2 * at)), limit(epilogue.low)),
          limit(epilogue.high));
    return bits_as<Word<kCount * sizeof(T)>>(pairs);
  }
}

}  // namespace trt_plugins
