#include "ops/common/cuda.cuh"
#include "ops/correlation/gradients.h"

namespace trt_plugins::correlation {

const Kernel kCudaPlain = kPlainCuda<Plain>;
const Kernel kCudaGradientOfA = kPlainCuda<GradientOfA>;
const Kernel kCudaGradientOfB = kPlainCuda<GradientOfB>;

}  // namespace trt_plugins::correlation
