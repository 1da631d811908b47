#pragma once

#include "core/attributes.h"

namespace trt_plugins {

// What a pooling index counts from: its own plane, as in PyTorch, or the whole tensor, as in ONNX.
enum class IndexScope { Plane, Tensor };

inline AttributeSpec index_scope_attribute() {
  return choice_attribute("index_scope", {"plane", "tensor"});
}

}  // namespace trt_plugins
