#pragma once

#include "hosts/tensorrt/fields.h"

namespace trt_plugins::tensorrt {

// Null, after printing why, if the fields are bad.
nvinfer1::IPluginV3* create_plugin(const Op& op, int version,
                                   const nvinfer1::PluginFieldCollection* fields,
                                   nvinfer1::TensorRTPhase phase, Device device) noexcept;

// One creator per deployed op and version, never destroyed. TensorRT's tensors are always on the
// GPU; the CPU is for tests, which can then drive the whole life cycle on any machine.
std::vector<nvinfer1::IPluginCreatorInterface*> make_creators(std::span<const Op> ops,
                                                              Device device);

}  // namespace trt_plugins::tensorrt
