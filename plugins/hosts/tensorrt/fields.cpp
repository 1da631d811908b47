#include "hosts/tensorrt/fields.h"

#include <algorithm>
#include <cstring>
#include <iomanip>

#include "core/error.h"

namespace trt_plugins::tensorrt {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldType;
using Ints = std::vector<int64_t>;
using Floats = std::vector<float>;

constexpr const char *kInputCount = "input_count", *kNonlinear = "nonlinear",
                     *kChecksum = "checksum";
constexpr int kMostFields = 64, kMostFieldLength = 256;

// TensorRT does not promise that field data is aligned.
template <class T>
std::vector<T> entries_of(const PluginField& field) {
  std::vector<T> entries(field.length);
  if (field.length) std::memcpy(entries.data(), field.data, sizeof(T) * field.length);
  return entries;
}

// Fields do not tell a number from a list of one, so the op's description does.
AttributeValue value_of(const Op& op, const PluginField& field) {
  require(field.length >= 0 && field.length <= kMostFieldLength && (field.data || !field.length),
          op.name, ": attribute ", field.name, " has length ", field.length, " or no data");
  if (field.type == PluginFieldType::kCHAR) {
    const std::vector<char> text = entries_of<char>(field);
    return std::string(text.begin(), text.end() - (!text.empty() && text.back() == '\0'));
  }
  const bool wants_list = std::ranges::any_of(op.attributes, [&](const AttributeSpec& spec) {
    return spec.is_list() && std::string_view(spec.name) == field.name;
  });
  const auto list_or_number = [&](const auto& list) -> AttributeValue {
    if (wants_list || list.size() != 1) return list;
    return list[0];
  };
  if (field.type == PluginFieldType::kFLOAT32) return list_or_number(entries_of<float>(field));
  require(field.type == PluginFieldType::kINT32 || field.type == PluginFieldType::kINT64, op.name,
          ": attribute ", field.name, " is not a number, a list of numbers or a string");
  Ints list;
  if (field.type == PluginFieldType::kINT64)
    list = entries_of<int64_t>(field);
  else
    for (int32_t entry : entries_of<int32_t>(field)) list.push_back(entry);
  return list_or_number(list);
}

PluginField field_of(const NamedAttribute& attribute) {
  const char* name = attribute.name.c_str();
  if (const auto* list = std::get_if<Ints>(&attribute.value))
    return {name, list->data(), PluginFieldType::kINT64, int32_t(list->size())};
  if (const auto* list = std::get_if<Floats>(&attribute.value))
    return {name, list->data(), PluginFieldType::kFLOAT32, int32_t(list->size())};
  if (const auto* text = std::get_if<std::string>(&attribute.value))
    return {name, text->c_str(), PluginFieldType::kCHAR, int32_t(text->size() + 1)};
  if (const auto* real = std::get_if<float>(&attribute.value))
    return {name, real, PluginFieldType::kFLOAT32, 1};
  return {name, &std::get<int64_t>(attribute.value), PluginFieldType::kINT64, 1};
}

// The sum, so that order does not matter, of each field's FNV-1a hash over op, name and data.
int64_t checksum(const Op& op, std::span<const NamedAttribute> values) {
  uint64_t total = 0;
  for (const NamedAttribute& attribute : values) {
    const PluginField field = field_of(attribute);
    const size_t size = field.type == PluginFieldType::kINT64  ? 8
                        : field.type == PluginFieldType::kCHAR ? 1
                                                               : 4;
    const std::string_view data(static_cast<const char*>(field.data), size * field.length);
    uint64_t hash = 0xcbf29ce484222325;
    for (std::string_view part : {std::string_view(op.name), std::string_view(field.name), data})
      for (unsigned char byte : part) hash = (hash ^ byte) * 0x100000001b3;
    total += hash;
  }
  return static_cast<int64_t>(total);
}

std::optional<AttributeValue> extract(std::vector<NamedAttribute>& values, const char* name) {
  const auto found = std::ranges::find(values, name, &NamedAttribute::name);
  if (found == values.end()) return std::nullopt;
  const AttributeValue value = found->value;
  values.erase(found);
  return value;
}

std::vector<NamedAttribute> named_values(const Node& node) {
  std::vector<NamedAttribute> values;
  for (size_t at = 0; at < node.op().attributes.size(); ++at)
    if (const AttributeValue& value = node.attributes().values()[at];
        node.op().attributes[at].since <= node.version() && value != AttributeValue(Ints{}) &&
        value != AttributeValue(Floats{}))
      values.push_back({node.op().attributes[at].name, value});
  return values;
}

}  // namespace

State read_state(const Op& op, int version, const nvinfer1::PluginFieldCollection* fields,
                 bool from_engine) {
  const int count = fields ? fields->nbFields : 0;
  require(count >= 0 && count <= kMostFields && (!count || fields->fields), op.name,
          ": got a list of ", count, " fields, or a null one");
  std::vector<NamedAttribute> values;
  for (int at = 0; at < count; ++at) {
    require(fields->fields[at].name, op.name, ": a field has no name");
    values.push_back({fields->fields[at].name, value_of(op, fields->fields[at])});
  }
  const auto stored = extract(values, kChecksum);
  if (from_engine || stored)
    require(stored == AttributeValue(checksum(op, values)), op.name,
            ": the plugin state in this engine is truncated or altered; build the engine again");
  const AttributeValue inputs = extract(values, kInputCount).value_or(int64_t{0});
  const int64_t* input_count = std::get_if<int64_t>(&inputs);
  require(input_count && *input_count >= 0 && *input_count <= kMaxInputs, op.name,
          ": input_count is invalid");
  const bool is_linear = !extract(values, kNonlinear);
  // The parser has used the node's version to find the creator, and does not pass it on.
  if (std::ranges::count(values, kPluginVersion, &NamedAttribute::name) == 0)
    values.push_back({kPluginVersion, std::to_string(version)});
  return {Node(op, std::move(values)), *input_count, is_linear};
}

SerializedState::SerializedState(const State& state) : values_(named_values(state.node)) {
  values_.push_back({kPluginVersion, std::to_string(state.node.version())});
  values_.push_back({kInputCount, state.input_count});
  if (!state.is_linear) values_.push_back({kNonlinear, int64_t{1}});
  values_.push_back({kChecksum, checksum(state.node.op(), values_)});
  for (const NamedAttribute& attribute : values_) fields_.push_back(field_of(attribute));
  collection_ = {int32_t(fields_.size()), fields_.data()};
}

std::vector<PluginField> advertised_fields(const Op& op, int version) {
  // In the order of AttributeKind.
  constexpr PluginFieldType kTypes[] = {PluginFieldType::kINT32, PluginFieldType::kINT32,
                                        PluginFieldType::kFLOAT32, PluginFieldType::kCHAR,
                                        PluginFieldType::kFLOAT32};
  std::vector<PluginField> fields;
  for (const AttributeSpec& spec : op.attributes)
    if (spec.since <= version)
      fields.push_back({spec.name, nullptr, kTypes[static_cast<int>(spec.kind)], 1});
  return fields;
}

std::string summary(const Node& node) {
  std::ostringstream text;
  text << std::setprecision(9) << node.op().name;
  for (const auto& [name, value] : named_values(node)) {
    text << ' ' << name << '=';
    std::visit(
        [&]<class T>(const T& held) {
          if constexpr (std::is_same_v<T, Ints> || std::is_same_v<T, Floats>)
            for (const auto& entry : held) text << (&entry == held.data() ? "" : ",") << entry;
          else
            text << held;
        },
        value);
  }
  return text.str();
}

}  // namespace trt_plugins::tensorrt
