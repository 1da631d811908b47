#include "core/op.h"

#include <algorithm>

#include "core/error.h"

namespace trt_plugins {

int Op::leading_input() const {
  const auto found = std::ranges::find(inputs, Role::Features, &Port::role);
  return found == inputs.end() ? -1 : found - inputs.begin();
}

int Op::latest_version() const {
  int version = inputs.back().since;
  for (const AttributeSpec& spec : attributes) version = std::max(version, spec.since);
  return version;
}

const Op& find_op(std::string_view name) {
  for (const Op& op : op_table())
    if (name == op.name) return op;
  fail("there is no op named '", name.substr(0, 64), "'");
}

}  // namespace trt_plugins
