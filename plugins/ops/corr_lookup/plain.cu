#include "ops/common/cuda.cuh"
#include "ops/corr_lookup/gradients.h"

namespace trt_plugins::corr_lookup {

const Kernel kCudaPlain = kPlainCuda<Plain>;
const Kernel kCudaFmap1Gradient = kPlainCuda<Fmap1Gradient>;
const Kernel kCudaCoordsGradient = kPlainCuda<CoordsGradient>;
const Kernel kCudaLevelGradient = kScatterCuda<LevelGradient>;

}  // namespace trt_plugins::corr_lookup
