// RMSNorm over channels, in one pass: a block takes whole pixels.
//
// With single elements, a block sweeps the tiles once for each sum and once to write; each sweep
// starts on the tile that the last one left in registers. With vectors, which only the gradient
// takes here (see rms_wave.h), one tile holds all the channels, and the next step is read during
// this one.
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
  u32 tile_index = 0;
  typename Share::Raw xs;
  float rstd[kUnroll];
  float weight[kChannels], bias[kChannels];

  DLOPS_DEVICE PixelStep(const Walk& walk, const RmsTerms& norm)
      : tile(walk, block_number(walk.blocks)), norm(norm) {}

  DLOPS_DEVICE u32 tiles() const { return kLoneTile ? 1 : norm.tiles; }

  DLOPS_DEVICE void go_to_tile(u32 index) {
    tile_index = index;
    tile.go_to_tile(index);
  }

  // Moves a cursor from the first tile to the current one.
  DLOPS_DEVICE Cursor in_tile(Cursor image) const {
    if constexpr (!kLoneTile) image.origin += tile_index * kChannels * image.owned_channel;
    return image;
  }

  DLOPS_DEVICE void read_parameters() {
    const RmsTerms& terms = reread(norm);
    tile.read_owned(terms.weight, 1.f, weight);
    tile.read_owned(terms.bias, -0.f, bias);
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
        go_to_tile(index);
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
    go_to_tile(index);
    read(step);
    read_parameters();
    keep();
    DLOPS_UNROLL
    for (int at = 0; at < Share::kStepElements; ++at) x[at] = xs[at];
  }
};

template <class Config>
struct RmsNormalizeSteps {
  using Args = RmsArgs;
  using Step = PixelStep<Config>;
  using Share = Tile<Config>;
  static_assert(!Step::kLoneTile);

  struct Shared {
    typename Step::Sums tables[2][Config::threads];
  };

  DLOPS_DEVICE static void take_steps(const Args& args, Shared& shared, u32 first, u32 end) {
    Step pixels(args.walk, args.norm);
    Share& tile = pixels.tile;
    const PaddedReader<Share> padded(tile, args.border);
    const Cursor out = tile.cursor(args.out);
    if (padded.frame_is_zeros()) {
      DLOPS_NO_UNROLL
      for (u32 index = 0; first == 0 && index < pixels.tiles(); ++index) {
        pixels.go_to_tile(index);
        padded.write_zeros(pixels.in_tile(out));
      }
      return;
    }

    const Cursor x = tile.cursor(args.x, padded.frame());
    u32 zeros = 0, zeros_read = 0;
    const auto read = [&](u32 step) {
      zeros_read = padded.read(pixels.in_tile(x), step, pixels.xs);
    };
    const auto keep = [&] { zeros = zeros_read; };
    DLOPS_NO_UNROLL
    for (u32 step = first; step < end; ++step) {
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
        tile.write_step(pixels.in_tile(out), step, values);
        if (index == 0) break;
      }
    }
  }
};

// With n the normalised x: dx = rstd * (weight * dz - n * mean over channels of weight * dz * n).
template <class Config>
struct RmsGradientSteps {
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

  DLOPS_DEVICE static void take_steps(const Args& args, Shared& shared, u32 first, u32 end) {
    Step pixels(args.walk, args.norm);
    Share& tile = pixels.tile;
    const Cursor x = tile.cursor(args.x), dy = tile.cursor(args.dy), dx = tile.cursor(args.dx);
    typename Share::Raw dys, gradients;
    typename Share::Values n, dz;
    Pair sums[kChannels] = {};
    const auto read = [&](u32 step) {
      tile.read_step(pixels.in_tile(x), step, pixels.xs);
      tile.read_step(pixels.in_tile(dy), step, dys);
    };
    const auto keep = [&] { gradients = dys; };
    // From x and dy to the normalised x and dz.
    const auto prepare = [&] {
      DLOPS_UNROLL
      for (int at = 0; at < Share::kStepElements; ++at) {
        n[at] *= pixels.rstd[at / kChannels];
        dz[at] = pixels.affine(n[at], at);
      }
      take_slopes(args.activation, dz);
      DLOPS_UNROLL
      for (int at = 0; at < Share::kStepElements; ++at) dz[at] *= gradients[at];
    };
    if constexpr (Step::kLoneTile) {
      read(0);
      pixels.read_parameters();
    }

    DLOPS_NO_UNROLL
    for (u32 step = first; step < end; ++step) {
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
        if constexpr (!Step::kLoneTile) flush(reread(args), shared, tile, sums, step == 0);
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
        tile.write_step(pixels.in_tile(dx), step, dz);
        if (index == pixels.tiles()) break;
        pixels.revisit(index, step, read, keep, n);
        prepare();
      }
    }
    if constexpr (Step::kLoneTile) flush(args, shared, tile, sums, true);
  }
};

// Only a lone tile carries anything from one step to the next.
template <class Steps>
struct RmsKernel : Steps {
  DLOPS_DEVICE static void run(const typename Steps::Args& args, typename Steps::Shared& shared) {
    if (block_number(args.walk.blocks) >= args.walk.blocks.count) return;
    if constexpr (Steps::Step::kLoneTile) {
      Steps::take_steps(args, shared, 0, args.walk.steps);
    } else {
      DLOPS_NO_UNROLL
      for (u32 step = 0; step < args.walk.steps; ++step) {
        Steps::take_steps(reread(args), shared, step, step + 1);
      }
    }
  }
};

template <class Config>
using RmsNormalize = RmsKernel<RmsNormalizeSteps<Config>>;
template <class Config>
using RmsGradient = RmsKernel<RmsGradientSteps<Config>>;

}  // namespace dlops::norm
