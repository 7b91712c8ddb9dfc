// AMD instructions, one thin function each. The host model has its own version of this file.
#pragma once

#include "common.h"

#define DLOPS_DEVICE __attribute__((device)) __attribute__((always_inline)) inline
#define DLOPS_UNROLL _Pragma("unroll")
#define DLOPS_NO_UNROLL _Pragma("nounroll")

// `min_waves` is per SIMD, and caps the registers.
#define DLOPS_ENTRY(symbol, Kernel, threads, min_blocks, min_waves, cluster)       \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads), \
                            amdgpu_waves_per_eu(min_waves))) void                  \
  symbol(const Kernel::Args) {                                                     \
    __attribute__((shared)) Kernel::Shared shared;                                 \
    Kernel::run(dlops::kernel_arguments<Kernel::Args>(), shared);                  \
  }

namespace dlops {

// Read where they are used: a by-value copy loads every field first, and spills scalar registers.
template <class Args>
DLOPS_DEVICE const Args& kernel_arguments() {
  return *(const Args*)__builtin_amdgcn_kernarg_segment_ptr();
}

// A kernel starts only when its predecessor in the stream has ended.
DLOPS_DEVICE void wait_for_stream() {}

DLOPS_DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DLOPS_DEVICE u32 block_x() { return __builtin_amdgcn_workgroup_id_x(); }
DLOPS_DEVICE u32 block_y() { return __builtin_amdgcn_workgroup_id_y(); }
DLOPS_DEVICE u32 block_z() { return __builtin_amdgcn_workgroup_id_z(); }

// Orders LDS only; a wider fence would invalidate a cache on RDNA.
DLOPS_DEVICE void block_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

// Every lane of the wave must call it.
DLOPS_DEVICE u32 read_lane(u32 value, u32 lane) {
  return __builtin_amdgcn_ds_bpermute(lane * 4, value);
}

// Tells the compiler that all lanes hold this value, so that it can live in a scalar register.
DLOPS_DEVICE u32 wave_uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }

template <class To, class From>
DLOPS_DEVICE To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

DLOPS_DEVICE float fused_multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DLOPS_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DLOPS_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DLOPS_DEVICE float square_root(float x) { return __builtin_sqrtf(x); }

DLOPS_DEVICE float f16_bits_to_float(u16 bits) { return bit_cast<_Float16>(bits); }

// The packing functions round to nearest even, and put `low` in the low half.
DLOPS_DEVICE u32 pack_f16(float low, float high) {
  return bit_cast<u16>(static_cast<_Float16>(low)) |
         static_cast<u32>(bit_cast<u16>(static_cast<_Float16>(high))) << 16;
}

DLOPS_DEVICE u32 pack_bf16(float low, float high) {
  return bit_cast<u16>(static_cast<__bf16>(low)) |
         static_cast<u32>(bit_cast<u16>(static_cast<__bf16>(high))) << 16;
}

}  // namespace dlops
