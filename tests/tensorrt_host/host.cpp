// Drives one plugin through the life cycle that TensorRT documents, for tests in Python. It builds
// no engine: it makes the calls, in the documented order, and checks the answers against the rules.
#include <memory>
#include <vector>

#include "core/error.h"
#include "hosts/tensorrt/plugin.h"
#include "mocks.h"
#include "probe_op.h"

namespace test_host {
namespace {

using trt_plugins::require;
using Owned = std::unique_ptr<IPluginV3>;

thread_local std::string failure;

template <class Body>
const char* failure_of(Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (failure = error.what()).c_str();
  }
}

template <class Interface>
Interface& capability(IPluginV3& plugin, PluginCapabilityType type) {
  auto* found = dynamic_cast<Interface*>(plugin.getCapabilityInterface(type));
  require(found, "getCapabilityInterface failed");
  return *found;
}
IPluginV3OneBuild& build_of(IPluginV3& plugin) {
  return capability<IPluginV3OneBuild>(plugin, PluginCapabilityType::kBUILD);
}
IPluginV3OneRuntime& runtime_of(IPluginV3& plugin) {
  return capability<IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME);
}

Owned own(IPluginV3* plugin, const char* step) {
  require(plugin, step, " failed");
  return Owned(plugin);
}

// Every format that TensorRT has.
constexpr int kFormats = 13;

// Counts the combinations that the plugin accepts from `position` on, as the builder searches them.
// Entries past the one asked about hold nonsense, since a plugin may not read them.
int count_combinations(IPluginV3OneBuild& build, std::vector<DynamicPluginTensorDesc> tensors,
                       int inputs, int position) {
  const int count = tensors.size();
  if (position == count) return 1;
  int accepted = 0;
  for (int later = position + 1; later < count; ++later) {
    tensors[later].desc.type = DataType(-1);
    tensors[later].desc.format = TensorFormat(-1);
  }
  for (DataType type :
       {DataType::kFLOAT, DataType::kHALF, DataType::kBF16, DataType::kINT32, DataType::kINT64})
    for (int format = 0; format < kFormats; ++format) {
      tensors[position].desc.type = type;
      tensors[position].desc.format = TensorFormat(format);
      if (build.supportsFormatCombination(position, tensors.data(), inputs, count - inputs))
        accepted += count_combinations(build, tensors, inputs, position + 1);
    }
  return accepted;
}

// The first that the plugin accepts for an output, counting from `preferred`.
TensorFormat find_format(IPluginV3OneBuild& build, std::vector<DynamicPluginTensorDesc> tensors,
                         int inputs, int position, TensorFormat preferred) {
  for (int tried = 0; tried < kFormats; ++tried) {
    const int format = (int(preferred) + tried) % kFormats;
    tensors[position].desc.format = TensorFormat(format);
    if (build.supportsFormatCombination(position, tensors.data(), inputs, tensors.size() - inputs))
      return TensorFormat(format);
  }
  trt_plugins::fail("supportsFormatCombination refused tensor ", position);
}

}  // namespace

// What is left when the build phase is over.
struct Layer {
  ExpressionBuilder builder;
  std::vector<DimsExprs> shapes;
  std::vector<DataType> types;

  void describe_outputs(const PluginTensorDesc* inputs, PluginTensorDesc* outputs) const {
    for (size_t at = 0; at < shapes.size(); ++at) {
      outputs[at] = {{}, types[at], TensorFormat::kLINEAR, 1};
      outputs[at].dims.nbDims = shapes[at].nbDims;
      for (int axis = 0; axis < shapes[at].nbDims; ++axis)
        outputs[at].dims.d[axis] =
            static_cast<const Expression*>(shapes[at].d[axis])->evaluate(inputs);
    }
  }

  // The inputs' ranges, then the outputs', with -1 for a size that varies.
  std::vector<DynamicPluginTensorDesc> ranges(const PluginTensorDesc* least,
                                              const PluginTensorDesc* most, int inputs) const {
    std::vector<PluginTensorDesc> low(least, least + inputs), high(most, most + inputs);
    for (auto* bound : {&low, &high}) {
      bound->resize(inputs + shapes.size());
      describe_outputs(bound->data(), bound->data() + inputs);
    }
    std::vector<DynamicPluginTensorDesc> result;
    for (size_t at = 0; at < low.size(); ++at) {
      auto& range = result.emplace_back(
          DynamicPluginTensorDesc{low[at], low[at].dims, high[at].dims, high[at].dims});
      for (int axis = 0; axis < range.min.nbDims; ++axis)
        if (range.min.d[axis] != range.max.d[axis]) range.desc.dims.d[axis] = -1;
    }
    return result;
  }
};

struct Report {
  Layer* layer;
  size_t workspace;
  int32_t outputs, combinations, tactics, first_tactic, combination_limit;
  // On entry, those that the caller prefers.
  TensorFormat output_formats[trt_plugins::kMaxOutputs];
  char identity[256], cache_id[1024], metadata[1024];
};

struct Context {
  Resources resources;
  Owned plugin;
};

