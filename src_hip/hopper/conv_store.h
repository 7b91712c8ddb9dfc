// The warps of a convolution that move residuals and results between shared and global memory.
#pragma once

#include "hopper/conv_block.h"
#include "hopper/statistics.h"

namespace dlops::hopper {

template <class Config>
struct ConvStore {
  using T = typename Config::T;
  using Block = ConvBlock<Config>;
  using Args = typename Block::Args;
  using Shared = typename Block::Shared;
  using Tile = typename Block::Tile;
  static constexpr int kColumns = Block::kColumns;

  // Calls `move(vectors, warpgroup)` for this warp's share of a tile. A thread always gets the same
  // vectors of shared memory, so one tile's stores and the next one's residual need no barrier
  // between them.
  static constexpr int kVectorsPerLane = 8;
  struct Vectors {
    u32 shared[kVectorsPerLane];
    Vector<T, 8>* global[kVectorsPerLane];
    bool exists[kVectorsPerLane];
  };

  template <class Move>
  static DLOPS_DEVICE void for_own_vectors(const Args& args, Shared& shared, const Tile& tile,
                                           const OutputView& view, u32 warp, const Move& move) {
    constexpr int kNowhere = -0x7fffffff - 1;
    const Phase& phase = tile.phase;
    const u32 lane = lane_index();
    DLOPS_NO_UNROLL
    for (u32 part = warp; part < Block::kWarpgroups * ceil_div(kColumns, kWaveSize);
         part += Block::kStoreWarps) {
      const u32 warpgroup = part % Block::kWarpgroups,
                first = part / Block::kWarpgroups * kWaveSize;
      const u32 index = tile.pixel_of(warpgroup) + first + lane;
      const Pixel pixel = pixel_at(phase.walk, index);
      const bool exists =
          first + lane < kColumns && index < phase.pixels && pixel.at[2] < phase.out_width;
      const int own_offset =
          !exists ? kNowhere
                  : pixel.sample * view.sample_stride + pixel.at[0] * view.stride[0] +
                        pixel.at[1] * view.stride[1] + pixel.at[2] * view.stride[2];
      const int channel = tile.channel_of(warpgroup) + lane % 8 * 8;
      Vector<T, 8>* const base = static_cast<Vector<T, 8>*>(view.data) +
                                 (static_cast<int>(tile.group) * view.group_stride + channel / 8);
      Vectors vectors;
      DLOPS_UNROLL
      for (int turn = 0; turn < kVectorsPerLane; ++turn) {
        const u32 owner = turn * 4 + lane / 8;
        const int offset = read_lane(static_cast<u32>(own_offset), owner);
        vectors.shared[turn] = Block::result_address(shared, warpgroup, first + owner, lane % 8);
        vectors.global[turn] = base + offset;
        vectors.exists[turn] = offset != kNowhere && channel < args.out_channels;
      }
      move(vectors, warpgroup);
    }
  }

  static DLOPS_DEVICE void run(const Args& args, Shared& shared, u32 warp) {
    Spread<T> spreads[Block::kWarpgroups];
    u32 lap = 0;
    for (u32 index = block_x() / Block::kCluster; index < args.tiles;
         index += args.clusters, lap ^= 1) {
      const Tile tile = Block::tile_at(args, index);
      if (args.residual.data != nullptr) {
        for_own_vectors(args, shared, tile, args.residual, warp, [](const Vectors& vectors, u32) {
          DLOPS_UNROLL
          for (int turn = 0; turn < kVectorsPerLane; ++turn) {
            if (vectors.exists[turn])
              start_copy_16_bytes(vectors.shared[turn], vectors.global[turn]);
          }
        });
        finish_copies();
      }
      arrive(shared_address(&shared.results_free));
      wait(shared_address(&shared.results_full), lap);
      for_own_vectors(args, shared, tile, tile.phase.out, warp,
                      [&](const Vectors& vectors, u32 warpgroup) {
                        Vector<T, 8> values[kVectorsPerLane];
                        DLOPS_UNROLL
                        for (int turn = 0; turn < kVectorsPerLane; ++turn) {
                          load_16_bytes(values[turn].word, vectors.shared[turn]);
                        }
                        DLOPS_UNROLL
                        for (int turn = 0; turn < kVectorsPerLane; ++turn) {
                          if (vectors.exists[turn])
                            store_16_bytes(vectors.global[turn], values[turn].word);
                        }
                        if (Config::emits_stats && args.moments != nullptr) {
                          warpgroup == 0 ? spreads[0].add(values, vectors.exists)
                                         : spreads[1].add(values, vectors.exists);
                        }
                      });
    }
    if (Config::emits_stats && args.moments != nullptr) {
      // The planner keeps each block on one tile of channels.
      const u32 row = block_x() * Moments::kPerBlockAndChannels + warp * 4 + lane_index() / 8;
      Moments* const to = args.moments + row * kTileQuads + lane_index() % 8 * 2;
      spreads[0].write(to);
      spreads[1].write(to + kTileQuads / 2);
    }
  }
};

}  // namespace dlops::hopper
