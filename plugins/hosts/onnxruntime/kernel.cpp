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
    : api_(api), node_(op, read_attributes(api, info, op)), device_(device) {}

OrtStatus* SessionKernel::compute(OrtKernelContext* context) const noexcept {
  return status_of(api_, [&] { run(context); });
}

Tensor SessionKernel::view(const OrtValue* value) const {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api_, api_.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
      info, api_.ReleaseTensorTypeAndShapeInfo);
  ONNXTensorElementDataType type{};
  size_t rank = 0;
  void* data = nullptr;
  check(api_, api_.GetTensorElementType(info, &type));
  check(api_, api_.GetDimensionsCount(info, &rank));
  std::vector<int64_t> sizes(rank);
  check(api_, api_.GetDimensions(info, sizes.data(), rank));
  check(api_, api_.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  require(rank <= kMaxRank, node_.op().name, ": an input has rank ", rank, ", expected at most ",
          kMaxRank);
  return make_tensor(static_cast<Type>(type), sizes, data);
}

void SessionKernel::run(OrtKernelContext* context) const {
  size_t input_count = 0, output_count = 0;
  check(api_, api_.KernelContext_GetInputCount(context, &input_count));
  check(api_, api_.KernelContext_GetOutputCount(context, &output_count));
  std::vector<Tensor> inputs;
  for (size_t position = 0; position < input_count; ++position) {
    const OrtValue* value = nullptr;
    check(api_, api_.KernelContext_GetInput(context, position, &value));
    if (value) inputs.push_back(view(value));
    require(value || position + 1 == input_count, node_.op().name, ": input ", position,
            " is missing");
  }

  std::vector<Tensor> outputs = node_.outputs_for(inputs);
  require(output_count == outputs.size(), node_.op().name, ": the node has ", output_count,
          " outputs, but its attributes ask for ", outputs.size());
  OrtValue* output = nullptr;
  for (size_t position = 0; position < output_count; ++position) {
    Tensor& tensor = outputs[position];
    check(api_, api_.KernelContext_GetOutput(context, position, tensor.sizes.data(), tensor.rank,
                                             &output));
    require(output, node_.op().name, ": output ", position, " has no name");
    check(api_, api_.GetTensorMutableData(output, &tensor.data));
  }

  Launch launch{.device = device_};
  std::shared_ptr<void> workspace;
  if (device_ == Device::Cpu) {
    launch.parallel_for = on_session_pool(api_, context);
  } else {
    check(api_, api_.KernelContext_GetGPUComputeStream(context, &launch.stream));
    launch.workspace_bytes = node_.cuda_workspace(inputs, outputs);
    if (launch.workspace_bytes) workspace = scratch(api_, context, output, launch.workspace_bytes);
    launch.workspace = workspace.get();
  }
  node_.run(inputs, outputs, launch);
}

}  // namespace trt_plugins::onnxruntime
