// What the channels-last kernels share.
#pragma once

#include "ops/carafe/carafe.h"
#include "ops/common/vector.cuh"

namespace trt_plugins::carafe {

// A block's feature pixels.
struct Tile {
  int sample, group, top, left;
};

// Whether offsets within a sample fit 32 bits, also where a tile's windows reach beyond it.
inline bool has_32_bit_offsets(const Call& call) {
  constexpr double kMostReach = 16;
  const Geometry shape(call);
  const double pixels =
      (shape.height + kMostReach) * (shape.width + kMostReach) * shape.scale * shape.scale;
  return pixels * call.inputs[0].pitch() < kMaxTunedOffset &&
         call.inputs[1].pitch() * call.inputs[1].count(2) < kMaxTunedOffset;
}

// Whether every group of every pixel starts at a multiple of 16 bytes.
inline bool has_aligned_vectors(const Call& call) {
  const Geometry shape(call);
  const int per_vector = 16 / size_of(call.type());
  return call.inputs[0].pitch() % per_vector == 0 &&
         (shape.groups == 1 || shape.channels % per_vector == 0) && call.inputs[0].aligned(16) &&
         call.outputs[0].aligned(16) && (call.inputs.size() < 3 || call.inputs[2].aligned(16));
}

// The masks, or logits, of one of the outputs of the feature pixel (y, x).
template <class T, int kTaps>
__device__ __forceinline__ void load_masks(const Plain<T>& shape, const Tile& tile, int y, int x,
                                           int phase_y, int phase_x, T (&masks)[kTaps]) {
  const int scale = shape.scale, pitch = shape.masks.pixel_step,
            step = shape.from_logits ? scale * scale : 1;
  const int offset = shape.from_logits
                         ? (y * shape.width + x) * pitch + phase_y * scale + phase_x
                         : (((y * scale + phase_y) * shape.width + x) * scale + phase_x) * pitch;
  const T* from = &shape.masks(tile.sample, tile.group * kTaps * step, 0) + offset;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) masks[tap] = __ldg(advanced(from, tap, step));
}

}  // namespace trt_plugins::carafe
