#include "ops/common/cpu.h"
#include "ops/common/transposed.h"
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
  const Map<const T> x(call.inputs[0]);
  const Map<const int64_t> indices(call.inputs[1]);
  const Map<T> y(call.outputs[0]);
  parallel_ranges(
      call, shape.regions, shape.sources + shape.targets, [&](int64_t begin, int64_t end) {
        for (int64_t region = begin; region < end; ++region) {
          const int64_t first_source = region * shape.sources,
                        first_target = region * shape.targets;
          for (int64_t at = 0; at < shape.targets; ++at) y.row_major(first_target + at) = T{};
          for (int64_t at = first_source; at < first_source + shape.sources; ++at)
            if (const int64_t target = indices.row_major(at); within(target, shape.targets))
              y.row_major(first_target + target) = x.row_major(at);
        }
      });
  clear_padding_on_cpu(call);
}

constexpr Kernel kCpuPlain{"plain", [](const Call& call) {
                             call.type() == Type::Float64 ? scatter<double>(call)
                                                          : scatter<float>(call);
                           }};

}  // namespace

std::vector<Op> describe() {
  return {
      {.name = "UnpoolND",
       .attributes = {list_attribute("kernel_shape", kRequired, 1, kMaxExtent),
                      list_attribute("strides", 1, 1, kMaxExtent),
                      list_attribute("pads", 0, -kMaxPad, kMaxPad), index_scope_attribute()},
       .inputs =
           {{"x", 3, kMaxRank},
            {"indices", 3, kMaxRank, Role::Indices},
            {.name = "like", .least_rank = 3, .presence = Presence::Optional, .is_read = false}},
       .outputs = {{"y"}},
       .shape_rule = shape_rule,
       .cpu = {&kCpuTransposed, &kCpuPlain},
       .cuda = CUDA_KERNELS(&kCudaDoubling, &kCudaTiles, &kCudaChannels, &kCudaScatter,
                            &kCudaTransposed, &kCudaPlain)}};
}

}  // namespace trt_plugins::unpool
