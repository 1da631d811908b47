// On channels-last maps, a bin's cells and weights are listed once, and serve each vector of
// channels. Row-major maps are first copied to that layout.
#include <memory>

#include "ops/common/simd.h"
#include "ops/common/transposed.h"
#include "ops/roi_pyramid/roi_pyramid.h"

namespace trt_plugins::roi_pyramid {
namespace {

struct Tap {
  const float* pixel;
  float weight;
};

void list_taps(const Geometry& shape, const Region& region, int bin, std::vector<Tap>& taps) {
  taps.clear();
  if (region.sample < 0) return;
  const Strides map = shape.strides_of(region);
  const auto add = [&](int64_t pixel, float weight = 1) {
    const float* x = static_cast<const float*>(region.level.data);
    taps.push_back({x + map.offset(region.sample, 0, pixel), weight});
  };
  if (shape.mode == Mode::Average)
    shape.for_each_tap(region, bin / shape.bins_x, bin % shape.bins_x, add);
  else
    shape.for_each_cell(region, bin / shape.bins_x, bin % shape.bins_x, add);
}

template <class S>
typename S::Vector combine(std::span<const Tap> taps, Mode mode, int64_t first, int64_t valid) {
  using Vector = typename S::Vector;
  if (mode == Mode::Max) {
    Vector best = Vector{} - (taps.empty() ? 0 : FLT_MAX);
    for (const Tap& tap : taps) {
      const Vector value = S::load(tap.pixel + first, valid);
      best = value > best ? value : best;
    }
    return best;
  }
  // Taps come in fours, and four sums do not wait for each other.
  Vector sums[4] = {};
  for (size_t at = 0; at < taps.size(); at += 4)
    for (int corner = 0; corner < 4; ++corner)
      sums[corner] += taps[at + corner].weight * S::load(taps[at + corner].pixel + first, valid);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// `shape` has channels-last levels. The output may have either layout.
void pool_boxes(const Call& call, const Geometry& shape) {
  const Map<float> output(call.outputs[0]);
  const int64_t cost = int64_t{shape.bins()} * shape.channels * kTypicalCost / 4;
  simd_ranges(call, shape.box_count, cost, [&]<class S>(S, int64_t begin, int64_t end) {
    std::vector<Tap> taps;
    for (int64_t box = begin; box < end; ++box) {
      const Region region = shape.region(box);
      const float share = shape.mode == Mode::Average ? 1 / region.divisor() : 1;
      for (int bin = 0; bin < shape.bins(); ++bin) {
        list_taps(shape, region, bin, taps);
        for (int64_t first = 0; first < shape.channels; first += S::kLanes) {
          const int64_t valid = std::min<int64_t>(shape.channels - first, S::kLanes);
          const auto results = combine<S>(taps, shape.mode, first, valid) * share;
          if (output.channels_last)
            S::store(&output(box, first, bin), results, valid);
          else
            for (int c = 0; c < valid; ++c) output(box, first + c, bin) = results[c];
        }
      }
    }
  });
}

void run_on_vectors(const Call& call) {
  pool_boxes(call, Geometry(call));
  clear_padding_on_cpu(call);
}

void run_staged(const Call& call) {
  Geometry shape(call);
  std::vector<std::unique_ptr<float[]>> copies;
  for (int at = 0; at < shape.level_count; ++at) {
    const Tensor& level = call.inputs[kFirstLevel + at];
    Tensor copy = level;
    copy.layout = Layout::ChannelsLast;
    copy.data = copies.emplace_back(new float[level.count()]).get();
    copy_on_cpu(call, level, copy);
    shape.levels[at].data = copy.data;
    shape.strides = Strides(copy);
  }
  pool_boxes(call, shape);
}

}  // namespace

const Kernel kCpuVectors{"vectors", run_on_vectors, [](const Call&) { return true; }, nullptr,
                         Layout::ChannelsLast};
const Kernel kCpuStaged{"staged", run_staged, is_worth_staging};

}  // namespace trt_plugins::roi_pyramid
