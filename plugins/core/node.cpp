#include "core/node.h"

#include <algorithm>

#include "core/error.h"
#include "core/widen.h"

namespace trt_plugins {
namespace {

template <class Body>
auto naming(const Op& op, Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    fail(op.name, ": ", error.what());
  }
}

Attributes parse(const Op& op, std::vector<NamedAttribute> given) {
  for (const auto& [name, value] : given)
    if (name == "plugin_version") {
      const auto* version = std::get_if<std::string>(&value);
      require(version, "attribute plugin_version is not a string");
      require(*version == kPluginVersion, "the node has plugin_version '", version->substr(0, 64),
              "', but this library reads version ", kPluginVersion, ": upgrade trt_plugins");
    }
  std::erase_if(given, [](const NamedAttribute& attribute) {
    return attribute.name == "plugin_version" || attribute.name == "plugin_namespace";
  });
  return Attributes(op.attributes, given);
}

void check_limits(const Shape& shape, const char* name) {
  // Empty axes count as 1, so that no product of some of the sizes can overflow either.
  double elements = 1;
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (!shape[axis].known()) continue;
    const int64_t size = shape[axis].term();
    require(size >= 0 && size <= kMaxSize, name, " has size ", size, " on axis ", axis,
            ", expected 0 to ", kMaxSize);
    elements *= std::max<int64_t>(size, 1);
  }
  require(elements <= kMaxElements, name, " has ", elements, " elements, expected at most 2^44");
}

void check_input_types(const Op& op, std::span<const Type> inputs) {
  const Presence last = op.inputs.back().presence;
  const size_t least = op.inputs.size() - (last == Presence::Optional);
  const size_t most = last == Presence::Variadic ? kMaxInputs : op.inputs.size();
  require(inputs.size() >= least, "got ", inputs.size(), " inputs, expected at least ", least);
  require(inputs.size() <= most, "got ", inputs.size(), " inputs, expected at most ", most);
  const Type features = inputs[0];
  require(is_half(features) || features == Type::Float32 || features == Type::Float64,
          op.inputs[0].name, " is ", name_of(features), ", expected float32, float16 or bfloat16");
  for (size_t position = 0; position < inputs.size(); ++position) {
    const Port& port = op.input(position);
    const Type type = inputs[position], expected = type_of(port.role, features);
    require(type == expected, port.name, " is ", name_of(type), ", expected ", name_of(expected));
  }
}

void check_inputs(const Op& op, std::span<const TensorType> inputs) {
  std::vector<Type> types(inputs.size());
  std::ranges::transform(inputs, types.begin(), &TensorType::type);
  check_input_types(op, types);
  for (size_t position = 0; position < inputs.size(); ++position) {
    const Port& port = op.input(position);
    const Shape& shape = inputs[position].shape;
    if (port.least_rank == port.most_rank)
      require(shape.rank == port.least_rank, port.name, " has rank ", shape.rank, ", expected ",
              port.least_rank);
    require(shape.rank >= port.least_rank && shape.rank <= port.most_rank, port.name, " has rank ",
            shape.rank, ", expected ", port.least_rank, " to ", port.most_rank);
    check_limits(shape, port.name);
  }
}

Shape shape_of(const Tensor& tensor) {
  Shape shape;
  for (int axis = 0; axis < tensor.rank; ++axis) shape.append(tensor[axis]);
  return shape;
}

std::vector<TensorType> types_of(std::span<const Tensor> tensors) {
  std::vector<TensorType> types;
  types.reserve(tensors.size());
  for (const Tensor& tensor : tensors) types.push_back({tensor.type, shape_of(tensor)});
  return types;
}

void check_memory(const Tensor& tensor, const char* name) {
  if (tensor.count() == 0) return;
  require(tensor.data, name, " is a null pointer");
  require(tensor.aligned(size_of(tensor.type)), name, " is not aligned to its element size");
}

bool is_empty(const Tensor& tensor) { return tensor.count() == 0; }

const Kernel& choose(std::span<const Kernel* const> kernels, const Call& call) {
  const bool tunable = call.type() != Type::Float64 && std::ranges::none_of(call.inputs, is_empty);
  const std::string_view wanted = call.launch.kernel;
  for (const Kernel* kernel : kernels)
    if ((wanted.empty() || wanted == kernel->name) &&
        (!kernel->applies || (tunable && kernel->applies(call))))
      return *kernel;
  fail("no kernel named '", wanted, "' applies to this call");
}

