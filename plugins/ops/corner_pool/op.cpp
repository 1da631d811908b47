#include "ops/common/cpu.h"
#include "ops/common/gradient.h"
#include "ops/common/transposed.h"
#include "ops/corner_pool/gradient.h"

namespace trt_plugins::corner_pool {
namespace {

std::vector<Shape> shape_rule(const Attributes&, std::span<const Shape> inputs) {
  return {inputs[0]};
}

}  // namespace

std::vector<Op> describe() {
  const Op forward{
      .name = "CornerPool",
      .attributes = {choice_attribute("mode", {"top", "bottom", "left", "right"}, kRequired)},
      .inputs = {{"x", 4, 4}},
      .outputs = {{"y"}},
      .shape_rule = shape_rule,
      .cpu = {&kCpuScan, &kCpuScanPixels, &kPlainCpu<Plain>},
      .cuda = CUDA_KERNELS(&kCudaScan, &kCudaScanPixels, &kCudaTransposed, &kCudaPlain)};
  return {forward,
          gradient_of(forward, "CornerPoolGradient", gradient_rule<shape_rule, 0>, Role::Features,
                      {&kPlainCpu<Gradient>}, CUDA_KERNELS(&kCudaGradient))};
}

}  // namespace trt_plugins::corner_pool
