#pragma once

#include "ops/common/flat_convolution.h"

namespace trt_plugins::deconv {

Convolution geometry(const Call& call);

template <class T>
using Plain = PlainConvolution<T, true, geometry>;

extern const Kernel kCudaDepthwise, kCudaBlocksMma, kCudaFewOutputsMma, kCudaPlain;

}  // namespace trt_plugins::deconv
