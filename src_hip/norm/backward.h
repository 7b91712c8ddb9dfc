// The two passes of GroupNorm's and BatchNorm's backward.
//
// With n the normalised x, dz the gradient before the activation, and means over a group:
//   dx = rstd * (weight * dz - mean(weight * dz) - n * mean(weight * dz * n))
#pragma once

#include "norm/terms.h"
#include "norm/tile.h"
#include "norm/totals.h"

namespace dlops::norm {

// Walks a chunk, and calls visit(position, x, dz). `kFirstPass` reads forwards, and the residual.
template <class Config, bool kFirstPass, class ChannelTerms, class Visit>
DLOPS_DEVICE void visit_gradients(const GradientArgs& args, const Tile<Config>& tile,
                                  const ChannelTerms* terms, const Visit& visit) {
  using Share = Tile<Config>;
  using Raw = typename Share::Raw;
  constexpr int kElements = Share::kElements, kUnroll = Config::unroll;
  const bool has_residual = kFirstPass && args.residual.data != nullptr;
  const auto* const x = tile.origin(args.x);
  const auto* const dy = tile.origin(args.dy);
  const auto* const residual = tile.origin(args.residual);
  DLOPS_NO_UNROLL
  for (u32 done = 0; done < args.walk.steps; ++done) {
    const u32 step = kFirstPass ? done : args.walk.steps - 1 - done;
    Raw xs[kUnroll], dys[kUnroll], residuals[kUnroll];
    DLOPS_UNROLL
    for (int turn = 0; turn < kUnroll; ++turn) {
      const Position at = tile.position(step, turn);
      xs[turn] = tile.read(args.x, x, at);
      dys[turn] = tile.read(args.dy, dy, at);
      residuals[turn] = has_residual ? tile.read(args.residual, residual, at) : Raw{};
    }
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
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const u32 block = block_number(args.walk.blocks);
    if (block >= args.walk.blocks.count) return;
    const Share tile(args.walk, block);
    DLOPS_NO_UNROLL
    for (u32 local = thread_index(); local < tile.channels_present(); local += Config::threads) {
      shared.terms[local] = terms_of(args.norm, tile.sample(), tile.tile_start + local);
    }
    Terms terms[Share::kChannels];
    tile.take_owned(shared.terms, terms);

    auto* const dresidual = tile.origin(args.out);
    Pair sums[Share::kChannels] = {};
    visit_gradients<Config, true>(args, tile, terms, [&](Position at, const auto& x, auto& dz) {
      DLOPS_UNROLL
      for (int element = 0; element < Share::kElements; ++element) {
        const int owned = Share::owner(element);
        sums[owned] =
            sums[owned] + Pair{dz[element], dz[element] * (x[element] - terms[owned].mean)};
      }
      if (args.out.data != nullptr) tile.write(args.out, dresidual, at, dz);
    });

    block_barrier();  // the sums take the terms' place
    tile.add_over_rows(shared.sums, sums);
    DLOPS_NO_UNROLL
    for (u32 local = thread_index(); local < tile.channels_present(); local += Config::threads) {
      const float rstd = rstd_of(args.norm, tile.sample(), tile.tile_start + local);
      tile.partial(args.sums, local) = {shared.sums[local].first, shared.sums[local].second * rstd};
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

  DLOPS_DEVICE static GradientTerms gradient_terms(const Args& args, u32 sample, u32 channel) {
    const i64 group = i64{sample} * args.groups + args.norm.group_width.divide(channel);
    const Pair means = args.group_means == nullptr ? Pair{} : args.group_means[group];
    const float rstd = rstd_of(args.norm, sample, channel);
    return {terms_of(args.norm, sample, channel), rstd * means.first, rstd * (rstd * means.second)};
  }

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const Blocks& blocks = args.walk.blocks;
    if (block_number(blocks) >= blocks.count) return;
    const Share tile(args.walk, blocks.count - 1 - block_number(blocks));
    DLOPS_NO_UNROLL
    for (u32 local = thread_index(); local < tile.channels_present(); local += Config::threads) {
      shared.terms[local] = gradient_terms(args, tile.sample(), tile.tile_start + local);
    }
    GradientTerms terms[Share::kChannels];
    tile.take_owned(shared.terms, terms);

    auto* const dx = tile.origin(args.out);
    visit_gradients<Config, false>(args, tile, terms, [&](Position at, const auto& x, auto& dz) {
      DLOPS_UNROLL
      for (int element = 0; element < Share::kElements; ++element) {
        const GradientTerms& own = terms[Share::owner(element)];
        dz[element] *= own.scale;
        if (args.group_means != nullptr) {
          dz[element] -= fused_multiply_add(own.tilt, x[element] - own.mean, own.offset);
        }
      }
      tile.write(args.out, dx, at, dz);
    });
  }
};

}  // namespace dlops::norm
