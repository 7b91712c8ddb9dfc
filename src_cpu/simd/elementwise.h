// The kernels that map elements to elements. A result may be written over an input.
#pragma once

#include "src_cpu/simd/activation.h"
#include "src_cpu/simd/cell.h"

namespace dlops::cpu {
namespace {

// `formula` comes by value, so that no store can be thought to change what it captured.
template <bool kByColumn, class Formula>
void map_cells(Sheet sheet, Matrix out, const Formula formula) {
  for (i64 row = 0; row < sheet.rows; ++row) {
    for_each_vector(sheet.columns, [&](i64 column, auto lanes) DLOPS_INLINE_LAMBDA {
      const auto cell = cell_at<kByColumn>(row, column, lanes);
      cell.store(out, formula(cell));
    });
  }
}

// out = formula(cell, z)
template <class Formula>
DLOPS_INLINE void map_affine(Sheet sheet, Affine affine, Matrix out, Formula formula) {
  const auto of_cell = [=](auto cell) DLOPS_INLINE_LAMBDA {
    Floats z =
        multiply_add(cell(affine.x) - cell(affine.centre), cell(affine.scale), cell(affine.shift));
    if (affine.residual.data != nullptr) z += cell(affine.residual);
    return formula(cell, z);
  };
  sheet.by_column ? map_cells<true>(sheet, out, of_cell) : map_cells<false>(sheet, out, of_cell);
}

void normalise(Sheet sheet, Affine affine, Activation kind, Matrix out) {
  with_activation(kind, [&]<class Function>(Function) {
    map_affine(sheet, affine, out,
               [](auto, Floats z) DLOPS_INLINE_LAMBDA { return Function::value(z); });
  });
}

void gate(Sheet sheet, Affine affine, Activation kind, Matrix dy, Matrix out) {
  with_activation(kind, [&]<class Function>(Function) {
    map_affine(sheet, affine, out, [dy](auto cell, Floats z) DLOPS_INLINE_LAMBDA {
      return cell(dy) * Function::slope(z);
    });
  });
}

void combine(Sheet sheet, Affine affine, Matrix other, const float* other_scale, Matrix out) {
  map_affine(sheet, affine, out, [=](auto cell, Floats z) DLOPS_INLINE_LAMBDA {
    return multiply_add(cell(other), cell(other_scale), z);
  });
}

void activate_in_place(Activation kind, float* values, i64 count) {
  with_activation(kind, [=]<class Function>(Function) {
    for_each_vector(count, [=](i64 at, auto lanes) DLOPS_INLINE_LAMBDA {
      lanes.store(values + at, Function::value(lanes.load(values + at)));
    });
  });
}

void add(float* sums, const float* terms, i64 count) {
  for_each_vector(count, [=](i64 at, auto lanes) DLOPS_INLINE_LAMBDA {
    lanes.store(sums + at, lanes.load(sums + at) + lanes.load(terms + at));
  });
}

}  // namespace
}  // namespace dlops::cpu
