#include "ops/common/cpu.h"
#include "ops/common/gradient.h"
#include "ops/common/transposed.h"
#include "ops/corr_lookup/gradients.h"

namespace trt_plugins::corr_lookup {
namespace {

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const Shape &fmap1 = inputs[0], &coords = inputs[1];
  const IntList radius = attributes.list("radius", 2);
  const bool along_x = coords[1].known() && coords[1].term() == 1;
  require_at_least(fmap1[1], 1, "the channel count of fmap1");
  require_same_shape(coords, {fmap1[0], along_x ? 1 : 2, fmap1[2], fmap1[3]}, "coords");
  if (along_x) require_equal(radius[0], 0, "with one coordinate per pixel, the radius along y");
  const auto levels = inputs.subspan(kFirstLevel);
  for (const Shape& level : levels)
    require_same_shape(level, {fmap1[0], fmap1[1], along_x ? fmap1[2] : level[2], level[3]},
                       "a pyramid level");
  const int64_t planes = std::ssize(levels) * (2 * radius[0] + 1) * (2 * radius[1] + 1);
  return {{fmap1[0], planes, fmap1[2], fmap1[3]}};
}

}  // namespace

Geometry::Geometry(const Call& call, int level_count)
    : levels(level_count), level_heights{}, level_widths{} {
  const Tensor& fmap1 = call.inputs[0];
  const IntList radius = call.attributes.list("radius", 2);
  batch = fmap1[0];
  channels = fmap1[1];
  height = fmap1[2];
  width = fmap1[3];
  radius_y = radius[0];
  radius_x = radius[1];
  along_x = call.inputs[1][1] == 1;
  coords = Map<const float>(call.inputs[1]);
  for (int level = 0; level < levels; ++level) {
    level_heights[level] = call.inputs[kFirstLevel + level][2];
    level_widths[level] = call.inputs[kFirstLevel + level][3];
  }
}

std::vector<Op> describe() {
  const Op forward{.name = "CorrLookup",
                   .attributes = {list_attribute("radius", kRequired, 0, 255)},
                   .inputs = {{"fmap1", 4, 4},
                              {"coords", 4, 4, Role::Coordinates},
                              {"levels", 4, 4, Role::Features, Presence::Variadic}},
                   .outputs = {{"y"}},
                   .shape_rule = shape_rule,
                   .cpu = {&kCpuChannelsLast, &kCpuTransposed, &kPlainCpu<Plain>},
                   .cuda = CUDA_KERNELS(&kCudaTiledMma, &kCudaTiled, &kCudaChannelsLastMma,
                                        &kCudaChannelsLast, &kCudaPlain)};
  return {
      forward,
      gradient_of(forward, "CorrLookupFmap1Gradient", gradient_rule<shape_rule, 0>, Role::Sums,
                  {&kPlainCpu<Fmap1Gradient>}, CUDA_KERNELS(&kCudaFmap1Gradient)),
      gradient_of(forward, "CorrLookupCoordsGradient", gradient_rule<shape_rule, 1>, Role::Sums,
                  {&kPlainCpu<CoordsGradient>}, CUDA_KERNELS(&kCudaCoordsGradient)),
      gradient_of(forward, "CorrLookupLevelGradient", gradient_rule<shape_rule, kFirstLevel>,
                  Role::Sums, {&kScatterCpu<LevelGradient>}, CUDA_KERNELS(&kCudaLevelGradient))};
}

}  // namespace trt_plugins::corr_lookup
