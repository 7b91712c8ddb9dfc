// Keeps uniform values from crowding AMD's scalar registers, which are few.
#pragma once

#include "arch/device.h"

namespace dlops {

// The same arguments, to be read again: nothing that follows from them moves out of a loop.
template <class Args>
DLOPS_DEVICE const Args& reread(const Args& args) {
  u32 zero = 0;
#if DLOPS_VENDOR_AMD && !DLOPS_HOST_MODEL
  asm volatile("" : "+s"(zero));
#endif
  return (&args)[zero];
}

// The opposite of wave_uniform: the value, and all that follows from it, goes to vector registers.
template <class Integer>
DLOPS_DEVICE Integer per_lane(Integer value) {
#if DLOPS_VENDOR_AMD && !DLOPS_HOST_MODEL
  asm("" : "+v"(value));
#endif
  return value;
}

}  // namespace dlops
