// Row-major CARAFE on the CPU, for any kernel and scale. With features repeated `scale` times along
// x, each tap is an elementwise product of a row of masks and a shifted row of features. A task
// takes a band of rows, a few channels at a time.
#include "ops/carafe/carafe.h"
#include "ops/common/simd.h"

namespace trt_plugins::carafe {
namespace {

constexpr int kChannels = 8, kBandRows = 8;

// [output row][tap][x], normalised if they are logits.
void gather_weights(const Geometry& shape, const float* masks, int64_t sample_group, int first_y,
                    int rows, int pitch, float* to) {
  const int taps = shape.kernel * shape.kernel, width = shape.width * shape.scale;
  for (int y = first_y; y < first_y + rows; ++y, to += int64_t{taps} * pitch) {
    for (int64_t tap = 0; tap < taps; ++tap)
      for (int phase = 0; phase < (shape.from_logits ? shape.scale : 1); ++phase) {
        const float* from =
            masks + shape.mask_offset(sample_group, y, phase) + tap * shape.output_plane();
        if (!shape.from_logits)
          std::copy_n(from, width, to + tap * pitch);
        else
          for (int x = 0; x < shape.width; ++x) to[tap * pitch + x * shape.scale + phase] = from[x];
      }
    for (int x = 0; shape.from_logits && x < width; ++x) {
      float largest = -INFINITY, total = 0;
      for (int64_t tap = 0; tap < taps; ++tap) largest = std::max(largest, to[tap * pitch + x]);
      for (int64_t tap = 0; tap < taps; ++tap)
        total += to[tap * pitch + x] = std::exp(to[tap * pitch + x] - largest);
      for (int64_t tap = 0; tap < taps; ++tap) to[tap * pitch + x] *= 1 / total;
    }
  }
}

void repeat_row(const float* __restrict from, int width, int scale, float* __restrict to) {
  if (scale == 2)
    for (int64_t x = 0; x < width; ++x) to[2 * x] = to[2 * x + 1] = from[x];
  else
    for (int phase = 0; phase < scale; ++phase)
      for (int64_t x = 0; x < width; ++x) to[x * scale + phase] = from[x];
}

template <class S>
void run_band(const Plain<float>& shape, int64_t sample_group, int top) {
  const int rows = std::min(kBandRows, shape.height - top), scale = shape.scale,
            kernel = shape.kernel;
  const int width = shape.width * scale, pitch = round_up(width, S::kLanes), margin = kernel / 2;
  const int64_t line = pitch + 2 * margin * scale, taps = kernel * kernel;
  std::vector<float> weights(rows * scale * taps * pitch),
      repeated((rows + 2 * margin) * kChannels * line);
  gather_weights(shape, shape.masks.data, sample_group, top * scale, rows * scale, pitch,
                 weights.data());

  for (int first = 0; first < shape.channels; first += kChannels) {
    const int channels = std::min(kChannels, shape.channels - first);
    const int64_t first_plane = sample_group * shape.channels + first;
    for (int c = 0; c < channels; ++c)
      for (int y = std::max(top - margin, 0); y < std::min(top + rows + margin, shape.height); ++y)
        repeat_row(shape.features.data + (first_plane + c) * shape.plane() + y * shape.width,
                   shape.width, scale,
                   &repeated[((y - top + margin) * kChannels + c) * line + margin * scale]);
    for (int y = 0; y < std::min(rows * scale, shape.output_height - top * scale); ++y)
      for (int x = 0; x < shape.output_width; x += S::kLanes) {
        typename S::Vector sums[kChannels] = {};
        const float* tap = &weights[y * taps * pitch + x];
        for (int i = 0; i < kernel; ++i)
          for (int j = 0; j < kernel; ++j, tap += pitch) {
            const float* values = &repeated[(y / scale + i) * kChannels * line + x + j * scale];
#pragma GCC unroll 8
            for (int c = 0; c < kChannels; ++c)
              sums[c] += S::load(tap) * S::load(values + c * line);
          }
        const int valid = shape.output_width - x;
#pragma GCC unroll 8
        for (int c = 0; c < kChannels; ++c) {
          if (c >= channels) break;
          const int64_t at =
              (first_plane + c) * shape.output.pixels + (top * scale + y) * shape.output_width + x;
          if (shape.residual) sums[c] += S::load(shape.residual + at, valid);
          S::store(shape.output.data + at, sums[c], valid);
        }
      }
  }
}

void run(const Call& call) {
  const Plain<float> shape(call);
  const int bands = ceil_div(shape.height, kBandRows);
  const int64_t cost = shape.output_plane() / bands * shape.channels * shape.kernel * shape.kernel;
  simd_ranges(call, int64_t{bands} * shape.batch * shape.groups, cost,
              [&]<class S>(S, int64_t begin, int64_t end) {
                for (int64_t task = begin; task < end; ++task)
                  run_band<S>(shape, task / bands, task % bands * kBandRows);
              });
}

bool applies(const Call& call) {
  const Geometry shape(call);
  return shape.output_plane() * shape.kernel * shape.kernel < kMaxTunedOffset &&
         shape.channels < kMaxTunedOffset;
}

}  // namespace

const Kernel kCpuRows{"rows", run, applies};

}  // namespace trt_plugins::carafe
