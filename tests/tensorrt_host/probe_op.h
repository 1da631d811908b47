// An op with the kinds of ports and attributes that none of the library's has: it starts with
// boxes, takes a list of floats, and gives int32. For each score it counts the thresholds below it.
#pragma once

#include <algorithm>

#include "core/op.h"

namespace test_host {

inline trt_plugins::Op probe_op() {
  using namespace trt_plugins;
  static constexpr Kernel kCount{"plain", [](const Call& call) {
                                   const Tensor& scores = call.inputs[1];
                                   for (int64_t at = 0; at < scores.count(); ++at)
                                     call.outputs[0].as<int32_t>()[at] = std::ranges::count_if(
                                         call.attributes.reals("thresholds"), [&](float threshold) {
                                           return threshold < scores.as<float>()[at];
                                         });
                                 }};
  return {.name = "Probe",
          .attributes = {float_list_attribute("thresholds", -10, 10)},
          .inputs = {always_row_major({"boxes", 2, 2, Role::Coordinates}),
                     always_row_major({"scores", 1, 1})},
          .outputs = {always_row_major({.name = "counts", .role = Role::Integers})},
          .shape_rule = [](const Attributes&,
                           std::span<const Shape> inputs) { return std::vector{inputs[1]}; },
          .cpu = {&kCount}};
}

}  // namespace test_host
