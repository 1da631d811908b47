#include "ops/common/cuda.cuh"
#include "ops/roi_max_pool/gradient.h"

namespace trt_plugins::roi_max_pool {

const Kernel kCudaPlain = kPlainCuda<Plain>;
const Kernel kCudaNarrowGradient{"narrow", kScatterCuda<NarrowGradient>.run, [](const Call& call) {
                                   return call.inputs[0].count(2) < kMaxTunedOffset;
                                 }};
const Kernel kCudaGradient = kScatterCuda<Gradient>;

}  // namespace trt_plugins::roi_max_pool
