#include "core/op.h"

// One row per folder, each of which describes its op, and any gradient ops, in a namespace of its
// name.
#define OPS(ROW)     \
  ROW(carafe)        \
  ROW(correlation)   \
  ROW(corr_lookup)   \
  ROW(volume_lookup) \
  ROW(deconv)        \
  ROW(conv)          \
  ROW(roi_max_pool)  \
  ROW(roi_pyramid)   \
  ROW(nms)           \
  ROW(top_scores)    \
  ROW(corner_pool)   \
  ROW(pool)          \
  ROW(unpool)

#define DECLARE(folder)       \
  namespace folder {          \
  std::vector<Op> describe(); \
  }
#define DESCRIBE(folder) folder::describe(),

namespace trt_plugins {

OPS(DECLARE)

std::span<const Op> op_table() {
  // Never destroyed: a host may release its nodes while the process exits.
  static const auto* table = [] {
    auto* ops = new std::vector<Op>;
    for (const auto& folder : {OPS(DESCRIBE)})
      ops->insert(ops->end(), folder.begin(), folder.end());
    for (Op& op : *ops)
      if (op.deployed && op.leading_input() >= 0)
        op.attributes.push_back(since_version(2, flag_attribute(kChannelsLast)));
    return ops;
  }();
  return *table;
}

}  // namespace trt_plugins
