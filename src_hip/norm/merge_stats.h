// Statistics of strips to those of the whole.
#pragma once

#include "norm/block.h"

namespace dlops::norm {

// 1 / rstd^2 is variance + eps, and the shares add up to one, so eps carries over by itself.
template <class Config>
struct MergeStatistics {
  using Args = MergeArgs;
  using Shared = NoSharedMemory;

  DLOPS_DEVICE static void run(const Args& args, Shared&) {
    u32 sample = block_number(args.blocks) * Config::threads + thread_index();
    if (sample >= args.entries) return;
    const u32 group = args.groups.peel(sample);
    const auto entry = [&](const StatisticsTable& table) {
      return table.data + sample * table.sample + group * table.group;
    };

    const float pivot = *entry(args.part[0]);
    float offset = 0.f, spread = 0.f;
    DLOPS_NO_UNROLL
    for (u32 part = 0; part < args.parts; ++part) {
      offset += args.share[part] * (*entry(args.part[part]) - pivot);
    }
    DLOPS_NO_UNROLL
    for (u32 part = 0; part < args.parts; ++part) {
      const float* const stats = entry(args.part[part]);
      const float apart = stats[0] - pivot - offset, deviation = 1.f / stats[args.part[part].rstd];
      spread += args.share[part] * (deviation * deviation + apart * apart);
    }
    entry(args.out)[0] = pivot + offset;
    entry(args.out)[args.out.rstd] = reciprocal_root(spread);
  }
};

}  // namespace dlops::norm
