#include "core/error.h"
#include "ops/common/cpu.h"
#include "ops/common/gradient.h"
#include "ops/common/transposed.h"
#include "ops/correlation/gradients.h"

namespace trt_plugins::correlation {
namespace {

constexpr int kMaxKernel = 255, kMaxShifts = 4096, kMaxStep = 4096;

// The axis without its sizes.
ShiftedAxis axis_of(const Attributes& attributes, int axis) {
  const auto get = [&](const char* name) { return int(attributes.list(name, 2)[axis]); };
  const int shifts = get("shifts"), step = get("shift_step");
  return {{.kernel = get("kernel_shape"),
           .stride = get("strides"),
           .dilation = get("dilations"),
           .pad = int(attributes.list("pads", 4)[axis])},
          shifts,
          attributes.length("first_shift") ? get("first_shift") : -((shifts - 1) / 2) * step,
          step};
}

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const Shape& a = inputs[0];
  const int64_t groups = attributes.integer("group");
  const IntList shifts = attributes.list("shifts", 2), pads = attributes.list("pads", 4);
  require_same_shape(inputs[1], a, "b");
  require_at_least(a[1], 1, "the channel count of a");
  require_multiple(a[1], groups, "the channel count of a");
  const int64_t multiple =
      attributes.has("channel_multiple") ? attributes.integer("channel_multiple") : 1;
  Shape y{a[0], round_up(groups * shifts[0] * shifts[1], multiple)};
  for (int at = 0; at < 2; ++at) {
    const ShiftedAxis axis = axis_of(attributes, at);
    const int span = axis.dilation * (axis.kernel - 1) + 1;
    const Size padded = a[2 + at] + (pads[at] + pads[2 + at]);
    require(axis.step != 0, "shift_step holds 0, expected a positive or negative step");
    require_at_least(padded, span, at == 0 ? "the padded height of a" : "the padded width of a");
    y.append((padded - span) / axis.stride + 1);
  }
  return {y};
}

std::any geometry(const Call& call) {
  const Attributes& attributes = call.attributes;
  const Tensor &a = call.inputs[0], &output = volume_of(call);
  Geometry shape{.y = axis_of(attributes, 0),
                 .x = axis_of(attributes, 1),
                 .metric = attributes.choice<Metric>("metric"),
                 .groups = int(attributes.integer("group"))};
  shape.sample_groups = a[0] * shape.groups;
  shape.channels = a[1] / shape.groups;
  shape.y.input = a[2];
  shape.x.input = a[3];
  shape.y.output = output[2];
  shape.x.output = output[3];
  shape.spare_channels = output[1] - shape.volume_channels();
  const bool mean = attributes.choice<Reduction>("reduction") == Reduction::Mean;
  shape.scale = mean ? 1.0 / shape.channels / shape.y.kernel / shape.x.kernel : 1.0;
  if (!is_gradient(call))
    shape.epilogue = {.scale = attributes.real("output_scale"),
                      .slope = attributes.real("negative_slope")};
  return shape;
}

#if TRT_PLUGINS_CUDA
std::vector<const Kernel*> gradient_kernels(const Kernel& plain) {
  return {&kCudaQuads,
          &kCudaGatherMma,
          &kCudaGatherFma,
          &kCudaGatherRuns,
          &kCudaSpread,
          &kCudaLatticeGatherMma,
          &kCudaLatticeGatherFma,
          &kCudaLatticeGatherRuns,
          &kCudaLatticeSpread,
          &kCudaTransposed,
          &plain};
}
#endif

}  // namespace

std::vector<Op> describe() {
  const Op forward{
      .name = "Correlation",
      .attributes = {list_attribute("shifts", kRequired, 1, kMaxShifts),
                     list_attribute("first_shift", 0, -kMaxPad, kMaxPad),
                     list_attribute("shift_step", 1, -kMaxStep, kMaxStep),
                     list_attribute("kernel_shape", 1, 1, kMaxKernel),
                     list_attribute("strides", 1, 1, kMaxExtent),
                     list_attribute("dilations", 1, 1, kMaxExtent),
                     list_attribute("pads", 0, -kMaxPad, kMaxPad),
                     int_attribute("group", 1, 1, kMaxGroups),
                     choice_attribute("metric", {"product", "absolute_difference"}),
                     choice_attribute("reduction", {"mean", "sum"}),
                     since_version(2, float_attribute("output_scale", 1, 1e-9, 1e9)),
                     negative_slope_attribute(),
                     since_version(2, int_attribute("channel_multiple", 1, 1, 64))},
      .inputs = {{"a", 4, 4}, {"b", 4, 4}},
      .outputs = {{"y"}},
      .shape_rule = shape_rule,
      .geometry = geometry,
      .cpu = {&kCpuRows, &kCpuTransposed, &kPlainCpu<Plain>},
      .cuda = CUDA_KERNELS(&kCudaSliding, &kCudaSplitChannels, &kCudaBandMma, &kCudaParityMma,
                           &kCudaBandFma, &kCudaScanline, &kCudaBoxFilter, &kCudaDirect,
                           &kCudaSmallLattice, &kCudaLatticeMma, &kCudaLatticeFma,
                           &kCudaLatticeBandMma, &kCudaLatticeBandFma, &kCudaLatticeSliding,
                           &kCudaLatticeRunsMma, &kCudaLatticeRunsFma, &kCudaLatticeBoxFilter,
                           &kCudaTransposed, &kCudaPlain)};
  return {forward,
          gradient_of(forward, kGradientOfA, gradient_rule<shape_rule, 0>, Role::Features,
                      {&kCpuTransposed, &kPlainCpu<GradientOfA>},
                      CUDA_KERNELS(gradient_kernels(kCudaGradientOfA))),
          gradient_of(forward, kGradientOfB, gradient_rule<shape_rule, 1>, Role::Features,
                      {&kCpuTransposed, &kPlainCpu<GradientOfB>},
                      CUDA_KERNELS(gradient_kernels(kCudaGradientOfB)))};
}

}  // namespace trt_plugins::correlation
