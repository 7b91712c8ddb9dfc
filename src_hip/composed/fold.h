// A thread takes a few channels of one folded tap, which share the search for its terms.
#pragma once

#include "composed/fold_args.h"
#include "element.h"

namespace dlops {

template <class Config>
struct Fold {
  using Args = FoldArgs;
  using Shared = NoSharedMemory;
  static constexpr int kOwned = Args::kOwnedChannels;

  template <class T>
  static DLOPS_DEVICE void fold(const Args& args, u32 row, u32 column) {
    const auto channel = [&](int owned) { return column + owned * args.columns.value; };
    float sums[kOwned] = {};
    for_each_term(args, row, [&](i64 offset) {
      const T* const from = static_cast<const T*>(args.weight) + offset;
      DLOPS_UNROLL
      for (int owned = 0; owned < kOwned; ++owned) {
        // The last channel stands in for those past it, so that no load waits behind a branch.
        const u32 present = min_of(channel(owned), args.channels - 1);
        sums[owned] += to_float(from[present * args.channel_stride]);
      }
    });
    T* const to = static_cast<T*>(args.folded) + row * args.channels;
    DLOPS_UNROLL
    for (int owned = 0; owned < kOwned; ++owned) {
      if (channel(owned) < args.channels) to[channel(owned)] = from_float<T>(sums[owned]);
    }
  }

  static DLOPS_DEVICE void run(const Args& args, Shared&) {
    u32 row = block_x() * Args::kThreads + thread_index();
    if (row >= args.rows * args.columns.value) return;
    const u32 column = args.columns.peel(row);
    if (args.dtype == DType::f32) return fold<f32>(args, row, column);
    args.dtype == DType::f16 ? fold<f16>(args, row, column) : fold<bf16>(args, row, column);
  }
};

}  // namespace dlops