#pragma GCC visibility push(default)
extern "C" {

IPluginCreatorInterface* const* host_cpu_creators(int32_t& count) {
  static const auto* creators = new std::vector(
      trt_plugins::tensorrt::make_creators(trt_plugins::op_table(), trt_plugins::Device::Cpu));
  count = creators->size();
  return creators->data();
}

IPluginCreatorInterface* const* host_probe_creators(int32_t& count) {
  static const auto* op = new trt_plugins::Op(probe_op());
  static const auto* creators =
      new std::vector(trt_plugins::tensorrt::make_creators({op, 1}, trt_plugins::Device::Cpu));
  count = creators->size();
  return creators->data();
}

const char* host_creator_name(IPluginCreatorV3One* creator) { return creator->getPluginName(); }
const char* host_creator_version(IPluginCreatorV3One* creator) {
  return creator->getPluginVersion();
}
const PluginFieldCollection* host_field_names(IPluginCreatorV3One* creator) {
  return creator->getFieldNames();
}

// The build phase. `store` gets the serialized fields, which are gone when this returns.
const char* host_build(IPluginCreatorV3One* creator, const PluginFieldCollection* fields,
                       const PluginTensorDesc* least, const PluginTensorDesc* most, int32_t inputs,
                       void (*store)(const PluginFieldCollection*), Report* report) {
  return failure_of([&] {
    Owned plugin =
        own(creator->createPlugin("layer", fields, TensorRTPhase::kBUILD), "createPlugin");
    plugin = own(plugin->clone(), "clone");
    auto& core = capability<IPluginV3OneCore>(*plugin, PluginCapabilityType::kCORE);
    std::snprintf(report->identity, sizeof report->identity, "%s %s %s, by %s %s %s",
                  core.getPluginNamespace(), core.getPluginName(), core.getPluginVersion(),
                  creator->getPluginNamespace(), creator->getPluginName(),
                  creator->getPluginVersion());
    IPluginV3OneBuild& build = build_of(*plugin);
    auto layer = std::make_unique<Layer>();
    const int outputs = report->outputs = build.getNbOutputs();

    std::vector<DataType> types;
    std::vector<DimsExprs> shapes(inputs);
    for (int at = 0; at < inputs; ++at) {
      types.push_back(least[at].type);
      shapes[at].nbDims = least[at].dims.nbDims;
      for (int axis = 0; axis < shapes[at].nbDims; ++axis) {
        const int64_t size = least[at].dims.d[axis];
        shapes[at].d[axis] = size == most[at].dims.d[axis] ? layer->builder.constant(size)
                                                           : layer->builder.input_size(at, axis);
      }
    }
    layer->types.resize(outputs);
    layer->shapes.resize(outputs);
    require(!build.getOutputDataTypes(layer->types.data(), outputs, types.data(), inputs),
            "getOutputDataTypes failed");
    require(!build.getOutputShapes(shapes.data(), inputs, nullptr, 0, layer->shapes.data(), outputs,
                                   layer->builder),
            "getOutputShapes failed");

    auto ranges = layer->ranges(least, most, inputs);
    for (int at = 0; at < inputs; ++at)
      require(build.supportsFormatCombination(at, ranges.data(), inputs, outputs),
              "supportsFormatCombination refused tensor ", at);
    for (int at = 0; at < outputs; ++at)
      report->output_formats[at] = ranges[inputs + at].desc.format =
          find_format(build, ranges, inputs, inputs + at, report->output_formats[at]);
    report->combinations = count_combinations(build, ranges, inputs, 0);
    report->combination_limit = build.getFormatCombinationLimit();
    require(!build.configurePlugin(ranges.data(), inputs, &ranges[inputs], outputs),
            "configurePlugin failed");
    std::vector<int32_t> tactics(report->tactics = build.getNbTactics());
    require(tactics.empty() || !build.getValidTactics(tactics.data(), tactics.size()),
            "getValidTactics failed");
    report->first_tactic = tactics.empty() ? 0 : tactics[0];
    report->workspace = build.getWorkspaceSize(ranges.data(), inputs, &ranges[inputs], outputs);
    std::snprintf(report->cache_id, sizeof report->cache_id, "%s", build.getTimingCacheID());
    std::snprintf(report->metadata, sizeof report->metadata, "%s", build.getMetadataString());

    // A clone's fields must not point into its parent.
    runtime_of(*plugin).getFieldsToSerialize();
    plugin = own(plugin->clone(), "clone");
    const PluginFieldCollection* serialized = runtime_of(*plugin).getFieldsToSerialize();
    require(serialized, "getFieldsToSerialize failed");
    store(serialized);
    report->layer = layer.release();
  });
}

const char* host_describe_outputs(const Layer* layer, const PluginTensorDesc* inputs,
                                  PluginTensorDesc* outputs) {
  return failure_of([&] { layer->describe_outputs(inputs, outputs); });
}

// The runtime phase starts from the serialized fields alone.
const char* host_attach(IPluginCreatorV3One* creator, const PluginFieldCollection* state,
                        int32_t tactic, Context** result) {
  return failure_of([&] {
    const Owned plugin =
        own(creator->createPlugin("layer", state, TensorRTPhase::kRUNTIME), "createPlugin");
    auto context = std::make_unique<Context>();
    context->plugin =
        own(runtime_of(*plugin).attachToContext(&context->resources), "attachToContext");
    require(!runtime_of(*context->plugin).setTactic(tactic), "setTactic failed");
    *result = context.release();
  });
}

const char* host_enqueue(Context* context, const PluginTensorDesc* descs, int32_t inputs,
                         int32_t outputs, void* const* buffers, void* workspace,
                         CUstream_st* stream, bool announce) {
  return failure_of([&] {
    IPluginV3OneRuntime& runtime = runtime_of(*context->plugin);
    IErrorRecorder& recorder = *context->resources.getErrorRecorder();
    recorder.clear();
    if (announce && runtime.onShapeChange(descs, inputs, descs + inputs, outputs))
      trt_plugins::fail("onShapeChange failed: ", recorder.getErrorDesc(0));
    if (runtime.enqueue(descs, descs + inputs, buffers, buffers + inputs, workspace, stream))
      trt_plugins::fail("enqueue failed: ", recorder.getErrorDesc(0));
  });
}

void host_destroy_layer(Layer* layer) { delete layer; }
void host_destroy_context(Context* context) { delete context; }
}
#pragma GCC visibility pop

}  // namespace test_host
