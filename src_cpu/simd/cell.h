// One vector's place in the matrices of a norm kernel.
#pragma once

#include "src_cpu/simd/vector.h"

namespace dlops::cpu {
namespace {

template <bool kByColumn, class Lanes>
struct Cell {
  i64 row, column;
  Lanes lanes;

  DLOPS_INLINE Floats operator()(Matrix matrix) const {
    return lanes.load(matrix.data + row * matrix.row_stride + column);
  }
  DLOPS_INLINE Floats operator()(const float* coefficients) const {
    return kByColumn ? lanes.load(coefficients + column) : splat(coefficients[row]);
  }
  // Once for each cache line of a run of vectors.
  DLOPS_INLINE void prefetch(Matrix matrix, i64 lead) const {
    __builtin_prefetch(matrix.data + row * matrix.row_stride + column + lead);
  }
  DLOPS_INLINE void store(Matrix matrix, Floats value) const {
    lanes.store(matrix.data + row * matrix.row_stride + column, value);
  }
};

template <bool kByColumn, class Lanes>
DLOPS_INLINE Cell<kByColumn, Lanes> cell_at(i64 row, i64 column, Lanes lanes) {
  return {row, column, lanes};
}

}  // namespace
}  // namespace dlops::cpu
