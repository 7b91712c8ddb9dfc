// The instructions that matrix kernels need beyond arch/device.h. Every family has `Sums`,
// `load_or_zero`, `lds_load`, `lds_store`, `low_halves`, `high_halves`, `wave_barrier`, `pin` and
// `scheduling_fence`.
#pragma once

#include "arch/device.h"

namespace dlops {

// The registers of one access of 2, 4, 8 or 16 bytes, or of one operand of a matrix instruction.
template <int kBytes>
struct Packet {
  u32 word[(kBytes + 3) / 4];
};

// A load from this byte offset, or from any above it, touches no memory and gives zeros.
inline constexpr u32 kNowhere = 0x80000000u;

}  // namespace dlops

#if DLOPS_HOST_MODEL
#include "host_model/matrix_intrinsics.h"
#elif DLOPS_VENDOR_AMD
#include "arch/amd/matrix_intrinsics.h"
#else
#include "arch/nvidia/matrix_intrinsics.h"
#endif
