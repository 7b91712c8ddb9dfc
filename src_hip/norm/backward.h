// The two passes of GroupNorm's and BatchNorm's backward.
//
// With n the normalised x, dz the gradient before the activation, and means over a group:
//   dx = rstd * (weight * dz - mean(weight * dz) - n * mean(weight * dz * n))
#pragma once

#include "norm/terms.h"
#include "norm/tile.h"
#include "norm/totals.h"

namespace dlops::norm {

// Walks a chunk, and calls visit(step, x - mean, dz) while the next step is being read. `set_up()`
// fills `terms` while the first one is.
template <bool kForwards, class Dy, class Share, class OwnTerms, class SetUp, class Visit>
DLOPS_DEVICE void visit_gradients(const GradientArgs& args, const Share& tile,
                                  const OwnTerms* terms, const SetUp& set_up, const Visit& visit) {
  const Cursor x = tile.cursor(args.x), dy = tile.cursor(args.dy);
  typename Share::Raw xs;
  typename Share::template RawOf<Dy> dys;
  const auto read = [&](u32 step) {
    tile.read_step(x, step, xs);
    tile.read_step(dy, step, dys);
  };
  const auto step_after = [&](u32 done) { return kForwards ? done : args.walk.steps - 1 - done; };
  if (!args.images_are_ready) wait_for_stream();
  read(step_after(0));
  if (args.images_are_ready) wait_for_stream();
  set_up();
  DLOPS_NO_UNROLL
  for (u32 done = 0; done < args.walk.steps; ++done) {
    typename Share::Values centred, dz;
    DLOPS_UNROLL
    for (int at = 0; at < Share::kStepElements; ++at) {
      centred[at] = xs[at] - terms[Share::owner(at)].mean;
      dz[at] = terms[Share::owner(at)].apply(xs[at]);
    }
    // A wider dy takes the registers that a residual and an activation would need.
    constexpr bool kIsWide = sizeof(Dy) > sizeof(typename Share::T);
    if constexpr (!kIsWide) tile.add_step(reread(args).residual, step_after(done), xs, dz);
    const auto gradients = dys;
    if (done + 1 < args.walk.steps) read(step_after(done + 1));
    if constexpr (kIsWide) {
      pass_each_back<Activation::none>(dz, gradients);
    } else {
      pass_back(reread(args).activation, dz, gradients);
    }
    visit(step_after(done), centred, dz);
  }
}

template <class Config, class Dy>
struct GradientSumsOf {
  using Args = GradientArgs;
  using Share = Tile<Config>;

  struct Shared {
    union {
      Terms terms[Config::threads];
      Pair sums[Config::threads * Share::kChannels];
    };
    float rstds[Config::threads];
  };

  static constexpr bool kWaitsForStream = true;

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const u32 block = block_number(args.walk.blocks);
    if (block >= args.walk.blocks.count) return;
    const Share tile(args.walk, block);
    const Cursor out = tile.cursor(args.out);
    Terms terms[Share::kChannels];
    Pair sums[Share::kChannels] = {};
    const auto set_up = [&] {
      tile.share_out(shared.terms, terms, [&](u32 channel) {
        const ChannelTerms found = terms_of(args.norm, tile.sample(), channel);
        shared.rstds[channel - tile.tile_start] = found.rstd;
        return found.terms;
      });
    };
    const auto add = [&](u32 step, const auto& centred, auto& dz) {
      tile.for_present(step, [&](int at) {
        sums[Share::owner(at)] = sums[Share::owner(at)] + Pair{dz[at], dz[at] * centred[at]};
      });
      if (reread(args).is_only_pass) {
        DLOPS_UNROLL
        for (int at = 0; at < Share::kStepElements; ++at) dz[at] *= terms[Share::owner(at)].scale;
      }
      if (reread(args).out.data != nullptr) tile.write_step(out, step, dz);
    };
    visit_gradients<true, Dy>(args, tile, terms, set_up, add);

    block_barrier();  // the sums take the terms' place
    tile.add_over_rows(shared.sums, sums);
    if (const u32 local = thread_index(); local < tile.channels_present()) {
      const Pair total = shared.sums[local];
      tile.partial(args.sums, local) = {total.first, total.second * shared.rstds[local]};
    }
  }
};

template <class Config>
using GradientSums = GradientSumsOf<Config, typename Config::T>;
template <class Config>
using WideGradientSums = GradientSumsOf<Config, f32>;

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
    GradientTerms terms[Config::threads];
  };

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
    const Cursor dx = tile.cursor(args.out);
    GradientTerms terms[Share::kChannels];
    const auto set_up = [&] {
      tile.share_out(shared.terms, terms,
                     [&](u32 channel) { return gradient_terms(args, tile.sample(), channel); });
    };
    const auto write = [&](u32 step, const auto& centred, auto& dz) {
      DLOPS_UNROLL
      for (int at = 0; at < Share::kStepElements; ++at) {
        const GradientTerms& own = terms[Share::owner(at)];
        dz[at] *= own.scale;
        if (args.group_means != nullptr) {
          dz[at] -= fused_multiply_add(own.tilt, centred[at], own.offset);
        }
      }
      tile.write_step(dx, step, dz);
    };
    visit_gradients<false, typename Config::T>(args, tile, terms, set_up, write);
  }
};

}  // namespace dlops::norm
