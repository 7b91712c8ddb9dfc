// RMSNorm of dense channels. A few neighbouring lanes hold a whole pixel in registers, and add
// their squares by shuffles. A block takes a single step, so all its reads are under way at once.
#pragma once

#include "activation.h"
#include "norm/border.h"

namespace dlops::norm {

template <class Config>
struct RmsInWave {
  using Args = RmsArgs;
  using Share = Tile<Config>;
  static constexpr int kChannels = Share::kChannels, kUnroll = Config::unroll;
  static constexpr int kTiles = Config::tiles, kMostColumns = Config::columns;
  static_assert(kMostColumns <= kWaveSize);

  // A parameter of each channel. Neighbouring lanes read neighbouring entries.
  struct Table {
    Vector<f32, 4> quads[kChannels / 4][kTiles * kMostColumns];

    DLOPS_DEVICE void set(u32 channel, float value) {
      quads[channel % kChannels / 4][channel / kChannels].word[channel % 4] = bit_cast<u32>(value);
    }
    DLOPS_DEVICE void get(u32 vector, float (&values)[kChannels]) const {
      DLOPS_UNROLL
      for (int first = 0; first < kChannels; first += 4) {
        const Vector<f32, 4> quad = quads[first / 4][vector];
        DLOPS_UNROLL
        for (int at = 0; at < 4; ++at) values[first + at] = quad[at];
      }
    }
  };
  struct Shared {
    Table weight, bias;
  };

  // Calls visit(index) with `tile` on each of the pixel's tiles.
  template <class Visit>
  DLOPS_DEVICE static void for_each_tile(const Args& args, Share& tile, const Visit& visit) {
    DLOPS_UNROLL
    for (u32 index = 0; index < kTiles; ++index) {
      if (index > 0 && index >= args.norm.tiles) break;
      tile.go_to_tile(index);
      visit(index);
    }
  }

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const Walk& walk = args.walk;
    if (block_number(walk.blocks) >= walk.blocks.count) return;
    Share tile(walk, block_number(walk.blocks));
    const PaddedReader<Share> padded(tile, args.border);
    if (padded.frame_is_zeros()) {
      return for_each_tile(args, tile, [&](u32) { padded.write_zeros(tile.cursor(args.out)); });
    }

    typename Share::Raw xs[kTiles];
    u32 zeros = 0;
    for_each_tile(args, tile, [&](u32 index) {
      zeros = padded.read(tile.cursor(args.x, padded.frame()), 0, xs[index]);
    });
    DLOPS_NO_UNROLL
    for (u32 channel = thread_index(); channel < walk.channels; channel += Config::threads) {
      const Fetched weight(args.norm.weight, channel), bias(args.norm.bias, channel);
      shared.weight.set(channel, weight.value_or(1.f));
      shared.bias.set(channel, bias.value_or(-0.f));
    }
    block_barrier();

    float squares[kUnroll] = {}, rstd[kUnroll];
    for_each_tile(args, tile, [&](u32 index) {
      DLOPS_UNROLL
      for (int at = 0; at < Share::kStepElements; ++at) {
        float& sum = squares[at / kChannels];
        sum = fused_multiply_add(xs[index][at], xs[index][at], sum);
      }
    });
    DLOPS_NO_UNROLL
    for (u32 apart = 1; apart < walk.columns; apart *= 2) {
      DLOPS_UNROLL
      for (float& sum : squares) sum += read_lane(sum, lane_index() ^ apart);
    }
    DLOPS_UNROLL
    for (int turn = 0; turn < kUnroll; ++turn) {
      const float mean = fused_multiply_add(squares[turn], args.norm.per_channel, args.norm.eps);
      rstd[turn] = fast_reciprocal(square_root(mean));
    }

    for_each_tile(args, tile, [&](u32 index) {
      float weight[kChannels], bias[kChannels];
      const u32 vector = tile.has_channel(0) ? index * walk.columns + tile.column : 0;
      shared.weight.get(vector, weight);
      shared.bias.get(vector, bias);
      typename Share::Values values;
      DLOPS_UNROLL
      for (int at = 0; at < Share::kStepElements; ++at) {
        const float normalised = xs[index][at] * rstd[at / kChannels];
        values[at] = fused_multiply_add(normalised, weight[at % kChannels], bias[at % kChannels]);
      }
      activate_all(args.activation, values);
      padded.clear(zeros, values);
      tile.write_step(tile.cursor(args.out), 0, values);
    });
  }
};

}  // namespace dlops::norm
