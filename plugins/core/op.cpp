#include "core/op.h"

#include <exception>
#include <mutex>

#include "core/error.h"

namespace trt_plugins {

double Call::workspace_limit() const {
  double bytes = 0;
  for (const auto& tensors : {inputs, outputs})
    for (const Tensor& tensor : tensors) bytes += tensor.bytes();
  return 1.5 * bytes;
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

const Op& find_op(std::string_view name) {
  for (const Op& op : op_table())
    if (name == op.name) return op;
  fail("there is no op named '", name.substr(0, 64), "'");
}

}  // namespace trt_plugins
