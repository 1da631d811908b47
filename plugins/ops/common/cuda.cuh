// Launching CUDA kernels, and what the current device allows.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <tuple>

#include "ops/common/map.h"

namespace trt_plugins {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

#if __CUDA_ARCH__ >= 800
constexpr bool kHasAmpere = true;
#else
constexpr bool kHasAmpere = false;
#endif

struct DeviceLimits {
  int multiprocessors;
  // The most that one block may have. TRT_PLUGINS_MAX_SHARED_BYTES lowers it, to mimic other cards.
  size_t shared_bytes;
  // What the running code was compiled for, as in 80: lower than the card's if it came from PTX.
  int architecture;
};

const DeviceLimits& device_limits();

struct Grid {
  int64_t blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  // On Hopper, such a kernel may start once the one before it, which must be of the same call, has
  // called let_next_kernel_start(). Each block must await_previous_kernel() before it needs its
  // results.
  bool starts_early = false;
  // Whether a block needs a multiprocessor to itself, so that early ones cannot crowd together.
  bool fills_multiprocessors = false;
};

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The one place where a launch happens and is checked. Grids are one-dimensional, since only the
// first axis may exceed 65,535.
void launch_checked(const void* kernel, const Call& call, const Grid& grid, void** arguments);
void clear(const Call& call, void* memory, size_t bytes);
// Zeroes the first output's channels from `first` on, padding included. It launches only if there
// are any.
void clear_channels(const Call& call, int64_t first);

// A channels-last kernel that writes only real channels ends with this.
inline void clear_padding(const Call& call) {
  if (call.outputs[0].channel_multiple > 1) clear_channels(call, call.outputs[0][1]);
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Call& call, const Grid& grid,
            std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  launch_checked(reinterpret_cast<const void*>(kernel), call, grid, pointers);
}

// Calls body(T{}) with the call's feature type.
template <class Body>
void with_feature_type(const Call& call, Body body) {
  if (call.type() == Type::Float16) return body(__half{});
  if (call.type() == Type::BFloat16) return body(__nv_bfloat16{});
  body(float{});
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls body(Constant<value>{}) if the value is one of kChoices.
template <int... kChoices, class Body>
void with_constant(int value, Body body) {
  ((value == kChoices ? body(Constant<kChoices>{}) : void()), ...);
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <class T>
__device__ T* dynamic_shared() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

// first + count * step in global memory. Written plainly, it makes the compiler keep a 64-bit
// offset in registers for every count.
template <class T>
__device__ __forceinline__ T* advanced(T* first, int count, int step) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(first) : "r"(step), "r"(int(count * sizeof(T))));
  __builtin_assume(__isGlobal(first));
  return first;
}

constexpr int kElementThreads = 256;

template <class Element>
__global__ void __launch_bounds__(kElementThreads) each_element(const Element element) {
  if (const int64_t index = thread_index(); index < element.count) element(index);
}

template <class Element>
void launch_elements(const Call& call, const Element& element) {
  launch(each_element<Element>, call, {ceil_div(element.count, kElementThreads), kElementThreads},
         element);
}

template <template <class> class Element>
void run_elements_on_cuda(const Call& call) {
  with_feature_type(call, [&]<class T>(T) { launch_elements(call, Element<T>(call)); });
  clear_padding(call);
}

template <template <class> class Element>
constexpr Kernel kPlainCuda{"plain", run_elements_on_cuda<Element>};

template <template <class> class Element>
constexpr Kernel kScatterCuda{"plain", [](const Call& call) {
                                clear(call, call.outputs[0].data, call.outputs[0].bytes());
                                run_elements_on_cuda<Element>(call);
                              }};

// How many of `items` each block should take, when `tiles` blocks would each take them all.
// More blocks fill the last wave better, but each pays a fixed cost, counted in items.
inline int items_per_block(int items, int multiple, int64_t tiles, int blocks_per_multiprocessor,
                           int fixed_cost) {
  constexpr int kMostSplits = 32;
  const int64_t resident = device_limits().multiprocessors * blocks_per_multiprocessor;
  int best = 0;
  int64_t least = INT64_MAX;
  for (int splits = 1; splits <= kMostSplits; ++splits) {
    const int share = round_up(ceil_div(items, splits), multiple);
    const int64_t cost = ceil_div(tiles * ceil_div(items, share), resident) * (share + fixed_cost);
    if (cost < least) std::tie(least, best) = std::pair(cost, share);
  }
  return best;
}

// Division of a non-negative int by a multiplication and a shift.
struct Divisor {
  int value, shift;
  unsigned magic;

  Divisor(int divisor)
      : value(divisor),
        shift(std::bit_width(divisor - 1u)),
        magic((uint64_t{1} << (32 + shift)) / divisor + 1) {}
};

// As take() of element.h, without a division.
__device__ inline int take(int& index, const Divisor& size) {
  const int rest = (__umulhi(index, size.magic) + index) >> size.shift;
  const int position = index - rest * size.value;
  index = rest;
  return position;
}

}  // namespace trt_plugins
