#include "ops/common/cuda.cuh"
#include "ops/pool/pool.h"

namespace trt_plugins::pool {

const Kernel kCudaPlain = kPlainCuda<Plain>;

}  // namespace trt_plugins::pool
