// One thread an element of the folded filter.
#pragma once

#include "composed/fold_args.h"
#include "element.h"

namespace dlops {

template <class Config>
struct Fold {
  using Args = FoldArgs;
  using Shared = NoSharedMemory;

  static DLOPS_DEVICE void run(const Args& args, Shared&) {
    const u32 index = block_x() * Args::kThreads + thread_index();
    if (index >= args.elements) return;
    float sum = 0.f;
    for_each_term(args, index, [&](i64 at) { sum += load_as_float(args.weight, at, args.dtype); });
    store_from_float(args.folded, index, args.dtype, sum);
  }
};

}  // namespace dlops
