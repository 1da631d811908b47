#pragma once

#include <memory>
#include <mutex>

#include "core/plan.h"
#include "hosts/onnxruntime/api.h"

namespace trt_plugins::onnxruntime {

// Throws a failed status as an Error.
void check(const OrtApi& api, OrtStatus* status);

// The reverse: no exception may cross into ONNX Runtime.
template <class Body>
OrtStatus* status_of(const OrtApi& api, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  }
}

// One node of a session. Concurrent runs share it.
class SessionKernel {
 public:
  SessionKernel(const OrtApi& api, const OrtKernelInfo* info, const Op& op, Device device);
  OrtStatus* compute(OrtKernelContext* context) const noexcept;

 private:
  void run(OrtKernelContext* context) const;
  Tensor describe(const OrtValue* value) const;
  std::shared_ptr<const Plan> plan_for(std::vector<Tensor> inputs) const;

  const OrtApi& api_;
  Node node_;
  Device device_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Plan> last_plan_;
};

}  // namespace trt_plugins::onnxruntime
