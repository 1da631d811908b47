#include "ops/common/cuda.cuh"
#include "ops/roi_pyramid/gradient.h"

namespace trt_plugins::roi_pyramid {

const Kernel kCudaPlain = kPlainCuda<Plain>;
const Kernel kCudaGradient = kScatterCuda<Gradient>;

}  // namespace trt_plugins::roi_pyramid
