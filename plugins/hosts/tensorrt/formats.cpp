#include "hosts/tensorrt/formats.h"

#include <algorithm>

#include "core/error.h"

namespace trt_plugins::tensorrt {
namespace {

using namespace nvinfer1;

constexpr std::pair<DataType, Type> kTypes[] = {{DataType::kFLOAT, Type::Float32},
                                                {DataType::kHALF, Type::Float16},
                                                {DataType::kBF16, Type::BFloat16},
                                                {DataType::kINT32, Type::Int32},
                                                {DataType::kINT64, Type::Int64}};

// The half-precision formats pad each pixel to this many channels.
constexpr int kHalfChannelMultiple = 8;

// kLINEAR where there is none.
TensorFormat channels_last_format(Type type, int rank) {
  if (rank == 4) return is_half(type) ? TensorFormat::kHWC8 : TensorFormat::kHWC;
  if (rank == 5) return is_half(type) ? TensorFormat::kDHWC8 : TensorFormat::kDHWC;
  return TensorFormat::kLINEAR;
}

}  // namespace

Type our_type(DataType type) {
  for (const auto& [theirs, ours] : kTypes)
    if (theirs == type) return ours;
  return Type{};
}

DataType their_type(Type type) {
  for (const auto& [theirs, ours] : kTypes)
    if (ours == type) return theirs;
  fail("TensorRT has no ", name_of(type));
}

Tensor tensor_of(const PluginTensorDesc& desc, const Dims& dims) {
  Tensor tensor =
      make_tensor(our_type(desc.type), {dims.d, static_cast<size_t>(std::max(dims.nbDims, 0))});
  if (desc.format == TensorFormat::kLINEAR) return tensor;
  require(desc.format == channels_last_format(tensor.type, tensor.rank),
          "TensorRT passed the format ", static_cast<int>(desc.format), " for a ",
          name_of(tensor.type), " tensor of rank ", tensor.rank,
          ", which the plugin did not offer");
  tensor.layout = Layout::ChannelsLast;
  tensor.channel_multiple = is_half(tensor.type) ? kHalfChannelMultiple : 1;
  return tensor;
}

bool supports(const Node& node, const DynamicPluginTensorDesc* tensors, int position,
              int input_count) {
  const Op& op = node.op();
  const Port& port = op.port(position, input_count);
  const PluginTensorDesc& desc = tensors[position].desc;
  // A port before the leading input has a fixed type, and may not look ahead.
  const int leading = op.leading_input();
  const Type features =
      leading < 0 || position < leading ? Type::Float32 : our_type(tensors[leading].desc.type);
  if (!std::ranges::count(kDeployedTypes, features) ||
      our_type(desc.type) != type_of(port.role, features))
    return false;
  if (!port.is_feature_map() || node.has_channels_last_shapes())
    return desc.format == TensorFormat::kLINEAR;
  const int first_map = op.layout_position(input_count);
  if (position != first_map) return desc.format == tensors[first_map].desc.format;
  return desc.format == TensorFormat::kLINEAR ||
         desc.format == channels_last_format(features, desc.dims.nbDims);
}

}  // namespace trt_plugins::tensorrt
