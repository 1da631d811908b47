#include "ops/nms/nms.h"

namespace trt_plugins::nms {
namespace {

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const Shape& boxes = inputs[0];
  require_same_shape(boxes, {boxes[0], boxes[1], 4}, "boxes");
  require_same_shape(inputs[1], {boxes[0], boxes[1]}, "scores");
  if (inputs.size() > 2) require_same_shape(inputs[2], {boxes[0], boxes[1]}, "groups");
  const Shape kept{boxes[0], attributes.integer("max_count")};
  return {kept, kept};
}

}  // namespace

std::vector<Op> describe() {
  return {{.name = "Nms",
           .attributes = {int_attribute("max_count", kRequired, 1, 1 << 24),
                          float_attribute("iou_threshold", 0.5, 0, 1), flag_attribute("offset"),
                          choice_attribute("method", {"hard", "linear", "gaussian", "naive"}),
                          float_attribute("sigma", 0.5, 1e-9, 1e9),
                          float_attribute("min_score", 1e-3, 0, 1e9)},
           .inputs = {always_row_major({"boxes", 3, 3, Role::Coordinates}),
                      always_row_major({"scores", 2, 2, Role::Coordinates}),
                      always_row_major({"groups", 2, 2, Role::Indices, Presence::Optional})},
           .outputs = {always_row_major({.name = "kept_scores", .role = Role::Coordinates}),
                       always_row_major({.name = "indices", .role = Role::Indices})},
           .shape_rule = shape_rule,
           .cpu = {&kCpuLazy, &kCpuPlain},
           .cuda = CUDA_KERNELS(&kCudaAllPairs, &kCudaBatches, &kCudaSoft, &kCudaPlain)}};
}

}  // namespace trt_plugins::nms
