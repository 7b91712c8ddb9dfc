// The three element types, their conversions, and aligned vectors of them.
#pragma once

#include "arch/device.h"

namespace dlops {

using f32 = float;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class T>
inline constexpr DType kDTypeOf = DType::f32;
template <>
inline constexpr DType kDTypeOf<f16> = DType::f16;
template <>
inline constexpr DType kDTypeOf<bf16> = DType::bf16;

DLOPS_DEVICE float to_float(f32 value) { return value; }
DLOPS_DEVICE float to_float(f16 value) { return f16_bits_to_float(value.bits); }
DLOPS_DEVICE float to_float(bf16 value) { return bit_cast<float>(u32{value.bits} << 16); }

// Two values of a 16-bit type in one register.
template <class T>
DLOPS_DEVICE u32 pack_pair(float low, float high) {
  return kDTypeOf<T> == DType::f16 ? pack_f16(low, high) : pack_bf16(low, high);
}

template <class T>
DLOPS_DEVICE float low_of_pair(u32 pair) {
  return to_float(T{static_cast<u16>(pair)});
}

template <class T>
DLOPS_DEVICE float high_of_pair(u32 pair) {
  if constexpr (kDTypeOf<T> == DType::bf16) return bit_cast<float>(pair & 0xffff0000u);
  return to_float(T{static_cast<u16>(pair >> 16)});
}

template <class T>
DLOPS_DEVICE T from_float(float value) {
  if constexpr (sizeof(T) == 4) {
    return value;
  } else {
    return T{static_cast<u16>(pack_pair<T>(value, 0.f))};
  }
}

// `kCount` elements that move with one instruction. Held as words, so that compilers do not split
// the access or spend a register on each 16-bit element.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  u32 word[sizeof(T) * kCount / 4];

  DLOPS_DEVICE float operator[](int index) const {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<float>(word[index]);
    } else {
      return index % 2 ? high_of_pair<T>(word[index / 2]) : low_of_pair<T>(word[index / 2]);
    }
  }

  DLOPS_DEVICE static Vector rounded(const float (&values)[kCount]) {
    Vector vector;
    DLOPS_UNROLL
    for (int index = 0; index < static_cast<int>(sizeof(T)) * kCount / 4; ++index) {
      if constexpr (sizeof(T) == 4) {
        vector.word[index] = bit_cast<u32>(values[index]);
      } else {
        vector.word[index] = pack_pair<T>(values[2 * index], values[2 * index + 1]);
      }
    }
    return vector;
  }
};

template <class T>
struct Vector<T, 1> {
  T element;

  DLOPS_DEVICE float operator[](int) const { return to_float(element); }
  DLOPS_DEVICE static Vector rounded(const float (&values)[1]) {
    return {from_float<T>(values[0])};
  }
};

template <int kCount, class T>
DLOPS_DEVICE Vector<T, kCount> load_vector(const T* from) {
  return *reinterpret_cast<const Vector<T, kCount>*>(from);
}

template <int kCount, class T>
DLOPS_DEVICE void store_vector(T* to, const Vector<T, kCount>& vector) {
  *reinterpret_cast<Vector<T, kCount>*>(to) = vector;
}

// For the few values whose type is not a template parameter.
DLOPS_DEVICE float load_as_float(const void* data, i64 index, DType dtype) {
  if (dtype == DType::f32) return static_cast<const f32*>(data)[index];
  const u16 bits = static_cast<const u16*>(data)[index];
  return dtype == DType::f16 ? to_float(f16{bits}) : to_float(bf16{bits});
}

DLOPS_DEVICE void store_from_float(void* data, i64 index, DType dtype, float value) {
  if (dtype == DType::f32) {
    static_cast<f32*>(data)[index] = value;
  } else {
    static_cast<u16*>(data)[index] =
        dtype == DType::f16 ? from_float<f16>(value).bits : from_float<bf16>(value).bits;
  }
}

DLOPS_DEVICE float channel_value(const ChannelVector& vector, i64 channel, float if_absent) {
  if (vector.data == nullptr) return if_absent;
  return load_as_float(vector.data, channel * vector.stride, vector.dtype);
}

}  // namespace dlops
