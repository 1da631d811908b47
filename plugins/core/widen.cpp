#include "core/widen.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>

namespace trt_plugins {
namespace {

// Float32's exponent has a bias of 127 and float16's one of 15. Its fraction has 13 more bits.
constexpr uint32_t kBiasDifference = (127 - 15) << 23;

float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Both narrowings round to the nearest, and a tie to the even one.
uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float from_float16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  const float value = magnitude < 0x400 ? magnitude * 0x1p-24f
                      : magnitude < 0x7c00
                          ? std::bit_cast<float>((magnitude << 13) + kBiasDifference)
                          : std::bit_cast<float>(magnitude << 13 | 0x7f800000);
  return bits & 0x8000 ? -value : value;
}

uint16_t to_float16(float value) {
  const float magnitude = std::fabs(value);
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  const uint16_t sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return 0x7e00;
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  // Floats near 0.5 are 2^-24 apart, like subnormal halves, so the addition does the rounding.
  if (magnitude < 0x1p-14f) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff);
  return sign | (bits - kBiasDifference + 0xfff + (bits >> 13 & 1)) >> 13;
}

template <auto kConvert, class From, class To>
void convert(const Call& call, const From* from, To* to, int64_t count) {
  constexpr int64_t kChunk = 1 << 17;
  call.parallel_for((count + kChunk - 1) / kChunk, [&](int64_t chunk) {
    const int64_t end = std::min(count, (chunk + 1) * kChunk);
    for (int64_t at = chunk * kChunk; at < end; ++at) to[at] = kConvert(from[at]);
  });
}

}  // namespace

void run_widened(const Call& call, const Kernel& kernel) {
  std::vector<std::unique_ptr<float[]>> storage;
  const auto widened = [&](std::span<const Tensor> tensors) {
    std::vector<Tensor> wide(tensors.begin(), tensors.end());
    for (Tensor& tensor : wide)
      if (is_half(tensor.type)) {
        tensor.type = Type::Float32;
        tensor.data = storage.emplace_back(new float[tensor.stored_count()]).get();
      }
    return wide;
  };
  const std::vector<Tensor> inputs = widened(call.inputs), outputs = widened(call.outputs);
  const bool float16 = call.type() == Type::Float16;

  const auto widen =
      float16 ? convert<from_float16, uint16_t, float> : convert<from_bfloat16, uint16_t, float>;
  for (size_t at = 0; at < inputs.size(); ++at)
    if (is_half(call.inputs[at].type) && call.op.input(at).is_read)
      widen(call, call.inputs[at].as<uint16_t>(), inputs[at].as<float>(),
            inputs[at].stored_count());

  kernel.run({call.op, call.attributes, inputs, outputs, call.launch, call.planned_geometry});

  const auto narrow =
      float16 ? convert<to_float16, float, uint16_t> : convert<to_bfloat16, float, uint16_t>;
  for (size_t at = 0; at < outputs.size(); ++at)
    if (is_half(call.outputs[at].type))
      narrow(call, outputs[at].as<float>(), call.outputs[at].as<uint16_t>(),
             outputs[at].stored_count());
}

}  // namespace trt_plugins
