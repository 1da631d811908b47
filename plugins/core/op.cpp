#include "core/op.h"

#include <algorithm>

#include "core/error.h"

namespace trt_plugins {

int Op::leading_input() const {
  const auto found = std::ranges::find(inputs, Role::Features, &Port::role);
  return found == inputs.end() ? -1 : found - inputs.begin();
}

size_t Op::layout_position(size_t input_count) const {
  const int leading = leading_input();
  return leading >= 0 && input(leading).is_feature_map() ? leading : input_count;
}

int Op::latest_version() const {
  int version = inputs.back().since;
  for (const AttributeSpec& spec : attributes) version = std::max(version, spec.since);
  return version;
}

const Op& find_op(std::string_view name) {
  for (const Op& op : op_table())
    if (name == op.name) return op;
  fail("there is no op named '", excerpt(name), "'");
}

}  // namespace trt_plugins
