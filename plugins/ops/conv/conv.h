#pragma once

#include "ops/convolution/flat_convolution.h"

namespace trt_plugins::conv {

template <class T>
using Plain = PlainConvolution<T, false>;

extern const Kernel kCudaShiftAddMma, kCudaShiftAddChannelsMma, kCudaPlain;

}  // namespace trt_plugins::conv
