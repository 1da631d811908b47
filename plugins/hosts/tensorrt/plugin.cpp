// The one IPluginV3 class, which serves every op.
#include "hosts/tensorrt/plugin.h"

#include <algorithm>
#include <cstdio>

#include "core/error.h"
#include "core/plan.h"
#include "hosts/tensorrt/formats.h"

namespace trt_plugins::tensorrt {
namespace {

using namespace nvinfer1;

// In the order of Operation.
constexpr DimensionOperation kOperations[] = {
    DimensionOperation::kSUM,       DimensionOperation::kSUB, DimensionOperation::kPROD,
    DimensionOperation::kFLOOR_DIV, DimensionOperation::kMIN, DimensionOperation::kMAX};

std::vector<Tensor> tensors_of(const PluginTensorDesc* descs, int64_t count) {
  std::vector<Tensor> tensors;
  for (int at = 0; at < count; ++at) tensors.push_back(tensor_of(descs[at], descs[at].dims));
  return tensors;
}

// TensorRT's logger differs between its majors, so errors go to stderr, and to the context's
// recorder if it has one.
template <class Body>
int32_t status_of(IErrorRecorder* recorder, Body body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "[trt_plugins] %s\n", error.what());
    char shortened[IErrorRecorder::kMAX_DESC_LENGTH + 1];
    std::snprintf(shortened, sizeof shortened, "%s", error.what());
    if (recorder) recorder->reportError(ErrorCode::kINVALID_ARGUMENT, shortened);
    return -1;
  }
}

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  Plugin(State state, Device device, IPluginResourceContext* context)
      : state_(std::move(state)),
        device_(device),
        context_(context),
        summary_(summary(state_.node)),
        version_(std::to_string(state_.node.version())) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    switch (type) {
      case PluginCapabilityType::kCORE: return static_cast<IPluginV3OneCore*>(this);
      case PluginCapabilityType::kBUILD: return static_cast<IPluginV3OneBuild*>(this);
      case PluginCapabilityType::kRUNTIME: return static_cast<IPluginV3OneRuntime*>(this);
    }
    return nullptr;
  }

  // A copy may outlive this one's context, so it starts detached.
  IPluginV3* clone() noexcept override { return attachToContext(nullptr); }

  IPluginV3* attachToContext(IPluginResourceContext* context) noexcept override {
    IPluginV3* copy = nullptr;
    guarded([&] { copy = new Plugin(state_, device_, context); });
    return copy;
  }

  const char* getPluginName() const noexcept override { return op().name; }
  const char* getPluginVersion() const noexcept override { return version_.c_str(); }
  const char* getPluginNamespace() const noexcept override { return kDomain; }
  const char* getTimingCacheID() noexcept override { return summary_.c_str(); }
  const char* getMetadataString() noexcept override { return summary_.c_str(); }
  int32_t getNbOutputs() const noexcept override { return state_.node.output_count(); }

  int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                             int32_t input_count) const noexcept override {
    return guarded([&] {
      std::vector<Type> types;
      for (int at = 0; at < input_count; ++at) types.push_back(our_type(inputs[at]));
      types = state_.node.output_types(types);
      check_output_count(output_count);
      std::ranges::transform(types, outputs, their_type);
    });
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t,
                          DimsExprs* outputs, int32_t output_count,
                          IExprBuilder& builder) noexcept override {
    return guarded([&] {
      check_output_count(output_count);
      Formula formula;
      std::vector<const IDimensionExpr*> symbols;
      std::vector<TensorType> types;
      for (int at = 0; at < input_count; ++at) {
        TensorType& input =
            types.emplace_back(TensorType{type_of(op().input(at).role, Type::Float32), {}});
        for (int axis = 0; axis < inputs[at].nbDims; ++axis) {
          const IDimensionExpr* size = inputs[at].d[axis];
          input.shape.append(size->isConstant() ? size->getConstantValue()
                                                : Size::symbol(formula, formula.unknowns++));
          if (!size->isConstant()) symbols.push_back(size);
        }
      }
      types = state_.node.infer(types);
      const auto expression = [&](int64_t term) {
        const IDimensionExpr* found = term < 0 ? symbols[-1 - term] : builder.constant(term);
        require(found, op().name, ": TensorRT could not build a size expression");
        return found;
      };
      for (const auto& [operation, left, right] : formula.steps)
        symbols.push_back(builder.operation(kOperations[static_cast<int>(operation)],
                                            *expression(left), *expression(right)));
      for (int at = 0; at < output_count; ++at) {
        outputs[at].nbDims = types[at].shape.rank;
        for (int axis = 0; axis < outputs[at].nbDims; ++axis)
          outputs[at].d[axis] = expression(types[at].shape[axis].term());
      }
    });
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors,
                                 int32_t input_count, int32_t) noexcept override {
    return supports(state_.node, tensors, position, input_count);
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t input_count,
                          const DynamicPluginTensorDesc*, int32_t) noexcept override {
    state_.input_count = input_count;
    state_.is_linear = std::all_of(inputs, inputs + input_count, [](const auto& input) {
      return input.desc.format == TensorFormat::kLINEAR;
    });
    return 0;
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t input_count,
                          const DynamicPluginTensorDesc* outputs,
                          int32_t output_count) const noexcept override {
    const auto largest = [](const DynamicPluginTensorDesc* ranges, int count) {
      std::vector<Tensor> tensors;
      for (int at = 0; at < count; ++at)
        tensors.push_back(tensor_of(ranges[at].desc, ranges[at].max));
      return tensors;
    };
    // This call has no way to fail. No GPU has so much, so the build fails instead of a later run.
    size_t bytes = size_t{1} << 60;
    guarded([&] {
      bytes = workspace_bound(state_.node, largest(inputs, input_count),
                              largest(outputs, output_count));
    });
    return bytes;
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t input_count,
                        const PluginTensorDesc* outputs, int32_t) noexcept override {
    state_.input_count = input_count;
    return guarded([&] { plan_for(inputs, outputs); });
  }

  int32_t enqueue(const PluginTensorDesc* input_descs, const PluginTensorDesc* output_descs,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  CUstream_st* stream) noexcept override {
    return guarded([&] {
      // TensorRT does not repeat the size that it reserved for the largest shape.
      plan_for(input_descs, output_descs)
          .run(inputs, outputs,
               {.stream = stream, .workspace = workspace, .workspace_bytes = SIZE_MAX});
    });
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override {
    serialized_.reset();
    guarded([&] { serialized_.emplace(state_); });
    return serialized_ ? serialized_->fields() : nullptr;
  }

 private:
  const Op& op() const { return state_.node.op(); }

  // Each execution context has a plugin of its own, so one plan is enough.
  const Plan& plan_for(const PluginTensorDesc* input_descs, const PluginTensorDesc* output_descs) {
    std::vector<Tensor> inputs = tensors_of(input_descs, state_.input_count);
    std::vector<Tensor> outputs = tensors_of(output_descs, getNbOutputs());
    if (!plan_ || plan_->inputs() != inputs || plan_->outputs() != outputs)
      plan_.emplace(state_.node, std::move(inputs), std::move(outputs), device_);
    return *plan_;
  }

  void check_output_count(int count) const {
    require(count == getNbOutputs(), op().name, ": got ", count, " outputs, expected ",
            getNbOutputs());
  }

  template <class Body>
  int32_t guarded(Body body) const noexcept {
    return status_of(context_ ? context_->getErrorRecorder() : nullptr, body);
  }

  State state_;
  Device device_;
  IPluginResourceContext* context_;
  std::string summary_, version_;
  std::optional<SerializedState> serialized_;
  std::optional<Plan> plan_;
};

}  // namespace

IPluginV3* create_plugin(const Op& op, int version, const PluginFieldCollection* fields,
                         TensorRTPhase phase, Device device) noexcept {
  IPluginV3* plugin = nullptr;
  status_of(nullptr, [&] {
    plugin = new Plugin(read_state(op, version, fields, phase == TensorRTPhase::kRUNTIME), device,
                        nullptr);
  });
  return plugin;
}

}  // namespace trt_plugins::tensorrt
