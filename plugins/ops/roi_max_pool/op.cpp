#include "ops/common/cpu.h"
#include "ops/common/gradient.h"
#include "ops/common/transposed.h"
#include "ops/roi_max_pool/gradient.h"

namespace trt_plugins::roi_max_pool {
namespace {

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const Shape &x = inputs[0], &boxes = inputs[1];
  const IntList bins = attributes.list("pooled_shape", 2);
  require_same_shape(boxes, {boxes[0], kBoxFields}, "boxes");
  return {{boxes[0], x[1], bins[0], bins[1]}};
}

}  // namespace

std::vector<Op> describe() {
  const Op forward{
      .name = "RoiMaxPool",
      .attributes = {list_attribute("pooled_shape", kRequired, 1, 4096),
                     float_attribute("spatial_scale", 1, 1e-9, 1e9),
                     choice_attribute("convention", {"torchvision", "mmcv", "cntk_relative"})},
      .inputs = {{"x", 4, 4}, always_row_major({"boxes", 2, 2, Role::Coordinates})},
      .outputs = {{"y"}},
      .shape_rule = shape_rule,
      .cpu = {&kCpuStaged, &kCpuChannels, &kPlainCpu<Plain>},
      .cuda =
          CUDA_KERNELS(&kCudaCopied, &kCudaStaged, &kCudaChannels, &kCudaTransposed, &kCudaPlain)};
  return {forward, gradient_of(forward, "RoiMaxPoolGradient", gradient_rule<shape_rule, 0>,
                               Role::Sums, {&kCpuTransposed, &kScatterCpu<Gradient>},
                               CUDA_KERNELS(&kCudaSums, &kCudaNarrowGradient, &kCudaSumsLast,
                                            &kCudaGradient))};
}

}  // namespace trt_plugins::roi_max_pool
