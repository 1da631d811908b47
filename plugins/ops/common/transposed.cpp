// The CPU side of transposed.h, and the bookkeeping of the copies, which both devices share.
#include "ops/common/transposed.h"

#include <memory>

#include "ops/common/cpu.h"

namespace trt_plugins {
namespace {

bool needs_copy(const Tensor& tensor) { return tensor.is_channels_last() && tensor.pitch() > 1; }

// In square tiles, whose lines on both sides stay in the cache.
template <class Word>
void copy_tiles(const Call& call, const Map<Word> from, const Map<Word> to, int64_t samples) {
  constexpr int64_t kSide = 16;
  const int64_t strips = ceil_div(from.pixels, kSide);
  parallel_ranges(call, samples * strips, kSide * from.channels, [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
      const int64_t sample = strip / strips, first = strip % strips * kSide;
      const int64_t pixels = std::min(kSide, from.pixels - first);
      for (int64_t channel = 0; channel < from.channels; ++channel) {
        const Word* source = &from(sample, channel, first);
        Word* target = &to(sample, channel, first);
        for (int64_t at = 0; at < pixels; ++at)
          target[at * to.pixel_step] = source[at * from.pixel_step];
      }
    }
  });
}

void run_on_cpu(const Call& call) {
  const std::unique_ptr<char[]> memory(new char[RowMajorCopies(call, nullptr).bytes]);
  const RowMajorCopies copies(call, memory.get());
  copies.run(call, *choose_kernel(call.op.cpu, copies.call_like(call, call.launch)), call.launch,
             copy_on_cpu);
  clear_padding_on_cpu(call);
}

}  // namespace

void copy_on_cpu(const Call& call, const Tensor& from, const Tensor& to) {
  if (to.type == Type::Int64)
    copy_tiles(call, Map<int64_t>(from), Map<int64_t>(to), to[0]);
  else
    copy_tiles(call, Map<float>(from), Map<float>(to), to[0]);
}

RowMajorCopies::RowMajorCopies(const Call& call, void* memory)
    : inputs(call.inputs.begin(), call.inputs.end()),
      outputs(call.outputs.begin(), call.outputs.end()) {
  const auto make_row_major = [&](Tensor& tensor, bool is_used) {
    const bool is_copied = is_used && needs_copy(tensor);
    tensor.layout = Layout::RowMajor;
    tensor.channel_multiple = 1;
    if (!is_copied) return;
    tensor.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory) + bytes);
    bytes += round_up(tensor.bytes(), 16);
  };
  for (size_t at = 0; at < inputs.size(); ++at)
    make_row_major(inputs[at], call.op.input(at).is_read);
  for (Tensor& output : outputs) make_row_major(output, true);
}

Call RowMajorCopies::call_like(const Call& original, const Launch& launch) const {
  return {original.op,
          original.attributes,
          inputs,
          outputs,
          launch,
          original.planned_geometry,
          original.workspace_share - 1};
}

void RowMajorCopies::run(const Call& call, const Kernel& kernel, const Launch& launch,
                         void (*copy)(const Call&, const Tensor&, const Tensor&)) const {
  for (size_t at = 0; at < inputs.size(); ++at)
    if (inputs[at].data != call.inputs[at].data) copy(call, call.inputs[at], inputs[at]);
  kernel.run(call_like(call, launch));
  for (size_t at = 0; at < outputs.size(); ++at)
    if (outputs[at].data != call.outputs[at].data) copy(call, outputs[at], call.outputs[at]);
}

const Kernel kCpuTransposed{"transposed", run_on_cpu, [](const Call&) { return true; }, nullptr,
                            Layout::ChannelsLast};

}  // namespace trt_plugins
