// ONNX Runtime's C API: the SDK's header if the build has one, else our own declarations.
#pragma once

#if TRT_PLUGINS_ONNXRUNTIME_SDK
#include <onnxruntime_c_api.h>
#else
#include "hosts/onnxruntime/declarations.h"
#endif
