// RoIAlign and ROI max pooling over a feature pyramid: the geometry and the plain kernel. A box's
// area chooses its level, and the box is cut into a grid of bins there.
#pragma once

#include <cfloat>

#include "ops/common/boxes.h"
#include "ops/common/map.h"

namespace trt_plugins::roi_pyramid {

enum class Mode { Average, Max };
constexpr int kFirstLevel = 1, kMostLevels = kMaxInputs - kFirstLevel;

// The two cells that a sample lies between on one axis.
struct Neighbours {
  bool is_inside;
  int low, high;
  float high_weight;
};

// A box along one axis of its level, as RoIAlign samples it.
struct Axis {
  float start = 0, bin_size = 0;
  int samples = 0, size = 0;

  HOST_DEVICE float bin_start(int bin) const { return start + rounded_product(bin, bin_size); }

  // `count` is `samples`, which a caller may know at compile time.
  HOST_DEVICE Neighbours sample(int bin, int number, int count) const {
    const float position = bin_start(bin) + rounded_product(number + 0.5f, bin_size) / count;
    const float clamped = clamp(position, 0, size - 1);
    const int low = clamp(int(clamped), 0, size - 1);
    return {position >= -1 && position <= size, low, low + (low < size - 1), clamped - low};
  }

  // The samples of a bin that may lie inside. A huge box then costs no more than the map's size.
  HOST_DEVICE Span worth_visiting(int bin) const {
    constexpr int kFew = 64, kRoundingSlack = 32;
    if (samples <= kFew) return {0, samples};
    const float spacing = bin_size / samples, first = bin_start(bin);
    return {int(clamp((-1 - first) / spacing - kRoundingSlack, 0, samples)),
            int(clamp((size - first) / spacing + kRoundingSlack, 0, samples))};
  }
};

struct Level {
  const void* data = nullptr;
  int height = 0, width = 0;
  float scale = 0, least_area = 0;

  HOST_DEVICE int64_t pixels() const { return int64_t{height} * width; }
};

// Where one box reads. Its sample is -1 if it reads nothing, and gives zeros.
struct Region {
  const float* corners = nullptr;
  int sample = -1;
  Level level;
  Axis y, x;

  HOST_DEVICE float divisor() const {
    const float count = float(y.samples) * float(x.samples);
    return count > 1 ? count : 1;
  }
};

struct Geometry {
  int batch, channels, box_count, bins_y, bins_x, sampling_ratio, level_count;
  bool aligned;
  Mode mode;
  Convention convention;
  const float* boxes;
  // Of every level, but for its number of pixels.
  Strides strides;
  Level levels[kMostLevels];

  explicit Geometry(const Call& call) : Geometry(call, 0, call.inputs.size() - kFirstLevel) {}
  // The call has `given` levels, from number `first` on. The others count as empty.
  Geometry(const Call& call, int first, int given);

  HOST_DEVICE int bins() const { return bins_y * bins_x; }

  HOST_DEVICE Region region(int64_t box) const {
    const float* corners = boxes + box * kBoxFields + 1;
    const float area = rounded_product(corners[2] - corners[0], corners[3] - corners[1]);
    int number = 0;
    while (number + 1 < level_count && area >= levels[number + 1].least_area) ++number;
    const Level level = levels[number];
    bool is_readable = level.height > 0 && level.width > 0;
    for (int at = 0; at < 4; ++at) is_readable &= is_usable(corners[at] * level.scale);
    if (!is_readable) return {};
    return {corners, sample_named(corners[-1], batch), level,
            axis(corners + 1, level.scale, bins_y, level.height),
            axis(corners, level.scale, bins_x, level.width)};
  }

  HOST_DEVICE Strides strides_of(const Region& region) const {
    return strides.with_pixels(region.level.pixels());
  }

  // Calls visit(pixel, weight) for the four cells around each sample of a bin.
  template <class Offset = int64_t, class Visit>
  HOST_DEVICE void for_each_tap(const Region& region, int bin_y, int bin_x, Visit visit) const {
    const Span rows = region.y.worth_visiting(bin_y), columns = region.x.worth_visiting(bin_x);
    for (int row = rows.begin; row < rows.end; ++row) {
      const Neighbours y = region.y.sample(bin_y, row, region.y.samples);
      NO_UNROLL
      for (int column = columns.begin; y.is_inside && column < columns.end; ++column) {
        const Neighbours x = region.x.sample(bin_x, column, region.x.samples);
        if (x.is_inside) for_each_corner<Offset>(y, x, region.level.width, visit);
      }
    }
  }

