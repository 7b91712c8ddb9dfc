// Forward and backward-data convolution on TMA and wgmma.
//
// The weights are the multiply's 64-row operand and the pixels its columns, so a tile may hold any
// multiple of 16 pixels, and the planner picks the one that fills the last wave of tiles.
// A block is persistent, and its warps have three roles:
//   warp 0      loads pixels and weights into two rings;
//   warps 4-11  multiply, and leave the finished tile in shared memory;
//   warps 1-3   fetch the residual into that memory, and write the tile out to any view.
#pragma once

#include "activation.h"
#include "hopper/pipeline.h"

namespace dlops::hopper {

template <class Config>
struct Conv {
  using T = typename Config::T;
  using Args = ConvArgsOf<Config::phases>;
  static constexpr bool kWaitsForStream = true;

  static constexpr int kWarpgroups = 2, kStoreWarps = 3;
  static constexpr int kMultiplyWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kChannelBlocks = Config::tile_channels / kBlockChannels;
  // The warpgroups divide the tile by channels if it has two blocks of them, else by pixels.
  static constexpr int kColumns = Config::tile_pixels * kChannelBlocks / kWarpgroups;
  static constexpr int kWeightStageBytes = kChannelBlocks * kBlockBytes;
  static constexpr int kResultBytes = kColumns * kRowBytes;
  static constexpr int kRingBytes = kTileMemoryBytes - kWarpgroups * kResultBytes;
  static constexpr int kCluster = Config::cluster;
  static_assert(kColumns % 16 == 0 && kChannelBlocks % kCluster == 0);

  struct Shared {
    u8 results[kWarpgroups][kResultBytes];
    u8 rings[kRingBytes];
    RingBarriers weights, pixels;
    u64 results_free, results_full;
  };

  struct Tile {
    const Phase& phase;
    u32 first_pixel, first_channel, group;
    int first_depth_tap, end_depth_tap;

    DLOPS_DEVICE u32 pixel_of(u32 warpgroup) const {
      return first_pixel + (kChannelBlocks == 1 ? warpgroup * kColumns : 0);
    }
    DLOPS_DEVICE u32 channel_of(u32 warpgroup) const {
      return first_channel + (kChannelBlocks == 1 ? 0 : warpgroup * kBlockChannels);
    }
  };

  static DLOPS_DEVICE u32 cluster_rank() { return block_x() % kCluster; }

  // The blocks of a cluster take neighbouring pixels, and share each load of weights.
  static DLOPS_DEVICE Tile tile_at(const Args& args, u32 index) {
    int number = 0;
    while (number + 1 < Config::phases && index >= args.phase[number].end_tile) ++number;
    if (number > 0) index -= args.phase[number - 1].end_tile;
    const Phase& phase = args.phase[number];
    const u32 channel = args.channel_tiles.peel(index) * Config::tile_channels;
    const u32 group = args.groups.peel(index);
    const u32 start = index * kCluster * Config::tile_pixels;

    // Depth taps that meet only padding are skipped: most of a valid conv's gradient at its ends.
    int first_tap = 0, end_tap = phase.filter.taps[0];
    if (phase.walk.is_3d) {
      const u32 end = min_of(start + kCluster * Config::tile_pixels, phase.pixels);
      const Pixel first = input_of(phase.walk, pixel_at(phase.walk, start));
      const Pixel last = input_of(phase.walk, pixel_at(phase.walk, end - 1));
      const int step = phase.filter.dilation[0];
      if (first.sample == last.sample) {
        while (first_tap < end_tap && last.at[0] + first_tap * step < 0) ++first_tap;
        while (first_tap < end_tap && first.at[0] + (end_tap - 1) * step >= phase.input_depth) {
          --end_tap;
        }
      }
    }
    return {phase,  start + cluster_rank() * Config::tile_pixels, channel, group, first_tap,
            end_tap};
  }

  static DLOPS_DEVICE Ring weight_ring(const Args& args, Shared& shared) {
    return {shared.weights, args.weight_stages, shared_address(shared.rings), kWeightStageBytes};
  }

  static DLOPS_DEVICE Ring pixel_ring(const Args& args, Shared& shared) {
    return {shared.pixels, args.pixel_stages,
            shared_address(shared.rings) + args.weight_stages * kWeightStageBytes,
            args.pixel_stage_bytes};
  }

  static DLOPS_DEVICE void load_weights(const Args& args, const Tile& tile, const Ring& ring,
                                        int in_channel, const int (&tap)[3]) {
    const Phase& phase = tile.phase;
    int at[5];
    DLOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      at[4 - axis] = phase.flipped[axis] ? phase.filter.taps[axis] - 1 - tap[axis] : tap[axis];
    }
    DLOPS_UNROLL
    for (int own = 0; own < kChannelBlocks / kCluster; ++own) {
      const u32 block = own + cluster_rank();
      const int out_channel = tile.first_channel + block * kBlockChannels;
      at[0] =
          (Config::transposed ? out_channel : in_channel) + tile.group * args.weight_group_step[0];
      at[1] =
          (Config::transposed ? in_channel : out_channel) + tile.group * args.weight_group_step[1];
      const u32 to = ring.data() + block * kBlockBytes;
      if constexpr (kCluster == 1) {
        load_box(to, &phase.weight, ring.full(), at);
      } else {
        load_box_for_pair(to, &phase.weight, ring.full(), at);
      }
    }
  }

