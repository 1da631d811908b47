// The CPU kernel for row-major calls, which it copies to channels-last. Then each integer position
// of a window is one dot product. They fill a table per pixel, which is blended once.
#include "ops/common/simd.h"
#include "ops/corr_lookup/corr_lookup.h"

namespace trt_plugins::corr_lookup {
namespace {

std::vector<float> channels_last(const Call& call, const Tensor& map, int64_t sample,
                                 int64_t depth) {
  const int64_t plane = map.count(2);
  const float* from = map.as<float>() + sample * map.count(1);
  std::vector<float> result(plane * depth);
  parallel_ranges(
      call, ceil_div(plane, kMostLanes), depth * kMostLanes, [&](int64_t begin, int64_t end) {
        for (int64_t first = begin * kMostLanes; first < end * kMostLanes; first += kMostLanes)
          for (int64_t c = 0; c < map[1]; ++c)
            for (int64_t at = first; at < std::min(first + kMostLanes, plane); ++at)
              result[at * depth + c] = from[c * plane + at];
      });
  return result;
}

template <class S>
float dot(const float* a, const float* b, int64_t depth) {
  typename S::Vector even{}, odd{};
  for (int64_t c = 0; c < depth; c += 2 * S::kLanes) {
    even += S::load(a + c) * S::load(b + c);
    odd += S::load(a + c + S::kLanes) * S::load(b + c + S::kLanes);
  }
  even += odd;
  float total = 0;
  for (int lane = 0; lane < S::kLanes; ++lane) total += even[lane];
  return total;
}

void run(const Call& call) {
  const Geometry shape(call);
  const int64_t depth = round_up(int64_t{shape.channels}, 2 * simd_lanes()), plane = shape.plane();
  const int rows = shape.along_x ? 1 : shape.span_y() + 1, columns = shape.span_x() + 1;
  const float norm = 1 / std::sqrt(float(shape.channels));
  float* output = call.outputs[0].as<float>();
  for (int64_t sample = 0; sample < shape.batch; ++sample) {
    const std::vector<float> fmap1 = channels_last(call, call.inputs[0], sample, depth);
    for (int level = 0; level < shape.levels;
         ++level, output += plane * shape.span_x() * shape.span_y()) {
      const std::vector<float> map =
          channels_last(call, call.inputs[kFirstLevel + level], sample, depth);
      const int height = shape.level_heights[level], width = shape.level_widths[level];
      simd_ranges(call, plane, depth * rows * columns, [&]<class S>(S, int64_t begin, int64_t end) {
        std::vector<float> table((shape.span_y() + 1) * columns);
        for (int64_t pixel = begin; pixel < end; ++pixel) {
          const Target at = shape.target(sample, level, pixel);
          for (int j = 0; j < rows; ++j)
            for (int i = 0; i < columns; ++i) {
              const int64_t y = int64_t{at.top} + j, x = at.left + i;
              const bool inside = at.usable && within(y, height) && within(x, width);
              table[j * columns + i] = inside ? norm * dot<S>(&fmap1[pixel * depth],
                                                              &map[(y * width + x) * depth], depth)
                                              : 0;
            }
          const auto blend = [&](int j, int i) {
            return table[j * columns + i] * (1 - at.right) + table[j * columns + i + 1] * at.right;
          };
          for (int i = 0; i < shape.span_x(); ++i)
            for (int j = 0; j < shape.span_y(); ++j)
              output[(i * shape.span_y() + j) * plane + pixel] =
                  blend(j, i) * (1 - at.down) + blend(j + 1, i) * at.down;
        }
      });
    }
  }
}

}  // namespace

const Kernel kCpuChannelsLast{"channels_last", run, [](const Call&) { return true; }};

}  // namespace trt_plugins::corr_lookup
