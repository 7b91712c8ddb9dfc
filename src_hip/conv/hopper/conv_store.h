// The warps of a convolution that move residuals and results between shared and global memory.
#pragma once

#include "conv/hopper/conv_block.h"
#include "conv/moments.h"

namespace dlops::hopper {

template <class Config>
struct ConvStore {
  using T = typename Config::T;
  using Block = ConvBlock<Config>;
  using Args = typename Block::Args;
  using Shared = typename Block::Shared;
  using Tile = typename Block::Tile;

  static constexpr int kVector = 16 / sizeof(T), kThreads = Block::kStoreWarps * kWaveSize;
  // One instruction moves all the tile's channels of its pixels: memory takes long runs faster.
  static constexpr int kLanesPerPixel = Block::kResultRows * 8;
  // Winograd's tile has four rows of results for each pixel.
  static constexpr int kRows = Config::planes == 1 ? 1 : 4;
  static constexpr int kVectorsPerLane = 8;
  static constexpr int kPixelsAtOnce = kWaveSize / kLanesPerPixel;
  static constexpr int kPartPixels = kVectorsPerLane * kPixelsAtOnce;
  static_assert(Config::tile_pixels % kPartPixels == 0);

  struct Vectors {
    u32 shared[kVectorsPerLane];
    Vector<T, kVector>* global[kVectorsPerLane];
    bool exists[kVectorsPerLane];
  };

  // Calls `move(vectors)` for this warp's share of a tile. A thread always gets the same vectors of
  // shared memory, so one tile's stores and the next one's residual need no barrier between them.
  template <class Move>
  static DLOPS_DEVICE void for_own_vectors(const Args& args, Shared& shared, const Tile& tile,
                                           const OutputView& view, u32 warp, int row,
                                           const Move& move) {
    constexpr int kNowhere = -0x7fffffff - 1;
    const Phase& phase = tile.phase;
    const u32 lane = lane_index(), vector = lane % kLanesPerPixel;
    const int channel = tile.first_channel + vector * kVector;
    const bool has_channel =
        vector * kVector < Config::tile_channels && channel < args.out_channels;
    Vector<T, kVector>* const base =
        settled(static_cast<Vector<T, kVector>*>(view.data) +
                (static_cast<int>(tile.group) * view.group_stride + channel / kVector));
    const u32 results = vector_address(shared_address(shared.results[vector / 8]),
                                       lane / kLanesPerPixel, vector % 8);
    DLOPS_NO_UNROLL
    for (u32 first = warp * kPartPixels; first < Config::tile_pixels;
         first += Block::kStoreWarps * kPartPixels) {
      const u32 index = tile.first_pixel + first + lane;
      Pixel pixel = pixel_at(phase.walk, index);
      pixel.at[1] = pixel.at[1] * kRows + row;
      const bool exists = index < phase.pixels && pixel.at[2] < phase.out_width &&
                          (kRows == 1 || pixel.at[1] < args.out_height);
      const int own_offset = exists ? offset_in(view, pixel) : kNowhere;
      Vectors vectors;
      DLOPS_UNROLL
      for (int turn = 0; turn < kVectorsPerLane; ++turn) {
        const u32 down = turn * kPixelsAtOnce;
        const int offset = read_lane(static_cast<u32>(own_offset), down + lane / kLanesPerPixel);
        vectors.shared[turn] = ((results + first * kRowBytes) ^ down % 8 * 16) + down * kRowBytes;
        vectors.global[turn] = base + offset;
        vectors.exists[turn] = offset != kNowhere && has_channel;
      }
      move(vectors);
    }
  }