  static DLOPS_DEVICE void load(const Args& args, Shared& shared) {
    Ring weights = weight_ring(args, shared), pixels = pixel_ring(args, shared);
    for (u32 index = block_x() / kCluster; index < args.tiles; index += args.clusters) {
      const Tile tile = tile_at(args, index);
      const Phase& phase = tile.phase;
      const Filter filter = phase.filter;
      const Pixel first = input_of(phase.walk, pixel_at(phase.walk, tile.first_pixel));
      for (int channel = 0; channel < args.in_channels; channel += kBlockChannels) {
        for (int d = tile.first_depth_tap; d < tile.end_depth_tap; ++d) {
          for (int h = 0; h < filter.taps[1]; ++h) {
            DLOPS_NO_UNROLL
            for (int w = 0; w < filter.taps[2]; ++w) {
              if (w == 0 || phase.taps_per_load == 1) {
                pixels.begin_fill(phase.load_bytes);
                load_pixels(
                    pixels.data(), phase.x, pixels.full(), phase.walk.is_3d, first,
                    tile.group * args.in_channels + channel,
                    {d * filter.dilation[0], h * filter.dilation[1], w * filter.dilation[2]});
                pixels.advance();
              }
              weights.begin_fill(kWeightStageBytes);
              load_weights(args, tile, weights, channel, {d, h, w});
              weights.advance();
            }
          }
        }
      }
    }
  }

  // The stages that the multiplies in flight read. Zero stands for none.
  struct Held {
    u32 weights = 0, pixels = 0;

    DLOPS_DEVICE void release() const {
      if constexpr (kCluster == 1) {
        if (weights != 0 && lane_index() == 0) arrive(weights);
      } else {
        if (weights != 0 && lane_index() < kCluster) arrive_in_block(weights, lane_index());
      }
      if (pixels != 0 && lane_index() == 0) arrive(pixels);
    }
  };

