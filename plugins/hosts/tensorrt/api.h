// TensorRT's plugin interfaces: the SDK's header if the build has one, else our own declarations.
#pragma once

#if TRT_PLUGINS_TENSORRT_SDK
#include <NvInferRuntime.h>
#else
#include "hosts/tensorrt/declarations.h"
#endif