  template <class Offset, class Visit>
  HOST_DEVICE static void for_each_corner(const Neighbours& y, const Neighbours& x, Offset width,
                                          Visit visit) {
    visit(y.low * width + x.low, (1 - y.high_weight) * (1 - x.high_weight));
    visit(y.low * width + x.high, (1 - y.high_weight) * x.high_weight);
    visit(y.high * width + x.low, y.high_weight * (1 - x.high_weight));
    visit(y.high * width + x.high, y.high_weight * x.high_weight);
  }

  // Calls visit(pixel) for each cell of a bin of the maximum. Returns whether there are any.
  template <class Offset = int64_t, class Visit>
  HOST_DEVICE bool for_each_cell(const Region& region, int bin_y, int bin_x, Visit visit) const {
    const Level& level = region.level;
    const Span rows =
        bin_span(region.corners + 1, level.scale, convention, bin_y, bins_y, level.height);
    const Span columns =
        bin_span(region.corners, level.scale, convention, bin_x, bins_x, level.width);
    for (Offset y = rows.begin; y < rows.end; ++y)
      for (int x = columns.begin; x < columns.end; ++x) visit(y * level.width + x);
    return !rows.empty() && !columns.empty();
  }

  // One bin of kCount channels. read(pixel, values) gives those channels at a pixel.
  template <int kCount, class Offset, class Real, class Read>
  HOST_DEVICE void pool(const Region& region, int bin_y, int bin_x, Read read,
                        Real* results) const {
    Real values[kCount];
    if (mode == Mode::Average) {
      for (int c = 0; c < kCount; ++c) results[c] = 0;
      for_each_tap<Offset>(region, bin_y, bin_x, [&](Offset pixel, float weight) {
        read(pixel, values);
        for (int c = 0; c < kCount; ++c) results[c] += weight * values[c];
      });
      const Real share = Real{1} / region.divisor();
      for (int c = 0; c < kCount; ++c) results[c] *= share;
      return;
    }
    for (int c = 0; c < kCount; ++c) results[c] = -FLT_MAX;
    const bool has_cells = for_each_cell<Offset>(region, bin_y, bin_x, [&](Offset pixel) {
      read(pixel, values);
      for (int c = 0; c < kCount; ++c) results[c] = values[c] > results[c] ? values[c] : results[c];
    });
    for (int c = 0; c < kCount; ++c) results[c] = has_cells ? results[c] : 0;
  }

 private:
  // The box has fields[0] and fields[2] on this axis.
  HOST_DEVICE Axis axis(const float* fields, float scale, int bin_count, int size) const {
    const float shift = aligned ? 0.5f : 0, start = rounded_product(fields[0], scale) - shift;
    const float extent = rounded_product(fields[2], scale) - shift - start;
    const float bin_size = (aligned || extent > 1 ? extent : 1) / bin_count;
    const int adaptive = bin_size > 0 ? int(ceilf(bin_size)) : 0;
    return {start, bin_size, sampling_ratio > 0 ? sampling_ratio : adaptive, size};
  }
};

// An item is one bin of a few channels, which share its samples.
template <class T>
struct Plain : Geometry {
  static constexpr int kChannels = 8;
  Map<T> output;
  int64_t count;

  explicit Plain(const Call& call)
      : Geometry(call),
        output(call.outputs[0]),
        count(ceil_div(int64_t{channels}, kChannels) * box_count * bins()) {}

  HOST_DEVICE void operator()(int64_t box) const {
    const int bin = take(box, bins());
    const int64_t first = take(box, ceil_div(int64_t{channels}, kChannels)) * int64_t{kChannels};
    const int64_t taken = channels - first;
    const Region where = region(box);
    Sum<T> results[kChannels] = {};
    if (where.sample >= 0) {
      const Strides map = strides_of(where);
      const T* x = static_cast<const T*>(where.level.data) + map.offset(where.sample, first, 0);
      const auto read = [&](int64_t pixel, Sum<T>* values) {
        for (int c = 0; c < kChannels; ++c)
          values[c] = widen(x[map.offset(0, c < taken ? c : 0, pixel)]);
      };
      pool<kChannels, int64_t>(where, bin / bins_x, bin % bins_x, read, results);
    }
    for (int c = 0; c < kChannels; ++c)
      if (c < taken) output(box, first + c, bin) = T(results[c]);
  }
};

// Copying row-major maps to channels-last pays only if the bins read a fair share of them.
bool is_worth_staging(const Call& call);

extern const Kernel kCpuVectors, kCpuStaged, kCudaVectors, kCudaStaged, kCudaPlain;

}  // namespace trt_plugins::roi_pyramid
