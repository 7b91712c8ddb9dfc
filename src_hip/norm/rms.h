// RMSNorm and LayerNorm of any view, by single elements: a block takes whole pixels.
//
// It sweeps their tiles once for each sum and once to write. rms_wave.h serves dense channels.
#pragma once

#include "norm/border.h"
#include "norm/pixel_terms.h"
#include "norm/totals.h"

namespace dlops::norm {

// What both directions do to the positions of one step.
template <class Config>
struct PixelStep {
  using Share = Tile<Config>;
  static constexpr int kChannels = Share::kChannels, kUnroll = Config::unroll;
  static_assert(Share::kAccess == Access::strided);

  struct Sums {
    Pair of_turn[kUnroll];

    DLOPS_DEVICE Sums operator+(Sums other) const {
      DLOPS_UNROLL
      for (int turn = 0; turn < kUnroll; ++turn) {
        other.of_turn[turn] = other.of_turn[turn] + of_turn[turn];
      }
      return other;
    }
  };

  Share tile;
  const RmsTerms& norm;
  Sums* const table;
  typename Share::Raw xs;
  Terms terms[kUnroll] = {};
  float weight[kChannels], bias[kChannels];

  DLOPS_DEVICE PixelStep(const Walk& walk, const RmsTerms& norm, Sums* table)
      : tile(walk, block_number(walk.blocks)), norm(norm), table(table) {}

  // Calls visit() with `tile` on each of the pixels' tiles.
  template <class Visit>
  DLOPS_DEVICE void sweep(const Visit& visit) {
    DLOPS_NO_UNROLL
    for (u32 index = 0; index < norm.tiles; ++index) {
      tile.go_to_tile(index);
      visit();
    }
  }

  DLOPS_DEVICE void read_parameters() {
    const RmsTerms& vectors = reread(norm);
    tile.read_owned(vectors.weight, 1.f, weight);
    tile.read_owned(vectors.bias, -0.f, bias);
  }

  // Keeps the stand-in for a missing channel out of a sum.
  DLOPS_DEVICE float once(float term, int element) const {
    return tile.has_channel(Share::owner(element)) ? term : 0.f;
  }

  DLOPS_DEVICE float normalised(int element) const {
    return terms[element / kChannels].apply(xs[element]);
  }

  DLOPS_DEVICE float affine(float normalised, int element) const {
    return fused_multiply_add(normalised, weight[element % kChannels], bias[element % kChannels]);
  }

  // Turns each thread's sums for its positions into those of all channels.
  DLOPS_DEVICE Sums add_columns(const Sums& sums) const {
    block_barrier();  // the previous sums have been read
    if (tile.in_block()) table[tile.column * tile.walk.rows + tile.row] = sums;
    add_rows<Config::threads>(table, tile.walk.columns, tile.walk.rows);
    return table[tile.in_block() ? tile.row : 0];
  }

  // Finds `terms`. `read()` fills `xs` from the current tile.
  template <class Read>
  DLOPS_DEVICE void measure(const Read& read) {
    DLOPS_NO_UNROLL
    for (u32 finds_centre = norm.centred;; finds_centre = false) {
      Sums moments{};
      sweep([&] {
        read();
        DLOPS_UNROLL
        for (int at = 0; at < Share::kStepElements; ++at) {
          const int turn = at / kChannels;
          add_moments(moments.of_turn[turn], once(xs[at] - terms[turn].mean, at));
        }
      });
      moments = add_columns(moments);
      DLOPS_UNROLL
      for (int turn = 0; turn < kUnroll; ++turn) {
        terms[turn] = pixel_terms(norm, terms[turn].mean, moments.of_turn[turn]);
        if (finds_centre) terms[turn].mean = moments.of_turn[turn].first * norm.per_channel;
      }
      if (!finds_centre) break;
    }
  }
};

template <class Config>
struct RmsNormalizeStep {
  using Args = RmsArgs;
  using Step = PixelStep<Config>;
  using Share = Tile<Config>;

  struct Shared {
    typename Step::Sums table[Config::threads];
  };

