#include "core/error.h"
#include "ops/common/cpu.h"
#include "ops/common/transposed.h"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv {
namespace {

AxisSizes spread(const Attributes& attributes, int axis, int rank, Size input, Size kernel) {
  const int64_t stride = attributes.list("strides", rank)[axis];
  const IntList pads = attributes.list("pads", 2 * rank);
  const auto auto_pad = attributes.choice<AutoPad>("auto_pad");
  const Size whole = (input - 1) * stride +
                     (kernel - 1) * attributes.list("dilations", rank)[axis] +
                     (attributes.list("output_padding", rank)[axis] + 1);
  const bool sized = attributes.length("output_shape") > 0;
  require(auto_pad == AutoPad::NotSet || (!pads[axis] && !pads[rank + axis]),
          "pads must be 0 with auto_pad");
  if (!sized && (auto_pad == AutoPad::NotSet || auto_pad == AutoPad::Valid))
    return {whole - (pads[axis] + pads[rank + axis]), pads[axis]};
  const Size output = sized ? attributes.list("output_shape", rank)[axis] : input * stride;
  return {output, (larger(whole - output, 0) + (auto_pad != AutoPad::SameUpper)) / 2};
}

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const Shape &x = inputs[0], &weight = inputs[1];
  const int64_t groups = attributes.integer("group");
  const int rank = x.rank - 2;
  Shape y{x[0], weight[1] * groups};
  check_convolution(attributes, inputs, y[1]);
  require_equal(x[1], weight[0], "the channel count of x");
  require_multiple(weight[0], groups, "the first size of weight");
  for (int axis = 0; axis < rank; ++axis) {
    require_at_least(x[2 + axis], 1, "a spatial size of x");
    y.append(spread(attributes, axis, rank, x[2 + axis], weight[2 + axis]).output);
    require_at_least(y[2 + axis], 1, "a spatial size of the output");
  }
  return {y};
}

std::any geometry(const Call& call) {
  const Tensor &x = call.inputs[0], &weight = call.inputs[1];
  return make_convolution(call, true, [&](int axis) {
    return spread(call.attributes, axis, x.rank - 2, x[2 + axis], weight[2 + axis]).pad;
  });
}

}  // namespace

std::vector<Op> describe() {
  return {{.name = "Deconv",
           .attributes = convolution_attributes({list_attribute("output_padding", 0, 0, kMaxPad),
                                                 list_attribute("output_shape", 1, 1, kMaxSize)}),
           .inputs = convolution_inputs(kMaxAxes),
           .outputs = {{"y"}},
           .shape_rule = shape_rule,
           .geometry = geometry,
           .cpu = {&kCpuLongStride, &kFlatCpu, &kCpuTransposed, &kPlainCpu<Plain>},
           .cuda = CUDA_KERNELS(
               &kCudaDepthwise, &kCudaDepthwiseTiles, &kCudaBlocksMma, &kCudaFewOutputsMma,
               &kGatheredRowsCuda, &kFlatCuda, &kCudaDepthwiseWalk, &kCudaDepthwiseChannels,
               &kCudaDepthwiseTransposed, &kCudaOverlapAddMma, &kCudaFewOutputsChannelsMma,
               &kGatheredCuda, &kFlatChannelsCuda, &kCudaTransposed, &kCudaPlain)}};
}

}  // namespace trt_plugins::deconv
