// RMSNorm over channels, in one pass: a block takes whole pixels.
//
// With vectors, one tile holds all the channels, and the next step is read during this one. With
// single elements, a block sweeps the tiles once for each sum and once to write; each sweep starts
// on the tile that the last one left in registers.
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
  static constexpr bool kLoneTile = Share::kReadsVectors;
  static_assert(Share::kPixels == 1);

  struct alignas(8) Sums {
    float of_turn[kUnroll];

    DLOPS_DEVICE Sums operator+(Sums other) const {
      DLOPS_UNROLL
      for (int turn = 0; turn < kUnroll; ++turn) other.of_turn[turn] += of_turn[turn];
      return other;
    }
  };

  Share tile;
  const RmsTerms& norm;
  typename Share::Raw xs;
  float rstd[kUnroll];
  float weight[kChannels], bias[kChannels];

  DLOPS_DEVICE PixelStep(const Walk& walk, const RmsTerms& norm)
      : tile(walk, block_number(walk.blocks)), norm(norm) {}

  DLOPS_DEVICE u32 tiles() const { return kLoneTile ? 1 : norm.tiles; }

  DLOPS_DEVICE void read_parameters() {
    tile.read_owned(norm.weight, 1.f, weight);
    tile.read_owned(norm.bias, -0.f, bias);
  }

  // Keeps the stand-in for a missing channel out of a sum.
  DLOPS_DEVICE float once(float term, int element) const {
    return kLoneTile || tile.has_channel(Share::owner(element)) ? term : 0.f;
  }

  DLOPS_DEVICE float affine(float normalised, int element) const {
    return fused_multiply_add(normalised, weight[element % kChannels], bias[element % kChannels]);
  }

  // Turns each thread's sums for its positions into their means over all channels. Calls must
  // alternate between two tables, since a slow thread may still be reading the last one.
  DLOPS_DEVICE Sums average(Sums* table, Sums sums) const {
    if (tile.in_block()) table[tile.column * tile.walk.rows + tile.row] = sums;
    add_rows<Config::threads>(table, tile.walk.columns, tile.walk.rows);
    sums = table[tile.in_block() ? tile.row : 0];
    DLOPS_UNROLL
    for (int turn = 0; turn < kUnroll; ++turn) sums.of_turn[turn] *= norm.per_channel;
    return sums;
  }

  // Finds rstd, and leaves the last tile in `x`. `read(step)` fills `xs` from the current tile, and
  // `keep()` saves what else it filled, before it is called for the next step.
  template <class Read, class Keep>
  DLOPS_DEVICE void measure(Sums* table, u32 step, const Read& read, const Keep& keep,
                            typename Share::Values& x) {
    Sums squares{};
    DLOPS_NO_UNROLL
    for (u32 index = 0; index < tiles(); ++index) {
      if constexpr (!kLoneTile) {
        tile.go_to_tile(index);
        read(step);
      }
      DLOPS_UNROLL
      for (int at = 0; at < Share::kStepElements; ++at) {
        x[at] = xs[at];
        float& sum = squares.of_turn[at / kChannels];
        const float counted = once(x[at], at);
        sum = fused_multiply_add(counted, counted, sum);
      }
    }
    keep();
    if constexpr (!kLoneTile) read_parameters();
    if (kLoneTile && step + 1 < tile.walk.steps) read(step + 1);
    squares = average(table, squares);
    DLOPS_UNROLL
    for (int turn = 0; turn < kUnroll; ++turn) {
      rstd[turn] = fast_reciprocal(square_root(squares.of_turn[turn] + norm.eps));
    }
  }

  // Puts another tile of the same step in `x`.
  template <class Read, class Keep>
  DLOPS_DEVICE void revisit(u32 index, u32 step, const Read& read, const Keep& keep,
                            typename Share::Values& x) {
    tile.go_to_tile(index);
    read(step);
    read_parameters();
    keep();
    DLOPS_UNROLL
    for (int at = 0; at < Share::kStepElements; ++at) x[at] = xs[at];
  }
};

template <class Config>
struct RmsNormalize {
  using Args = RmsArgs;
  using Step = PixelStep<Config>;
  using Share = Tile<Config>;

  struct Shared {
    typename Step::Sums tables[2][Config::threads];
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    if (block_number(args.walk.blocks) >= args.walk.blocks.count) return;
    Step pixels(args.walk, args.norm);
    Share& tile = pixels.tile;
    const PaddedReader<Share> padded(tile, args.border);
    if (padded.frame_is_zeros()) {
      DLOPS_NO_UNROLL
      for (u32 index = 0; index < pixels.tiles(); ++index) {
        tile.go_to_tile(index);
        padded.write_zeros(tile.cursor(args.out));
      }
      return;
    }

