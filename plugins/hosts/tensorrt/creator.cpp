// The two exports that TensorRT's loadLibrary looks for. The library never registers itself when
// opened: loadLibrary would then crash. Hosts that only open a file get the shim instead.
#include "hosts/tensorrt/plugin.h"

namespace trt_plugins::tensorrt {
namespace {

using namespace nvinfer1;

class Creator final : public IPluginCreatorV3One {
 public:
  Creator(const Op& op, Device device)
      : op_(op),
        device_(device),
        fields_(advertised_fields(op)),
        collection_{int32_t(fields_.size()), fields_.data()} {}

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields,
                          TensorRTPhase phase) noexcept override {
    return create_plugin(op_, fields, phase, device_);
  }
  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kDomain; }

 private:
  const Op& op_;
  Device device_;
  std::vector<PluginField> fields_;
  PluginFieldCollection collection_;
};

}  // namespace

std::vector<IPluginCreatorInterface*> make_creators(Device device) {
  std::vector<IPluginCreatorInterface*> creators;
  for (const Op& op : op_table())
    if (op.deployed) creators.push_back(new Creator(op, device));
  return creators;
}

extern "C" [[gnu::visibility("default")]] IPluginCreatorInterface* const* getCreators(
    int32_t& count) {
  static const auto* creators = new std::vector(make_creators(Device::Cuda));
  count = creators->size();
  return creators->data();
}

extern "C" [[gnu::visibility("default")]] void setLoggerFinder(void*) {}

}  // namespace trt_plugins::tensorrt
