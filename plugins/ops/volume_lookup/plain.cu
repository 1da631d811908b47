#include "ops/common/cuda.cuh"
#include "ops/volume_lookup/gradients.h"

namespace trt_plugins::volume_lookup {

const Kernel kCudaPlain = kPlainCuda<Plain>;
const Kernel kCudaCoordsGradient = kPlainCuda<CoordsGradient>;
const Kernel kCudaLevelGradient = kScatterCuda<LevelGradient>;

}  // namespace trt_plugins::volume_lookup
