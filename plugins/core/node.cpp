#include "core/node.h"

#include <algorithm>

#include "core/error.h"

namespace trt_plugins {
namespace {

int stated_version(const Op& op, std::span<const NamedAttribute> given) {
  const int latest = op.latest_version();
  const auto found = std::ranges::find(given, kPluginVersion, &NamedAttribute::name);
  if (found == given.end()) return latest;
  const auto* text = std::get_if<std::string>(&found->value);
  require(text, "attribute plugin_version is not a string");
  for (int version = 1; version <= latest; ++version)
    if (*text == std::to_string(version)) return version;
  fail("the node has plugin_version '", excerpt(*text), "', but this library reads versions up to ",
       latest, ": upgrade trt_plugins");
}

// A library that knows only the node's version would run it without this part, and say nothing.
void require_version(int version, int needed, const char* kind, const char* name) {
  require(needed <= version, kind, ' ', name, " needs plugin_version '", needed,
          "', but the node has '", version, "'");
}

Attributes parse(const Op& op, int version, std::vector<NamedAttribute> given) {
  std::erase_if(given, [](const NamedAttribute& attribute) {
    return attribute.name == kPluginVersion || attribute.name == "plugin_namespace";
  });
  Attributes attributes(op.attributes, given);
  for (size_t at = 0; at < op.attributes.size(); ++at)
    if (!attributes.is_default(at))
      require_version(version, op.attributes[at].since, "attribute", op.attributes[at].name);
  return attributes;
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

// Returns the feature type.
Type check_input_types(const Op& op, int version, std::span<const Type> inputs) {
  const Presence last = op.inputs.back().presence;
  const size_t least = op.inputs.size() - (last == Presence::Optional);
  const size_t most = last == Presence::Variadic ? kMaxInputs : op.inputs.size();
  require(inputs.size() >= least, "got ", inputs.size(), " inputs, expected at least ", least);
  require(inputs.size() <= most, "got ", inputs.size(), " inputs, expected at most ", most);
  const int leading = op.leading_input();
  const Type features = leading < 0 ? Type::Float32 : inputs[leading];
  if (!is_half(features) && features != Type::Float32 && features != Type::Float64)
    fail(op.inputs[leading].name, " is ", name_of(features),
         ", expected float32, float16 or bfloat16");
  for (size_t position = 0; position < inputs.size(); ++position) {
    const Port& port = op.input(position);
    const Type type = inputs[position], expected = type_of(port.role, features);
    require_version(version, port.since, "input", port.name);
    require(type == expected, port.name, " is ", name_of(type), ", expected ", name_of(expected));
  }
  return features;
}

void check_shape(const Port& port, const Shape& shape) {
  if (port.least_rank == port.most_rank)
    require(shape.rank == port.least_rank, port.name, " has rank ", shape.rank, ", expected ",
            port.least_rank);
  require(shape.rank >= port.least_rank && shape.rank <= port.most_rank, port.name, " has rank ",
          shape.rank, ", expected ", port.least_rank, " to ", port.most_rank);
  check_limits(shape, port.name);
}

// Of a Shape or a Tensor.
template <class Sized>
void move_channels_second(Sized& map) {
  const auto sizes = map.sizes.begin();
  if (map.rank > 2) std::rotate(sizes + 1, sizes + map.rank - 1, sizes + map.rank);
}

void move_channels_last(Shape& map) {
  const auto sizes = map.sizes.begin();
  if (map.rank > 2) std::rotate(sizes + 1, sizes + 2, sizes + map.rank);
}

}  // namespace

Node::Node(const Op& op, std::vector<NamedAttribute> given)
    : op_(&op),
      version_(naming(op.name, [&] { return stated_version(op, given); })),
      attributes_(naming(op.name, [&] { return parse(op, version_, std::move(given)); })),
      has_channels_last_shapes_(attributes_.has(kChannelsLast) &&
                                attributes_.integer(kChannelsLast)) {}

int Node::output_count() const {
  return std::ranges::count_if(op_->outputs, [&](const Port& port) {
    return !port.enabled_by || attributes_.integer(port.enabled_by);
  });
}

int Node::lowest_version(size_t input_count) const {
  int version = input_count ? op_->input(input_count - 1).since : 1;
  for (size_t at = 0; at < op_->attributes.size(); ++at)
    if (!attributes_.is_default(at)) version = std::max(version, op_->attributes[at].since);
  return version;
}

std::vector<Type> Node::output_types(std::span<const Type> inputs) const {
  const Type features =
      naming(op_->name, [&] { return check_input_types(*op_, version_, inputs); });
  std::vector<Type> types(output_count());
  for (size_t at = 0; at < types.size(); ++at) types[at] = type_of(op_->outputs[at].role, features);
  return types;
}

std::vector<TensorType> Node::infer(std::span<const TensorType> inputs) const {
  std::vector<Type> types(inputs.size());
  std::ranges::transform(inputs, types.begin(), &TensorType::type);
  types = output_types(types);
  return naming(op_->name, [&] {
    std::vector<Shape> shapes(inputs.size());
    for (size_t at = 0; at < inputs.size(); ++at) {
      const Port& port = op_->input(at);
      check_shape(port, shapes[at] = inputs[at].shape);
      if (has_channels_last_shapes_ && port.follows_layout) move_channels_second(shapes[at]);
    }
    shapes = op_->shape_rule(attributes_, shapes);
    std::vector<TensorType> outputs(types.size());
    for (size_t at = 0; at < outputs.size(); ++at) {
      const Port& port = op_->outputs[at];
      if (has_channels_last_shapes_ && port.follows_layout) move_channels_last(shapes[at]);
      check_limits(shapes[at], port.name);
      outputs[at] = {types[at], shapes[at]};
    }
    return outputs;
  });
}

std::vector<Tensor> Node::outputs_for(std::span<const Tensor> inputs) const {
  std::vector<TensorType> types;
  for (const Tensor& input : inputs) types.push_back({input.type, shape_of(input)});
  std::vector<Tensor> outputs;
  for (const auto& [type, shape] : infer(types)) {
    Tensor& output = outputs.emplace_back(Tensor{type, shape.rank});
    for (int axis = 0; axis < shape.rank; ++axis) output.sizes[axis] = shape[axis].term();
  }
  return outputs;
}

Tensor Node::for_kernels(const Tensor& tensor, const Port& port) const {
  Tensor map = tensor;
  if (has_channels_last_shapes_ && port.follows_layout) {
    move_channels_second(map);
    map.layout = Layout::ChannelsLast;
  }
  return map;
}

Tensor make_tensor(Type type, std::span<const int64_t> sizes) {
  require(sizes.size() <= kMaxRank, "a tensor has rank ", sizes.size(), ", expected at most ",
          kMaxRank);
  Tensor tensor{type, static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, tensor.sizes.begin());
  return tensor;
}

Shape shape_of(const Tensor& tensor) {
  Shape shape;
  for (int axis = 0; axis < tensor.rank; ++axis) shape.append(tensor[axis]);
  return shape;
}

}  // namespace trt_plugins
