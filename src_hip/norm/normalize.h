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

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const Walk& walk = args.walk;
    const u32 block = block_number(walk.blocks);
    if (block >= walk.blocks.count) return;
    const Share tile(walk, walk.blocks.count - 1 - block);
    const i32 source_frame = source_along(args.border, 0, tile.frame);
    const u32 frame = max_of(source_frame, 0);

    const u32 sample = walk.slices_per_sample.divide(tile.batch * args.border.extent[0] + frame);
    DLOPS_NO_UNROLL
    for (u32 local = thread_index(); local < tile.channels_present(); local += Config::threads) {
      shared.terms[local] = terms_of(args.norm, sample, tile.tile_start + local);
    }
    Terms terms[Share::kChannels];
    tile.take_owned(shared.terms, terms);

    const bool has_residual = args.residual.data != nullptr;
    const auto* const x = tile.origin(args.x, frame);
    const auto* const residual = tile.origin(args.residual);
    auto* const out = tile.origin(args.out);
    DLOPS_NO_UNROLL
    for (u32 step = walk.steps; step-- > 0;) {
      Raw xs[kUnroll], residuals[kUnroll];
      bool has_source[kUnroll];
      DLOPS_UNROLL
      for (int turn = 0; turn < kUnroll; ++turn) {
        Position at = tile.position(step, turn);
        if (args.padded) at = source_of(args.border, source_frame, at);
        has_source[turn] = at.valid;
        xs[turn] = tile.read(args.x, x, at);
        residuals[turn] = has_residual ? tile.read(args.residual, residual, at) : Raw{};
      }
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
    }
  }
};

}  // namespace dlops::norm
