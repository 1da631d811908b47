// TensorRT's types and memory formats, in our terms.
#pragma once

#include "core/node.h"
#include "hosts/tensorrt/api.h"

namespace trt_plugins::tensorrt {

// Any type that we lack becomes one that every op refuses.
Type our_type(nvinfer1::DataType type);
nvinfer1::DataType their_type(Type type);

// A tensor without memory. `dims` stands in for the descriptor's own, which may be dynamic.
Tensor tensor_of(const nvinfer1::PluginTensorDesc& desc, const nvinfer1::Dims& dims);

// Whether the node takes the tensor at `position`, given those before it. The first feature map may
// be linear or channels-last, and the other feature maps follow it. All else is linear.
bool supports(const Node& node, const nvinfer1::DynamicPluginTensorDesc* tensors, int position,
              int input_count);

}  // namespace trt_plugins::tensorrt
