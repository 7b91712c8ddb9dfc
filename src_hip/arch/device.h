// What every kernel includes: this family's instructions and wave size.
//
// A kernel is `template <class Config> struct Name` with the types `Args` and `Shared` and a static
// `run(const Args&, Shared&)`. Codegen writes the Config and the entry point, and defines
// DLOPS_FAMILY_<NAME>, DLOPS_VENDOR_<NAME> and DLOPS_WAVE_SIZE.
#pragma once

#if DLOPS_HOST_MODEL
#include "host_model/intrinsics.h"
#elif DLOPS_VENDOR_AMD
#include "arch/amd/intrinsics.h"
#else
#include "arch/nvidia/intrinsics.h"
#endif

namespace dlops {

inline constexpr int kWaveSize = DLOPS_WAVE_SIZE;

struct NoSharedMemory {};

DLOPS_DEVICE u32 lane_index() { return thread_index() % kWaveSize; }
DLOPS_DEVICE u32 wave_index() { return wave_uniform(thread_index() / kWaveSize); }

DLOPS_DEVICE float read_lane(float value, u32 lane) {
  return bit_cast<float>(read_lane(bit_cast<u32>(value), lane));
}

}  // namespace dlops
