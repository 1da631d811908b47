#include "ops/common/cuda.cuh"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv {

const Kernel kCudaPlain = kPlainCuda<Plain>;

}  // namespace trt_plugins::deconv
