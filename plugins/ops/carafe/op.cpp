#include "core/error.h"
#include "ops/carafe/gradients.h"
#include "ops/common/cpu.h"
#include "ops/common/gradient.h"
#include "ops/common/transposed.h"
#include "ops/common/window.h"

namespace trt_plugins::carafe {
namespace {

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const Shape& x = inputs[0];
  const int64_t kernel = attributes.integer("kernel_size"), groups = attributes.integer("group");
  const int64_t scale = attributes.integer("scale"), taps = groups * kernel * kernel;
  require(kernel % 2 == 1, "kernel_size is ", kernel, ", expected an odd number");
  require_multiple(x[1], groups, "the channel count of features");
  const Shape y{x[0], x[1], x[2] * scale, x[3] * scale};
  if (attributes.integer("from_logits"))
    require_same_shape(inputs[1], {x[0], taps * scale * scale, x[2], x[3]}, "logits");
  else
    require_same_shape(inputs[1], {x[0], taps, y[2], y[3]}, "masks");
  if (inputs.size() < 3) return {y};
  const Shape& residual = inputs[2];
  require_same_shape(residual, {y[0], y[1], residual[2], residual[3]}, "residual");
  require_at_least(y[2] - residual[2], 0, "the upsampled height less the residual's");
  require_at_least(y[3] - residual[3], 0, "the upsampled width less the residual's");
  return {{y[0], y[1], residual[2], residual[3]}};
}

template <int kWanted>
std::vector<Shape> of_masks_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  require(!attributes.integer("from_logits"), "from_logits is 1, expected normalised masks");
  return gradient_rule<shape_rule, kWanted>(attributes, inputs);
}

std::vector<Shape> normalizer_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  require(attributes.integer("from_logits"), "from_logits is 0, expected logits");
  const Shape y = shape_rule(attributes, inputs)[0];
  const int64_t kernel = attributes.integer("kernel_size");
  return {{y[0], attributes.integer("group") * kernel * kernel, y[2], y[3]}};
}

constexpr ShapeRule logits_gradient_rule = gradient_rule<normalizer_rule, 1>;

}  // namespace

std::vector<Op> describe() {
  const Op forward{
      .name = "Carafe",
      .attributes = {int_attribute("kernel_size", kRequired, 1, 255),
                     int_attribute("group", 1, 1, kMaxGroups), int_attribute("scale", 2, 1, 256),
                     flag_attribute("from_logits")},
      .inputs = {{"features", 4, 4},
                 {"masks", 4, 4},
                 {.name = "residual",
                  .least_rank = 4,
                  .most_rank = 4,
                  .presence = Presence::Optional,
                  .since = 2}},
      .outputs = {{"y"}},
      .shape_rule = shape_rule,
      .cpu = {&kCpuRows, &kCpuTransposed, &kPlainCpu<Plain>},
      .cuda = CUDA_KERNELS(&kCudaRuns, &kCudaMma, &kCudaTiled, &kCudaRunsLast, &kCudaVectorsMma,
                           &kCudaVectors, &kCudaTransposed, &kCudaPlain)};
  Op normalizer = first_version_of(forward);
  normalizer.name = "CarafeMasks";
  normalizer.shape_rule = normalizer_rule;
  normalizer.cpu = {&kPlainCpu<NormalizedMasks>};
  normalizer.cuda = CUDA_KERNELS(&kCudaNormalizedMasks);
  normalizer.deployed = false;
  return {
      forward, normalizer,
      gradient_of(
          forward, "CarafeFeaturesGradient", of_masks_rule<0>, Role::Features,
          {&kCpuTransposed, &kPlainCpu<FeaturesGradient>},
          CUDA_KERNELS(&kCudaOfFeatureProducts, &kCudaOfFeaturePixels, &kCudaOfFeatureProductsLast,
                       &kCudaTransposed, &kCudaFeaturesGradient)),
      gradient_of(forward, "CarafeMasksGradient", of_masks_rule<1>, Role::Features,
                  {&kCpuTransposed, &kPlainCpu<MasksGradient>},
                  CUDA_KERNELS(&kCudaOfMaskProducts, &kCudaOfMaskPixels, &kCudaOfMaskProductsLast,
                               &kCudaTransposed, &kCudaMasksGradient)),
      gradient_of(forward, "CarafeLogitsGradient", logits_gradient_rule, Role::Features,
                  {&kPlainCpu<LogitsGradient>}, CUDA_KERNELS(&kCudaLogitsGradient))};
}

}  // namespace trt_plugins::carafe
