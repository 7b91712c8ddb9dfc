// Element types in memory, and their conversions to and from float32, rounded to nearest even.
#pragma once

#include "src_cpu/simd/vector.h"

namespace dlops::cpu {
namespace {

struct Float32 {
  using Element = float;

  template <int kCount>
  static DLOPS_INLINE Vector<float, kCount> widen(Vector<float, kCount> stored) {
    return stored;
  }
  template <int kCount>
  static DLOPS_INLINE Vector<float, kCount> narrow(Vector<float, kCount> value) {
    return value;
  }
};

// Moves either 16-bit type bit for bit.
struct UpperHalf {
  using Element = u16;

  template <int kCount>
  static DLOPS_INLINE Vector<float, kCount> widen(Vector<u16, kCount> stored) {
    using Words = Vector<u32, kCount>;
    return bits_as<Vector<float, kCount>>(__builtin_convertvector(stored, Words) << 16);
  }
  template <int kCount>
  static DLOPS_INLINE Vector<u16, kCount> narrow(Vector<float, kCount> value) {
    using Halves = Vector<u16, kCount>;
    return __builtin_convertvector(bits_as<Vector<u32, kCount>>(value) >> 16, Halves);
  }
};

struct BFloat16 : UpperHalf {
  template <int kCount>
  static DLOPS_INLINE Vector<u16, kCount> narrow(Vector<float, kCount> value) {
    const auto bits = bits_as<Vector<u32, kCount>>(value);
    const auto rounded = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
    return UpperHalf::narrow<kCount>(bits_as<Vector<float, kCount>>(rounded));
  }
};

#if defined(__F16C__)
struct Float16 {
  using Element = u16;

  template <int kCount>
  static DLOPS_INLINE Vector<float, kCount> widen(Vector<u16, kCount> stored) {
    if constexpr (kCount == 4) {
      return _mm_cvtph_ps(_mm_cvtsi64_si128(bits_as<i64>(stored)));
    } else if constexpr (kCount == 8) {
      return _mm256_cvtph_ps(bits_as<__m128i>(stored));
    } else {
      return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(stored));
    }
  }
  template <int kCount>
  static DLOPS_INLINE Vector<u16, kCount> narrow(Vector<float, kCount> value) {
    using Halves = Vector<u16, kCount>;
    if constexpr (kCount == 4) {
      return bits_as<Halves>(_mm_cvtsi128_si64(_mm_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)));
    } else if constexpr (kCount == 8) {
      return bits_as<Halves>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
    } else {
      return bits_as<Halves>(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
    }
  }
};
#else
struct Float16 {
  using Element = u16;
  static constexpr u32 kRebias = (127 - 15) << 23, kInfinity = 0xffu << 23;

  // Below 2^-14 a float16 counts steps of 2^-24, as the low bits of a float32 near 0.5 do.
  static constexpr u32 kSmallestNormal = (127 - 14) << 23, kHalf = 126 << 23;

  template <int kCount>
  static DLOPS_INLINE Vector<float, kCount> widen(Vector<u16, kCount> stored) {
    using Words = Vector<u32, kCount>;
    using Values = Vector<float, kCount>;
    const Words bits = __builtin_convertvector(stored, Words), size = bits & 0x7fff;
    const Words subnormal = bits_as<Words>(bits_as<Values>(size + kHalf) - 0.5f);
    const Words finite = size < 0x400 ? subnormal : (size << 13) + kRebias;
    return bits_as<Values>((size < 0x7c00 ? finite : size << 13 | kInfinity) | (bits ^ size) << 16);
  }
  template <int kCount>
  static DLOPS_INLINE Vector<u16, kCount> narrow(Vector<float, kCount> value) {
    using Words = Vector<u32, kCount>;
    using Halves = Vector<u16, kCount>;
    const Words bits = bits_as<Words>(value), size = bits & 0x7fffffff;
    const Words subnormal = bits_as<Words>(bits_as<Vector<float, kCount>>(size) + 0.5f) - kHalf;
    const Words normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    Words half = size < kSmallestNormal ? subnormal : normal;
    half = half > 0x7c00 ? 0x7c00 : half;
    half = size > kInfinity ? 0x7e00 : half;
    return __builtin_convertvector(half | (bits ^ size) >> 16, Halves);
  }
};
#endif

}  // namespace
}  // namespace dlops::cpu
