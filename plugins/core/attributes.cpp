#include "core/attributes.h"

#include <algorithm>
#include <iomanip>

#include "core/error.h"

namespace trt_plugins {
namespace {

using Ints = std::vector<int64_t>;
constexpr size_t kMaxFloats = 64;
constexpr const char* kKindNames[] = {"an integer", "a list of integers", "a float", "a string",
                                      "a list of floats"};

template <class Number>
void check_range(const AttributeSpec& spec, Number number) {
  require(number >= spec.least && number <= spec.most, "attribute ", spec.name, " holds ", number,
          ", expected a value from ", std::setprecision(10), spec.least, " to ", spec.most);
}

void check_choice(const AttributeSpec& spec, const std::string& text) {
  if (std::ranges::find(spec.choices, text) != spec.choices.end()) return;
  std::string choices;
  for (const char* choice : spec.choices)
    choices.append(choices.empty() ? "" : ", ").append(choice);
  fail("attribute ", spec.name, " is '", excerpt(text), "', expected one of ", choices);
}

template <class Number>
void check_list(const AttributeSpec& spec, const std::vector<Number>& list, size_t most_entries) {
  require(spec.fallback || !list.empty(), "attribute ", spec.name, " is empty");
  require(list.size() <= most_entries, "attribute ", spec.name, " has ", list.size(),
          " entries, expected at most ", most_entries);
  for (Number entry : list) check_range(spec, entry);
}

void check(const AttributeSpec& spec, const AttributeValue& value) {
  const auto kind = static_cast<size_t>(spec.kind);
  require(value.index() == kind, "attribute ", spec.name, " is ", kKindNames[value.index()],
          ", expected ", kKindNames[kind]);
  switch (spec.kind) {
    case AttributeKind::Int: return check_range(spec, std::get<int64_t>(value));
    case AttributeKind::Float: return check_range(spec, std::get<float>(value));
    case AttributeKind::String: return check_choice(spec, std::get<std::string>(value));
    case AttributeKind::Ints: return check_list(spec, std::get<Ints>(value), kMaxListLength);
    case AttributeKind::Floats:
      return check_list(spec, std::get<std::vector<float>>(value), kMaxFloats);
  }
}

AttributeValue default_value(const AttributeSpec& spec) {
  require(spec.fallback.has_value(), "required attribute ", spec.name, " is missing");
  if (spec.kind == AttributeKind::Int) return static_cast<int64_t>(*spec.fallback);
  if (spec.kind == AttributeKind::Float) return static_cast<float>(*spec.fallback);
  if (spec.kind == AttributeKind::String) return std::string(spec.choices.front());
  if (spec.kind == AttributeKind::Floats) return std::vector<float>{};
  return Ints{};
}

}  // namespace

Attributes::Attributes(std::span<const AttributeSpec> specs, std::span<const NamedAttribute> given)
    : specs_(specs) {
  std::vector<const AttributeValue*> found(specs.size());
  for (const auto& [name, value] : given) {
    const size_t at = position(name);
    require(!found[at], "attribute ", name, " is given twice");
    // Hosts cannot tell what an empty list is a list of.
    static const AttributeValue kNoFloats = std::vector<float>{};
    const bool is_no_floats =
        specs[at].kind == AttributeKind::Floats && value == AttributeValue(Ints{});
    found[at] = is_no_floats ? &kNoFloats : &value;
    check(specs[at], *found[at]);
  }
  for (size_t at = 0; at < specs.size(); ++at)
    values_.push_back(found[at] ? *found[at] : default_value(specs[at]));
}

size_t Attributes::position(std::string_view name) const {
  // This runs at every launch. The first letter settles most comparisons without a strlen.
  for (size_t at = 0; at < specs_.size(); ++at)
    if (name.starts_with(specs_[at].name[0]) && name == specs_[at].name) return at;
  fail("there is no attribute named '", excerpt(name), "'");
}

bool Attributes::has(std::string_view name) const {
  return std::ranges::any_of(specs_, [&](const AttributeSpec& spec) { return name == spec.name; });
}

bool Attributes::is_default(size_t position) const {
  return specs_[position].fallback && values_[position] == default_value(specs_[position]);
}

int Attributes::position_of_choice(std::string_view name) const {
  const size_t at = position(name);
  const auto& choices = specs_[at].choices;
  return std::ranges::find(choices, std::get<std::string>(values_[at])) - choices.begin();
}

int Attributes::length(std::string_view name) const { return std::get<Ints>(value(name)).size(); }

IntList Attributes::list(std::string_view name, int length) const {
  const size_t at = position(name);
  const Ints& given = std::get<Ints>(values_[at]);
  IntList result{};
  if (given.empty()) {
    result.fill(static_cast<int64_t>(*specs_[at].fallback));
    return result;
  }
  require(std::ssize(given) == length, "attribute ", name, " has ", given.size(),
          " entries, expected ", length);
  std::ranges::copy(given, result.begin());
  return result;
}

}  // namespace trt_plugins
