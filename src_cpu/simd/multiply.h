// The register tile of every convolution.
#pragma once

#include "src_cpu/simd/vector.h"

namespace dlops::cpu {
namespace {

template <bool kScalar>
DLOPS_INLINE Floats load_factor(const float* from) {
  return kScalar ? splat(*from) : read<Floats>(from);
}

// Each call sums from zero and then adds to c, which keeps long sums accurate. Only a `kRagged`
// tile may pass the last row.
template <ProductForm kForm, int kVectors, int kRows, bool kRagged>
DLOPS_INLINE void multiply_tile(const Product& product, i64 first_row) {
  constexpr bool kScalarA = kForm == kScalarTimesVector, kScalarB = kForm == kVectorTimesScalar;
  constexpr int kEntry = kScalarB ? 1 : kLanes;

  const float* a[kRows];
  Floats sums[kRows][kVectors];
  DLOPS_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const i64 index = kRagged ? lesser(first_row + row, product.rows - 1) : first_row + row;
    a[row] = product.a + product.row_offsets[index];
    // Keeps each pointer in a register, where the compiler would add its offset in every step.
    __asm__("" : "+r"(a[row]));
    DLOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[row][v] = Floats{};
  }

  const float* b = product.b;
  const i64* const end = product.depth_offsets + product.depth;
  _Pragma("GCC unroll 2") for (const i64* offset = product.depth_offsets; offset != end; ++offset) {
    Floats right[kVectors];
    DLOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) right[v] = load_factor<kScalarB>(b + v * kEntry);
    b += kVectors * kEntry;
    DLOPS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats left = load_factor<kScalarA>(a[row] + *offset);
      DLOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(left, right[v], sums[row][v]);
    }
  }

  const float* const bias = product.bias;
  const bool accumulate = product.accumulate;
  const i64 rows = product.rows - first_row;
  const i64 row_stride = product.c_row_stride, vector_stride = product.c_vector_stride;
  float* c = product.c + first_row * row_stride;
  DLOPS_UNROLL
  for (int row = 0; row < kRows; ++row, c += row_stride) {
    if (kRagged && row >= rows) break;
    DLOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Floats total = sums[row][v];
      if (bias != nullptr) total += load_factor<kScalarB>(bias + v * kEntry);
      if (accumulate) total += read<Floats>(c + v * vector_stride);
      write(c + v * vector_stride, total);
    }
  }
}

template <ProductForm kForm, int kVectors, int kRows>
void multiply(const Product& product) {
  // Each tile fetches its share of the next panel into the second-level cache.

  const i64 floats = product.next_b != nullptr
                         ? product.depth * kVectors * (kForm == kVectorTimesScalar ? 1 : kLanes)
                         : 0;
  const i64 share = lesser(floats * kRows / product.rows + kLineFloats, 32 * kLineFloats);
  i64 row = 0, fetched = 0;
  for (; row + kRows <= product.rows; row += kRows) {
    for (const i64 end = lesser(fetched + share, floats); fetched < end; fetched += kLineFloats) {
      __builtin_prefetch(product.next_b + fetched, 0, 2);
    }
    multiply_tile<kForm, kVectors, kRows, false>(product, row);
  }
  for (; row < product.rows; row += kRows / 2) {
    multiply_tile<kForm, kVectors, kRows / 2, true>(product, row);
  }
}

template <ProductForm kForm, int kVectors>
constexpr Multiplier multiplier() {
  // The sums, one row of b and one entry of a fill the registers. Each row also takes a pointer.
  constexpr int kFitting = (kRegisters - kVectors - 1) / kVectors;
  constexpr int kRows = kFitting < 8 ? kFitting : 8;
  if constexpr (kRows < 4) {
    return {};
  } else {
    return {kRows, multiply<kForm, kVectors, kRows>};
  }
}

}  // namespace
}  // namespace dlops::cpu
