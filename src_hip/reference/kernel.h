// Runs a reference pass on a GPU: one thread an index.
#pragma once

#include "element.h"
#include "reference/passes.h"

namespace dlops::reference {

template <class Pass>
struct EachIndex {
  template <class Config>
  struct Kernel {
    using Args = Range<Pass>;
    using Shared = NoSharedMemory;

    DLOPS_DEVICE static void run(const Args& args, Shared&) {
      const i64 index = args.first + i64{block_x()} * Args::kThreads + thread_index();
      if (index < args.end) args.pass(index);
    }
  };
};

}  // namespace dlops::reference
