#include "ops/common/cpu.h"
#include "ops/common/transposed.h"
#include "ops/conv/conv.h"

namespace trt_plugins::conv {
namespace {

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const Shape &x = inputs[0], &weight = inputs[1];
  const int64_t groups = attributes.integer("group");
  const int rank = x.rank - 2;
  Shape y{x[0], weight[0]};
  check_convolution(attributes, inputs, y[1]);
  require_equal(x[1], weight[1] * groups, "the channel count of x");
  require_multiple(weight[0], groups, "the first size of weight");
  for (int axis = 0; axis < rank; ++axis)
    y.append(slide(attributes, axis, rank, x[2 + axis], weight[2 + axis]).output);
  return {y};
}

std::any geometry(const Call& call) {
  const Tensor &x = call.inputs[0], &weight = call.inputs[1];
  return make_convolution(call, false, [&](int axis) {
    return slide(call.attributes, axis, x.rank - 2, x[2 + axis], weight[2 + axis]).pad;
  });
}

}  // namespace

std::vector<Op> describe() {
  return {{.name = "ConvND",
           .attributes = convolution_attributes({list_attribute("centered", 0, 0, 1)}),
           .inputs = convolution_inputs(kMaxAxes),
           .outputs = {{"y"}},
           .shape_rule = shape_rule,
           .geometry = geometry,
           .cpu = {&kFlatCpu, &kCpuTransposed, &kPlainCpu<Plain>},
           .cuda = CUDA_KERNELS(&kCudaShiftAddMma, &kFlatCuda, &kCudaShiftAddChannelsMma,
                                &kGatheredCuda, &kFlatChannelsCuda, &kCudaPlain)}};
}

}  // namespace trt_plugins::conv
