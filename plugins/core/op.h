// What an op is. Every host reads this description, and none of them names an op.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/kernel.h"

namespace trt_plugins {

// The ONNX domain, which is also the TensorRT namespace.
constexpr const char* kDomain = "trt_plugins";
// The attribute in which a node states its op's version.
constexpr const char* kPluginVersion = "plugin_version";
// The version of a file's node that does not state one, as in TensorRT's parser.
constexpr const char* kFirstVersion = "1";

// What decides a tensor's type. All Features of a node share one type. Sums are gradients that are
// added up in place, so they are never in half precision.
enum class Role { Features, Coordinates, Indices, Sums, Integers };

constexpr Type type_of(Role role, Type features) {
  switch (role) {
    case Role::Features: return features;
    case Role::Coordinates: return Type::Float32;
    case Role::Indices: return Type::Int64;
    case Role::Sums: return is_half(features) ? Type::Float32 : features;
    case Role::Integers: return Type::Int32;
  }
  return Type{};
}

// Only the last input or output may be Optional, and only the last input Variadic (one or more).
enum class Presence { Required, Optional, Variadic };
constexpr int kMaxInputs = 16, kMaxOutputs = 4;

struct Port {
  const char* name;
  // Of an input. An output's rank comes from the shape rule.
  int least_rank = 0, most_rank = kMaxRank;
  Role role = Role::Features;
  Presence presence = Presence::Required;
  // For an optional output: the flag attribute that asks for it.
  const char* enabled_by = nullptr;
  // True for a map, [N, C, spatial...], which may be channels-last. Others are always row-major.
  bool follows_layout = true;
  // False for an input that only gives its sizes.
  bool is_read = true;
  // For an optional input: the op's first version that has it.
  int since = 1;

  // The feature maps of a call share one layout. Coordinates and indices each have their own.
  bool is_feature_map() const { return follows_layout && role == Role::Features; }
};

// A port that is not a map, such as a weight or a list of boxes.
inline Port always_row_major(Port port) {
  port.follows_layout = false;
  return port;
}

// Every deployed op with maps has this flag. It makes the node's maps [N, spatial..., C] for the
// host. Node turns them into channels-last [N, C, spatial...], so ops never see it.
constexpr const char* kChannelsLast = "channels_last";

struct Op {
  const char* name;
  std::vector<AttributeSpec> attributes;
  std::vector<Port> inputs, outputs;
  // Checks the inputs, whose count, types and ranks are already known to be right, and gives the
  // shape of every output, optional ones too.
  std::vector<Shape> (*shape_rule)(const Attributes&, std::span<const Shape> inputs);
  // Optional. Works out once per plan what Call::geometry() then gives. It may depend on attributes
  // and sizes only.
  std::any (*geometry)(const Call&) = nullptr;
  // In order of preference, the plain kernel last. CPU kernels never run on half precision.
  std::vector<const Kernel*> cpu, cuda;
  // False for gradients, which only the C API offers, and only row-major.
  bool deployed = true;

  const Port& input(size_t position) const { return inputs[std::min(position, inputs.size() - 1)]; }
  // A position counts a call's inputs, and then its outputs.
  const Port& port(size_t position, size_t input_count) const {
    return position < input_count ? input(position) : outputs[position - input_count];
  }
  // The input that sets a call's feature type, or -1 if no input holds features.
  int leading_input() const;
  // The position of the tensor that sets a call's layout: that input if it is a map, or else the
  // first output.
  size_t layout_position(size_t input_count) const;
  int latest_version() const;
};

std::span<const Op> op_table();
const Op& find_op(std::string_view name);

}  // namespace trt_plugins

#if TRT_PLUGINS_CUDA
#define CUDA_KERNELS(...) {__VA_ARGS__}
#else
#define CUDA_KERNELS(...) \
  {                       \
  }
#endif
