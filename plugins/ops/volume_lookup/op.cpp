#include "ops/common/cpu.h"
#include "ops/common/gradient.h"
#include "ops/volume_lookup/gradients.h"

namespace trt_plugins::volume_lookup {
namespace {

// A level is [N, H, W], then its channels if it has that axis, then the axes that are searched.
constexpr int kChannelAxis = 3;

bool has_channels(int rank, bool along_x) { return along_x || rank == 6; }

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const Shape& coords = inputs[0];
  const auto levels = inputs.subspan(kFirstLevel);
  const IntList radius = attributes.list("radius", 2);
  const bool along_x = coords[1].known() && coords[1].term() == 1;
  require_equal(coords[1], along_x ? 1 : 2, "the channel count of coords");
  if (along_x) require_equal(radius[0], 0, "with one coordinate per pixel, the radius along y");
  const bool with_channels = has_channels(levels[0].rank, along_x);
  const Size channels = with_channels ? levels[0][kChannelAxis] : 1;
  for (const Shape& level : levels) {
    Shape expected{coords[0], coords[2], coords[3]};
    if (with_channels) expected.append(channels);
    if (!along_x) expected.append(level[level.rank - 2]);
    expected.append(level[level.rank - 1]);
    require_same_shape(level, expected, "one of the levels");
  }
  const int64_t taps = (2 * radius[0] + 1) * (2 * radius[1] + 1);
  return {{coords[0], channels * (std::ssize(levels) * taps), coords[2], coords[3]}};
}

}  // namespace

Geometry::Geometry(const Call& call, int count)
    : level_count(count), along_x(call.inputs[0][1] == 1), coords(call.inputs[0]) {
  const IntList radius = call.attributes.list("radius", 2);
  const Tensor& first = call.inputs[kFirstLevel];
  channels = has_channels(first.rank, along_x) ? first[kChannelAxis] : 1;
  radius_y = radius[0];
  radius_x = radius[1];
  for (int at = 0; at < level_count; ++at) {
    const Tensor& level = call.inputs[kFirstLevel + at];
    levels[at] = {level.data, along_x ? 1 : int(level[level.rank - 2]), int(level[level.rank - 1])};
  }
}

std::vector<Op> describe() {
  const Op forward{
      .name = "VolumeLookup",
      .attributes = {list_attribute("radius", kRequired, 0, 255)},
      .inputs = {{"coords", 4, 4, Role::Coordinates},
                 always_row_major({"levels", 5, 6, Role::Features, Presence::Variadic})},
      .outputs = {{"y"}},
      .shape_rule = shape_rule,
      .cpu = {&kCpuWindows, &kCpuChannelsLast, &kPlainCpu<Plain>},
      .cuda = CUDA_KERNELS(&kCudaColumns, &kCudaChannelsLast, &kCudaPlain)};
  Op of_level =
      gradient_of(forward, "VolumeLookupLevelGradient", gradient_rule<shape_rule, kFirstLevel>,
                  Role::Features, {&kScatterCpu<LevelGradient>}, CUDA_KERNELS(&kCudaLevelGradient));
  of_level.inputs[kFirstLevel].is_read = false;
  return {
      forward, of_level,
      gradient_of(forward, "VolumeLookupCoordsGradient", gradient_rule<shape_rule, 0>, Role::Sums,
                  {&kPlainCpu<CoordsGradient>}, CUDA_KERNELS(&kCudaCoordsGradient))};
}

}  // namespace trt_plugins::volume_lookup
