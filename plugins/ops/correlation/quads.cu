#include "ops/common/padded_rows.cuh"
#include "ops/correlation/quads.cuh"

namespace trt_plugins::correlation {
namespace {

// Narrower maps would grow too much when padded.
int least_width(int run) { return run * 3 / 2; }

// -1 if no number of steps back from the first shift reaches a multiple of 4.
int extra_shifts_of(const ShiftedAxis& axis) {
  for (int extra_shifts = 0; extra_shifts < kQuad; ++extra_shifts)
    if ((axis.first - extra_shifts * axis.step) % kQuad == 0) return extra_shifts;
  return -1;
}

size_t bytes_of_copies(const Call& call, int run) {
  const Tensor &a = call.inputs[0], &y = call.outputs[0];
  const auto& shape = call.geometry<Geometry>();
  if (shape.y.kernel * shape.x.kernel > 1 || std::min(a[3], y[3]) < least_width(run)) return 0;
  return 2 * a[0] * a[1] * std::min(a[2], y[2]) * round_up(std::min(a[3], y[3]), run) *
         size_of(a.type);
}

}  // namespace

std::optional<Pointwise> quad_shape(const Call& call, int run) {
  const auto shape = Pointwise::of(call);
  const bool fits = shape && shape->x.input >= least_width(run) && extra_shifts_of(shape->x) >= 0 &&
                    bytes_of_copies(call, run) <= call.workspace_limit();
  return fits ? shape : std::nullopt;
}

size_t padded_bytes(const Call& call, int run) {
  return std::min<double>(bytes_of_copies(call, run), call.workspace_limit());
}

QuadMaps prepare_quads(const Call& call, int run) {
  const Tensor &a = call.inputs[0], &b = call.inputs[1];
  const Pointwise shape = *quad_shape(call, run);
  QuadMaps maps{shape,  round_up(shape.x.input, run), extra_shifts_of(shape.x), a.data,
                b.data, call.outputs[0].data,         shape.whole_epilogue()};
  if (shape.spare_channels) clear_channels(call, shape.volume_channels());
  const int run_bytes = run * size_of(a.type);
  if (shape.x.stride == 1 && shape.y.stride == 1 && maps.pitch == shape.x.input &&
      a.aligned(run_bytes) && b.aligned(run_bytes))
    return maps;
  const PaddedRows rows{a[0] * a[1], shape.y.input,         shape.x.input, maps.pitch,
                        a.count(2),  a[3] * shape.y.stride, shape.x.stride};
  with_feature_type(call, [&]<class T>(T) {
    T* copies = static_cast<T*>(call.launch.workspace);
    copy_padded<T, 2>(call, rows, {a.as<T>(), b.as<T>()}, copies);
    maps.a = copies;
    maps.b = copies + rows.elements();
  });
  return maps;
}

}  // namespace trt_plugins::correlation
