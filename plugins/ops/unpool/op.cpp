#include "ops/common/cpu.h"
#include "ops/unpool/unpool.h"

namespace trt_plugins::unpool {
namespace {

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const Shape& x = inputs[0];
  const int rank = x.rank - 2;
  const IntList kernel = attributes.list("kernel_shape", rank);
  const IntList strides = attributes.list("strides", rank),
                pads = attributes.list("pads", 2 * rank);
  const bool follows = inputs.size() > 2;
  require_same_shape(inputs[1], x, "indices");
  if (follows) require_equal(inputs[2].rank, x.rank, "the rank of like");
  Shape y{x[0], x[1]};
  for (int at = 0; at < rank; ++at) {
    const int64_t margin = kernel[at] - pads[at] - pads[rank + at];
    y.append(follows ? inputs[2][2 + at] : (x[2 + at] - 1) * strides[at] + margin);
    require_at_least(y[2 + at], 1, "a spatial size of the output");
  }
  return {y};
}

template <class T>
void scatter(const Call& call) {
  const Geometry shape(call);
  parallel_ranges(
      call, shape.regions, shape.sources + shape.targets, [&](int64_t begin, int64_t end) {
        for (int64_t region = begin; region < end; ++region) {
          const T* x = call.inputs[0].as<T>() + region * shape.sources;
          const int64_t* indices = call.inputs[1].as<int64_t>() + region * shape.sources;
          T* y = call.outputs[0].as<T>() + region * shape.targets;
          std::fill_n(y, shape.targets, T{});
          for (int64_t at = 0; at < shape.sources; ++at)
            if (within(indices[at], shape.targets)) y[indices[at]] = x[at];
        }
      });
}

constexpr Kernel kCpuPlain{"plain", [](const Call& call) {
                             call.type() == Type::Float64 ? scatter<double>(call)
                                                          : scatter<float>(call);
                           }};

}  // namespace

std::vector<Op> describe() {
  return {{.name = "UnpoolND",
           .attributes = {list_attribute("kernel_shape", kRequired, 1, kMaxExtent),
                          list_attribute("strides", 1, 1, kMaxExtent),
                          list_attribute("pads", 0, -kMaxPad, kMaxPad), index_scope_attribute()},
           .inputs = {{"x", 3, kMaxRank},
                      {"indices", 3, kMaxRank, Role::Indices},
                      {"like", 3, kMaxRank, Role::Features, Presence::Optional}},
           .outputs = {{"y"}},
           .shape_rule = shape_rule,
           .cpu = {&kCpuPlain},
           .cuda = CUDA_KERNELS(&kCudaDoubling, &kCudaPlain)}};
}

}  // namespace trt_plugins::unpool
