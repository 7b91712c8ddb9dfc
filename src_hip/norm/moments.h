// The first pass of a forward norm: each channel's mean and squared deviations over one chunk.
#pragma once

#include "norm/tile.h"

namespace dlops::norm {

template <class Config>
struct Moments {
  using Args = MomentsArgs;
  using Share = Tile<Config>;
  static constexpr int kChannels = Share::kChannels, kUnroll = Config::unroll;

  struct Shared {
    Pair sums[Config::threads * kChannels];
    float pivots[kMaxTileChannels];
  };

  // Sums of differences from a pivot near the mean, and of their squares, do not cancel.
  struct Sums {
    float count = 0.f, pivot[kChannels];
    Pair sum[kChannels] = {};

    DLOPS_DEVICE void add(const typename Share::Raw& x) {
      count += Share::kPixels;
      DLOPS_UNROLL
      for (int element = 0; element < Share::kElements; ++element) {
        const int owned = Share::owner(element);
        const float difference = x[element] - pivot[owned];
        sum[owned].first += difference;
        sum[owned].second = fused_multiply_add(difference, difference, sum[owned].second);
      }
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
    char* const x = tile.origin(args.x);
    Sums sums;
    typename Share::Raw xs[kUnroll];
    tile.read_step(args.x, x, 0, xs);
    DLOPS_UNROLL
    for (int owned = 0; owned < kChannels; ++owned) sums.pivot[owned] = xs[0][owned];
    DLOPS_NO_UNROLL
    for (u32 step = 0;; tile.read_step(args.x, x, ++step, xs)) {
      DLOPS_UNROLL
      for (int turn = 0; turn < kUnroll; ++turn) {
        if (tile.position(step, turn).valid) sums.add(xs[turn]);
      }
      if (step + 1 == args.walk.steps) break;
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
    DLOPS_NO_UNROLL
    for (u32 local = thread_index(); local < tile.channels_present(); local += Config::threads) {
      const Pair total = shared.sums[local];
      const float offset = total.first * share, squares = total.second - total.first * offset;
      tile.partial(args.moments, local) = {shared.pivots[local] + offset,
                                           squares < 0.f ? 0.f : squares};
    }
  }
};

}  // namespace dlops::norm