  DLOPS_DEVICE static void take_step(const Args& args, Shared& shared, u32 step) {
    Step pixels(args.walk, args.norm, shared.table);
    Share& tile = pixels.tile;
    const PaddedReader<Share> padded(tile, args.border);
    if (padded.frame_is_zeros()) {
      return pixels.sweep([&] { tile.write_step(tile.cursor(args.out), step, {}); });
    }

    const auto read = [&] {
      return padded.read(tile.cursor(args.x, padded.frame()), step, pixels.xs);
    };
    pixels.measure(read);
    pixels.sweep([&] {
      const u32 zeros = read();
      pixels.read_parameters();
      typename Share::Values values;
      DLOPS_UNROLL
      for (int at = 0; at < Share::kStepElements; ++at) {
        values[at] = pixels.affine(pixels.normalised(at), at);
      }
      activate_all(args.activation, values);
      padded.clear(zeros, values);
      tile.write_step(tile.cursor(args.out), step, values);
    });
  }
};

template <class Config>
struct RmsGradientStep {
  using Args = RmsGradientArgs;
  using Step = PixelStep<Config>;
  using Share = Tile<Config>;
  static constexpr int kChannels = Share::kChannels;

  struct Shared {
    typename Step::Sums table[Config::threads];
    Pair sums[Config::threads * kChannels];
  };

  // From the current tile of x and dy to the normalised x and dz.
  DLOPS_DEVICE static void prepare(const Args& args, Step& pixels, u32 step,
                                   typename Share::Values& n, typename Share::Values& dz) {
    typename Share::Raw dys;
    pixels.tile.read_step(pixels.tile.cursor(args.x), step, pixels.xs);
    pixels.tile.read_step(pixels.tile.cursor(args.dy), step, dys);
    pixels.read_parameters();
    DLOPS_UNROLL
    for (int at = 0; at < Share::kStepElements; ++at) {
      n[at] = pixels.normalised(at);
      dz[at] = pixels.affine(n[at], at);
    }
    pass_back(args.activation, dz, dys);
  }

  DLOPS_DEVICE static void take_step(const Args& args, Shared& shared, u32 step) {
    Step pixels(args.walk, args.norm, shared.table);
    Share& tile = pixels.tile;
    typename Share::Values n = {}, dz = {};
    const auto weighted = [&](int at) { return pixels.weight[at % kChannels] * dz[at]; };

    pixels.measure([&] { tile.read_step(tile.cursor(args.x), step, pixels.xs); });
    typename Step::Sums tilt{};
    pixels.sweep([&] {
      prepare(args, pixels, step, n, dz);
      Pair sums[kChannels] = {};
      tile.for_present(step, [&](int at) {
        add_product(sums[at % kChannels], dz[at], n[at]);
        add_product(tilt.of_turn[at / kChannels], pixels.once(weighted(at), at), n[at]);
      });
      save_sums(tile, reread(args).sums, shared.sums, sums, step == 0);
    });
    tilt = pixels.add_columns(tilt);

    pixels.sweep([&] {
      prepare(args, pixels, step, n, dz);
      DLOPS_UNROLL
      for (int at = 0; at < Share::kStepElements; ++at) {
        const int turn = at / kChannels;
        const PixelGradient gradient(args.norm, pixels.terms[turn], tilt.of_turn[turn]);
        dz[at] = gradient.of(weighted(at), n[at]);
      }
      tile.write_step(tile.cursor(args.dx), step, dz);
    });
  }
};

// Nothing is carried from one step to the next.
template <class Step>
struct RmsKernel : Step {
  DLOPS_DEVICE static void run(const typename Step::Args& args, typename Step::Shared& shared) {
    if (block_number(args.walk.blocks) >= args.walk.blocks.count) return;
    DLOPS_NO_UNROLL
    for (u32 step = 0; step < args.walk.steps; ++step) Step::take_step(reread(args), shared, step);
  }
};

template <class Config>
using RmsNormalize = RmsKernel<RmsNormalizeStep<Config>>;
template <class Config>
using RmsGradient = RmsKernel<RmsGradientStep<Config>>;

}  // namespace dlops::norm
