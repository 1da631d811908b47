#include "ops/convolution/convolution.h"

#include <algorithm>

namespace trt_plugins {
namespace {

enum class Activation { None, Relu, Relu6 };

Epilogue epilogue_of(const Attributes& attributes) {
  const auto activation = attributes.choice<Activation>("activation");
  return {.slope = attributes.real("negative_slope"),
          .low = activation == Activation::None ? -INFINITY : 0,
          .high = activation == Activation::Relu6 ? 6 : INFINITY};
}

}  // namespace

std::vector<AttributeSpec> convolution_attributes(std::vector<AttributeSpec> more) {
  more.insert(more.end(), {list_attribute("kernel_shape", 1, 1, kMaxSize),
                           int_attribute("group", 1, 1, kMaxGroups),
                           choice_attribute("activation", {"none", "relu", "relu6"}),
                           flag_attribute("allow_tf32"), negative_slope_attribute()});
  return window_attributes(std::move(more));
}

std::vector<Port> convolution_inputs(int most_axes) {
  return {{"x", 3, 2 + most_axes},
          always_row_major({"weight", 3, 2 + most_axes}),
          always_row_major({"bias", 1, 1, Role::Features, Presence::Optional})};
}

void check_convolution(const Attributes& attributes, std::span<const Shape> inputs,
                       Size output_channels) {
  const Shape &x = inputs[0], &weight = inputs[1];
  const int rank = x.rank - 2;
  require_equal(weight.rank, x.rank, "the rank of weight");
  for (int axis = 0; axis < rank; ++axis) {
    require_at_least(weight[2 + axis], 1, "a kernel size of weight");
    if (attributes.length("kernel_shape"))
      require_equal(attributes.list("kernel_shape", rank)[axis], weight[2 + axis], "kernel_shape");
  }
  if (inputs.size() > 2) require_same_shape(inputs[2], {output_channels}, "bias");
}

bool Convolution::axes_fit_32_bits() const {
  return std::ranges::all_of(window.axes, [](const Axis& axis) {
    return std::max<int64_t>({axis.input, axis.output, std::abs(axis.pad),
                              int64_t{axis.kernel} * axis.dilation}) < kMaxTunedOffset / 4;
  });
}

Convolution make_convolution(const Call& call, bool transposed,
                             const std::function<Size(int)>& pad_of) {
  const Tensor &x = call.inputs[0], &y = call.outputs[0];
  const int groups = call.attributes.integer("group");
  return {make_window(call.attributes, x, y, &call.inputs[1].sizes[2], pad_of),
          transposed,
          int(x[0]),
          groups,
          int(x[1] / groups),
          int(y[1] / groups),
          epilogue_of(call.attributes)};
}

}  // namespace trt_plugins
