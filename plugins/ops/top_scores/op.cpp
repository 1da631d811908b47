#include <algorithm>

#include "ops/top_scores/top_scores.h"

namespace trt_plugins::top_scores {
namespace {

std::vector<Shape> shape_rule(const Attributes& attributes, std::span<const Shape> inputs) {
  const int64_t count = attributes.integer("count");
  require_at_least(inputs[0][1], count, "the number of scores in a row");
  const Shape top{inputs[0][0], count};
  return {top, top};
}

void run_on_cpu(const Call& call) {
  const Problem problem(call);
  call.parallel_for(problem.rows, [&](int64_t row) {
    std::vector<Key> keys(problem.length);
    for (int64_t at = 0; at < problem.length; ++at) keys[at] = problem.key(row, at);
    std::partial_sort(keys.begin(), keys.begin() + problem.count, keys.end(), std::greater{});
    for (int64_t place = 0; place < problem.count; ++place) problem.write(row, place, keys[place]);
  });
}

}  // namespace

const Kernel kCpuPlain{"plain", run_on_cpu};

std::vector<Op> describe() {
  return {{.name = "TopScores",
           .attributes = {int_attribute("count", kRequired, 1, 1 << 24)},
           .inputs = {always_row_major({"scores", 2, 2, Role::Coordinates})},
           .outputs = {always_row_major({.name = "top_scores", .role = Role::Coordinates}),
                       always_row_major({.name = "indices", .role = Role::Indices})},
           .shape_rule = shape_rule,
           .cpu = {&kCpuPlain},
           .cuda = CUDA_KERNELS(&kCudaShortlists, &kCudaPlain)}};
}

}  // namespace trt_plugins::top_scores
