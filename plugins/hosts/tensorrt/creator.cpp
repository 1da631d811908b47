// The two exports that TensorRT's loadLibrary looks for. The library never registers itself when
// opened: loadLibrary would then crash. Hosts that only open a file get the shim instead.
#include "hosts/tensorrt/plugin.h"

namespace trt_plugins::tensorrt {
namespace {

using namespace nvinfer1;

class Creator final : public IPluginCreatorV3One {
 public:
  Creator(const Op& op, int version, Device device)
      : op_(op),
        version_(version),
        version_text_(std::to_string(version)),
        device_(device),
        fields_(advertised_fields(op, version)),
        collection_{int32_t(fields_.size()), fields_.data()} {}

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields,
                          TensorRTPhase phase) noexcept override {
    return create_plugin(op_, version_, fields, phase, device_);
  }
  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return version_text_.c_str(); }
  const char* getPluginNamespace() const noexcept override { return kDomain; }

 private:
  const Op& op_;
  int version_;
  std::string version_text_;
  Device device_;
  std::vector<PluginField> fields_;
  PluginFieldCollection collection_;
};

}  // namespace

std::vector<IPluginCreatorInterface*> make_creators(std::span<const Op> ops, Device device) {
  std::vector<IPluginCreatorInterface*> creators;
  for (const Op& op : ops)
    for (int version = 1; op.deployed && version <= op.latest_version(); ++version)
      creators.push_back(new Creator(op, version, device));
  return creators;
}

extern "C" [[gnu::visibility("default")]] IPluginCreatorInterface* const* getCreators(
    int32_t& count) {
  static const auto* creators = new std::vector(make_creators(op_table(), Device::Cuda));
  count = creators->size();
  return creators->data();
}

// loadLibrary requires it. The logger is not used: see status_of in plugin.cpp.
extern "C" [[gnu::visibility("default")]] void setLoggerFinder(void*) {}

}  // namespace trt_plugins::tensorrt
