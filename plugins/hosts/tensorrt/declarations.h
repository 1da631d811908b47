// The part of TensorRT's binary interface that the adapter uses. It is the same from 10.0 to 11.
// Method order fixes the virtual slots, and the class names and bases must stay official for RTTI.
// ILogger and IPluginRegistry changed between the majors, so they must never be declared here.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;

namespace nvinfer1 {

enum class APILanguage : int32_t { kCPP };
enum class DataType : int32_t { kFLOAT, kHALF, kINT32 = 3, kBF16 = 7, kINT64 };
enum class DimensionOperation : int32_t { kSUM, kPROD, kMAX, kMIN, kSUB, kFLOOR_DIV = 7 };
enum class ErrorCode : int32_t { kINVALID_ARGUMENT = 3 };
enum class PluginCapabilityType : int32_t { kCORE, kBUILD, kRUNTIME };
enum class PluginFieldType : int32_t { kFLOAT32 = 1, kINT32 = 5, kCHAR, kINT64 = 10 };
enum class TensorFormat : int32_t { kLINEAR, kCHW2, kHWC8, kDHWC8 = 6, kHWC = 8, kDHWC = 12 };
enum class TensorRTPhase : int32_t { kBUILD, kRUNTIME };

class Dims64 {
 public:
  int32_t nbDims;
  int64_t d[8];
};
using Dims = Dims64;

struct PluginTensorDesc {
  Dims dims;
  DataType type;
  TensorFormat format;
  float scale;
};

struct DynamicPluginTensorDesc {
  PluginTensorDesc desc;
  Dims min, max, opt;
};

class PluginField {
 public:
  const char* name;
  const void* data;
  PluginFieldType type;
  int32_t length;
};

struct PluginFieldCollection {
  int32_t nbFields;
  const PluginField* fields;
};

class IDimensionExpr;

// The two expression classes hold a pointer to the object that has their methods.
namespace apiv {

class VRoot {
 public:
  virtual ~VRoot() noexcept = default;
};

class VDimensionExpr : public VRoot {
 public:
  virtual bool isConstant() const = 0;
  virtual int64_t getConstantValue() const = 0;
  virtual bool isSizeTensor() const = 0;
};

class VExprBuilder : public VRoot {
 public:
  virtual const IDimensionExpr* constant(int64_t) = 0;
  virtual const IDimensionExpr* operation(DimensionOperation, const IDimensionExpr&,
                                          const IDimensionExpr&) = 0;
  virtual const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&,
                                                  const IDimensionExpr&) = 0;
};

}  // namespace apiv

class INoCopy {
 protected:
  virtual ~INoCopy() = default;
};

class IDimensionExpr : public INoCopy {
 public:
  bool isConstant() const noexcept { return mImpl->isConstant(); }
  int64_t getConstantValue() const noexcept { return mImpl->getConstantValue(); }

 protected:
  apiv::VDimensionExpr* mImpl;
};

class IExprBuilder : public INoCopy {
 public:
  const IDimensionExpr* constant(int64_t value) noexcept { return mImpl->constant(value); }
  const IDimensionExpr* operation(DimensionOperation kind, const IDimensionExpr& left,
                                  const IDimensionExpr& right) noexcept {
    return mImpl->operation(kind, left, right);
  }

 protected:
  apiv::VExprBuilder* mImpl;
};

class DimsExprs {
 public:
  int32_t nbDims;
  const IDimensionExpr* d[8];
};

class InterfaceInfo {
 public:
  const char* kind;
  int32_t major, minor;
};

class IVersionedInterface {
 public:
  virtual APILanguage getAPILanguage() const noexcept { return APILanguage::kCPP; }
  virtual InterfaceInfo getInterfaceInfo() const noexcept = 0;
  virtual ~IVersionedInterface() noexcept = default;
};

