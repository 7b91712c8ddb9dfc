// What the arguments of the implicit-GEMM kernels are made of.
#pragma once

#include "common.h"

namespace dlops {

// An image or a weight that a loader reads. A plane is one group at one depth, over all samples or
// filters. Planes lie anywhere, but each spans less than 2^31 bytes, so that offsets into it can be
// summed modulo 2^32, negative strides included. All strides are in bytes.
struct Source {
  const char* data;  // the lowest address of the first plane
  i64 group_stride, depth_stride;
  u32 origin;  // the offset of a plane's first element
  u32 outer_stride, row_stride, column_stride, channel_stride;

  DLOPS_SHARED_CODE const char* plane(u32 group, i64 depth) const {
    return data + group * group_stride + depth * depth_stride;
  }
  DLOPS_SHARED_CODE u32 offset(u32 outer, u32 row, u32 column) const {
    return origin + outer * outer_stride + row * row_stride + column * column_stride;
  }
};

// The geometry of one spatial axis.
struct Sweep {
  Divisor outputs, taps;
  i32 stride, dilation, before;
  u32 extent;  // of the input, after upsampling

  DLOPS_SHARED_CODE i32 first_input(u32 output) const { return output * stride - before; }
};

}  // namespace dlops
