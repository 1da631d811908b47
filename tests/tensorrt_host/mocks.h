// Stand-ins for the objects that TensorRT hands to a plugin.
#pragma once

#include <deque>
#include <functional>
#include <stdexcept>
#include <string>

#include "hosts/tensorrt/api.h"

namespace test_host {

using namespace nvinfer1;

// A size, as a function of the inputs' sizes.
class Expression final : public IDimensionExpr, apiv::VDimensionExpr {
 public:
  using Evaluate = std::function<int64_t(const PluginTensorDesc*)>;
  Expression(bool is_fixed, Evaluate function) : fixed(is_fixed), evaluate(std::move(function)) {
    mImpl = this;
  }

  const bool fixed;
  const Evaluate evaluate;

 private:
  bool isConstant() const override { return fixed; }
  int64_t getConstantValue() const override { return fixed ? evaluate(nullptr) : INT64_MIN; }
  bool isSizeTensor() const override { return false; }
};

class ExpressionBuilder final : public IExprBuilder, apiv::VExprBuilder {
 public:
  ExpressionBuilder() { mImpl = this; }

  const IDimensionExpr* input_size(int input, int axis) {
    return &made_.emplace_back(
        false, [=](const PluginTensorDesc* inputs) { return inputs[input].dims.d[axis]; });
  }
  const IDimensionExpr* constant(int64_t value) override {
    return &made_.emplace_back(true, [=](const PluginTensorDesc*) { return value; });
  }

 private:
  const IDimensionExpr* operation(DimensionOperation kind, const IDimensionExpr& left,
                                  const IDimensionExpr& right) override {
    const auto *a = static_cast<const Expression*>(&left),
               *b = static_cast<const Expression*>(&right);
    return &made_.emplace_back(a->fixed && b->fixed, [=](const PluginTensorDesc* inputs) {
      const int64_t x = a->evaluate(inputs), y = b->evaluate(inputs);
      switch (kind) {
        case DimensionOperation::kSUM: return x + y;
        case DimensionOperation::kSUB: return x - y;
        case DimensionOperation::kPROD: return x * y;
        case DimensionOperation::kMAX: return std::max(x, y);
        case DimensionOperation::kMIN: return std::min(x, y);
        case DimensionOperation::kFLOOR_DIV: return x / y - (x % y < 0);
        default: throw std::runtime_error("unexpected size operation");
      }
    });
  }
  const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&,
                                          const IDimensionExpr&) override {
    return nullptr;
  }

  std::deque<Expression> made_;
};

class Recorder final : public IErrorRecorder {
 public:
  int32_t getNbErrors() const noexcept override { return !message_.empty(); }
  ErrorCode getErrorCode(int32_t) const noexcept override { return ErrorCode::kINVALID_ARGUMENT; }
  const char* getErrorDesc(int32_t) const noexcept override { return message_.c_str(); }
  bool hasOverflowed() const noexcept override { return false; }
  void clear() noexcept override { message_.clear(); }
  bool reportError(ErrorCode, const char* message) noexcept override {
    message_ = message;
    return false;
  }
  int32_t incRefCount() noexcept override { return 1; }
  int32_t decRefCount() noexcept override { return 1; }

 private:
  std::string message_;
};

class Resources final : public IPluginResourceContext {
 public:
  IGpuAllocator* getGpuAllocator() const noexcept override { return nullptr; }
  IErrorRecorder* getErrorRecorder() const noexcept override { return &recorder_; }

 private:
  mutable Recorder recorder_;
};

}  // namespace test_host