namespace v_1_0 {

#define INTERFACE_KIND(kind) \
  InterfaceInfo getInterfaceInfo() const noexcept override { return {kind, 1, 0}; }

class IGpuAllocator;

class IErrorRecorder : public IVersionedInterface {
 public:
  INTERFACE_KIND("IErrorRecorder")
  static constexpr size_t kMAX_DESC_LENGTH = 127;
  virtual int32_t getNbErrors() const noexcept = 0;
  virtual ErrorCode getErrorCode(int32_t) const noexcept = 0;
  virtual const char* getErrorDesc(int32_t) const noexcept = 0;
  virtual bool hasOverflowed() const noexcept = 0;
  virtual void clear() noexcept = 0;
  virtual bool reportError(ErrorCode, const char*) noexcept = 0;
  virtual int32_t incRefCount() noexcept = 0;
  virtual int32_t decRefCount() noexcept = 0;
};

}  // namespace v_1_0

class IPluginResourceContext {
 public:
  virtual v_1_0::IGpuAllocator* getGpuAllocator() const noexcept = 0;
  virtual v_1_0::IErrorRecorder* getErrorRecorder() const noexcept = 0;
  virtual ~IPluginResourceContext() noexcept = default;
};

namespace v_1_0 {

class IPluginCapability : public IVersionedInterface {};

class IPluginV3 : public IVersionedInterface {
 public:
  INTERFACE_KIND("PLUGIN")
  virtual IPluginCapability* getCapabilityInterface(PluginCapabilityType) noexcept = 0;
  virtual IPluginV3* clone() noexcept = 0;
};

class IPluginV3OneCore : public IPluginCapability {
 public:
  INTERFACE_KIND("PLUGIN_V3ONE_CORE")
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

class IPluginV3OneBuild : public IPluginCapability {
  using Range = DynamicPluginTensorDesc;

 public:
  INTERFACE_KIND("PLUGIN_V3ONE_BUILD")
  virtual int32_t configurePlugin(const Range*, int32_t, const Range*, int32_t) noexcept = 0;
  virtual int32_t getOutputDataTypes(DataType*, int32_t, const DataType*,
                                     int32_t) const noexcept = 0;
  virtual int32_t getOutputShapes(const DimsExprs*, int32_t, const DimsExprs*, int32_t, DimsExprs*,
                                  int32_t, IExprBuilder&) noexcept = 0;
  virtual bool supportsFormatCombination(int32_t, const Range*, int32_t, int32_t) noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual size_t getWorkspaceSize(const Range*, int32_t, const Range*, int32_t) const noexcept = 0;
  virtual int32_t getValidTactics(int32_t*, int32_t) noexcept { return 0; }
  virtual int32_t getNbTactics() noexcept { return 0; }
  virtual const char* getTimingCacheID() noexcept = 0;
  virtual int32_t getFormatCombinationLimit() noexcept { return 100; }
  virtual const char* getMetadataString() noexcept = 0;
};

class IPluginV3OneRuntime : public IPluginCapability {
  using Desc = PluginTensorDesc;

 public:
  INTERFACE_KIND("PLUGIN_V3ONE_RUNTIME")
  virtual int32_t setTactic(int32_t) noexcept { return 0; }
  virtual int32_t onShapeChange(const Desc*, int32_t, const Desc*, int32_t) noexcept = 0;
  virtual int32_t enqueue(const Desc*, const Desc*, const void* const*, void* const*, void*,
                          CUstream_st*) noexcept = 0;
  virtual IPluginV3* attachToContext(IPluginResourceContext*) noexcept = 0;
  virtual const PluginFieldCollection* getFieldsToSerialize() noexcept = 0;
};

class IPluginCreatorInterface : public IVersionedInterface {};

class IPluginCreatorV3One : public IPluginCreatorInterface {
 public:
  INTERFACE_KIND("PLUGIN CREATOR_V3ONE")
  virtual IPluginV3* createPlugin(const char*, const PluginFieldCollection*,
                                  TensorRTPhase) noexcept = 0;
  virtual const PluginFieldCollection* getFieldNames() noexcept = 0;
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

#undef INTERFACE_KIND

}  // namespace v_1_0

using v_1_0::IErrorRecorder, v_1_0::IGpuAllocator, v_1_0::IPluginCapability,
    v_1_0::IPluginCreatorInterface, v_1_0::IPluginCreatorV3One, v_1_0::IPluginV3,
    v_1_0::IPluginV3OneBuild, v_1_0::IPluginV3OneCore, v_1_0::IPluginV3OneRuntime;

}  // namespace nvinfer1