const char* run_on_cpu(const Op& op, const Call& call) {
  if (is_half(call.type()))
    return run_widened(call, [&](const Call& wide) { return run_on_cpu(op, wide); });
  const Kernel& kernel = choose(op.cpu, call);
  kernel.run(call);
  return kernel.name;
}

const char* run_on_cuda(const Op& op, const Call& call) {
  require(!op.cuda.empty(), "this library was built without CUDA (TRT_PLUGINS_CUDA=OFF)");
  require(call.type() != Type::Float64, "float64 runs on the CPU only");
  const Kernel& kernel = choose(op.cuda, call);
  if (const size_t needed = kernel.workspace ? kernel.workspace(call) : 0) {
    const Launch& launch = call.launch;
    require(launch.workspace && launch.workspace_bytes >= needed, "the workspace has ",
            launch.workspace ? launch.workspace_bytes : 0, " bytes, expected ", needed);
    require(reinterpret_cast<uintptr_t>(launch.workspace) % 16 == 0,
            "the workspace is not aligned to 16 bytes");
  }
  kernel.run(call);
  return kernel.name;
}

}  // namespace

Node::Node(const Op& op, std::vector<NamedAttribute> given)
    : op_(&op), attributes_(naming(op, [&] { return parse(op, std::move(given)); })) {}

int Node::output_count() const {
  return std::ranges::count_if(op_->outputs, [&](const Port& port) {
    return !port.enabled_by || attributes_.integer(port.enabled_by);
  });
}

void Node::check_types(std::span<const Type> inputs) const {
  naming(*op_, [&] { check_input_types(*op_, inputs); });
}

std::vector<TensorType> Node::infer(std::span<const TensorType> inputs) const {
  return naming(*op_, [&] {
    check_inputs(*op_, inputs);
    std::vector<Shape> shapes;
    shapes.reserve(inputs.size());
    for (const TensorType& input : inputs) shapes.push_back(input.shape);
    shapes = op_->shape_rule(attributes_, shapes);
    std::vector<TensorType> outputs(output_count());
    for (size_t position = 0; position < outputs.size(); ++position) {
      const Port& port = op_->outputs[position];
      check_limits(shapes[position], port.name);
      outputs[position] = {type_of(port.role, inputs[0].type), shapes[position]};
    }
    return outputs;
  });
}

std::vector<Tensor> Node::outputs_for(std::span<const Tensor> inputs) const {
  std::vector<Tensor> outputs;
  for (const auto& [type, shape] : infer(types_of(inputs))) {
    Tensor& output = outputs.emplace_back(Tensor{type, shape.rank});
    for (int axis = 0; axis < shape.rank; ++axis) output.sizes[axis] = shape[axis].term();
  }
  return outputs;
}

size_t Node::cuda_workspace(std::span<const Tensor> inputs, std::span<const Tensor> outputs) const {
  return naming(*op_, [&] {
    const Launch launch{.device = Device::Cuda};
    size_t bytes = 0;
    for (const Kernel* kernel : op_->cuda)
      if (kernel->workspace)
        bytes = std::max(bytes, kernel->workspace({attributes_, inputs, outputs, launch}));
    return bytes;
  });
}

const char* Node::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                      const Launch& launch) const {
  const std::vector<TensorType> expected = infer(types_of(inputs));
  return naming(*op_, [&] {
    require(outputs.size() == expected.size(), "got ", outputs.size(), " outputs, expected ",
            expected.size());
    for (size_t position = 0; position < outputs.size(); ++position) {
      const char* name = op_->outputs[position].name;
      const Tensor& output = outputs[position];
      require(output.type == expected[position].type, name, " is ", name_of(output.type),
              ", expected ", name_of(expected[position].type));
      require_same_shape(shape_of(output), expected[position].shape, name);
      check_memory(output, name);
    }
    for (size_t position = 0; position < inputs.size(); ++position)
      check_memory(inputs[position], op_->input(position).name);
    if (std::ranges::all_of(outputs, is_empty)) return "";
    const Call call{attributes_, inputs, outputs, launch};
    return launch.device == Device::Cuda ? run_on_cuda(*op_, call) : run_on_cpu(*op_, call);
  });
}

Tensor make_tensor(Type type, std::span<const int64_t> sizes, const void* data) {
  require(sizes.size() <= kMaxRank, "a tensor has rank ", sizes.size(), ", expected at most ",
          kMaxRank);
  Tensor tensor{type, static_cast<int>(sizes.size()), {}, const_cast<void*>(data)};
  std::ranges::copy(sizes, tensor.sizes.begin());
  return tensor;
}

}  // namespace trt_plugins
