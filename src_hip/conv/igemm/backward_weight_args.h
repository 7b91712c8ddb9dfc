#pragma once

#include "conv/igemm/source.h"

namespace dlops {

struct IgemmBackwardWeightArgs {
  Source x, dy;
  Sweep depth, height, width;
  Divisor depth_stride;

  u32 blocks;
  // A run is the columns that are cut into tiles together: one tap's channels or, if the instance
  // is flat, those of all taps in H and W.
  Divisor tiles_per_run, runs_per_frame, filter_tiles, splits;
  u32 run_columns;
  Divisor channels;
  u32 filters, pixels;  // of one group; of one depth of dy, over all samples
  Divisor steps_per_frame;

  // The gradient or its partials, with R, S and C dense. Strides are in elements.
  void* out;
  i64 split_stride, group_stride, filter_stride, frame_stride;
  DType out_dtype;
  bool vector_stores;
};

}  // namespace dlops
