// What an op is. Every host reads this description, and none of them names an op.
#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "core/attributes.h"
#include "core/tensor.h"

namespace trt_plugins {

// The ONNX domain, which is also the TensorRT namespace, and the version of every node in it.
constexpr const char* kDomain = "trt_plugins";
constexpr const char* kPluginVersion = "1";

enum class Device : int32_t { Cpu, Cuda };

// What decides a tensor's type. All Features of a node share the type of its first input.
// Sums are gradients that are added up in place, so they are never in half precision.
enum class Role { Features, Coordinates, Indices, Sums };

constexpr Type type_of(Role role, Type features) {
  if (role == Role::Features) return features;
  if (role == Role::Sums) return is_half(features) ? Type::Float32 : features;
  return role == Role::Coordinates ? Type::Float32 : Type::Int64;
}

// Only the last input or output may be Optional, and only the last input Variadic (one or more).
enum class Presence { Required, Optional, Variadic };
constexpr int kMaxInputs = 16;

struct Port {
  const char* name;
  // Of an input. An output's rank comes from the shape rule.
  int least_rank = 0, most_rank = kMaxRank;
  Role role = Role::Features;
  Presence presence = Presence::Required;
  // For an optional output: the flag attribute that asks for it.
  const char* enabled_by = nullptr;
};

// Runs task(0) to task(count - 1), in any order and on any threads, and waits for them all.
// The tasks that it is given do not throw.
using ParallelFor = std::function<void(int64_t count, const std::function<void(int64_t)>& task)>;

// Where a call runs.
struct Launch {
  Device device = Device::Cpu;
  void* stream = nullptr;
  // Device memory, 16-byte aligned. CPU kernels keep their scratch on the heap.
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  // Empty to run on the calling thread.
  ParallelFor parallel_for = {};
  // Empty for the first kernel that applies.
  std::string_view kernel = {};
};

struct Call {
  const Attributes& attributes;
  std::span<const Tensor> inputs, outputs;
  const Launch& launch;

  Type type() const { return inputs[0].type; }
  // No kernel may ask for more bytes than this: 1.5 times the inputs and outputs.
  double workspace_limit() const;
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const;
};

struct Kernel {
  const char* name;
  void (*run)(const Call&);
  // Null for the plain kernel, which takes every legal call. A tuned kernel is not asked about
  // empty inputs or float64.
  bool (*applies)(const Call&) = nullptr;
  // Reads no pointer, and never shrinks as a size grows: TensorRT asks once, at the largest shape.
  size_t (*workspace)(const Call&) = nullptr;
};

struct Op {
  const char* name;
  std::vector<AttributeSpec> attributes;
  std::vector<Port> inputs, outputs;
  // Checks the inputs, whose count, types and ranks are already known to be right, and gives the
  // shape of every output, optional ones too.
  std::vector<Shape> (*shape_rule)(const Attributes&, std::span<const Shape> inputs);
  // In order of preference, the plain kernel last. CPU kernels never see half precision.
  std::vector<const Kernel*> cpu, cuda;
  std::vector<Layout> layouts = {Layout::RowMajor};
  // False for gradients, which only the C API offers.
  bool deployed = true;

  const Port& input(size_t position) const { return inputs[std::min(position, inputs.size() - 1)]; }
};

std::span<const Op> op_table();
const Op& find_op(std::string_view name);

}  // namespace trt_plugins

#if TRT_PLUGINS_CUDA
#define CUDA_KERNELS(...) {__VA_ARGS__}
#else
#define CUDA_KERNELS(...) \
  {                       \
  }
#endif
