#include "core/error.h"
#include "ops/common/cpu.h"
#include "ops/pool/pool.h"

namespace trt_plugins::pool {
namespace {

AxisSizes sizes_of(const Attributes& attributes, int axis, int rank, Size input) {
  const bool ceil_mode = attributes.integer("ceil_mode");
  const int64_t kernel = attributes.list("kernel_shape", rank)[axis];
  AxisSizes sizes = slide(attributes, axis, rank, input, kernel, ceil_mode);
  if (ceil_mode && !attributes.integer("keep_outside_window")) {
    const Size starts_inside = (input + sizes.pad - 1) / attributes.list("strides", rank)[axis] + 1;
    sizes.output = larger(smaller(sizes.output, starts_inside), sizes.output - 1);
  }
  return sizes;
}

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const Shape& x = inputs[0];
  require(attributes.choice<Mode>("mode") == Mode::Max || !attributes.integer("with_indices"),
          "with_indices needs mode 'max'");
  Shape y{x[0], x[1]};
  for (int axis = 2; axis < x.rank; ++axis)
    y.append(sizes_of(attributes, axis - 2, x.rank - 2, x[axis]).output);
  return {y, y};
}

std::any geometry(const Call& call) {
  const Attributes& attributes = call.attributes;
  Geometry shape{.planes = call.inputs[0][0] * call.inputs[0][1],
                 .divisor = attributes.integer("divisor"),
                 .mode = attributes.choice<Mode>("mode"),
                 .scope = attributes.choice<IndexScope>("index_scope"),
                 .count_include_pad = attributes.integer("count_include_pad") != 0};
  const Tensor& x = call.inputs[0];
  const int rank = x.rank - 2;
  shape.window =
      make_window(attributes, x, call.outputs[0], attributes.list("kernel_shape", rank).data(),
                  [&](int axis) { return sizes_of(attributes, axis, rank, x[2 + axis]).pad; });
  const auto auto_pad = attributes.choice<AutoPad>("auto_pad");
  const IntList pads = attributes.list("pads", 2 * rank),
                centered = attributes.list("centered", rank);
  for (int at = 0; at < rank; ++at) {
    Axis& axis = shape.padded[kMaxAxes - rank + at] = shape.window.axes[kMaxAxes - rank + at];
    const bool every_window_fits =
        centered[at] || auto_pad == AutoPad::SameUpper || auto_pad == AutoPad::SameLower;
    const int64_t size = int64_t{axis.input} + axis.pad + std::max<int64_t>(pads[rank + at], 0);
    axis.input = every_window_fits ? kMaxSize : clamp(size, 0, kMaxSize);
    axis.pad = 0;
  }
  return shape;
}

}  // namespace

std::vector<Op> describe() {
  return {{.name = "PoolND",
           .attributes = window_attributes(
               {list_attribute("kernel_shape", kRequired, 1, kMaxExtent),
                choice_attribute("mode", {"max", "average"}), flag_attribute("ceil_mode"),
                flag_attribute("count_include_pad"), int_attribute("divisor", 0, 0, kMaxSize),
                list_attribute("centered", 0, 0, 1), flag_attribute("keep_outside_window"),
                flag_attribute("with_indices"), index_scope_attribute()}),
           .inputs = {{"x", 3, kMaxRank}},
           .outputs = {{"y"},
                       {.name = "indices",
                        .role = Role::Indices,
                        .presence = Presence::Optional,
                        .enabled_by = "with_indices"}},
           .shape_rule = shape_rule,
           .geometry = geometry,
           .cpu = {&kPlainCpu<Plain>},
           .cuda = CUDA_KERNELS(&kCudaHalving, &kCudaColumns, &kCudaPlanes, &kCudaChannelColumns,
                                &kCudaChannels, &kCudaChannelPlanes, &kCudaPlain)}};
}

}  // namespace trt_plugins::pool
