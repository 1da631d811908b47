#include "ops/common/cuda.cuh"
#include "ops/conv/conv.h"

namespace trt_plugins::conv {

const Kernel kCudaPlain = kPlainCuda<Plain>;

}  // namespace trt_plugins::conv