  // For a channels-first result. A lane takes one pixel, so that a store writes a run of a plane.
  static DLOPS_DEVICE void store_planes(const Args& args, Shared& shared, const Tile& tile,
                                        u32 warp) {
    const Phase& phase = tile.phase;
    const int channels = min_of<int>(args.out_channels - tile.first_channel, Config::tile_channels);
    const int corner = tile.group * phase.out.group_stride + tile.first_channel * args.plane_stride;
    DLOPS_NO_UNROLL
    for (u32 row = warp * kWaveSize + lane_index(); row < Config::tile_pixels; row += kThreads) {
      const Pixel pixel = pixel_at(phase.walk, tile.first_pixel + row);
      if (tile.first_pixel + row >= phase.pixels || pixel.at[2] >= phase.out_width) continue;
      T* to = static_cast<T*>(phase.out.data) + (corner + offset_in(phase.out, pixel));
      DLOPS_NO_UNROLL
      for (int first = 0; first < channels; first += 2 * kVector) {
        const u32 vector = first / kVector, results = shared_address(shared.results[vector / 8]);
        u32 words[2][4];
        DLOPS_UNROLL
        for (int at = 0; at < 2; ++at)
          load_16_bytes(words[at], vector_address(results, row, vector % 8 + at));
        DLOPS_UNROLL
        for (int at = 0; at < 2 * kVector; ++at, to += args.plane_stride) {
          const u32 word = words[at / kVector][at % kVector * sizeof(T) / 4];
          store_element_if<sizeof(T)>(first + at < channels, to, word >> at * sizeof(T) % 4 * 8);
        }
      }
    }
    // Other threads fetch the next residual into what this one has read.
    if (args.residual.data != nullptr) barrier_of<kThreads>();
  }

  static DLOPS_DEVICE void fetch(const Vectors& vectors) {
    DLOPS_UNROLL
    for (int turn = 0; turn < kVectorsPerLane; ++turn) {
      if (vectors.exists[turn]) start_copy_16_bytes(vectors.shared[turn], vectors.global[turn]);
    }
  }

  // The planner keeps each block on one tile of channels.
  static DLOPS_DEVICE void write_moments(const Args& args, Shared& shared, u32 thread,
                                         const Spread<T>& spread) {
    QuadMoments* const found = reinterpret_cast<QuadMoments*>(shared.results);
    barrier_of<kThreads>();
    found[2 * thread] = spread.moments(0);
    found[2 * thread + 1] = spread.moments(1);
    barrier_of<kThreads>();
    if (thread >= kTileQuads) return;
    QuadMoments total = found[thread];
    DLOPS_UNROLL
    for (int at = kTileQuads; at < 2 * kThreads; at += kTileQuads) {
      total = merged(total, found[at + thread]);
    }
    args.moments[block_x() * kTileQuads + thread] = total;
  }

  static DLOPS_DEVICE void run(const Args& args, Shared& shared, u32 warp) {
    const bool emits_stats = Config::emits_stats && args.moments != nullptr;
    Spread<T> spread;
    const auto store = [&](const Vectors& vectors) {
      Vector<T, kVector> values[kVectorsPerLane];
      DLOPS_UNROLL
      for (int turn = 0; turn < kVectorsPerLane; ++turn) {
        load_16_bytes(values[turn].word, vectors.shared[turn]);
      }
      DLOPS_UNROLL
      for (int turn = 0; turn < kVectorsPerLane; ++turn) {
        if (vectors.exists[turn]) store_16_bytes(vectors.global[turn], values[turn].word);
      }
      if constexpr (Config::emits_stats) {
        if (emits_stats) spread.add(values, vectors.exists);
      }
    };

    u32 lap = 0;
    for (u32 index = block_x() / Block::kCluster; index < args.tiles; index += args.clusters) {
      const Tile tile = Block::tile_at(args, index);
      DLOPS_NO_UNROLL
      for (int turn = 0; turn < kRows; ++turn, lap ^= 1) {
        const int row = kRows == 1 ? 0 : turn ^ 1;  // in the order that winograd.h finishes them
        if (args.residual.data != nullptr) {
          for_own_vectors(args, shared, tile, args.residual, warp, row,
                          [](const Vectors& vectors) { fetch(vectors); });
          finish_copies();
        }
        arrive(shared_address(&shared.results_free));
        wait(shared_address(&shared.results_full), lap);
        if (kRows == 1 && !Config::emits_stats && args.plane_stride != 0) {
          store_planes(args, shared, tile, warp);
        } else {
          for_own_vectors(args, shared, tile, tile.phase.out, warp, row, store);
        }
      }
    }
    if constexpr (Config::emits_stats) {
      if (emits_stats) write_moments(args, shared, warp * kWaveSize + lane_index(), spread);
    }
  }
};

}  // namespace dlops::hopper
