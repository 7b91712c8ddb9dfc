// RMSNorm over channels, in one pass: a block takes whole pixels, a tile of channels at a time.
// Each sweep over the tiles starts where the last one ended, so a lone tile is read only once.
#pragma once

#include "norm/border.h"
#include "norm/terms.h"
#include "norm/totals.h"

namespace dlops::norm {

// What both directions do to the positions of one step.
template <class Config>
struct PixelStep {
  using Share = Tile<Config>;
  static constexpr int kChannels = Share::kChannels, kUnroll = Config::unroll;
  static_assert(Share::kPixels == 1);
  using Table = float[Config::threads * kUnroll];

  Share tile;
  const RmsTerms& norm;
  typename Share::Raw xs[kUnroll];
  float rstd[kUnroll];
  float weight[kChannels], bias[kChannels];

  DLOPS_DEVICE PixelStep(const Walk& walk, const RmsTerms& norm)
      : tile(walk, block_number(walk.blocks)), norm(norm) {}

  // A lone tile's parameters stay in registers from the first step on.
  DLOPS_DEVICE void read_parameters(u32 step) {
    if (step > 0 && norm.tiles == 1) return;
    tile.read_owned(norm.weight, 1.f, weight);
    tile.read_owned(norm.bias, -0.f, bias);
  }

  DLOPS_DEVICE float affine(float normalised, int owned) const {
    return fused_multiply_add(normalised, weight[owned], bias[owned]);
  }

  // Turns each thread's sums for its positions into their means over all channels.
  DLOPS_DEVICE void average(Table& table, float (&sums)[kUnroll]) const {
    const u32 width = tile.walk.rows * kUnroll, first = tile.in_block() ? tile.row * kUnroll : 0;
    block_barrier();  // the previous results have been read
    DLOPS_UNROLL
    for (int turn = 0; turn < kUnroll; ++turn) {
      if (tile.in_block()) table[tile.column * width + first + turn] = sums[turn];
    }
    add_rows<Config::threads>(table, tile.walk.columns, width);
    DLOPS_UNROLL
    for (int turn = 0; turn < kUnroll; ++turn) sums[turn] = table[first + turn] * norm.per_channel;
  }

  // Sweeps forwards. `read_x()` fills `xs` from the current tile.
  template <class Read>
  DLOPS_DEVICE void measure(Table& table, const Read& read_x) {
    float squares[kUnroll] = {};
    DLOPS_NO_UNROLL
    for (u32 index = 0; index < norm.tiles; ++index) {
      tile.go_to_tile(index);
      read_x();
      DLOPS_UNROLL
      for (int at = 0; at < kUnroll * kChannels; ++at) {
        const float x = xs[at / kChannels][at % kChannels];
        squares[at / kChannels] = fused_multiply_add(x, x, squares[at / kChannels]);
      }
    }
    average(table, squares);
    DLOPS_UNROLL
    for (int turn = 0; turn < kUnroll; ++turn) {
      rstd[turn] = fast_reciprocal(square_root(squares[turn] + norm.eps));
    }
  }
};

template <class Config>
struct RmsNormalize {
  using Args = RmsArgs;
  using Step = PixelStep<Config>;
  static constexpr int kChannels = Step::kChannels, kUnroll = Config::unroll;

  struct Shared {
    typename Step::Table table;
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    if (block_number(args.walk.blocks) >= args.walk.blocks.count) return;
    Step pixels(args.walk, args.norm);
    auto& tile = pixels.tile;
    const Sources sources(args.border, tile.frame);
    DLOPS_NO_UNROLL
    for (u32 step = 0; step < args.walk.steps; ++step) {
      bool has_source[kUnroll] = {};
      const auto read_x = [&] {
        char* const x = tile.origin(args.x, sources.frame());
        DLOPS_UNROLL
        for (int turn = 0; turn < kUnroll; ++turn) {
          const Position at = sources.of(tile.position(step, turn));
          has_source[turn] = at.valid;
          pixels.xs[turn] = tile.read(args.x, x, at);
        }
      };
      pixels.measure(shared.table, read_x);

      DLOPS_NO_UNROLL
      for (u32 index = args.norm.tiles; index-- > 0;) {
        tile.go_to_tile(index);
        if (index + 1 < args.norm.tiles) read_x();
        pixels.read_parameters(step);
        DLOPS_UNROLL
        for (int turn = 0; turn < kUnroll; ++turn) {
          float values[kChannels] = {};
          if (has_source[turn]) {
            DLOPS_UNROLL
            for (int owned = 0; owned < kChannels; ++owned) {
              values[owned] = pixels.affine(pixels.xs[turn][owned] * pixels.rstd[turn], owned);
            }
            activate_all(args.activation, values);
          }
          tile.write(args.out, tile.origin(args.out), tile.position(step, turn), values);
        }
      }
    }
  }
};

// With n the normalised x: dx = rstd * (weight * dz - n * mean over channels of weight * dz * n).
template <class Config>
struct RmsGradient {
  using Args = RmsGradientArgs;
  using Step = PixelStep<Config>;
  static constexpr int kChannels = Step::kChannels, kUnroll = Config::unroll;

