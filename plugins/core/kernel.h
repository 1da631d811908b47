// What a kernel is, what it is given, and how one is chosen.
#pragma once

#include <any>
#include <functional>
#include <span>
#include <string_view>

#include "core/attributes.h"
#include "core/tensor.h"

namespace trt_plugins {

struct Op;

enum class Device : int32_t { Cpu, Cuda };

// Runs task(0) to task(count - 1), in any order and on any threads, and waits for them all.
// The tasks that it is given do not throw.
using ParallelFor = std::function<void(int64_t count, const std::function<void(int64_t)>& task)>;

// What a host lends to one run.
struct Launch {
  void* stream = nullptr;
  // Device memory, 16-byte aligned. CPU kernels keep their scratch on the heap.
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  // Empty to run on the calling thread.
  ParallelFor parallel_for = {};
};

struct Call {
  const Op& op;
  const Attributes& attributes;
  std::span<const Tensor> inputs, outputs;
  const Launch& launch;
  const std::any& planned_geometry;
  // The most workspace allowed, as a multiple of the bytes of the inputs and outputs.
  double workspace_share = 1.5;

  // Of the feature maps.
  Type type() const;
  Layout layout() const;
  // What Op::geometry returned.
  template <class Geometry>
  const Geometry& geometry() const {
    return std::any_cast<const Geometry&>(planned_geometry);
  }
  double workspace_limit() const;
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const;
};

struct Kernel {
  const char* name;
  void (*run)(const Call&);
  // Null for the plain kernel, which takes every legal call in either layout. A tuned kernel is not
  // asked about empty inputs or float64. What it takes at some addresses, it takes at aligned ones.
  bool (*applies)(const Call&) = nullptr;
  // Reads no pointer, and never shrinks as a size grows: TensorRT asks once, at the largest shape.
  size_t (*workspace)(const Call&) = nullptr;
  // Of a tuned kernel's feature maps.
  Layout layout = Layout::RowMajor;

  bool is_plain() const { return !applies; }
  size_t workspace_bytes(const Call& call) const { return workspace ? workspace(call) : 0; }
};

using Kernels = std::span<const Kernel* const>;

// The first kernel that takes the call within `room` bytes of workspace, or null. A `name` that is
// not empty allows only that kernel.
const Kernel* choose_kernel(Kernels kernels, const Call& call, size_t room = SIZE_MAX,
                            std::string_view name = {});
// Enough for whichever of them is chosen, on any GPU, for this call and all smaller ones.
size_t workspace_bound(Kernels kernels, const Call& call);

}  // namespace trt_plugins
