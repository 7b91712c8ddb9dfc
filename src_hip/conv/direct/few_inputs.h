// Up to four input channels on the matrix units. In LDS a pixel has four channels, so the 16 terms
// of an operand are four neighbouring taps.
#pragma once

#include "conv/direct/tiles.h"
#include "conv/reduce_partials.h"

namespace dlops {

// The input under `kOutputRows` rows of 16 outputs, in cells of two neighbouring pixels. With an
// odd stride each pixel is in two cells, so that every pair of taps is 16 aligned bytes.
//
// A filter of odd width leaves half a cell over. With `kExact` that half is zeros, from a second
// copy of the cells, so that a NaN reaches only the outputs that read it.
template <class Config, int kOutputRows, bool kExact>
struct ThinTile {
  static constexpr int kSide = Config::side, kStride = Config::stride;
  static constexpr int kSteps = ceil_div(kSide, 4), kCellStep = kStride % 2 ? 1 : 2;
  static constexpr int kRows = inputs_under(kOutputRows, kSide, kStride);
  static constexpr int kColumns = inputs_under(16, 4 * kSteps, kStride);
  static constexpr int kCells = ceil_div(kColumns, kCellStep);
  static constexpr bool kHalves = kExact && kSide % 2;
  static_assert(4 * kSteps - kSide <= 1);
  using Pixel = Vector<u32, 2>;

  alignas(16) Pixel cells[1 + kHalves][kRows * kCells][2];

  DLOPS_DEVICE void load(const DirectImage& image, Corner corner) {
    constexpr int kPixels = kRows * kColumns, kRounds = ceil_div(kPixels, kDirectThreads);
    const char* base = image.at(corner, 0);
    u32 values[kRounds][4];
    DLOPS_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const u32 at = round * kDirectThreads + thread_index();
      const u32 row = at / kColumns, column = at % kColumns;
      const bool inside = at < kPixels && image.has_row(corner.row + row) &&
                          image.has_column(corner.column + column);
      const u32 offset = row * image.row_stride + column * image.column_stride;
      DLOPS_UNROLL
      for (int channel = 0; channel < 4; ++channel) {
        const u32 from = offset + channel * u32(image.channel_stride);
        values[round][channel] =
            load_or_zero<2>(base, inside && channel < image.channels ? from : kNowhere).word[0];
      }
    }
    DLOPS_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const u32 at = round * kDirectThreads + thread_index(), column = at % kColumns;
      if (at >= kPixels) break;
      const u32 cell = at / kColumns * kCells + column / kCellStep, half = column % kCellStep;
      const u32(&channels)[4] = values[round];
      const Pixel pixel{{channels[0] | channels[1] << 16, channels[2] | channels[3] << 16}};
      cells[0][cell][half] = pixel;
      if (kCellStep == 1 && column > 0) cells[0][cell - 1][1] = pixel;
      if constexpr (kHalves) {
        cells[1][cell][half] = half ? Pixel{} : pixel;
        if (kCellStep == 1) cells[1][cell][1] = Pixel{};
      }
    }
  }

  // Taps 4 * step to 4 * step + 3 of 16 outputs.
  template <Side kOperandSide, Lines kLines>
  DLOPS_DEVICE Operand operand(u32 row, int step) const {
    return fragment::load<kOperandSide, kLines>([&](u32 output, u32 half) {
      const u32 copy = kHalves && step == kSteps - 1 ? half : 0;
      const u32 cell = output * (kStride / kCellStep) + (2 * step + half) * (2 / kCellStep);
      return reinterpret_cast<const char*>(cells[copy][row * kCells + cell]);
    });
  }
};

// Forward, and backward-data of a layer with few filters. The waves lie one above the other, and
// each goes through the block's filters 32 at a time.
template <class Config>
struct FewInputs {
  using Args = DirectArgs;
  using T = typename Config::T;
  static constexpr int kRows = Config::rows, kDepth = Config::depth, kSide = Config::side;
  static constexpr int kWide = 2, kStride = Config::stride;
  using Tile = ThinTile<Config, kRows * DirectSlabs::kWaves, true>;
  using Outputs = WideOutputs<T, kRows, kWide>;

  struct Shared {
    Tile frames[kDepth];
  };

  // Operands are [filter / 32][depth][step][height][kWide].
  DLOPS_DEVICE static const char* weight_at(const Args& args, u32 operand, u32 part, u32 slot,
                                            u32 term) {
    const u32 batch = operand / (kSide * kWide), plane = batch / Tile::kSteps;
    const i32 filter = plane / kDepth * 32 + Outputs::channel_of(operand % kWide, part, slot);
    const i32 width = batch % Tile::kSteps * 4 + term / 4, channel = term % 4;
    if (filter >= args.out.channels || width >= kSide || channel >= args.x.channels) return nullptr;
    return args.weight.at(0, filter, channel, plane % kDepth, operand / kWide % kSide, width);
  }

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    u32 block = block_x();
    const i32 first = args.slabs.count.peel(block) * args.slabs.outputs;
    const i32 end = min_of(first + args.slabs.outputs, args.out.channels);
    Corner corner = args.tiling.output_corner(block);
    DLOPS_UNROLL
    for (int depth = 0; depth < kDepth; ++depth) {
      const Corner source = args.tiling.input_corner(corner, kStride, depth, args.x);
      if (source.frame >= 0) shared.frames[depth].load(args.x, source);
    }
    block_barrier();

