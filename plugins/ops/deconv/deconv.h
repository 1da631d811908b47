#pragma once

#include "ops/convolution/flat_convolution.h"

namespace trt_plugins::deconv {

template <class T>
using Plain = PlainConvolution<T, true>;

extern const Kernel kCudaDepthwise, kCudaBlocksMma, kCudaFewOutputsMma, kCudaDepthwiseWalk,
    kCudaDepthwiseChannels, kCudaOverlapAddMma, kCudaPlain;

}  // namespace trt_plugins::deconv
