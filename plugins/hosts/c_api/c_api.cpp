#include "trt_plugins/c_api.h"

#include <atomic>
#include <thread>

#include "core/error.h"
#include "core/plan.h"

using namespace trt_plugins;

struct TrtPluginsNode : Node {
  using Node::Node;
};

struct TrtPluginsPlan : Plan {
  using Plan::Plan;
};

namespace {

static_assert(TRT_PLUGINS_MAX_RANK == kMaxRank);
static_assert(TRT_PLUGINS_MAX_OUTPUTS == kMaxOutputs);
static_assert(TRT_PLUGINS_CHANNELS_LAST == static_cast<int>(Layout::ChannelsLast));
static_assert(TRT_PLUGINS_MAX == static_cast<int>(Operation::Max));

thread_local std::string last_error;
thread_local const char* last_kernel = "";

template <class Body>
int guarded(Body body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    return 1;
  }
}

template <class T>
std::span<const T> checked_span(const T* first, int64_t count, const char* name) {
  require(count >= 0, name, " has the negative length ", count);
  require(first || count == 0, name, " is a null pointer");
  return {first, static_cast<size_t>(count)};
}

AttributeValue value_of(const TrtPluginsAttribute& attribute) {
  const auto entries = [&]<class T>(T, int64_t count) {
    return checked_span(static_cast<const T*>(attribute.data), count, attribute.name);
  };
  switch (attribute.kind) {
    case TRT_PLUGINS_INT: return entries(int64_t{}, 1)[0];
    case TRT_PLUGINS_FLOAT: return entries(float{}, 1)[0];
    case TRT_PLUGINS_INTS: {
      const auto list = entries(int64_t{}, attribute.length);
      return std::vector(list.begin(), list.end());
    }
    case TRT_PLUGINS_FLOATS: {
      const auto list = entries(float{}, attribute.length);
      return std::vector(list.begin(), list.end());
    }
    case TRT_PLUGINS_STRING: {
      const auto text = entries(char{}, attribute.length);
      return std::string(text.begin(), text.end());
    }
  }
  fail("attribute ", attribute.name, " has the unknown kind ", attribute.kind);
}

std::vector<Tensor> views_of(const TrtPluginsTensor* tensors, int64_t count,
                             const TrtPluginsLayout* layouts = nullptr) {
  std::vector<Tensor> views;
  for (const TrtPluginsTensor& tensor : checked_span(tensors, count, "the tensor list")) {
    Tensor& view = views.emplace_back(make_tensor(
        static_cast<Type>(tensor.type), checked_span(tensor.sizes, tensor.rank, "a shape")));
    if (!layouts) continue;
    view.layout = static_cast<Layout>(layouts->order);
    view.channel_multiple = layouts++->channel_multiple;
  }
  return views;
}

TrtPluginsPlan make_plan(const Node& node, const TrtPluginsTensor* tensors,
                         const TrtPluginsLayout* layouts, int input_count, int output_count,
                         int device, const char* kernel) {
  require(device == TRT_PLUGINS_DEVICE_CPU || device == TRT_PLUGINS_DEVICE_CUDA, "the device is ",
          device, ", expected 0 (CPU) or 1 (CUDA)");
  std::vector<Tensor> inputs = views_of(tensors, input_count, layouts);
  return {node, std::move(inputs),
          views_of(tensors + input_count, output_count, layouts ? layouts + input_count : nullptr),
          static_cast<Device>(device), kernel ? kernel : ""};
}

ParallelFor on_threads(int threads) {
  return [threads](int64_t count, const std::function<void(int64_t)>& task) {
    std::atomic<int64_t> next = 0;
    const auto work = [&] {
      for (int64_t index; (index = next++) < count;) task(index);
    };
    std::vector<std::jthread> helpers;
    while (std::ssize(helpers) + 1 < std::min<int64_t>(threads, count)) helpers.emplace_back(work);
    work();
  };
}

void run(const Plan& plan, void* const* buffers, const TrtPluginsLaunch& launch) {
  last_kernel =
      plan.run(buffers, buffers + plan.inputs().size(),
               {.stream = launch.stream,
                .workspace = launch.workspace,
                .workspace_bytes = launch.workspace_bytes,
                .parallel_for = launch.threads > 1 ? on_threads(launch.threads) : ParallelFor{}});
}

}  // namespace

const char* trt_plugins_last_error() { return last_error.c_str(); }
const char* trt_plugins_last_kernel() { return last_kernel; }

