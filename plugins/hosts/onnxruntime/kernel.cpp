#include "hosts/onnxruntime/kernel.h"

#include <memory>

#include "core/error.h"
#include "hosts/onnxruntime/attributes.h"

namespace trt_plugins::onnxruntime {
namespace {

ParallelFor on_session_pool(const OrtApi& api, const OrtKernelContext* context) {
  using Task = std::function<void(int64_t)>;
  return [&api, context](int64_t count, const Task& task) {
    const auto run = [](void* state, size_t index) { (*static_cast<Task*>(state))(index); };
    check(api, api.KernelContext_ParallelFor(context, run, count, 0, const_cast<Task*>(&task)));
  };
}

// Memory tied to the compute stream, so it may be freed as soon as the launch is enqueued.
// The allocator's own Alloc knows no stream, and concurrent runs would share its blocks.
std::shared_ptr<void> scratch(const OrtApi& api, const OrtKernelContext* context,
                              const OrtValue* beside, size_t bytes) {
  const OrtMemoryInfo* place = nullptr;
  OrtAllocator* borrowed = nullptr;
  void* memory = nullptr;
  check(api, api.GetTensorMemoryInfo(beside, &place));
  check(api, api.KernelContext_GetAllocator(context, place, &borrowed));
  const std::shared_ptr<OrtAllocator> allocator(borrowed, api.ReleaseAllocator);
  check(api, api.KernelContext_GetScratchBuffer(context, place, bytes, &memory));
  return {memory, [&api, allocator](void* block) {
            if (OrtStatus* status = api.AllocatorFree(allocator.get(), block))
              api.ReleaseStatus(status);
          }};
}

}  // namespace

void check(const OrtApi& api, OrtStatus* status) {
  if (!status) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw Error(message);
}

SessionKernel::SessionKernel(const OrtApi& api, const OrtKernelInfo* info, const Op& op,
                             Device device)
    : api_(api), node_(op, read_attributes(api, info)), device_(device) {}

OrtStatus* SessionKernel::compute(OrtKernelContext* context) const noexcept {
  return status_of(api_, [&] { run(context); });
}

Tensor SessionKernel::describe(const OrtValue* value) const {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api_, api_.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
      info, api_.ReleaseTensorTypeAndShapeInfo);
  ONNXTensorElementDataType type{};
  size_t rank = 0;
  check(api_, api_.GetTensorElementType(info, &type));
  check(api_, api_.GetDimensionsCount(info, &rank));
  std::vector<int64_t> sizes(rank);
  check(api_, api_.GetDimensions(info, sizes.data(), rank));
  return naming(node_.op().name, [&] { return make_tensor(static_cast<Type>(type), sizes); });
}

std::shared_ptr<const Plan> SessionKernel::plan_for(std::vector<Tensor> inputs) const {
  const std::lock_guard lock(mutex_);
  if (!last_plan_ || last_plan_->inputs() != inputs)
    last_plan_ = std::make_shared<Plan>(node_, inputs, node_.outputs_for(inputs), device_);
  return last_plan_;
}

void SessionKernel::run(OrtKernelContext* context) const {
  size_t input_count = 0, output_count = 0;
  check(api_, api_.KernelContext_GetInputCount(context, &input_count));
  check(api_, api_.KernelContext_GetOutputCount(context, &output_count));
  std::vector<void*> buffers;
  const auto add_buffer = [&](const OrtValue* value) {
    check(api_, api_.GetTensorMutableData(const_cast<OrtValue*>(value), &buffers.emplace_back()));
  };

  std::vector<Tensor> inputs;
  for (size_t position = 0; position < input_count; ++position) {
    const OrtValue* value = nullptr;
    check(api_, api_.KernelContext_GetInput(context, position, &value));
    require(value || position + 1 == input_count, node_.op().name, ": input ", position,
            " is missing");
    if (!value) break;
    inputs.push_back(describe(value));
    add_buffer(value);
  }

  const std::shared_ptr<const Plan> plan = plan_for(std::move(inputs));
  require(output_count == plan->outputs().size(), node_.op().name, ": the node has ", output_count,
          " outputs, but its attributes ask for ", plan->outputs().size());
  OrtValue* output = nullptr;
  for (size_t position = 0; position < output_count; ++position) {
    const Tensor& tensor = plan->outputs()[position];
    check(api_, api_.KernelContext_GetOutput(context, position, tensor.sizes.data(), tensor.rank,
                                             &output));
    require(output, node_.op().name, ": output ", position, " has no name");
    add_buffer(output);
  }

  Launch launch;
  std::shared_ptr<void> workspace;
  if (device_ == Device::Cpu) {
    launch.parallel_for = on_session_pool(api_, context);
  } else {
    check(api_, api_.KernelContext_GetGPUComputeStream(context, &launch.stream));
    launch.workspace_bytes = plan->workspace_bytes();
    if (launch.workspace_bytes) workspace = scratch(api_, context, output, launch.workspace_bytes);
    launch.workspace = workspace.get();
  }
  plan->run(buffers.data(), buffers.data() + plan->inputs().size(), launch);
}

}  // namespace trt_plugins::onnxruntime
