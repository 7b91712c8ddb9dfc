// The second pass of a forward norm: normalise, add the residual, activate and pad.
#pragma once

#include "norm/border.h"
#include "norm/terms.h"

namespace dlops::norm {

// Blocks and steps run backwards, so that the pass begins with what the first one left in cache.
template <class Config>
struct Normalize {
  using Args = NormalizeArgs;
  using Share = Tile<Config>;

  struct Shared {
    Terms terms[Config::threads];
  };

  // The first step's reads can start while the previous kernel still works out the statistics.
  static constexpr bool kWaitsForStream = true;

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const Walk& walk = args.walk;
    const u32 block = block_number(walk.blocks);
    if (block >= walk.blocks.count) return;
    const Share tile(walk, walk.blocks.count - 1 - block);
    const PaddedReader<Share> padded(tile, args.border);
    const Cursor out = tile.cursor(args.out);
    if (!args.images_are_ready) wait_for_stream();
    if (padded.frame_is_zeros()) return padded.write_zeros(out);

    const Cursor x = tile.cursor(args.x, padded.frame());
    typename Share::Raw xs;
    u32 next_zeros = padded.read(x, walk.steps - 1, xs);

    const u32 sample =
        walk.slices_per_sample.divide(tile.batch * args.border.frames.extent + padded.frame());
    if (args.images_are_ready) wait_for_stream();
    Terms terms[Share::kChannels];
    tile.share_out(shared.terms, terms,
                   [&](u32 channel) { return terms_of(args.norm, sample, channel).terms; });

    DLOPS_NO_UNROLL
    for (u32 step = walk.steps; step-- > 0;) {
      typename Share::Values values;
      DLOPS_UNROLL
      for (int at = 0; at < Share::kStepElements; ++at) {
        values[at] = terms[Share::owner(at)].apply(xs[at]);
      }
      tile.add_step(args.residual, step, xs, values);
      const u32 zeros = next_zeros;
      if (step > 0) next_zeros = padded.read(x, step - 1, xs);
      activate_all(args.activation, values);
      padded.clear(zeros, values);
      tile.write_step(out, step, values);
    }
  }
};

}  // namespace dlops::norm
