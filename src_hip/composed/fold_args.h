// Folds a nearest-neighbour upsample into a filter. Shared by the GPU kernel and the CPU.
#pragma once

#include "common.h"

namespace dlops {

// Taps that read the same small pixel add up: folded[j] = weight[j - factor + 1] + ... + weight[j]
// on each axis. Every factor-th tap of the result is then the filter of one output phase.
struct FoldArgs {
  static constexpr int kThreads = 256, kOwnedChannels = 8;

  const void* weight;
  void* folded;  // dense [G][K][T][R][S][C]
  DType dtype;
  u32 rows, channels;  // of `folded`
  Divisor columns;     // the threads that share a row
  Divisor folded_taps[3], filters;
  int taps[3], factor[3];
  i64 channel_stride, tap_stride[3], filter_stride, group_stride;
};

// Calls `add(offset)` for each row of the weight that is a term of this folded row.
template <class Add>
DLOPS_SHARED_CODE void for_each_term(const FoldArgs& args, u32 index, const Add& add) {
  int first[3], last[3];
  for (int axis = 2; axis >= 0; --axis) {
    const int tap = args.folded_taps[axis].peel(index);
    first[axis] = max_of(tap - args.factor[axis] + 1, 0);
    last[axis] = min_of(tap, args.taps[axis] - 1);
  }
  i64 offset = args.filters.peel(index) * args.filter_stride;
  offset += index * args.group_stride;
  for (int d = first[0]; d <= last[0]; ++d) {
    for (int h = first[1]; h <= last[1]; ++h) {
      for (int w = first[2]; w <= last[2]; ++w) {
        add(offset + d * args.tap_stride[0] + h * args.tap_stride[1] + w * args.tap_stride[2]);
      }
    }
  }
}

}  // namespace dlops
