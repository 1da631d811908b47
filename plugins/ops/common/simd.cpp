#include "ops/common/simd.h"

#include <cstdlib>

namespace trt_plugins {
namespace {

int widest() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw"))
    return 16;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}

}  // namespace

int simd_lanes() {
  static const char* const limit = std::getenv("TRT_PLUGINS_MAX_LANES");
  static const int allowed = limit ? std::atoi(limit) : kMostLanes;
  static const int lanes = std::min(widest(), allowed >= 16 ? 16 : allowed >= 8 ? 8 : 4);
  return lanes;
}

}  // namespace trt_plugins
