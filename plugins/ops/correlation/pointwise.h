#pragma once

#include <optional>

#include "ops/correlation/correlation.h"

namespace trt_plugins::correlation {

// The form that networks use, and that the tuned kernels take: one product per channel and pixel. A
// stride is allowed if every shift is a multiple of it, since it then only subsamples both maps.
// Sizes and shifts are those of the subsampled maps.
struct Pointwise : Geometry {
  int source_width;
  int64_t source_plane;

  static std::optional<Pointwise> of(const Call& call) {
    const auto& whole = call.geometry<Geometry>();
    Pointwise shape{whole, whole.x.input, whole.plane()};
    for (ShiftedAxis* axis : {&shape.y, &shape.x}) {
      if (axis->shifts == 1) axis->step = axis->stride;
      if (axis->kernel != 1 || axis->pad != 0 || axis->first % axis->stride != 0 ||
          axis->step % axis->stride != 0 || axis->output != (axis->input - 1) / axis->stride + 1)
        return std::nullopt;
      axis->input = axis->output;
      axis->first /= axis->stride;
      axis->step /= axis->stride;
    }
    const bool fits = whole.plane() < kMaxTunedOffset / 2 / whole.channels &&
                      whole.sample_groups < kMaxTunedOffset;
    return whole.metric == Metric::Product && fits ? std::optional(shape) : std::nullopt;
  }

  // The first element of a row of the subsampled map. `plane` counts the channels of all samples.
  HOST_DEVICE int64_t source_row(int64_t plane, int row) const {
    return plane * source_plane + int64_t{row} * y.stride * source_width;
  }
};

}  // namespace trt_plugins::correlation
