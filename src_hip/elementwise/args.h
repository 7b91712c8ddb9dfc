// The arguments of the elementwise kernels.
#pragma once

#include "elementwise/expression.h"

namespace dlops {

struct ElementwiseArgs {
  static constexpr int kThreads = 256, kWidth = 8, kOuterAxes = 5;
  // As a step's source: the last step's value. As its target: no later step needs a register.
  static constexpr i32 kLatest = -2;

  struct Tensor {
    void* data;  // null if absent
    i64 stride, outer_stride[kOuterAxes];
    DType dtype;
    i32 vectors;  // whether rows are dense and start at multiples of 16 bytes
  };

  Tensor in[Expression::kTensors], out;
  Divisor row_threads, outer_extent[kOuterAxes];  // innermost first
  u32 outer_axes, row, threads;
  Expression expression;
};

// The functions of the chain kernel. The others would make its code several times as long.
DLOPS_SHARED_CODE constexpr bool is_light(Function function) {
  using enum Function;
  return function <= abs || function == sigmoid ||
         (function >= relu && function <= leaky_relu && function != div);
}

// Every tensor is planes of rows of whole vectors. A step's sources are tensors, never targets.
struct ChainArgs {
  static constexpr int kThreads = 128, kWidth = 8, kTurns = 4;

  struct Tensor {
    void* data;
    i32 row_stride, plane_stride;
    DType dtype;
  };

  Tensor in[Expression::kTensors], out;
  Divisor row_vectors, rows;
  u32 vectors;
  Expression expression;
};

}  // namespace dlops
