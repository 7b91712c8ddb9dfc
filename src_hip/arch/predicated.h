// Global loads and stores under a lane's condition, for loops that have few issue slots to spare.
// They act if `wanted` is not 0, and a load gives zeros otherwise.
#pragma once

#include "arch/matrix.h"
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

DLOPS_DEVICE void keep(float& value) {
  u32 bits = bit_cast<u32>(value);
  keep(bits);
  value = bit_cast<float>(bits);
}

#if DLOPS_HOST_MODEL || DLOPS_VENDOR_AMD

template <int kCount, class T>
DLOPS_DEVICE Vector<T, kCount> load_vector_if(u32 wanted, const T* from) {
  return wanted ? load_vector<kCount>(from) : Vector<T, kCount>{};
}

template <int kCount, class T>
DLOPS_DEVICE void store_vector_if(u32 wanted, T* to, const Vector<T, kCount>& vector) {
  if (wanted) store_vector(to, vector);
}

// 16 bits, at two offsets from `base`: the lane's own, and one that all lanes share.
DLOPS_DEVICE u32 load_bits_if(u32 wanted, const char* base, u32 own, u32 common) {
  return load_or_zero<2>(base, wanted ? own + common : kNowhere).word[0];
}

DLOPS_DEVICE void prefetch_if(u32, const void*) {}

#else  // nvcc would branch around each access, and move its address arithmetic into the branch

#define DLOPS_IF(flag, instruction) \
  "{ .reg .pred p; setp.ne.u32 p, " flag ", 0; @p " instruction "; }"

DLOPS_DEVICE u32 load_bits_if(u32 wanted, const char* base, u32 own, u32 common) {
  u32 bits = 0;
  asm volatile(DLOPS_IF("%2", "ld.global.u16 %0, [%1]")
               : "+r"(bits)
               : "l"(base + own + common), "r"(wanted));
  return bits;
}

template <int kCount, class T>
DLOPS_DEVICE Vector<T, kCount> load_vector_if(u32 wanted, const T* from) {
  Vector<T, kCount> vector{};
  if constexpr (sizeof vector == 2) {
    vector.element.bits = load_bits_if(wanted, reinterpret_cast<const char*>(from), 0, 0);
  } else if constexpr (sizeof vector == 4) {
    u32 word = 0;
    asm volatile(DLOPS_IF("%2", "ld.global.b32 %0, [%1]") : "+r"(word) : "l"(from), "r"(wanted));
    vector = bit_cast<Vector<T, kCount> >(word);
  } else if constexpr (sizeof vector == 8) {
    asm volatile(DLOPS_IF("%3", "ld.global.v2.b32 {%0, %1}, [%2]")
                 : "+r"(vector.word[0]), "+r"(vector.word[1])
                 : "l"(from), "r"(wanted));
  } else {
    static_assert(sizeof vector == 16);
    asm volatile(DLOPS_IF("%5", "ld.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(vector.word[0]), "+r"(vector.word[1]), "+r"(vector.word[2]),
                   "+r"(vector.word[3])
                 : "l"(from), "r"(wanted));
  }
  return vector;
}

template <int kCount, class T>
DLOPS_DEVICE void store_vector_if(u32 wanted, T* to, const Vector<T, kCount>& vector) {
  if constexpr (sizeof vector == 2) {
    asm volatile(DLOPS_IF("%0", "st.global.b16 [%1], %2")::"r"(wanted), "l"(to),
                 "h"(bit_cast<u16>(vector)));
  } else if constexpr (sizeof vector == 4) {
    asm volatile(DLOPS_IF("%0", "st.global.b32 [%1], %2")::"r"(wanted), "l"(to),
                 "r"(bit_cast<u32>(vector)));
  } else if constexpr (sizeof vector == 8) {
    asm volatile(DLOPS_IF("%0", "st.global.v2.b32 [%1], {%2, %3}")::"r"(wanted), "l"(to),
                 "r"(vector.word[0]), "r"(vector.word[1]));
  } else {
    static_assert(sizeof vector == 16);
    asm volatile(DLOPS_IF("%0", "st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"(wanted), "l"(to),
                 "r"(vector.word[0]), "r"(vector.word[1]), "r"(vector.word[2]),
                 "r"(vector.word[3]));
  }
}

// Starts to bring a sector into the L2 cache.
DLOPS_DEVICE void prefetch_if(u32 wanted, const void* at) {
  asm volatile(DLOPS_IF("%0", "prefetch.global.L2 [%1]")::"r"(wanted), "l"(at));
}

#undef DLOPS_IF

#endif

}  // namespace dlops
