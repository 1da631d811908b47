// Running CPU kernels on the host's threads.
#pragma once

#include <algorithm>

#include "ops/common/map.h"

namespace trt_plugins {

constexpr int kTypicalCost = 64;

// Calls body(begin, end) on pieces of [0, count), given the rough number of operations per item.
template <class Body>
void parallel_ranges(const Call& call, int64_t count, int64_t item_cost, Body body) {
  constexpr int64_t kLeastTaskCost = 1 << 18, kMostTasks = 256;
  const int64_t grain =
      std::max({int64_t{1}, kLeastTaskCost / std::max<int64_t>(item_cost, 1), count / kMostTasks});
  call.parallel_for(ceil_div(count, grain),
                    [&](int64_t task) { body(task * grain, std::min(count, (task + 1) * grain)); });
}

template <class Element>
void run_elements(const Call& call, const Element& element) {
  parallel_ranges(call, element.count, kTypicalCost, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) element(index);
  });
}

// Zeroes the first output's channels from `first` on, padding included.
inline void clear_channels_on_cpu(const Call& call, int64_t first) {
  const Tensor& y = call.outputs[0];
  y.type == Type::Float64 ? run_elements(call, ClearChannels<double>(y, first))
                          : run_elements(call, ClearChannels<float>(y, first));
}

// A channels-last kernel that writes only real channels ends with this.
inline void clear_padding_on_cpu(const Call& call) {
  if (call.outputs[0].channel_multiple > 1) clear_channels_on_cpu(call, call.outputs[0][1]);
}

template <template <class> class Element>
void run_plain_on_cpu(const Call& call) {
  call.type() == Type::Float64 ? run_elements(call, Element<double>(call))
                               : run_elements(call, Element<float>(call));
  clear_padding_on_cpu(call);
}

template <template <class> class Element>
constexpr Kernel kPlainCpu{"plain", run_plain_on_cpu<Element>};

// For elements that accumulate() into a cleared output. Items add to the same sums only within a
// run of `items_per_run`, which one thread takes in order, so the result is repeatable.
template <template <class> class Element>
void run_scatter_on_cpu(const Call& call) {
  const auto run = [&](const auto& element) {
    if (element.count == 0) return;
    const int64_t items = element.items_per_run;
    parallel_ranges(call, element.count / items, items * kTypicalCost,
                    [&](int64_t begin, int64_t end) {
                      for (int64_t index = begin * items; index < end * items; ++index)
                        element(index);
                    });
  };
  std::fill_n(call.outputs[0].as<char>(), call.outputs[0].bytes(), 0);
  call.type() == Type::Float64 ? run(Element<double>(call)) : run(Element<float>(call));
}

template <template <class> class Element>
constexpr Kernel kScatterCpu{"plain", run_scatter_on_cpu<Element>};

}  // namespace trt_plugins
