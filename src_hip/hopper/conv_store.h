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
  static constexpr int kVectorsPerLane = 8;
  // A part is one block of channels of 32 pixels.
  static constexpr int kOwnParts = ceil_div(Block::kOwnPixels, kWaveSize) * Block::kOwnBlocks;

  struct Vectors {
    u32 shared[kVectorsPerLane];
    Vector<T, 8>* global[kVectorsPerLane];
    bool exists[kVectorsPerLane];
  };

  // Calls `move(vectors)` for this warp's parts of one warpgroup's results. A thread always gets
  // the same vectors of shared memory, so one tile's stores and the next one's residual need no
  // barrier between them.
  template <class Move>
  static DLOPS_DEVICE void for_own_vectors(const Args& args, Shared& shared, const Tile& tile,
                                           const OutputView& view, u32 warpgroup, u32 warp,
                                           const Move& move) {
    constexpr int kNowhere = -0x7fffffff - 1;
    const Phase& phase = tile.phase;
    const u32 lane = lane_index(), results = shared_address(shared.results[warpgroup]);
    const int end_channel =
        min_of<int>(args.out_channels, tile.first_channel + Config::tile_channels);
    // The warps' turns go on from one warpgroup to the next, which evens out their shares.
    constexpr u32 kShift = Block::kStoreWarps - kOwnParts % Block::kStoreWarps;
    DLOPS_NO_UNROLL
    for (u32 part = (warp + warpgroup * kShift) % Block::kStoreWarps; part < kOwnParts;
         part += Block::kStoreWarps) {
      const u32 block = part % Block::kOwnBlocks, first = part / Block::kOwnBlocks * kWaveSize;
      const u32 index = tile.pixel_of(warpgroup) + first + lane;
      const Pixel pixel = pixel_at(phase.walk, index);
      const bool exists =
          first + lane < Block::kOwnPixels && index < phase.pixels && pixel.at[2] < phase.out_width;
      const int own_offset =
          !exists ? kNowhere
                  : pixel.sample * view.sample_stride + pixel.at[0] * view.stride[0] +
                        pixel.at[1] * view.stride[1] + pixel.at[2] * view.stride[2];
      const int channel = tile.channel_of(warpgroup) + block * kBlockChannels + lane % 8 * 8;
      Vector<T, 8>* const base = static_cast<Vector<T, 8>*>(view.data) +
                                 (static_cast<int>(tile.group) * view.group_stride + channel / 8);
      const u32 rows = results + (block * Block::kOwnPixels + first) * kRowBytes;
      Vectors vectors;
      DLOPS_UNROLL
      for (int turn = 0; turn < kVectorsPerLane; ++turn) {
        const u32 owner = turn * 4 + lane / 8;
        const int offset = read_lane(static_cast<u32>(own_offset), owner);
        vectors.shared[turn] = result_address(rows, owner, lane % 8);
        vectors.global[turn] = base + offset;
        vectors.exists[turn] = offset != kNowhere && channel < end_channel;
      }
      move(vectors);
    }
  }

  // Hands a warpgroup its memory for tile `index`, with the residual in it.
  static DLOPS_DEVICE void prepare(const Args& args, Shared& shared, u32 index, u32 warpgroup,
                                   u32 warp) {
    const u32 free = shared_address(shared.results_free + warpgroup);
    if (args.residual.data == nullptr) return arrive(free);
    for_own_vectors(args, shared, Block::tile_at(args, index), args.residual, warpgroup, warp,
                    [](const Vectors& vectors) {
                      DLOPS_UNROLL
                      for (int turn = 0; turn < kVectorsPerLane; ++turn) {
                        if (vectors.exists[turn])
                          start_copy_16_bytes(vectors.shared[turn], vectors.global[turn]);
                      }
                    });
    arrive_after_copies(free);
  }

  static DLOPS_DEVICE void store(const Args& args, Shared& shared, const Tile& tile, u32 warpgroup,
                                 u32 warp, Spread<T>& spread) {
    for_own_vectors(args, shared, tile, tile.phase.out, warpgroup, warp,
                    [&](const Vectors& vectors) {
                      Vector<T, 8> values[kVectorsPerLane];
                      DLOPS_UNROLL
                      for (int turn = 0; turn < kVectorsPerLane; ++turn)
                        load_16_bytes(values[turn].word, vectors.shared[turn]);
                      DLOPS_UNROLL
                      for (int turn = 0; turn < kVectorsPerLane; ++turn) {
                        if (vectors.exists[turn])
                          store_16_bytes(vectors.global[turn], values[turn].word);
                      }
                      if (Config::emits_stats && args.moments != nullptr)
                        spread.add(values, vectors.exists);
                    });
  }

  // One warpgroup writes its next results while those of the other are stored.
  static DLOPS_DEVICE void run(const Args& args, Shared& shared, u32 warp) {
    Spread<T> spreads[Block::kWarpgroups];
    u32 index = block_x() / Block::kCluster;
    DLOPS_NO_UNROLL
    for (u32 warpgroup = 0; warpgroup < Block::kWarpgroups; ++warpgroup)
      prepare(args, shared, index, warpgroup, warp);
    for (u32 lap = 0; index < args.tiles; lap ^= 1) {
      const Tile tile = Block::tile_at(args, index);
      index += args.clusters;
      DLOPS_UNROLL
      for (u32 warpgroup = 0; warpgroup < Block::kWarpgroups; ++warpgroup) {
        wait(shared_address(shared.results_full + warpgroup), lap);
        store(args, shared, tile, warpgroup, warp, spreads[warpgroup]);
        if (index < args.tiles) prepare(args, shared, index, warpgroup, warp);
      }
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
