// A plugin's state as TensorRT's fields, in both directions.
//
// An engine stores one field per attribute of the node's version (int64, float32, or characters
// with their terminator; an empty list is left out), then plugin_version, input_count, nonlinear if
// it is 1, and a checksum of all the others.
#pragma once

#include "core/node.h"
#include "hosts/tensorrt/api.h"

namespace trt_plugins::tensorrt {

struct State {
  Node node;
  // enqueue() is not told how many inputs there are. 0 until TensorRT has said.
  int64_t input_count = 0;
  // Whether the builder chose kLINEAR. Release 0.1.0 takes that for granted, so any other choice is
  // stored as a field, which that release refuses.
  bool is_linear = true;
};

// From the ONNX parser's fields, or from an engine's.
State read_state(const Op& op, int version, const nvinfer1::PluginFieldCollection* fields,
                 bool from_engine);

// Owns what its fields point to.
class SerializedState {
 public:
  explicit SerializedState(const State& state);
  SerializedState(const SerializedState&) = delete;
  const nvinfer1::PluginFieldCollection* fields() const { return &collection_; }

 private:
  std::vector<NamedAttribute> values_;
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_;
};

// The fields that a creator accepts, without data.
std::vector<nvinfer1::PluginField> advertised_fields(const Op& op, int version);
// The attributes as one line of text.
std::string summary(const Node& node);

}  // namespace trt_plugins::tensorrt
