// Compiled once for each instruction set.
#include "src_cpu/simd/copy.h"

namespace dlops::cpu {

constinit const Kernels DLOPS_ISA_TABLE = {
    .isa = DLOPS_ISA,
    .lanes = kLanes,
    .copy = {{Copier<Float32, Float32>::run, Copier<Float32, Float16>::run,
              Copier<Float32, BFloat16>::run},
             {Copier<Float16, Float32>::run, Copier<UpperHalf, UpperHalf>::run,
              Copier<Float16, BFloat16>::run},
             {Copier<BFloat16, Float32>::run, Copier<BFloat16, Float16>::run,
              Copier<UpperHalf, UpperHalf>::run}},
};

}  // namespace dlops::cpu
