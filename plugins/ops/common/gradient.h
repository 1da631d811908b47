// Describes a gradient op in terms of its forward op.
#pragma once

#include "core/op.h"

namespace trt_plugins {

using ShapeRule = decltype(Op::shape_rule);

// The rule of an op that takes another's inputs, then the gradient of its output, and gives the
// gradient of input kWanted.
template <ShapeRule kForward, int kWanted>
std::vector<Shape> gradient_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  require_same_shape(inputs.back(), kForward(attributes, inputs.first(inputs.size() - 1))[0],
                     "grad");
  return {inputs[kWanted]};
}

// The op without the attributes and inputs that later versions added.
inline Op first_version_of(Op op) {
  std::erase_if(op.attributes, [](const AttributeSpec& spec) { return spec.since > 1; });
  std::erase_if(op.inputs, [](const Port& port) { return port.since > 1; });
  return op;
}

// The description of such an op, which shares the attributes of the forward op's first version.
inline Op gradient_of(Op forward, const char* name, ShapeRule rule, Role role,
                      std::vector<const Kernel*> cpu, std::vector<const Kernel*> cuda) {
  forward = first_version_of(std::move(forward));
  forward.inputs.back().presence = Presence::Required;
  forward.inputs.push_back({"grad"});
  return {.name = name,
          .attributes = std::move(forward.attributes),
          .inputs = std::move(forward.inputs),
          .outputs = {{.name = "result", .role = role}},
          .shape_rule = rule,
          .geometry = forward.geometry,
          .cpu = std::move(cpu),
          .cuda = std::move(cuda),
          .deployed = false};
}

}  // namespace trt_plugins
