#include <cfloat>

#include "core/error.h"
#include "ops/common/cpu.h"
#include "ops/common/gradient.h"
#include "ops/common/transposed.h"
#include "ops/roi_pyramid/gradient.h"

namespace trt_plugins::roi_pyramid {
namespace {

void check_levels(const Attributes& attributes, size_t count) {
  const auto scales = attributes.reals("spatial_scales");
  const auto thresholds = attributes.reals("area_thresholds");
  require(count <= kMostLevels, "there are ", count, " levels, expected at most ", kMostLevels);
  require(scales.size() == count, "attribute spatial_scales has ", scales.size(),
          " entries, expected one for each of ", count, " levels");
  require(thresholds.size() == count - 1, "attribute area_thresholds has ", thresholds.size(),
          " entries, expected ", count - 1, " for ", count, " levels");
  require(std::ranges::is_sorted(thresholds), "attribute area_thresholds must not fall");
}

Shape pooled_shape(const Attributes& attributes, const Shape& boxes, const Shape& level) {
  const IntList bins = attributes.list("pooled_shape", 2);
  require_same_shape(boxes, {boxes[0], kBoxFields}, "boxes");
  return {boxes[0], level[1], bins[0], bins[1]};
}

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const auto levels = inputs.subspan(kFirstLevel);
  check_levels(attributes, levels.size());
  for (const Shape& level : levels)
    require_same_shape(level, {levels[0][0], levels[0][1], level[2], level[3]},
                       "one of the levels");
  return {pooled_shape(attributes, inputs[0], levels[0])};
}

// The gradient op takes one level, whose number is its attribute `level`.
std::vector<Shape> gradient_shape_rule(const Attributes& attributes,
                                       std::span<const Shape> inputs) {
  const int64_t count = attributes.reals("spatial_scales").size();
  check_levels(attributes, count);
  require(attributes.integer("level") < count, "attribute level must be under ", count);
  require_same_shape(inputs[2], pooled_shape(attributes, inputs[0], inputs[1]), "grad");
  return {inputs[kFirstLevel]};
}

}  // namespace

Geometry::Geometry(const Call& call, int first, int given) : strides(call.inputs[kFirstLevel]) {
  const Attributes& attributes = call.attributes;
  const IntList bin_counts = attributes.list("pooled_shape", 2);
  const auto scales = attributes.reals("spatial_scales");
  batch = call.inputs[kFirstLevel][0];
  channels = call.inputs[kFirstLevel][1];
  box_count = call.inputs[0][0];
  bins_y = bin_counts[0];
  bins_x = bin_counts[1];
  sampling_ratio = attributes.integer("sampling_ratio");
  level_count = scales.size();
  aligned = attributes.integer("aligned");
  mode = attributes.choice<Mode>("mode");
  convention = attributes.choice<Convention>("convention");
  boxes = call.inputs[0].as<float>();
  for (int at = 0; at < level_count; ++at) {
    levels[at].scale = scales[at];
    levels[at].least_area = at ? attributes.reals("area_thresholds")[at - 1] : 0;
  }
  for (int at = 0; at < given; ++at) {
    const Tensor& map = call.inputs[kFirstLevel + at];
    levels[first + at].data = map.data;
    levels[first + at].height = map[2];
    levels[first + at].width = map[3];
  }
}

bool is_worth_staging(const Call& call) {
  constexpr int kMostCellsPerResult = 8;
  int64_t cells = 0;
  for (const Tensor& level : call.inputs.subspan(kFirstLevel)) cells += level.count();
  return cells <= kMostCellsPerResult * call.outputs[0].count();
}

std::vector<Op> describe() {
  const Op forward{
      .name = "RoiPyramid",
      .attributes = {list_attribute("pooled_shape", kRequired, 1, 4096),
                     float_list_attribute("spatial_scales", 1e-9, 1e9),
                     float_list_attribute("area_thresholds", 0, FLT_MAX, false),
                     int_attribute("sampling_ratio", 0, 0, 64), int_attribute("aligned", 1, 0, 1),
                     choice_attribute("mode", {"average", "max"}),
                     choice_attribute("convention", {"torchvision", "mmcv"})},
      .inputs = {always_row_major({"boxes", 2, 2, Role::Coordinates}),
                 {"levels", 4, 4, Role::Features, Presence::Variadic}},
      .outputs = {{"y"}},
      .shape_rule = shape_rule,
      .cpu = {&kCpuVectors, &kCpuStaged, &kPlainCpu<Plain>},
      .cuda = CUDA_KERNELS(&kCudaVectors, &kCudaStaged, &kCudaPlain)};
  Op gradient =
      gradient_of(forward, "RoiPyramidGradient", gradient_shape_rule, Role::Sums,
                  {&kCpuTransposed, &kScatterCpu<Gradient>},
                  CUDA_KERNELS(&kCudaGradientTiles, &kCudaGradientTilesLast, &kCudaGradient));
  gradient.attributes.push_back(int_attribute("level", 0, 0, kMostLevels - 1));
  return {forward, gradient};
}

}  // namespace trt_plugins::roi_pyramid