  template <int kSteps>
  static DLOPS_DEVICE void multiply_blocks(float (&sums)[kColumns / 2], const Phase& phase,
                                           int taps, u32 warpgroup, Ring& weights, Ring& pixels,
                                           Held& held) {
    constexpr int kWeightStep = Config::transposed ? 16 * kRowBytes : 16 * sizeof(T);
    const u32 weight_offset = kChannelBlocks == 1 ? 0 : warpgroup * kBlockBytes;
    const u32 pixel_offset = kChannelBlocks == 1 ? warpgroup * kColumns * kRowBytes : 0;
    const u32 tap_bytes = phase.filter.dilation[2] * kRowBytes;
    const int taps_per_load = phase.taps_per_load;
    int tap_in_load = 0;
    DLOPS_NO_UNROLL
    for (int tap = 0; tap < taps; ++tap) {
      if (tap_in_load == 0) pixels.await_fill();
      weights.await_fill();
      const u64 a = operand_at(weights.data() + weight_offset);
      const u64 b = operand_at(pixels.data() + pixel_offset + tap_in_load * tap_bytes);
      begin_multiplies();
      DLOPS_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        Multiply<kColumns>::template run<T, Config::transposed, 0>(
            sums, a + step * kWeightStep / 16, b + step * sizeof(T));
      }
      commit_multiplies();
      await_multiplies<1>();
      held.release();
      held = {weights.empty(), 0};
      weights.advance();
      if (++tap_in_load == taps_per_load) {
        tap_in_load = 0;
        held.pixels = pixels.empty();
        pixels.advance();
      }
    }
  }

  // A pixel's row holds its 64 channels in eight vectors, swizzled so that no access conflicts.
  static DLOPS_DEVICE u32 result_address(Shared& shared, u32 warpgroup, u32 pixel, u32 vector) {
    return shared_address(shared.results[warpgroup]) + pixel * kRowBytes +
           (vector ^ pixel % 8) * 16;
  }

  static DLOPS_DEVICE void finish_tile(const Args& args, Shared& shared, u32 warpgroup,
                                       const float (&bias)[2], float (&sums)[kColumns / 2]) {
    const u32 lane = lane_index();
    const u32 row = result_address(shared, warpgroup, lane / 16 * 8 + lane % 8,
                                   thread_index() / kWaveSize % kWarpgroupWarps * 2 + lane / 8 % 2);
    if (args.bias.data != nullptr) {
      DLOPS_UNROLL
      for (int index = 0; index < kColumns / 2; ++index) sums[index] += bias[index / 2 % 2];
    }
    if (args.residual.data != nullptr) {
      DLOPS_UNROLL
      for (int part = 0; part < kColumns / 16; ++part) {
        u32 pairs[4];
        load_transposed(pairs, row + part * 16 * kRowBytes);
        DLOPS_UNROLL
        for (int pair = 0; pair < 4; ++pair) {
          sums[part * 8 + pair * 2] += low_of_pair<T>(pairs[pair]);
          sums[part * 8 + pair * 2 + 1] += high_of_pair<T>(pairs[pair]);
        }
      }
    }
    activate_all(args.activation, sums);
    DLOPS_UNROLL
    for (int part = 0; part < kColumns / 16; ++part) {
      u32 pairs[4];
      DLOPS_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        pairs[pair] = pack_pair<T>(sums[part * 8 + pair * 2], sums[part * 8 + pair * 2 + 1]);
      }
      store_transposed(row + part * 16 * kRowBytes, pairs);
    }
  }

  static DLOPS_DEVICE void multiply(const Args& args, Shared& shared, u32 warp) {
    const u32 warpgroup = warp / kWarpgroupWarps;
    Ring weights = weight_ring(args, shared), pixels = pixel_ring(args, shared);
    // A last block of at most 32 channels takes half the multiplies.
    const int half_blocks = ceil_div(args.in_channels, kBlockChannels / 2);
    u32 lap = 0;
    for (u32 index = block_x() / kCluster; index < args.tiles; index += args.clusters, lap ^= 1) {
      const Tile tile = tile_at(args, index);
      const Filter& filter = tile.phase.filter;
      const int taps =
          (tile.end_depth_tap - tile.first_depth_tap) * filter.taps[1] * filter.taps[2];
      float bias[2];
      DLOPS_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int channel =
            tile.channel_of(warpgroup) + warp % kWarpgroupWarps * 16 + half * 8 + lane_index() / 4;
        bias[half] = channel_value(
            args.bias, tile.group * args.out_channels + min_of(channel, args.out_channels - 1),
            0.f);
      }

      float sums[kColumns / 2] = {};
      pin(sums);
      Held held;
      multiply_blocks<4>(sums, tile.phase, half_blocks / 2 * taps, warpgroup, weights, pixels,
                         held);
      multiply_blocks<2>(sums, tile.phase, half_blocks % 2 * taps, warpgroup, weights, pixels,
                         held);
      await_multiplies<0>();
      pin(sums);
      held.release();

      wait(shared_address(&shared.results_free), lap);
      finish_tile(args, shared, warpgroup, bias, sums);
      arrive(shared_address(&shared.results_full));
    }
  }

  // Calls `move(vectors)` for this warp's share of a tile. A thread always gets the same vectors of
  // shared memory, so one tile's stores and the next one's residual need no barrier between them.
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
    for (u32 part = warp; part < kWarpgroups * ceil_div(kColumns, kWaveSize); part += kStoreWarps) {
      const u32 warpgroup = part % kWarpgroups, first = part / kWarpgroups * kWaveSize;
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
        vectors.shared[turn] = result_address(shared, warpgroup, first + owner, lane % 8);
        vectors.global[turn] = base + offset;
        vectors.exists[turn] = offset != kNowhere && channel < args.out_channels;
      }
      move(vectors);
    }
  }

  static DLOPS_DEVICE void store(const Args& args, Shared& shared, u32 warp) {
    u32 lap = 0;
    for (u32 index = block_x() / kCluster; index < args.tiles; index += args.clusters, lap ^= 1) {
      const Tile tile = tile_at(args, index);
      if (args.residual.data != nullptr) {
        for_own_vectors(args, shared, tile, args.residual, warp, [](const Vectors& vectors) {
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
      for_own_vectors(args, shared, tile, tile.phase.out, warp, [](const Vectors& vectors) {
        Vector<T, 8> values[kVectorsPerLane];
        DLOPS_UNROLL
        for (int turn = 0; turn < kVectorsPerLane; ++turn) {
          load_16_bytes(values[turn].word, vectors.shared[turn]);
        }
        DLOPS_UNROLL
        for (int turn = 0; turn < kVectorsPerLane; ++turn) {
          if (vectors.exists[turn]) store_16_bytes(vectors.global[turn], values[turn].word);
        }
      });
    }
  }

  static DLOPS_DEVICE void run(const Args& args, Shared& shared) {
    if (thread_index() < kMaxStages) {
      shared.weights.init(thread_index(), kMultiplyWarps * kCluster);
      shared.pixels.init(thread_index(), kMultiplyWarps);
      publish_barriers();
    } else if (thread_index() == kWaveSize) {
      init_barrier(shared_address(&shared.results_free), kStoreWarps * kWaveSize);
      init_barrier(shared_address(&shared.results_full), kMultiplyWarps * kWaveSize);
      if (args.phase[0].filter.taps[0] > 0) {
        prefetch_map(&args.phase[0].x);
        prefetch_map(&args.phase[0].weight);
      }
    }
    kCluster == 1 ? block_barrier() : cluster_barrier();
    wait_for_stream();

    const u32 warp = wave_index();
    if (warp >= kWarpgroupWarps) {
      multiply(args, shared, warp - kWarpgroupWarps);
    } else if (warp > 0) {
      store(args, shared, warp - 1);
    } else if (elect_one()) {
      load(args, shared);
    }
    // The other block may still signal this one's barriers.
    if constexpr (kCluster > 1) {
      warp_barrier();
      cluster_barrier();
    }
  }
};

}  // namespace dlops::hopper