    corner.row += wave_index() * kRows;
    if (corner.row >= args.out.rows) return;
    DLOPS_NO_UNROLL
    for (i32 filter = first; filter < end; filter += 32) {
      Outputs outputs;
      DLOPS_NO_UNROLL
      for (int depth = 0; depth < kDepth; ++depth) {
        if (args.tiling.input_corner(corner, kStride, depth, args.x).frame < 0) continue;
        multiply(args, shared.frames[depth], u32(filter) / 32 * kDepth + depth, outputs);
      }
      outputs.store(args, corner, filter, end);
    }
  }

 private:
  DLOPS_DEVICE static void multiply(const Args& args, const Tile& tile, u32 plane,
                                    Outputs& outputs) {
    const u32 top = wave_index() * (kRows * kStride);
    DLOPS_NO_UNROLL
    for (int step = 0; step < Tile::kSteps; ++step) {
      Operand weights[kSide * kWide];
      load_packed(args, plane * Tile::kSteps + step, weights);
      each_row_and_tap<kRows, kSide, kStride>(
          [&](int row) {
            return tile.template operand<Side::rows, Lines::of_indices>(top + row, step);
          },
          [&](const Operand& input, int row, int height) {
            DLOPS_UNROLL
            for (int which = 0; which < kWide; ++which) {
              fragment::multiply<T>(input, weights[height * kWide + which],
                                    outputs.sums[row][which]);
            }
          });
    }
  }
};

template <class Config>
using FewInputsPack = PackWeights<FewInputs<Config>>;

// Backward-weight. A block sums 64 filters over its split's tiles, 16 filters in each wave. For a
// layer with few filters, the planner exchanges x and dy.
template <class Config>
struct FewInputsGradient {
  using Args = DirectGradientArgs;
  using T = typename Config::T;
  static constexpr int kRows = Config::rows, kDepth = Config::depth, kSide = Config::side;
  static constexpr int kStride = Config::stride;
  using Tile = ThinTile<Config, kRows, false>;
  using PlaneSums = Products[kSide][Tile::kSteps];

  struct Shared {
    Tile x[kDepth];
    WideTile<kRows, 16, 64> dy;
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const i32 slab_filter = block_x() * args.slabs.outputs;
    const i32 end = min_of(slab_filter + args.slabs.outputs, args.dy.channels);
    const i32 first = slab_filter + 16 * wave_index();

    PlaneSums sums[kDepth] = {};
    DLOPS_NO_UNROLL
    for (u32 tile = block_y(); tile < args.tiling.count; tile += args.splits) {
      const Corner corner = args.tiling.output_corner(tile);
      const auto source = [&](int depth) {
        return args.tiling.input_corner(corner, kStride, depth, args.x);
      };
      block_barrier();
      shared.dy.stage(args.dy, corner, slab_filter, args.slabs.outputs);
      DLOPS_UNROLL
      for (int depth = 0; depth < kDepth; ++depth) {
        if (source(depth).frame >= 0) shared.x[depth].load(args.x, source(depth));
      }
      await_tiles();
      if (first >= end) continue;

      Operand dy[kRows];
      DLOPS_UNROLL
      for (int row = 0; row < kRows; ++row) {
        dy[row] =
            shared.dy.template operand<Side::rows, Lines::of_terms>(row, 0, 16 * wave_index());
      }
      DLOPS_UNROLL
      for (int depth = 0; depth < kDepth; ++depth) {
        if (source(depth).frame >= 0) multiply(shared.x[depth], dy, sums[depth]);
      }
    }
    store(args, first, end, sums);
  }

 private:
  DLOPS_DEVICE static void multiply(const Tile& tile, const Operand (&dy)[kRows], PlaneSums& sums) {
    DLOPS_UNROLL
    for (int step = 0; step < Tile::kSteps; ++step) {
      each_row_and_tap<kRows, kSide, kStride>(
          [&](int row) {
            scheduling_fence();
            return tile.template operand<Side::columns, Lines::of_terms>(row, step);
          },
          [&](const Operand& x, int row, int height) {
            fragment::multiply<T>(dy[row], x, sums[height][step]);
          });
    }
  }

  DLOPS_DEVICE static void store(const Args& args, i32 first, i32 end,
                                 const PlaneSums (&sums)[kDepth]) {
    const i32 channels = args.x.channels, row_size = kSide * channels;
    DLOPS_UNROLL
    for (int at = 0; at < Tile::kSteps * fragment::kSums; ++at) {
      const int step = at / fragment::kSums, sum = at % fragment::kSums;
      const i32 filter = first + fragment::row(sum / fragment::kRun);
      const u32 term = 16 * step + fragment::column(sum % fragment::kRun);
      const i32 width = term / 4, channel = term % 4;
      if (filter >= end || width >= kSide || channel >= channels) continue;
      float* to = args.partials + block_y() * args.split_stride +
                  i64{filter} * (kDepth * kSide * row_size) + (width * channels + channel);
      DLOPS_UNROLL
      for (int row = 0; row < kDepth * kSide; ++row) {
        to[row * row_size] = sums[row / kSide][row % kSide][step][sum];
      }
    }
  }
};

}  // namespace dlops
