// The first pass of a forward norm: each channel's mean and squared deviations over one chunk.
#pragma once

#include "norm/tile.h"

namespace dlops::norm {

template <class Config>
struct Moments {
  using Args = MomentsArgs;
  static constexpr int kUnroll = Config::moments_unroll;
  using Share = Tile<Config, kUnroll>;
  static constexpr int kChannels = Share::kChannels;
  static constexpr bool kWaitsForStream = true;

  struct Shared {
    Pair sums[Config::threads * kChannels];
    float pivots[Config::threads];
  };

  // Sums of differences from a pivot near the mean, and of their squares, do not cancel.
  struct Sums {
    float count = 0.f, pivot[kChannels] = {};
    Pair sum[kChannels] = {};

    DLOPS_DEVICE void add(int element, float x) {
      const int owned = Share::owner(element);
      const float difference = x - pivot[owned];
      if (element % Share::kElements == 0) count += Share::kPixels;
      sum[owned].first += difference;
      sum[owned].second = fused_multiply_add(difference, difference, sum[owned].second);
    }

    DLOPS_DEVICE void move_pivots(const float (&to)[kChannels]) {
      DLOPS_UNROLL
      for (int owned = 0; owned < kChannels; ++owned) {
        const float shift = count > 0.f ? pivot[owned] - to[owned] : 0.f;
        const float moved = sum[owned].first + count * shift;
        sum[owned] = {moved, sum[owned].second + shift * (sum[owned].first + moved)};
      }
    }
  };

  DLOPS_DEVICE static Sums add_chunk(const Args& args, const Share& tile) {
    const Cursor x = tile.cursor(args.x);
    Sums sums;
    typename Share::Raw xs;
    wait_for_stream();
    DLOPS_NO_UNROLL
    for (u32 step = 0; step < args.walk.steps; ++step) {
      tile.read_step(x, step, xs);
      DLOPS_UNROLL
      for (int owned = 0; owned < kChannels; ++owned) {
        if (step == 0) sums.pivot[owned] = xs[owned];
      }
      tile.for_present(step, [&](int element) { sums.add(element, xs[element]); });
    }
    return sums;
  }

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const Walk& walk = args.walk;
    const u32 block = block_number(walk.blocks);
    if (block >= walk.blocks.count) return;
    const Share tile(walk, block);
    Sums sums = add_chunk(args, tile);

    // The rows agree on the first row's mean as their pivot, which one outlier cannot spoil.
    if (tile.row == 0 && tile.end_position > 0) {
      const float share = fast_reciprocal(sums.count);
      DLOPS_UNROLL
      for (int owned = 0; owned < kChannels; ++owned) {
        shared.pivots[tile.local_channel(owned)] =
            sums.pivot[owned] + sums.sum[owned].first * share;
      }
    }
    float pivots[kChannels];
    tile.take_owned(shared.pivots, pivots);
    sums.move_pivots(pivots);
    tile.add_over_rows(shared.sums, sums.sum);

    const u32 length = walk.steps * kUnroll * walk.rows;
    const u32 positions = min_of(length, walk.positions - tile.chunk * length);
    const float share = fast_reciprocal(static_cast<float>(positions) * Share::kPixels);
    if (const u32 local = thread_index(); local < tile.channels_present()) {
      const Pair total = shared.sums[local];
      const float offset = total.first * share, squares = total.second - total.first * offset;
      tile.partial(args.moments, local) = {shared.pivots[local] + offset,
                                           squares < 0.f ? 0.f : squares};
    }
  }
};

}  // namespace dlops::norm
