// How depthwise_tiles.cu cuts the output into tiles, and what it keeps in shared memory.
#pragma once

#include "ops/common/output_tiles.cuh"
#include "ops/deconv/deconv.h"

namespace trt_plugins::deconv::depthwise_tiles {

constexpr int kThreads = 128;
// An item is this many outputs of one row that share their weights. An odd number spreads the lanes
// over the banks. With as few as 9, locating an item costs as much as its sums.
constexpr int kOutputs = 17;
constexpr int kMostItems = 2 * kThreads;
// A thread stages this many adjacent inputs at a time.
constexpr int kPiece = 8;
// Every card grants this much.
constexpr int kMostSharedBytes = 48 << 10;

// The place of a sum, with a vector's gap after every 64.
template <class Number>
HOST_DEVICE Number with_gaps(Number sum) {
  return sum + (sum >> 6) * 4;
}

// From one of an output's taps along an axis to its next, which meets an earlier input.
struct TapStep {
  int tap, input;
};

struct Plan : OutputTiles {
  TapStep steps[kMaxAxes];
  Epilogue epilogue;
  Divisor channels;
  int taps;
  // Outputs of a row that lie this far apart have the same taps, and inputs one step apart.
  int period;
  // The items of a tile's row, and the pieces of a staged row.
  Divisor phases = 1, runs = 1, pieces = 1;
  // In floats. Shared memory holds the sums, and then the inputs.
  int inputs_start = 0;
  double shared_bytes = 0;

  explicit Plan(const Convolution& shape)
      : OutputTiles(shape.window.axes, shape.batch * shape.groups),
        epilogue(shape.epilogue),
        channels(shape.groups),
        taps(shape.window.taps) {
    for (int at = 0; at < kMaxAxes; ++at) {
      const int divisor = common_divisor(axes[at].stride, axes[at].dilation);
      steps[at] = {axes[at].stride / divisor, axes[at].dilation / divisor};
    }
    period = axes[kLastAxis].stride * steps[kLastAxis].input;
    constexpr int kLeastTilesPerMultiprocessor = 4;
    const int64_t share = planes * shape.window.outputs / kOutputs /
                          (kLeastTilesPerMultiprocessor * device_limits().multiprocessors);
    int items = clamp(round_up(share, kThreads), kThreads, kMostItems);
    do cut(items);
    while (!fits() && (items /= 2) > 0);
  }

  bool fits() const { return shared_bytes <= kMostSharedBytes; }

 private:
  void cut(int most_items) {
    TiledAxis& x = axes[kLastAxis];
    x.cut(std::max(most_items / period, 1), period * kOutputs);
    phases = std::min(period, x.outputs.value);
    runs = ceil_div(x.outputs.value, period * kOutputs);
    pieces = ceil_div(x.inputs.value, kPiece);
    cut_rows(most_items / (phases.value * runs.value));

    // The sums start as far into a vector as the outputs do. A row's last item reads past its end.
    const double sums =
        with_gaps(round_up(tile_planes * output_rows * x.outputs.value, kPiece) + kPiece);
    const double inputs = 1.0 * tile_planes * input_rows * pieces.value * kPiece +
                          (kOutputs + 1.0) * steps[kLastAxis].input;
    shared_bytes = (sums + inputs) * sizeof(float);
    if (fits()) inputs_start = sums;
  }
};

}  // namespace trt_plugins::deconv::depthwise_tiles
