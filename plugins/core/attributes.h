#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace trt_plugins {

// In the order of AttributeValue's alternatives.
enum class AttributeKind { Int, Ints, Float, String, Floats };
using AttributeValue =
    std::variant<int64_t, std::vector<int64_t>, float, std::string, std::vector<float>>;

// Two entries, begin and end, for each of six spatial axes.
constexpr size_t kMaxListLength = 12;
using IntList = std::array<int64_t, kMaxListLength>;

struct AttributeSpec {
  const char* name;
  AttributeKind kind;
  // None if the attribute is required. A list's default fills each axis. A string's is choice 0.
  std::optional<double> fallback;
  double least = 0, most = 0;
  std::vector<const char*> choices = {};
  // The op's first version that has it. Its default must give what earlier versions computed.
  int since = 1;

  bool is_list() const { return kind == AttributeKind::Ints || kind == AttributeKind::Floats; }
};

inline AttributeSpec since_version(int version, AttributeSpec spec) {
  spec.since = version;
  return spec;
}

constexpr std::nullopt_t kRequired = std::nullopt;

inline AttributeSpec int_attribute(const char* name, std::optional<double> fallback, double least,
                                   double most) {
  return {name, AttributeKind::Int, fallback, least, most};
}
inline AttributeSpec list_attribute(const char* name, std::optional<double> fallback, double least,
                                    double most) {
  return {name, AttributeKind::Ints, fallback, least, most};
}
inline AttributeSpec float_attribute(const char* name, double fallback, double least, double most) {
  return {name, AttributeKind::Float, fallback, least, most};
}
// One that is not required is empty by default.
inline AttributeSpec float_list_attribute(const char* name, double least, double most,
                                          bool is_required = true) {
  return {name, AttributeKind::Floats, is_required ? kRequired : std::optional(0.0), least, most};
}
inline AttributeSpec flag_attribute(const char* name) { return int_attribute(name, 0, 0, 1); }
inline AttributeSpec choice_attribute(const char* name, std::vector<const char*> choices,
                                      std::optional<double> fallback = 0) {
  return {name, AttributeKind::String, fallback, 0, 0, std::move(choices)};
}

struct NamedAttribute {
  std::string name;
  AttributeValue value;
};

// One node's attributes, checked against their specs, with defaults filled in.
class Attributes {
 public:
  Attributes(std::span<const AttributeSpec> specs, std::span<const NamedAttribute> given);

  int64_t integer(std::string_view name) const { return std::get<int64_t>(value(name)); }
  float real(std::string_view name) const { return std::get<float>(value(name)); }
  std::span<const float> reals(std::string_view name) const {
    return std::get<std::vector<float>>(value(name));
  }
  // A string attribute, as the enumerator at its position among the choices.
  template <class Enum>
  Enum choice(std::string_view name) const {
    return static_cast<Enum>(position_of_choice(name));
  }
  // A list of exactly `length` entries. One that was left out is filled with its default.
  IntList list(std::string_view name, int length) const;
  // 0 for a list that was left out.
  int length(std::string_view name) const;

  bool has(std::string_view name) const;
  // Whether the value of the spec at this position is its default.
  bool is_default(size_t position) const;

  // One value per spec, in the specs' order.
  const std::vector<AttributeValue>& values() const { return values_; }

 private:
  size_t position(std::string_view name) const;
  const AttributeValue& value(std::string_view name) const { return values_[position(name)]; }
  int position_of_choice(std::string_view name) const;

  std::span<const AttributeSpec> specs_;
  std::vector<AttributeValue> values_;
};

}  // namespace trt_plugins
