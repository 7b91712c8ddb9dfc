// Global loads and stores under a lane's condition, for loops that have few issue slots to spare.
#pragma once

#include "element.h"

namespace dlops {

// `keep` hides where a value came from, so that the compiler does not compute it again at each use.
#if DLOPS_HOST_MODEL
DLOPS_DEVICE void keep(u32&) {}
DLOPS_DEVICE void keep(i64&) {}
#elif DLOPS_VENDOR_AMD
DLOPS_DEVICE void keep(u32& value) { asm volatile("" : "+v"(value)); }
DLOPS_DEVICE void keep(i64& value) { asm volatile("" : "+v"(value)); }
#else
DLOPS_DEVICE void keep(u32& value) { asm volatile("" : "+r"(value)); }
DLOPS_DEVICE void keep(i64& value) { asm volatile("" : "+l"(value)); }
#endif

#if DLOPS_HOST_MODEL || DLOPS_VENDOR_AMD

// Zeros if `wanted` is 0.
template <int kCount, class T>
DLOPS_DEVICE Vector<T, kCount> load_vector_if(u32 wanted, const T* from) {
  return wanted ? load_vector<kCount>(from) : Vector<T, kCount>{};
}

template <int kCount, class T>
DLOPS_DEVICE void store_vector_if(u32 wanted, T* to, const Vector<T, kCount>& vector) {
  if (wanted) store_vector(to, vector);
}

#else  // nvcc would branch around each access, and move its address arithmetic into the branch

#define DLOPS_IF(flag, instruction) \
  "{ .reg .pred p; setp.ne.u32 p, " flag ", 0; @p " instruction "; }"

template <int kCount, class T>
DLOPS_DEVICE Vector<T, kCount> load_vector_if(u32 wanted, const T* from) {
  Vector<T, kCount> vector{};
  u32* word = vector.word;
  if constexpr (sizeof vector == 4) {
    asm volatile(DLOPS_IF("%2", "ld.global.b32 %0, [%1]") : "+r"(word[0]) : "l"(from), "r"(wanted));
  } else if constexpr (sizeof vector == 8) {
    asm volatile(DLOPS_IF("%3", "ld.global.v2.b32 {%0, %1}, [%2]")
                 : "+r"(word[0]), "+r"(word[1])
                 : "l"(from), "r"(wanted));
  } else {
    static_assert(sizeof vector == 16);
    asm volatile(DLOPS_IF("%5", "ld.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3])
                 : "l"(from), "r"(wanted));
  }
  return vector;
}

template <int kCount, class T>
DLOPS_DEVICE void store_vector_if(u32 wanted, T* to, const Vector<T, kCount>& vector) {
  const u32* word = vector.word;
  if constexpr (sizeof vector == 4) {
    asm volatile(DLOPS_IF("%0", "st.global.b32 [%1], %2")::"r"(wanted), "l"(to), "r"(word[0]));
  } else if constexpr (sizeof vector == 8) {
    asm volatile(DLOPS_IF("%0", "st.global.v2.b32 [%1], {%2, %3}")::"r"(wanted), "l"(to),
                 "r"(word[0]), "r"(word[1]));
  } else {
    static_assert(sizeof vector == 16);
    asm volatile(DLOPS_IF("%0", "st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"(wanted), "l"(to),
                 "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]));
  }
}

#undef DLOPS_IF

#endif

}  // namespace dlops
