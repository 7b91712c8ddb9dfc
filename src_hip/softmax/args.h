// The arguments of the softmax kernel.
#pragma once

#include "common.h"

namespace dlops {

struct SoftmaxArgs {
  struct Strides {
    i64 sample, spatial[3], channel;
  };

  const void* x;
  void* out;
  Strides x_stride, out_stride;
  Divisor extent[3];  // D, H, W
  u32 pixels;         // of all samples
  u32 vectors;        // of one pixel
  float log2_scale;   // scale * log2(e)
};

}  // namespace dlops
