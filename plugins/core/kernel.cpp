#include "core/kernel.h"

#include <exception>
#include <mutex>

#include "core/op.h"

namespace trt_plugins {
namespace {

bool is_tunable(const Call& call) {
  for (size_t at = 0; at < call.inputs.size(); ++at)
    if (call.op.input(at).is_read && call.inputs[at].count() == 0) return false;
  return call.type() != Type::Float64;
}

}  // namespace

Type Call::type() const {
  const int leading = op.leading_input();
  return leading < 0 ? Type::Float32 : inputs[leading].type;
}

Layout Call::layout() const {
  const size_t position = op.layout_position(inputs.size());
  return (position < inputs.size() ? inputs[position] : outputs[0]).layout;
}

double Call::workspace_limit() const {
  double bytes = 0;
  for (const auto& tensors : {inputs, outputs})
    for (const Tensor& tensor : tensors) bytes += tensor.bytes();
  return workspace_share * bytes;
}

void Call::parallel_for(int64_t count, const std::function<void(int64_t)>& task) const {
  if (count <= 1 || !launch.parallel_for) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  // An exception, such as a failed allocation, must not unwind through a host's thread pool.
  std::exception_ptr failure;
  std::once_flag first_failure;
  launch.parallel_for(count, [&](int64_t index) {
    try {
      task(index);
    } catch (...) {
      std::call_once(first_failure, [&] { failure = std::current_exception(); });
    }
  });
  if (failure) std::rethrow_exception(failure);
}

const Kernel* choose_kernel(Kernels kernels, const Call& call, size_t room, std::string_view name) {
  const bool tunable = is_tunable(call);
  for (const Kernel* kernel : kernels) {
    if (!name.empty() && name != kernel->name) continue;
    if (kernel->is_plain()) return kernel;
    if (tunable && kernel->layout == call.layout() && kernel->applies(call) &&
        (room == SIZE_MAX || kernel->workspace_bytes(call) <= room))
      return kernel;
  }
  return nullptr;
}

size_t workspace_bound(Kernels kernels, const Call& call) {
  size_t bytes = 0;
  for (const Kernel* kernel : kernels)
    if (kernel->is_plain() || kernel->layout == call.layout())
      bytes = std::max(bytes, kernel->workspace_bytes(call));
  return bytes;
}

}  // namespace trt_plugins
