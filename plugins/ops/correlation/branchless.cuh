// Keeps branches out of unrolled code. Written plainly, a row of loads or stores under conditions
// becomes a row of branches, or works out each address anew under its condition.
#pragma once

#include "ops/common/epilogue.h"
#include "ops/common/pipeline.cuh"

namespace trt_plugins::correlation {

// The bits of global[kOffset], an element or a word of up to 16 bytes, or zeros.
template <int kOffset = 0, class T>
__device__ __forceinline__ auto load_if(bool wanted, const T* global) {
  std::conditional_t<sizeof(T) <= 4, unsigned, T> bits{};
#define LOAD(text, ...)                         \
  asm("{.reg .pred p; setp.ne.u32 p, " text "}" \
      : __VA_ARGS__                             \
      : "r"(unsigned(wanted)), "l"(global), "n"(kOffset * int(sizeof(T))))
  if constexpr (sizeof(T) == 2)
    LOAD("%1, 0; @p ld.global.nc.u16 %0, [%2+%3];", "+r"(bits));
  else if constexpr (sizeof(T) == 4)
    LOAD("%1, 0; @p ld.global.nc.u32 %0, [%2+%3];", "+r"(bits));
  else if constexpr (sizeof(T) == 8)
    LOAD("%2, 0; @p ld.global.nc.v2.u32 {%0,%1}, [%3+%4];", "+r"(bits.x), "+r"(bits.y));
  else
    LOAD("%4, 0; @p ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%5+%6];", "+r"(bits.x), "+r"(bits.y),
         "+r"(bits.z), "+r"(bits.w));
#undef LOAD
  return bits;
}

// Starts to copy a vector into shared memory, or zeros if it is not `present`.
__device__ __forceinline__ void copy_or_clear(uint4* shared, const void* global, bool present) {
  if constexpr (kHasAmpere)
    copy_chunk_async(shared, global, !present);
  else
    *shared = present ? *static_cast<const uint4*>(global) : uint4{};
}

template <class T>
__device__ __forceinline__ void store_if(bool wanted, T* global, T value) {
#define STORE(type, constraint)                                          \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global." type \
               " [%0], %1;}" ::"l"(global),                              \
               constraint(bits_as<Word<sizeof(T)>>(value)), "r"(unsigned(wanted)))
  if constexpr (sizeof(T) == 2)
    STORE("b16", "h");
  else
    STORE("b32", "r");
#undef STORE
}

// Calls body(finish), where finish(sum) gives a result. Testing the slope once, here, keeps its
// cost from calls that have none.
template <class Body>
__device__ __forceinline__ void with_epilogue(const Epilogue& epilogue, Body body) {
  if (epilogue.slope == 1)
    body([&](float sum) { return sum * epilogue.scale; });
  else
    body([&](float sum) { return epilogue.leaky(sum * epilogue.scale); });
}

}  // namespace trt_plugins::correlation
