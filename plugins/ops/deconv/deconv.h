#pragma once

#include "ops/convolution/flat_convolution.h"

namespace trt_plugins::deconv {

template <class T>
using Plain = PlainConvolution<T, true>;

extern const Kernel kCpuLongStride, kCudaDepthwise, kCudaDepthwiseTiles, kCudaBlocksMma,
    kCudaFewOutputsMma, kCudaDepthwiseWalk, kCudaDepthwiseChannels, kCudaDepthwiseTransposed,
    kCudaOverlapAddMma, kCudaFewOutputsChannelsMma, kCudaPlain;

}  // namespace trt_plugins::deconv
