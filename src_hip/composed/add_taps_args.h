#pragma once

#include "conv/igemm/forward_args.h"

namespace dlops {

// A thread adds up one filter of one pixel.
struct AddTapsArgs {
  static constexpr int kThreads = 256;

  // Output o and tap t meet the products of pixel o + t * dilation - before.
  struct Axis {
    Divisor outputs;
    i32 extent, taps, dilation, before;
    PadMode mode;
  };

  const float* products;  // [sample and frame][rows][columns][pitch], by taps and then filters
  u32 items, pitch;
  Divisor filters, depth;
  Axis rows, columns;
  Destination out, residual;
  ChannelVector bias;
  Activation activation;
};

}  // namespace dlops
