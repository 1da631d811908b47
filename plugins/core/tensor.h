#pragma once

#include <array>
#include <cstdint>

#include "core/size.h"

namespace trt_plugins {

// Numbered as in ONNX.
enum class Type : int32_t {
  Float32 = 1,
  Int32 = 6,
  Int64 = 7,
  Float16 = 10,
  Float64 = 11,
  BFloat16 = 16
};

// The feature types that every host accepts. The C API also takes float64 on the CPU.
inline constexpr Type kDeployedTypes[] = {Type::Float32, Type::Float16, Type::BFloat16};

constexpr bool is_half(Type type) { return type == Type::Float16 || type == Type::BFloat16; }
constexpr int size_of(Type type) {
  return is_half(type) ? 2 : type == Type::Float32 || type == Type::Int32 ? 4 : 8;
}

constexpr const char* name_of(Type type) {
  switch (type) {
    case Type::Float32: return "float32";
    case Type::Int32: return "int32";
    case Type::Int64: return "int64";
    case Type::Float16: return "float16";
    case Type::Float64: return "float64";
    case Type::BFloat16: return "bfloat16";
  }
  return "an unsupported type";
}

// The order in memory of a tensor whose sizes are [N, C, spatial...].
enum class Layout : int32_t { RowMajor, ChannelsLast };

constexpr int64_t kMaxSize = INT32_MAX;
constexpr int64_t kMaxElements = int64_t{1} << 44;

// What a shape rule sees of a tensor.
struct TensorType {
  Type type = Type::Float32;
  Shape shape;
};

// A view of memory that the host owns.
struct Tensor {
  Type type = Type::Float32;
  int rank = 0;
  std::array<int64_t, kMaxRank> sizes{};
  void* data = nullptr;
  Layout layout = Layout::RowMajor;
  // Channels-last pixels are padded to a multiple of this many channels. An input's padding may
  // hold anything. An output's must be set to zero.
  int channel_multiple = 1;

  bool operator==(const Tensor&) const = default;

  int64_t operator[](int axis) const { return sizes[axis]; }
  int64_t count(int first_axis = 0) const {
    int64_t product = 1;
    for (int axis = first_axis; axis < rank; ++axis) product *= sizes[axis];
    return product;
  }
  bool is_channels_last() const { return layout == Layout::ChannelsLast; }
  // The channels in memory, padding included.
  int64_t pitch() const {
    return (sizes[1] + channel_multiple - 1) / channel_multiple * channel_multiple;
  }
  int64_t stored_count() const {
    return is_channels_last() ? sizes[0] * pitch() * count(2) : count();
  }
  int64_t bytes() const { return stored_count() * size_of(type); }
  bool aligned(int bytes) const { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace trt_plugins
