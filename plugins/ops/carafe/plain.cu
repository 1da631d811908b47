#include "ops/carafe/gradients.h"
#include "ops/common/cuda.cuh"

namespace trt_plugins::carafe {

const Kernel kCudaPlain = kPlainCuda<Plain>;
const Kernel kCudaFeaturesGradient = kPlainCuda<FeaturesGradient>;
const Kernel kCudaMasksGradient = kPlainCuda<MasksGradient>;
const Kernel kCudaLogitsGradient = kPlainCuda<LogitsGradient>;
const Kernel kCudaNormalizedMasks = kPlainCuda<NormalizedMasks>;

}  // namespace trt_plugins::carafe
