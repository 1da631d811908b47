#pragma once

#include "core/op.h"
#include "hosts/onnxruntime/api.h"

namespace trt_plugins::onnxruntime {

// A node's attributes, for Node to check. ONNX Runtime cannot list them and answers only by name,
// so this also asks for the wrong names that a node is likely to have. Any other goes unseen.
std::vector<NamedAttribute> read_attributes(const OrtApi& api, const OrtKernelInfo* info);

}  // namespace trt_plugins::onnxruntime
