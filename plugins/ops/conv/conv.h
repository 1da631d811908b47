#pragma once

#include "ops/common/flat_convolution.h"

namespace trt_plugins::conv {

Convolution geometry(const Call& call);

template <class T>
using Plain = PlainConvolution<T, false, geometry>;

extern const Kernel kCudaPlain;

}  // namespace trt_plugins::conv
