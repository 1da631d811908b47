#include "ops/common/cuda.cuh"
#include "ops/corner_pool/gradient.h"

namespace trt_plugins::corner_pool {

const Kernel kCudaPlain = kPlainCuda<Plain>;
const Kernel kCudaGradient = kPlainCuda<Gradient>;

}  // namespace trt_plugins::corner_pool
