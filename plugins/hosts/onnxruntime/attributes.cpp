#include "hosts/onnxruntime/attributes.h"

#include <algorithm>
#include <set>

#include "hosts/onnxruntime/kernel.h"

namespace trt_plugins::onnxruntime {
namespace {

// What PyTorch, ONNX, mmcv and Caffe call the same or similar settings.
// clang-format off
constexpr const char* kForeignNames[] = {
    "aligned", "alpha", "ceil", "corr_multiply", "dilation_patch", "divisor_override", "group_size",
    "kernel", "max_displacement", "num_groups", "num_levels", "output_size", "p", "pad_size",
    "padding", "padding_mode", "patch_size", "pool_mode", "pooled_height", "pooled_width",
    "return_indices", "sampling_ratio", "scale_factor", "slope", "storage_order", "stride1",
    "stride2", "up_group", "up_kernel"};
// clang-format on

// Those, and the attributes of every op, each with and without a final s.
const std::set<std::string>& likely_names() {
  static const auto* names = [] {
    auto* found = new std::set<std::string>{kPluginVersion};
    const auto add = [&](const std::string& name) {
      found->insert({name, name.ends_with('s') ? name.substr(0, name.size() - 1) : name + 's'});
    };
    for (const char* name : kForeignNames) add(name);
    for (const Op& op : op_table())
      for (const AttributeSpec& spec : op.attributes) add(spec.name);
    return found;
  }();
  return *names;
}

// An absent attribute and one of another type fail alike, so every type is tried. The node then
// refuses a mistyped value, rather than taking its default.
std::optional<AttributeValue> read_attribute(const OrtApi& api, const OrtKernelInfo* info,
                                             const char* name) {
  const auto found = [&](OrtStatus* status) {
    if (status) api.ReleaseStatus(status);
    return !status;
  };
  if (int64_t value; found(api.KernelInfoGetAttribute_int64(info, name, &value))) return value;
  if (float value; found(api.KernelInfoGetAttribute_float(info, name, &value))) return value;
  size_t size = 0;
  if (found(api.KernelInfoGetAttribute_string(info, name, nullptr, &size))) {
    std::string text(size, '\0');
    check(api, api.KernelInfoGetAttribute_string(info, name, text.data(), &size));
    text.pop_back();
    return text;
  }
  if (found(api.KernelInfoGetAttributeArray_float(info, name, nullptr, &size)) && size > 0) {
    std::vector<float> list(size);
    check(api, api.KernelInfoGetAttributeArray_float(info, name, list.data(), &size));
    return list;
  }
  if (!found(api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &size)))
    return std::nullopt;
  std::vector<int64_t> list(size);
  check(api, api.KernelInfoGetAttributeArray_int64(info, name, list.data(), &size));
  return list;
}

}  // namespace

std::vector<NamedAttribute> read_attributes(const OrtApi& api, const OrtKernelInfo* info) {
  std::vector<NamedAttribute> given;
  for (const std::string& name : likely_names())
    if (auto value = read_attribute(api, info, name.c_str())) given.push_back({name, *value});
  if (std::ranges::count(given, kPluginVersion, &NamedAttribute::name) == 0)
    given.push_back({kPluginVersion, kFirstVersion});
  return given;
}

}  // namespace trt_plugins::onnxruntime
