#include "ops/correlation/quads.cuh"

namespace trt_plugins::correlation {
namespace {

// Narrower maps would grow too much when padded.
constexpr int kLeastWidth = 6;

// -1 if no number of steps back from the first shift reaches a multiple of 4.
int lead_of(const ShiftedAxis& axis) {
  for (int lead = 0; lead < kQuad; ++lead)
    if ((axis.first - lead * axis.step) % kQuad == 0) return lead;
  return -1;
}

template <class T>
struct CopyQuad {
  QuadMaps maps;
  const T *a, *b;
  T* copies;
  int64_t count;

  __device__ void operator()(int64_t index) const {
    int64_t plane = index;
    const int x = take(plane, maps.pitch / kQuad) * kQuad, y = take(plane, maps.y.input);
    const int64_t source = maps.source_row(plane, y) + x * maps.x.stride;
    float values[2][kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const bool inside = x + i < maps.x.input;
      values[0][i] = inside ? float(a[source + i * maps.x.stride]) : 0;
      values[1][i] = inside ? float(b[source + i * maps.x.stride]) : 0;
    }
    auto* quads = reinterpret_cast<Word<kQuad * sizeof(T)>*>(copies);
    quads[index] = pack<kQuad, T>(values[0]);
    quads[count + index] = pack<kQuad, T>(values[1]);
  }
};

}  // namespace

std::optional<Pointwise> quad_shape(const Call& call) {
  const auto shape = Pointwise::of(call);
  return shape && shape->x.input >= kLeastWidth && lead_of(shape->x) >= 0 ? shape : std::nullopt;
}

size_t quads_workspace(const Call& call) {
  const Tensor &a = call.inputs[0], &y = call.outputs[0];
  const Geometry shape(call);
  if (shape.y.kernel * shape.x.kernel > 1 || y[3] < kLeastWidth) return 0;
  return 2 * a[0] * a[1] * std::min(a[2], y[2]) * round_up(std::min(a[3], y[3]), kQuad) *
         size_of(a.type);
}

QuadMaps prepare_quads(const Call& call) {
  const Tensor &a = call.inputs[0], &b = call.inputs[1];
  const Pointwise shape = *quad_shape(call);
  QuadMaps maps{shape,  round_up(shape.x.input, kQuad), lead_of(shape.x),  a.data,
                b.data, call.outputs[0].data,           float(shape.scale)};
  const int quad_bytes = kQuad * size_of(a.type);
  if (shape.x.stride == 1 && shape.y.stride == 1 && maps.pitch == shape.x.input &&
      a.aligned(quad_bytes) && b.aligned(quad_bytes))
    return maps;
  with_feature_type(call, [&]<class T>(T) {
    const int64_t elements = a[0] * a[1] * shape.y.input * maps.pitch;
    T* copies = static_cast<T*>(call.launch.workspace);
    launch_elements(call, CopyQuad<T>{maps, a.as<T>(), b.as<T>(), copies, elements / kQuad});
    maps.a = copies;
    maps.b = copies + elements;
  });
  return maps;
}

}  // namespace trt_plugins::correlation
