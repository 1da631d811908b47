#include "core/plan.h"

#include <algorithm>

#include "core/error.h"
#include "core/widen.h"

namespace trt_plugins {
namespace {

constexpr int kVectorBytes = 16, kMostChannelMultiple = 64;
const Launch kNoLaunch;

std::vector<Tensor> for_kernels(const Node& node, std::span<const Tensor> inputs,
                                std::span<const Tensor> outputs) {
  std::vector<Tensor> tensors(inputs.begin(), inputs.end());
  tensors.insert(tensors.end(), outputs.begin(), outputs.end());
  for (size_t at = 0; at < tensors.size(); ++at)
    tensors[at] = node.for_kernels(tensors[at], node.op().port(at, inputs.size()));
  return tensors;
}

void check_outputs(const Op& op, std::span<const Tensor> outputs,
                   std::span<const Tensor> expected) {
  require(outputs.size() == expected.size(), "got ", outputs.size(), " outputs, expected ",
          expected.size());
  for (size_t at = 0; at < outputs.size(); ++at) {
    const char* name = op.outputs[at].name;
    require(outputs[at].type == expected[at].type, name, " is ", name_of(outputs[at].type),
            ", expected ", name_of(expected[at].type));
    require_same_shape(shape_of(outputs[at]), shape_of(expected[at]), name);
  }
}

// A gradient op takes that layout only if it lists a kernel for it.
bool takes_channels_last(const Op& op) {
  const auto is_for_it = [](const Kernel* kernel) {
    return kernel->layout == Layout::ChannelsLast;
  };
  return op.deployed || std::ranges::any_of(op.cpu, is_for_it);
}

void check_layout(const Node& node, const Port& port, const Tensor& tensor, const Tensor& leading) {
  if (port.is_feature_map())
    require(tensor.layout == leading.layout && tensor.channel_multiple == leading.channel_multiple,
            port.name, " has another layout than the first feature map");
  if (tensor.layout == Layout::RowMajor && tensor.channel_multiple == 1) return;
  require(tensor.is_channels_last() && tensor.channel_multiple >= 1 &&
              tensor.channel_multiple <= (port.is_feature_map() ? kMostChannelMultiple : 1),
          port.name, " has the unsupported layout ", static_cast<int>(tensor.layout),
          " with a channel multiple of ", tensor.channel_multiple);
  require(takes_channels_last(node.op()) && port.follows_layout, port.name, " must be row-major");
  require(!node.has_channels_last_shapes(), port.name,
          " must be row-major, since the attribute channels_last already orders its sizes so");
}

void check_workspace(const Launch& launch, size_t needed) {
  if (needed == 0) return;
  require(launch.workspace && launch.workspace_bytes >= needed, "the workspace has ",
          launch.workspace ? launch.workspace_bytes : 0, " bytes, expected ", needed);
  require(reinterpret_cast<uintptr_t>(launch.workspace) % kVectorBytes == 0,
          "the workspace is not aligned to 16 bytes");
}

}  // namespace

Plan::Plan(const Node& node, std::vector<Tensor> inputs, std::vector<Tensor> outputs, Device device,
           std::string_view kernel)
    : node_(&node),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      device_(device),
      forced_kernel_(kernel) {
  const Op& op = node.op();
  const std::vector<Tensor> expected = node.outputs_for(inputs_);
  naming(op.name, [&] {
    check_outputs(op, outputs_, expected);
    const size_t position = op.layout_position(inputs_.size());
    const Tensor& leading = position < inputs_.size() ? inputs_[position] : outputs_[0];
    for (size_t at = 0; at < inputs_.size(); ++at)
      check_layout(node, op.input(at), inputs_[at], leading);
    for (size_t at = 0; at < outputs_.size(); ++at)
      check_layout(node, op.outputs[at], outputs_[at], leading);
    tensors_ = for_kernels(node, inputs_, outputs_);
    if (std::ranges::all_of(outputs_, [](const Tensor& y) { return y.count() == 0; })) return;

    const Call call = call_on(tensors_, kNoLaunch);
    require(!kernels().empty(), "this library was built without CUDA (TRT_PLUGINS_CUDA=OFF)");
    require(device == Device::Cpu || call.type() != Type::Float64, "float64 runs on the CPU only");
    if (op.geometry) geometry_ = op.geometry(call);
    // A null pointer counts as aligned.
    kernel_ = &choose(call);
    workspace_bytes_ =
        std::max(kernel_->workspace_bytes(call), kernels().back()->workspace_bytes(call));
  });
}

size_t Plan::workspace_bytes_if_unaligned() const {
  if (!kernel_ || !forced_kernel_.empty()) return workspace_bytes_;
  std::vector<Tensor> tensors = tensors_;
  for (Tensor& tensor : tensors)
    tensor.data = reinterpret_cast<void*>(intptr_t{size_of(tensor.type)});
  const Call call = call_on(tensors, kNoLaunch);
  return std::max(workspace_bytes_, choose(call).workspace_bytes(call));
}

const char* Plan::run(const void* const* inputs, void* const* outputs, const Launch& launch) const {
  return naming(node_->op().name, [&] {
    std::vector<Tensor> tensors = tensors_;
    const size_t input_count = inputs_.size();
    bool aligned = true;
    for (size_t at = 0; at < tensors.size(); ++at) {
      Tensor& tensor = tensors[at];
      tensor.data = at < input_count ? const_cast<void*>(inputs[at]) : outputs[at - input_count];
      const Port& port = node_->op().port(at, input_count);
      if (tensor.count() == 0 || !port.is_read) continue;
      require(tensor.data, port.name, " is a null pointer");
      require(tensor.aligned(size_of(tensor.type)), port.name,
              " is not aligned to its element size");
      aligned &= tensor.aligned(kVectorBytes);
    }
    if (!kernel_) return "";

    check_workspace(launch, workspace_bytes_);
    const Call call = call_on(tensors, launch);
    const Kernel& kernel =
        aligned ? *kernel_ : choose(call, launch.workspace ? launch.workspace_bytes : 0);
    if (&kernel != kernel_) check_workspace(launch, kernel.workspace_bytes(call));
    if (device_ == Device::Cpu && is_half(call.type()))
      run_widened(call, kernel);
    else
      kernel.run(call);
    return kernel.name;
  });
}

Call Plan::call_on(std::span<const Tensor> tensors, const Launch& launch) const {
  return {node_->op(),
          node_->attributes(),
          tensors.first(inputs_.size()),
          tensors.subspan(inputs_.size()),
          launch,
          geometry_};
}

const Kernel& Plan::choose(const Call& call, size_t room) const {
  const Kernel* kernel = choose_kernel(kernels(), call, room, forced_kernel_);
  require(kernel, "no kernel named '", forced_kernel_, "' applies to this call");
  return *kernel;
}

size_t workspace_bound(const Node& node, std::span<const Tensor> inputs,
                       std::span<const Tensor> outputs) {
  const Op& op = node.op();
  return naming(op.name, [&] {
    const std::vector<Tensor> tensors = for_kernels(node, inputs, outputs);
    std::any geometry;
    const Call call{op,
                    node.attributes(),
                    std::span(tensors).first(inputs.size()),
                    std::span(tensors).subspan(inputs.size()),
                    kNoLaunch,
                    geometry};
    if (op.geometry) geometry = op.geometry(call);
    return workspace_bound(op.cuda, call);
  });
}

}  // namespace trt_plugins
