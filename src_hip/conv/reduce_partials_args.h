#pragma once

#include "common.h"

namespace dlops {

struct ReducePartialsArgs {
  static constexpr int kThreads = 256, kVector = 4;

  const float* partials;  // at this launch's first element
  void* dweight;
  i64 split_stride;  // in elements
  u32 splits, elements;
  u32 first_filter;  // counted over all groups
  u32 width_shift;   // 2^this threads lie along the elements, and the rest along the splits
  DType dtype;
  bool vector_loads, vector_stores;
  Divisor channels, width, height, depth, filters;
  i64 channel_stride, width_stride, height_stride, depth_stride, filter_stride, group_stride;
};

}  // namespace dlops
