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
};

struct Kernels {
  const char* isa;
  int lanes;  // floats in a vector

  void (*copy[3][3])(const CopyLoops&);  // by the types of `from` and `to`
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

}  // namespace dlops::cpu
