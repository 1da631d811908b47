// The two row-major gradients at scales 1 and 2, on CUDA cores and in 32-bit offsets. They take the
// calls that the kernels of products.cuh do not. A thread takes one feature pixel, in 16 channels
// for the features' gradient and under 5 taps for the masks'. That pixel's outputs are one load per
// row.
#include "ops/carafe/gradients.h"
#include "ops/common/vector.cuh"

namespace trt_plugins::carafe {
namespace {

template <class T, int kScale>
struct OfFeatures : Gradient<T> {
  static constexpr int kChannels = 16;
  int64_t count;

  explicit OfFeatures(const Call& call)
      : Gradient<T>(call),
        count(this->plane() * this->batch * this->groups * ceil_div(this->channels, kChannels)) {}

  __device__ void operator()(int64_t sample_group) const {
    const Geometry& shape = *this;
    const int x = take(sample_group, shape.width), y = take(sample_group, shape.height);
    const int first = take(sample_group, ceil_div(shape.channels, kChannels)) * kChannels,
              channels = shape.channels - first;
    const int step = shape.output_plane(), reach = shape.kernel / 2;
    const T* weights = this->masks.data + sample_group * shape.kernel * shape.kernel * step;
    const T* incoming = this->grad.data + (sample_group * shape.channels + first) * step;
    const T* planes[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) planes[c] = incoming + min(c, channels - 1) * step;

    float sums[kChannels] = {};
    for (int row = max(y - reach, 0) * kScale; row < min(y + reach + 1, shape.height) * kScale;
         ++row)
#pragma unroll 1
      for (int column = max(x - reach, 0); column < min(x + reach + 1, shape.width); ++column) {
        const int tap = (y - row / kScale + reach) * shape.kernel + x - column + reach;
        const unsigned pixel = (row * shape.width + column) * kScale;
        float weight[kScale], values[kChannels][kScale];
        load_aligned<kScale>(weights + tap * step + pixel, weight);
#pragma unroll
        for (int c = 0; c < kChannels; ++c) load_aligned<kScale>(planes[c] + pixel, values[c]);
#pragma unroll
        for (int at = 0; at < kChannels * kScale; ++at) {
          const int c = at / kScale, phase_x = at % kScale;
          sums[c] += weight[phase_x] * values[c][phase_x];
        }
      }
    T* to = this->result.data + (sample_group * shape.channels + first) * shape.plane() +
            y * shape.width + x;
#pragma unroll
    for (int c = 0; c < kChannels; ++c, to += shape.plane())
      if (c < channels) *to = T(sums[c]);
  }
};

template <class T, int kScale>
struct OfMasks : Gradient<T> {
  static constexpr int kTaps = 5, kAhead = 4;
  int64_t count;

  explicit OfMasks(const Call& call)
      : Gradient<T>(call),
        count(this->plane() * this->batch * this->groups * this->kernel *
              ceil_div(this->kernel, kTaps)) {}

  __device__ void operator()(int64_t sample_group) const {
    const Geometry& shape = *this;
    const int x = take(sample_group, shape.width),
              first = take(sample_group, ceil_div(shape.kernel, kTaps)) * kTaps;
    const int i = take(sample_group, shape.kernel), y = take(sample_group, shape.height);
    const int plane = shape.plane(), step = plane * kScale * kScale, pitch = shape.width * kScale;
    const int row = y + i - shape.kernel / 2, left = x + first - shape.kernel / 2,
              pixel = (y * pitch + x) * kScale;
    const T* features = this->features.data + sample_group * shape.channels * plane;
    const T* incoming = this->grad.data + sample_group * shape.channels * step + pixel;
    // Taps outside the map read its edge, and are dropped below. The loads then need no branch.
    unsigned offsets[kTaps];
#pragma unroll
    for (int j = 0; j < kTaps; ++j)
      offsets[j] =
          clamp(row, 0, shape.height - 1) * shape.width + clamp(left + j, 0, shape.width - 1);

    float sums[kTaps][kScale][kScale] = {};
    for (int channel = 0; channel < shape.channels; channel += kAhead) {
      float values[kAhead][kScale][kScale], window[kAhead][kTaps];
#pragma unroll
      for (int c = 0; c < kAhead; ++c) {
        const unsigned taken = min(channel + c, shape.channels - 1);
#pragma unroll
        for (int a = 0; a < kScale; ++a)
          load_aligned<kScale>(incoming + (taken * step + a * pitch), values[c][a]);
#pragma unroll
        for (int j = 0; j < kTaps; ++j) window[c][j] = float(features[taken * plane + offsets[j]]);
      }
#pragma unroll
      for (int c = 0; c < kAhead; ++c)
#pragma unroll
        for (int j = 0; j < kTaps; ++j)
#pragma unroll
          for (int at = 0; at < kScale * kScale; ++at)
            if (channel + c < shape.channels) {
              const int phase_y = at / kScale, phase_x = at % kScale;
              sums[j][phase_y][phase_x] += window[c][j] * values[c][phase_y][phase_x];
            }
    }
#pragma unroll
    for (int at = 0; at < kTaps * kScale * kScale; ++at)
      if (const int j = at / (kScale * kScale);
          !within(row, shape.height) || !within(left + j, shape.width)) {
        const int phase_y = at / kScale % kScale, phase_x = at % kScale;
        sums[j][phase_y][phase_x] = 0;
      }
    T* to = this->result.data + ((sample_group * shape.kernel + i) * shape.kernel + first) * step +
            pixel;
#pragma unroll
    for (int j = 0; j < kTaps; ++j, to += step)
#pragma unroll
      for (int a = 0; a < kScale; ++a)
        if (first + j < shape.kernel) store_run<kScale>(to + a * pitch, kScale, sums[j][a]);
  }
};

bool applies(const Call& call) {
  const Geometry shape(call);
  const int bytes = shape.scale * size_of(call.type());
  return shape.scale <= 2 && call.inputs[1].aligned(bytes) && call.inputs[2].aligned(bytes) &&
         std::max(call.inputs[1].count(1), call.inputs[2].count(1)) < kMaxTunedOffset;
}

template <template <class, int> class Element>
void run(const Call& call) {
  with_feature_type(call, [&]<class T>(T) {
    with_constant<1, 2>(Geometry(call).scale, [&]<int kScale>(Constant<kScale>) {
      launch_elements(call, Element<T, kScale>(call));
    });
  });
}

}  // namespace

const Kernel kCudaOfFeaturePixels{"pixels", run<OfFeatures>, applies};
const Kernel kCudaOfMaskPixels{"pixels", run<OfMasks>, applies};

}  // namespace trt_plugins::carafe
