// Offers each deployed op to ONNX Runtime, once per feature type and provider.
#include <cstdio>
#include <deque>

#include "hosts/onnxruntime/kernel.h"

namespace trt_plugins::onnxruntime {
namespace {

// The first version with scratch buffers (ONNX Runtime 1.18). Asking for more would shut it out.
constexpr uint32_t kApiVersion = 18;

OrtCustomOpInputOutputCharacteristic characteristic(const Port& port) {
  if (port.presence == Presence::Required) return INPUT_OUTPUT_REQUIRED;
  return port.presence == Presence::Optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_VARIADIC;
}

struct CustomOp : OrtCustomOp {
  const Op& op;
  Type features;
  Device device;

  static const CustomOp& of(const OrtCustomOp* base) { return *static_cast<const CustomOp*>(base); }

  ONNXTensorElementDataType type(const Port& port) const {
    return static_cast<ONNXTensorElementDataType>(type_of(port.role, features));
  }

  // Shape inference stays null: ONNX Runtime would use one type's function for all of them, and
  // ignore its errors. Our files carry every output's shape instead.
  CustomOp(const Op& description, Type feature_type, Device place)
      : OrtCustomOp{}, op(description), features(feature_type), device(place) {
    using Self = const OrtCustomOp*;
    version = kApiVersion;
    GetName = [](Self self) { return of(self).op.name; };
    GetExecutionProviderType = [](Self self) -> const char* {
      return of(self).device == Device::Cuda ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    GetInputTypeCount = [](Self self) { return of(self).op.inputs.size(); };
    GetOutputTypeCount = [](Self self) { return of(self).op.outputs.size(); };
    GetInputType = [](Self self, size_t at) { return of(self).type(of(self).op.input(at)); };
    GetOutputType = [](Self self, size_t at) { return of(self).type(of(self).op.outputs[at]); };
    GetInputCharacteristic = [](Self self, size_t at) {
      return characteristic(of(self).op.input(at));
    };
    GetOutputCharacteristic = [](Self self, size_t at) {
      return characteristic(of(self).op.outputs[at]);
    };
    GetInputMemoryType = [](Self, size_t) { return OrtMemTypeDefault; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Self) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Self) { return 1; };
    CreateKernelV2 = [](Self self, const OrtApi* api, const OrtKernelInfo* info, void** kernel) {
      return status_of(
          *api, [&] { *kernel = new SessionKernel(*api, info, of(self).op, of(self).device); });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return static_cast<SessionKernel*>(kernel)->compute(context);
    };
    KernelDestroy = [](void* kernel) { delete static_cast<SessionKernel*>(kernel); };
  }
};

// Made once and never released, since it must outlive every session.
OrtCustomOpDomain* make_domain(const OrtApi& api) {
  static auto* custom_ops = new std::deque<CustomOp>;
  OrtCustomOpDomain* domain = nullptr;
  check(api, api.CreateCustomOpDomain(kDomain, &domain));
  for (const Op& op : op_table())
    for (Device device : {Device::Cpu, Device::Cuda})
      for (Type type :
           std::span(kDeployedTypes).first(op.leading_input() < 0 ? 1 : std::size(kDeployedTypes)))
        if (op.deployed && (device == Device::Cpu || !op.cuda.empty()))
          check(api, api.CustomOpDomain_Add(domain, &custom_ops->emplace_back(op, type, device)));
  return domain;
}

// A session fails on options that hold a domain twice, so the options note that they have ours. The
// note names their address, since Python's copies of options keep their notes and lose their
// domains.
void add_once(const OrtApi& api, OrtSessionOptions* options, OrtCustomOpDomain* domain) {
  char note[64];
  std::snprintf(note, sizeof note, "trt_plugins.added_to.%p", static_cast<void*>(options));
  int is_added = 0;
  check(api, api.HasSessionConfigEntry(options, note, &is_added));
  if (is_added) return;
  check(api, api.AddCustomOpDomain(options, domain));
  check(api, api.AddSessionConfigEntry(options, note, "1"));
}

}  // namespace

extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                       const OrtApiBase* base) {
  const OrtApi* api = base->GetApi(kApiVersion);
  if (!api) {
    char message[128];
    std::snprintf(message, sizeof message, "trt_plugins needs ONNX Runtime 1.18 or newer, not %s",
                  base->GetVersionString());
    return base->GetApi(1)->CreateStatus(ORT_INVALID_ARGUMENT, message);
  }
  return status_of(*api, [&] {
    static OrtCustomOpDomain* const domain = make_domain(*api);
    add_once(*api, options, domain);
  });
}

}  // namespace trt_plugins::onnxruntime
