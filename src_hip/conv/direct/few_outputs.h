// Up to four filters on the matrix units: forward, and backward-data of a layer with few input
// channels. The columns of a product are four horizontal taps of four filters, so each input is
// read from LDS once. The epilogue shifts the taps' sums into place and adds them.
#pragma once

#include "conv/direct/tiles.h"

namespace dlops {

template <class Config>
struct FewOutputs {
  using Args = DirectArgs;
  using T = typename Config::T;
  using Filters = Vector<f32, 4>;
  static constexpr int kSide = Config::side, kSpread = Config::spread, kRows = Config::rows;
  static constexpr int kWide = ceil_div(kSide, 4), kChannels = Config::channels;
  static constexpr int kAcross = Config::waves_across, kDown = DirectSlabs::kWaves / kAcross;
  static constexpr int kInputColumns = 16 * kAcross;
  static constexpr int kOutputColumns = kSpread * (kInputColumns - ceil_div(kSide - 1, kSpread));
  static constexpr int kRowsAtOnce = Config::rows_at_once;
  static_assert(kRows % kSpread == 0 && kRows % kRowsAtOnce == 0);

  union Shared {
    WideTile<inputs_under(kRows* kDown, kSide, 1, kSpread), kInputColumns, kChannels> x;
    Filters taps[kDown * kRowsAtOnce][kInputColumns][kSide | 1];
  };

  // Operands are [channel / 16][depth][height][kWide].
  DLOPS_DEVICE static const char* weight_at(const Args& args, u32 operand, u32 part, u32 slot,
                                            u32 term) {
    const u32 batch = operand / (kSide * kWide), column = part * fragment::kRun + slot;
    const i32 channel = batch / args.tiling.depth_taps * 16 + term;
    const i32 width = operand % kWide * 4 + column / 4, filter = column % 4;
    if (filter >= args.out.channels || width >= kSide || channel >= args.x.channels) return nullptr;
    return args.weight.at(0, filter, channel, batch % args.tiling.depth_taps,
                          operand / kWide % kSide, width);
  }

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const Corner corner = args.tiling.output_corner(block_x());
    Products sums[kRows][kWide] = {};
    DLOPS_NO_UNROLL
    for (i32 depth = 0; depth < args.tiling.depth_taps; ++depth) {
      Corner source = args.tiling.input_corner(corner, 1, depth, args.x);
      if (source.frame < 0) continue;
      source.row /= kSpread;
      source.column /= kSpread;
      DLOPS_NO_UNROLL
      for (i32 channel = 0; channel < args.x.channels; channel += 16) {
        const u32 in_tile = u32(channel) % kChannels;
        if (in_tile == 0) {
          block_barrier();
          shared.x.stage(args.x, source, channel, kChannels);
        }
        Operand weights[kSide * kWide];
        load_packed(args, u32(channel) / 16 * args.tiling.depth_taps + depth, weights);
        if (in_tile == 0) await_tiles();
        multiply(shared, in_tile, weights, sums);
      }
    }

    DLOPS_NO_UNROLL
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      block_barrier();
      take_rows(sums, shared);
      block_barrier();
      store_rows(args, shared, corner, first);
    }
  }

 private:
  DLOPS_DEVICE static u32 wave_row() { return wave_index() / kAcross; }
  DLOPS_DEVICE static u32 wave_column() { return wave_index() % kAcross * 16; }

  DLOPS_DEVICE static void multiply(const Shared& shared, u32 channel,
                                    const Operand (&weights)[kSide * kWide],
                                    Products (&sums)[kRows][kWide]) {
    each_row_and_tap<kRows, kSide, 1, kSpread>(
        [&](int row) {
          return shared.x.template operand<Side::rows, Lines::of_indices>(
              wave_row() * (kRows / kSpread) + row, wave_column(), channel);
        },
        [&](const Operand& input, int row, int height) {
          DLOPS_UNROLL
          for (int which = 0; which < kWide; ++which) {
            fragment::multiply<T>(input, weights[height * kWide + which], sums[row][which]);
          }
        });
  }

  // Writes the first rows to LDS, and moves the others up.
  DLOPS_DEVICE static void take_rows(Products (&sums)[kRows][kWide], Shared& shared) {
    DLOPS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      DLOPS_UNROLL
      for (int at = 0; at < kWide * fragment::kSums; at += 4) {
        const int which = at / fragment::kSums, sum = at % fragment::kSums;
        float values[4];
        DLOPS_UNROLL
        for (int filter = 0; filter < 4; ++filter) values[filter] = sums[row][which][sum + filter];
        if (row < kRowsAtOnce) {
          const u32 width =
              4 * which + (fragment::part() * fragment::kRun + sum % fragment::kRun) / 4;
          auto& pixel = shared.taps[wave_row() * kRowsAtOnce + row]
                                   [wave_column() + fragment::row(sum / fragment::kRun)];
          if (width < kSide) pixel[width] = Filters::rounded(values);
        } else {
          DLOPS_UNROLL
          for (int filter = 0; filter < 4; ++filter) {
            sums[row - kRowsAtOnce][which][sum + filter] = values[filter];
          }
        }
      }
    }
  }

  DLOPS_DEVICE static void store_rows(const Args& args, const Shared& shared, Corner corner,
                                      int first_row) {
    DLOPS_NO_UNROLL
    for (u32 at = thread_index(); at < kDown * kRowsAtOnce * kOutputColumns; at += kDirectThreads) {
      const u32 line = at / kOutputColumns, column = at % kOutputColumns;
      Corner pixel = corner;
      pixel.row += line / kRowsAtOnce * kRows + first_row + line % kRowsAtOnce;
      pixel.column += column;
      if (!args.out.has_row(pixel.row) || !args.out.has_column(pixel.column)) continue;

      float values[4] = {};
      DLOPS_UNROLL
      for (int step = 0; step < ceil_div(kSide, kSpread); ++step) {
        const u32 input = ceil_div(column, kSpread) + step, width = input * kSpread - column;
        const Filters tap = width < kSide ? shared.taps[line][input][width] : Filters{};
        DLOPS_UNROLL
        for (int filter = 0; filter < 4; ++filter) values[filter] += tap[filter];
      }
      store_pixel(args, pixel, values);
    }
  }

  DLOPS_DEVICE static void store_pixel(const Args& args, Corner pixel, float (&values)[4]) {
    const auto each_filter = [&](const auto& visit) {
      DLOPS_UNROLL
      for (int filter = 0; filter < 4; ++filter) {
        if (filter < args.out.channels) visit(filter);
      }
    };
    if (args.bias.data != nullptr) {
      each_filter([&](int filter) { values[filter] += channel_value(args.bias, filter, 0); });
    }
    if (args.residual.data != nullptr) {
      each_filter([&](int filter) {
        values[filter] += to_float(*reinterpret_cast<const T*>(args.residual.at(pixel, filter)));
      });
    }
    activate_all(args.activation, values);
    char* to = args.out.at(pixel, 0);
    each_filter([&](int filter) {
      *reinterpret_cast<T*>(to + i64{filter} * args.out.channel_stride) =
          from_float<T>(values[filter]);
    });
  }
};

template <class Config>
using FewOutputsPack = PackWeights<FewOutputs<Config>>;

}  // namespace dlops