    u32 zeros = 0, zeros_read = 0;
    const auto read = [&](u32 step) {
      zeros_read = padded.read(tile.cursor(args.x, padded.frame()), step, pixels.xs);
    };
    const auto keep = [&] { zeros = zeros_read; };
    if constexpr (Step::kLoneTile) {
      read(0);
      pixels.read_parameters();
    }
    DLOPS_NO_UNROLL
    for (u32 step = 0; step < args.walk.steps; ++step) {
      typename Share::Values values;
      pixels.measure(shared.tables[step % 2], step, read, keep, values);
      DLOPS_NO_UNROLL
      for (u32 index = pixels.tiles() - 1;; pixels.revisit(--index, step, read, keep, values)) {
        DLOPS_UNROLL
        for (int at = 0; at < Share::kStepElements; ++at) {
          values[at] = pixels.affine(values[at] * pixels.rstd[at / Share::kElements], at);
        }
        activate_all(args.activation, values);
        padded.clear(zeros, values);
        tile.write_step(tile.cursor(args.out), step, values);
        if (index == 0) break;
      }
    }
  }
};

// With n the normalised x: dx = rstd * (weight * dz - n * mean over channels of weight * dz * n).
template <class Config>
struct RmsGradient {
  using Args = RmsGradientArgs;
  using Step = PixelStep<Config>;
  using Share = Tile<Config>;
  static constexpr int kChannels = Share::kChannels;

  struct Shared {
    typename Step::Sums squares[Config::threads], tilts[Config::threads];
    Pair sums[Config::threads * kChannels];
  };

  // Moves the threads' sums for the current tile into the block's partials.
  DLOPS_DEVICE static void flush(const Args& args, Shared& shared, const Share& tile,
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
    Share& tile = pixels.tile;
    typename Share::Raw dys;
    typename Share::Values n, dz;
    Pair sums[kChannels] = {};
    const auto read = [&](u32 step) {
      tile.read_step(tile.cursor(args.x), step, pixels.xs);
      tile.read_step(tile.cursor(args.dy), step, dys);
    };
    const auto keep = [&] {
      DLOPS_UNROLL
      for (int at = 0; at < Share::kStepElements; ++at) dz[at] = dys[at];
    };
    // From x and dy to the normalised x and dz.
    const auto prepare = [&] {
      typename Share::Values z;
      DLOPS_UNROLL
      for (int at = 0; at < Share::kStepElements; ++at) {
        n[at] *= pixels.rstd[at / kChannels];
        z[at] = pixels.affine(n[at], at);
      }
      undo_activation(args.activation, z, dz);
    };
    if constexpr (Step::kLoneTile) {
      read(0);
      pixels.read_parameters();
    }

    DLOPS_NO_UNROLL
    for (u32 step = 0; step < args.walk.steps; ++step) {
      pixels.measure(shared.squares, step, read, keep, n);
      typename Step::Sums tilt{};
      DLOPS_NO_UNROLL
      for (u32 index = pixels.tiles() - 1;; pixels.revisit(--index, step, read, keep, n)) {
        prepare();
        tile.for_present(step, [&](int at) {
          const float product = dz[at] * n[at];
          sums[at % kChannels] = sums[at % kChannels] + Pair{dz[at], product};
          tilt.of_turn[at / kChannels] += pixels.once(pixels.weight[at % kChannels] * product, at);
        });
        if constexpr (!Step::kLoneTile) flush(args, shared, tile, sums, step == 0);
        if (index == 0) break;
      }
      tilt = pixels.average(shared.tilts, tilt);

      DLOPS_NO_UNROLL
      for (u32 index = 1;; ++index) {
        DLOPS_UNROLL
        for (int at = 0; at < Share::kStepElements; ++at) {
          const int turn = at / kChannels;
          dz[at] = pixels.rstd[turn] *
                   (pixels.weight[at % kChannels] * dz[at] - n[at] * tilt.of_turn[turn]);
        }
        tile.write_step(tile.cursor(args.dx), step, dz);
        if (index == pixels.tiles()) break;
        pixels.revisit(index, step, read, keep, n);
        prepare();
      }
    }
    if constexpr (Step::kLoneTile) flush(args, shared, tile, sums, true);
  }
};

}  // namespace dlops::norm
