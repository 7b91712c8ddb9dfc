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
  using Raw = typename Share::Raw;
  static constexpr int kElements = Share::kElements, kUnroll = Config::unroll;

  struct Shared {
    Terms terms[kMaxTileChannels];
  };

  // The first step's reads can start while the previous kernel still works out the statistics.
  static constexpr bool kWaitsForStream = true;

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    if (!args.images_are_ready) wait_for_stream();
    const Walk& walk = args.walk;
    const u32 block = block_number(walk.blocks);
    if (block >= walk.blocks.count) return;
    const Share tile(walk, walk.blocks.count - 1 - block);
    const Sources sources(args.border, tile.frame);
    const u32 sample =
        walk.slices_per_sample.divide(tile.batch * args.border.extent[0] + sources.frame());
    const bool has_residual = args.residual.data != nullptr;
    char* const x = tile.origin(args.x, sources.frame());
    char* const residual = tile.origin(args.residual);
    char* const out = tile.origin(args.out);

    Raw xs[kUnroll], residuals[kUnroll] = {};
    bool has_source[kUnroll];
    const auto read = [&](u32 step) {
      DLOPS_UNROLL
      for (int turn = 0; turn < kUnroll; ++turn) {
        const Position at = sources.of(tile.position(step, turn));
        has_source[turn] = at.valid;
        xs[turn] = tile.read(args.x, x, at);
      }
      if (has_residual) tile.read_step(args.residual, residual, step, residuals);
    };
    read(walk.steps - 1);

    if (args.images_are_ready) wait_for_stream();
    Terms terms[Share::kChannels];
    tile.share_out(shared.terms, terms,
                   [&](u32 channel) { return terms_of(args.norm, sample, channel).terms; });

    DLOPS_NO_UNROLL
    for (u32 step = walk.steps - 1;; read(--step)) {
      DLOPS_UNROLL
      for (int turn = 0; turn < kUnroll; ++turn) {
        float values[kElements] = {};
        if (has_source[turn]) {
          DLOPS_UNROLL
          for (int at = 0; at < kElements; ++at) {
            values[at] = terms[Share::owner(at)].apply(xs[turn][at]);
          }
          if (has_residual) {
            DLOPS_UNROLL
            for (int at = 0; at < kElements; ++at) values[at] += residuals[turn][at];
          }
          activate_all(args.activation, values);
        }
        tile.write(args.out, out, tile.position(step, turn), values);
      }
      if (step == 0) break;
    }
  }
};

}  // namespace dlops::norm