int trt_plugins_create(const char* op, const TrtPluginsAttribute* attributes,
                       int32_t attribute_count, TrtPluginsNode** node) {
  return guarded([&] {
    require(op && node, "trt_plugins_create got a null pointer");
    std::vector<NamedAttribute> given;
    for (const auto& attribute : checked_span(attributes, attribute_count, "the attribute list")) {
      require(attribute.name, "an attribute has no name");
      given.push_back({attribute.name, value_of(attribute)});
    }
    *node = new TrtPluginsNode(find_op(op), std::move(given));
  });
}

void trt_plugins_destroy(TrtPluginsNode* node) { delete node; }

int trt_plugins_lowest_version(const TrtPluginsNode* node, int32_t input_count, int32_t* version) {
  return guarded([&] {
    require(node && version, "trt_plugins_lowest_version got a null pointer");
    *version = node->lowest_version(std::max(input_count, 0));
  });
}

int trt_plugins_infer(const TrtPluginsNode* node, const TrtPluginsTensor* inputs,
                      int32_t input_count, TrtPluginsTensor* outputs, int32_t* output_count,
                      TrtPluginsFormula* formula) {
  return guarded([&] {
    require(node && outputs && output_count, "trt_plugins_infer got a null pointer");
    Formula recorded{formula ? std::max(formula->unknowns, 0) : 0, {}};
    std::vector<TensorType> types;
    for (const Tensor& input : views_of(inputs, input_count)) {
      Shape shape;
      for (int64_t size : std::span(input.sizes.data(), input.rank)) {
        const bool unknown = size < 0 && size >= -recorded.unknowns;
        shape.append(unknown ? Size::symbol(recorded, -1 - size) : Size(size));
      }
      types.push_back({input.type, shape});
    }
    types = node->infer(types);
    require(
        types.size() <= TRT_PLUGINS_MAX_OUTPUTS && recorded.steps.size() <= TRT_PLUGINS_MAX_STEPS,
        node->op().name, ": the result is too long for the C API");
    *output_count = types.size();
    for (const auto& [type, shape] : types) {
      *outputs = {static_cast<int32_t>(type), shape.rank, {}};
      for (int axis = 0; axis < shape.rank; ++axis) outputs->sizes[axis] = shape[axis].term();
      ++outputs;
    }
    if (!formula) return;
    formula->step_count = 0;
    for (const auto& [operation, left, right] : recorded.steps)
      formula->steps[formula->step_count++] = {static_cast<int64_t>(operation), left, right};
  });
}

int trt_plugins_workspace_size(const TrtPluginsNode* node, const TrtPluginsTensor* inputs,
                               int32_t input_count, size_t* bytes) {
  return guarded([&] {
    require(node && bytes, "trt_plugins_workspace_size got a null pointer");
    const std::vector<Tensor> views = views_of(inputs, input_count);
    *bytes = workspace_bound(*node, views, node->outputs_for(views));
  });
}

int trt_plugins_run(const TrtPluginsNode* node, const TrtPluginsTensor* tensors,
                    int32_t input_count, int32_t output_count, void* const* buffers,
                    const TrtPluginsLaunch* launch) {
  return guarded([&] {
    require(node && buffers && launch, "trt_plugins_run got a null pointer");
    run(make_plan(*node, tensors, nullptr, input_count, output_count, launch->device,
                  launch->kernel),
        buffers, *launch);
  });
}

int trt_plugins_create_plan(const TrtPluginsNode* node, const TrtPluginsTensor* tensors,
                            const TrtPluginsLayout* layouts, int32_t input_count,
                            int32_t output_count, int32_t device, const char* kernel,
                            TrtPluginsPlan** plan, size_t* workspace_bytes) {
  return guarded([&] {
    require(node && plan && workspace_bytes, "trt_plugins_create_plan got a null pointer");
    TrtPluginsPlan made =
        make_plan(*node, tensors, layouts, input_count, output_count, device, kernel);
    *workspace_bytes = made.workspace_bytes_if_unaligned();
    *plan = new TrtPluginsPlan(std::move(made));
  });
}

void trt_plugins_destroy_plan(TrtPluginsPlan* plan) { delete plan; }

const char* trt_plugins_plan_kernel(const TrtPluginsPlan* plan) {
  return plan ? plan->kernel_name() : "";
}

size_t trt_plugins_plan_aligned_workspace(const TrtPluginsPlan* plan) {
  return plan ? plan->workspace_bytes() : 0;
}

int trt_plugins_run_plan(const TrtPluginsPlan* plan, void* const* buffers,
                         const TrtPluginsLaunch* launch) {
  return guarded([&] {
    require(plan && buffers && launch, "trt_plugins_run_plan got a null pointer");
    run(*plan, buffers, *launch);
  });
}