  struct Shared {
    typename Step::Table table;
    Pair sums[Config::threads * kChannels];
  };

  // Moves the threads' sums for the current tile into the block's partials.
  DLOPS_DEVICE static void flush(const Args& args, Shared& shared, const Tile<Config>& tile,
                                 Pair (&sums)[kChannels], bool first) {
    block_barrier();  // the previous tile's totals have been read
    tile.add_over_rows(shared.sums, sums);
    DLOPS_NO_UNROLL
    for (u32 local = thread_index(); local < tile.channels_present(); local += Config::threads) {
      Pair& partial = tile.partial(args.sums, local);
      partial = first ? shared.sums[local] : partial + shared.sums[local];
    }
    DLOPS_UNROLL
    for (int owned = 0; owned < kChannels; ++owned) sums[owned] = {};
  }

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    if (block_number(args.walk.blocks) >= args.walk.blocks.count) return;
    Step pixels(args.walk, args.norm);
    auto& tile = pixels.tile;
    const u32 tiles = args.norm.tiles;
    Pair sums[kChannels] = {};
    DLOPS_NO_UNROLL
    for (u32 step = 0; step < args.walk.steps; ++step) {
      typename Tile<Config>::Raw dys[kUnroll];
      const auto read_both = [&] {
        tile.read_step(args.x, tile.origin(args.x), step, pixels.xs);
        tile.read_step(args.dy, tile.origin(args.dy), step, dys);
      };
      pixels.measure(shared.table, read_both);

      // A backward sweep adds up, and then a forward one writes.
      float n[kUnroll][kChannels], dz[kUnroll][kChannels], tilt[kUnroll] = {};
      DLOPS_NO_UNROLL
      for (u32 visit = 0; visit < 2 * tiles; ++visit) {
        const bool adding = visit < tiles;
        tile.go_to_tile(adding ? tiles - 1 - visit : visit - tiles);
        if (visit == tiles) {
          pixels.average(shared.table, tilt);
        } else {
          if (visit > 0) read_both();
          pixels.read_parameters(step);
          DLOPS_UNROLL
          for (int turn = 0; turn < kUnroll; ++turn) {
            // Without eps, the zeros that stand for a missing position have no finite rstd.
            const float rstd = tile.position(step, turn).valid ? pixels.rstd[turn] : 0.f;
            float z[kChannels];
            DLOPS_UNROLL
            for (int owned = 0; owned < kChannels; ++owned) {
              n[turn][owned] = pixels.xs[turn][owned] * rstd;
              z[owned] = pixels.affine(n[turn][owned], owned);
              dz[turn][owned] = dys[turn][owned];
            }
            undo_activation(args.activation, z, dz[turn]);
          }
        }
        DLOPS_UNROLL
        for (int turn = 0; turn < kUnroll; ++turn) {
          float dx[kChannels];
          DLOPS_UNROLL
          for (int owned = 0; owned < kChannels; ++owned) {
            const float scaled = pixels.weight[owned] * dz[turn][owned];
            if (adding) {
              sums[owned] = sums[owned] + Pair{dz[turn][owned], dz[turn][owned] * n[turn][owned]};
              tilt[turn] += scaled * n[turn][owned];
            }
            dx[owned] = pixels.rstd[turn] * (scaled - n[turn][owned] * tilt[turn]);
          }
          if (!adding) tile.write(args.dx, tile.origin(args.dx), tile.position(step, turn), dx);
        }
        if (adding && (tiles > 1 || step + 1 == args.walk.steps)) {
          flush(args, shared, tile, sums, tiles == 1 || step == 0);
        }
      }
    }
  }
};

}  // namespace dlops::norm
