// The inner loops of the CPU back end: one table of them for each instruction set.
#pragma once

#include "common.h"

namespace dlops::cpu {

// Three nested loops, outermost first. Fast where `to` is dense along the last, and `from` is
// dense along one of the last two or constant along the last.
struct CopyLoops {
  const void* from;
  void* to;
  i64 count[3], from_stride[3], to_stride[3];
  bool cold_source, cold_target;  // likely to miss the cache
};

// c[row][v] = sum over i of a[row_offsets[row] + depth_offsets[i]] * b[i][v], for a few v.
// The offset tables stand for any geometry, so this one loop serves every convolution.
struct Product {
  const float* a;
  const i64 *row_offsets, *depth_offsets;
  i64 rows, depth;
  const float* b;     // dense
  const float* bias;  // null, or laid out as one row of b
  float* c;
  i64 c_row_stride, c_vector_stride;
  bool accumulate;
  const float* next_b;  // null, or the b of the next product, to prefetch
};

// The entries of c are vectors. Those of one factor may be single floats.
enum ProductForm { kScalarTimesVector, kVectorTimesVector, kVectorTimesScalar };
inline constexpr int kMaxVectors = 4;

struct Multiplier {
  int rows;  // held in registers at a time; 0 if there are too few registers
  void (*run)(const Product&);
};

// Floats in rows that are dense. Null `data` stands for an absent one.
struct Matrix {
  float* data;
  i64 row_stride;
};

// The matrices of one norm kernel, whose coefficients and sums belong to rows or to columns.
struct Sheet {
  i64 rows, columns;
  bool by_column;
};

// z = (x - centre) * scale + shift + residual
struct Affine {
  Matrix x, residual;
  const float *centre, *scale, *shift;
};

struct Kernels {
  const char* isa;
  int lanes;  // floats in a vector

  void (*copy[3][3])(const CopyLoops&);  // by the types of `from` and `to`
  Multiplier multiply[3][kMaxVectors];   // by form, and by the count of v less one

  void (*add)(float* sums, const float* terms, i64 count);

  // out = activation(z)
  void (*normalise)(Sheet, Affine, Activation, Matrix out);
  // out = dy * activation'(z)
  void (*gate)(Sheet, Affine, Activation, Matrix dy, Matrix out);
  // out = z + other * other_scale
  void (*combine)(Sheet, Affine, Matrix other, const float* other_scale, Matrix out);

  // Each overwrites its results. With d = x - centre:
  void (*sum)(Sheet, Matrix x, float* of_x);
  void (*sum_squares)(Sheet, Matrix x, const float* centre, float* of_d, float* of_d_d);
  void (*sum_products)(Sheet, Matrix x, const float* centre, Matrix y, float* of_y, float* of_y_d);

  void (*softmax)(float* row, i64 count, float scale);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

}  // namespace dlops::cpu
