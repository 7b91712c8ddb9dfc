// The two passes of GroupNorm's and BatchNorm's backward.
//
// With n the normalised x, dz the gradient before the activation, and means over a group:
//   dx = rstd * (weight * dz - mean(weight * dz) - n * mean(weight * dz * n))
#pragma once

#include "norm/terms.h"
#include "norm/tile.h"
#include "norm/totals.h"

namespace dlops::norm {

// Walks a chunk, and calls visit(position, x, dz). `set_up()` fills `terms` while the first reads
// are under way.
template <class Config, bool kForwards, class OwnTerms, class SetUp, class Visit>
DLOPS_DEVICE void visit_gradients(const GradientArgs& args, const Tile<Config>& tile,
                                  const OwnTerms* terms, const SetUp& set_up, const Visit& visit) {
  using Share = Tile<Config>;
  using Raw = typename Share::Raw;
  constexpr int kElements = Share::kElements, kUnroll = Config::unroll;
  const bool has_residual = args.residual.data != nullptr;
  char* const x = tile.origin(args.x);
  char* const dy = tile.origin(args.dy);
  char* const residual = tile.origin(args.residual);
  Raw xs[kUnroll], dys[kUnroll], residuals[kUnroll] = {};
  const auto read = [&](u32 step) {
    tile.read_step(args.x, x, step, xs);
    tile.read_step(args.dy, dy, step, dys);
    if (has_residual) tile.read_step(args.residual, residual, step, residuals);
  };
  u32 step = kForwards ? 0 : args.walk.steps - 1;
  read(step);
  set_up();
  DLOPS_NO_UNROLL
  for (;; read(kForwards ? ++step : --step)) {
    DLOPS_UNROLL
    for (int turn = 0; turn < kUnroll; ++turn) {
      const Position position = tile.position(step, turn);
      if (!position.valid) continue;
      float z[kElements], dz[kElements];
      DLOPS_UNROLL
      for (int at = 0; at < kElements; ++at) {
        z[at] = terms[Share::owner(at)].apply(xs[turn][at]);
        if (has_residual) z[at] += residuals[turn][at];
        dz[at] = dys[turn][at];
      }
      undo_activation(args.activation, z, dz);
      visit(position, xs[turn], dz);
    }
    if (step == (kForwards ? args.walk.steps - 1 : 0)) break;
  }
}

template <class Config>
struct GradientSums {
  using Args = GradientArgs;
  using Share = Tile<Config>;

  struct Shared {
    union {
      Terms terms[kMaxTileChannels];
      Pair sums[Config::threads * Share::kChannels];
    };
    float rstds[kMaxTileChannels];
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const u32 block = block_number(args.walk.blocks);
    if (block >= args.walk.blocks.count) return;
    const Share tile(args.walk, block);
    char* const dresidual = tile.origin(args.out);
    Terms terms[Share::kChannels];
    Pair sums[Share::kChannels] = {};
    const auto set_up = [&] {
      tile.share_out(shared.terms, terms, [&](u32 channel) {
        const ChannelTerms found = terms_of(args.norm, tile.sample(), channel);
        shared.rstds[channel - tile.tile_start] = found.rstd;
        return found.terms;
      });
    };
    const auto add = [&](Position at, const auto& x, auto& dz) {
      DLOPS_UNROLL
      for (int element = 0; element < Share::kElements; ++element) {
        const int owned = Share::owner(element);
        const float centred = x[element] - terms[owned].mean;
        sums[owned] = sums[owned] + Pair{dz[element], dz[element] * centred};
      }
      if (args.out.data != nullptr) tile.write(args.out, dresidual, at, dz);
    };
    visit_gradients<Config, true>(args, tile, terms, set_up, add);

    block_barrier();  // the sums take the terms' place
    tile.add_over_rows(shared.sums, sums);
    DLOPS_NO_UNROLL
    for (u32 local = thread_index(); local < tile.channels_present(); local += Config::threads) {
      const Pair total = shared.sums[local];
      tile.partial(args.sums, local) = {total.first, total.second * shared.rstds[local]};
    }
  }
};

// Runs backwards, so that it begins with what the first pass left in cache.
template <class Config>
struct InputGradient {
  using Args = GradientArgs;
  using Share = Tile<Config>;

  // dx = scale * dz - offset - tilt * (x - mean)
  struct GradientTerms : Terms {
    float offset, tilt;
  };
  struct Shared {
    GradientTerms terms[kMaxTileChannels];
  };

  // The previous kernel is GradientTotals, so the images can be read before it ends.
  static constexpr bool kWaitsForStream = true;

  DLOPS_DEVICE static GradientTerms gradient_terms(const Args& args, u32 sample, u32 channel) {
    const i64 group = i64{sample} * args.groups + args.norm.group_width.divide(channel);
    const Pair means = args.group_means == nullptr ? Pair{} : args.group_means[group];
    const auto [terms, rstd] = terms_of(args.norm, sample, channel);
    return {terms, rstd * means.first, rstd * (rstd * means.second)};
  }

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const Blocks& blocks = args.walk.blocks;
    if (block_number(blocks) >= blocks.count) return;
    const Share tile(args.walk, blocks.count - 1 - block_number(blocks));
    char* const dx = tile.origin(args.out);
    GradientTerms terms[Share::kChannels];
    const auto set_up = [&] {
      wait_for_stream();
      tile.share_out(shared.terms, terms,
                     [&](u32 channel) { return gradient_terms(args, tile.sample(), channel); });
    };
    const auto write = [&](Position at, const auto& x, auto& dz) {
      DLOPS_UNROLL
      for (int element = 0; element < Share::kElements; ++element) {
        const GradientTerms& own = terms[Share::owner(element)];
        dz[element] *= own.scale;
        if (args.group_means != nullptr) {
          dz[element] -= fused_multiply_add(own.tilt, x[element] - own.mean, own.offset);
        }
      }
      tile.write(args.out, dx, at, dz);
    };
    visit_gradients<Config, false>(args, tile, terms, set_up, write);
  }
};

}  // namespace dlops::norm
