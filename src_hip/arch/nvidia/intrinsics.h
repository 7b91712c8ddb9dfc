// NVIDIA instructions, one thin function each. The host model has its own version of this file.
#pragma once

#include "common.h"

#define DLOPS_DEVICE __device__ __forceinline__
#define DLOPS_UNROLL _Pragma("unroll")
#define DLOPS_NO_UNROLL _Pragma("unroll 1")

#if DLOPS_FAMILY_HOPPER
#define DLOPS_CLUSTER_1
#define DLOPS_CLUSTER_2 __cluster_dims__(2, 1, 1)
#else
#define DLOPS_CLUSTER_1
#endif

// Shared memory is dynamic, because a static block is limited to 48 KB.
#define DLOPS_ENTRY(symbol, Kernel, threads, min_blocks, min_waves, cluster)                \
  extern "C" __global__ void DLOPS_CLUSTER_##cluster __launch_bounds__(threads, min_blocks) \
      symbol(const __grid_constant__ Kernel::Args args) {                                   \
    extern __shared__ __align__(1024) unsigned char shared_bytes[];                         \
    dlops::await_previous_kernel<Kernel>();                                                 \
    Kernel::run(args, *reinterpret_cast<Kernel::Shared*>(shared_bytes));                    \
  }

namespace dlops {

// On Hopper every kernel is launched while its predecessor in the stream drains (programmatic
// dependent launch), and must wait here before it touches global memory.
DLOPS_DEVICE void wait_for_stream() {
#if DLOPS_FAMILY_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A kernel with set-up to do first declares `kWaitsForStream` and makes the call itself.
template <class Kernel>
DLOPS_DEVICE void await_previous_kernel() {
  if constexpr (!requires { Kernel::kWaitsForStream; }) wait_for_stream();
}

DLOPS_DEVICE u32 thread_index() { return threadIdx.x; }
DLOPS_DEVICE u32 block_x() { return blockIdx.x; }
DLOPS_DEVICE u32 block_y() { return blockIdx.y; }
DLOPS_DEVICE u32 block_z() { return blockIdx.z; }

DLOPS_DEVICE void block_barrier() { __syncthreads(); }

// Every lane of the wave must call it.
DLOPS_DEVICE u32 read_lane(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }

// Tells the compiler that all lanes hold this value, so that it can live in a uniform register.
DLOPS_DEVICE u32 wave_uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

template <class To, class From>
DLOPS_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

DLOPS_DEVICE float fused_multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }

DLOPS_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DLOPS_DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DLOPS_DEVICE float square_root(float x) { return __fsqrt_rn(x); }

DLOPS_DEVICE float f16_bits_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// The packing functions round to nearest even, and put `low` in the low half.
DLOPS_DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DLOPS_DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace dlops
