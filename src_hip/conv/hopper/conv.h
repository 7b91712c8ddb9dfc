// Forward and backward-data convolution on TMA and wgmma.
//
// A block is persistent, and its warps have three roles:
//   warp 0      loads pixels and weights into two rings;
//   warps 4-11  multiply, and leave the finished tile in shared memory;
//   warps 1-3   fetch the residual into that memory, and write the tile out to any view.
#pragma once

#include "activation.h"
#include "conv/hopper/conv_product.h"
#include "conv/hopper/conv_store.h"

namespace dlops::hopper {

template <class Config>
struct Conv {
  using T = typename Config::T;
  using Block = ConvBlock<Config>;
  using Args = typename Block::Args;
  using Shared = typename Block::Shared;
  using Tile = typename Block::Tile;
  using Product = ConvProduct<Config>;
  using Sums = typename Product::Sums;
  static constexpr bool kWaitsForStream = true;
  static constexpr int kCluster = Block::kCluster, kMultiplyWarps = Block::kMultiplyWarps;

  static DLOPS_DEVICE void load_tile(const Args& args, const Tile& tile,
                                     typename Block::Pixels pixels, typename Block::Weights weights,
                                     Ring& pixel_ring, Ring& weight_ring) {
    const int taps_per_load = tile.phase.taps_per_load;
    const auto load_steps = [&](int steps) {
      DLOPS_NO_UNROLL
      for (; steps > 0; steps -= taps_per_load) {
        pixels.next(pixel_ring);
        int tap = 0;
        DLOPS_NO_UNROLL
        do weights.next(weight_ring);
        while (++tap < taps_per_load);
      }
    };
    const bool has_halves = Config::half_rows && args.ends_in_half_rows;
    load_steps((Block::channel_blocks(args) - has_halves) * tile.taps());
    if (!has_halves) return;
    pixels.take_half_rows(args.phase[Config::half_rows].x);
    weights.take_half_rows(args.phase[Config::half_rows].weight);
    load_steps(tile.taps());
  }

  static DLOPS_DEVICE void load(const Args& args, Shared& shared) {
    Ring weight_ring = Block::weight_ring(args, shared),
         pixel_ring = Block::pixel_ring(args, shared);
    for (u32 index = block_x() / kCluster; index < args.tiles; index += args.clusters) {
      const Tile tile = Block::tile_at(args, index);
      const typename Block::Pixels pixels(args, tile, 0);
      const typename Block::Weights weights(args, tile, 0);
      if (index == block_x() / kCluster) wait_for_stream();
      load_tile(args, tile, pixels, weights, pixel_ring, weight_ring);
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
  static DLOPS_DEVICE void multiply_blocks(Sums& sums, const Phase& phase, int taps, u32 warpgroup,
                                           Ring& weights, Ring& pixels, Held& held) {
    const u32 weight_offset = Block::own_block(warpgroup) * kBlockBytes;
    const u32 pixel_offset = Block::own_pixel(warpgroup) * kRowBytes;
    const u32 tap_bytes = phase.filter.dilation[2] * kRowBytes;
    const int taps_per_load = phase.taps_per_load;
    int tap_in_load = 0;
    DLOPS_NO_UNROLL
    for (int tap = 0; tap < taps; ++tap) {
      if (tap_in_load == 0) pixels.await_fill();
      weights.await_fill();
      const u64 filters =
          operand_at(weights.data() + weight_offset, Config::transposed ? kBlockBytes : 16);
      const u64 inputs = operand_at(pixels.data() + pixel_offset + tap_in_load * tap_bytes);
      begin_multiplies();
      DLOPS_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        Product::multiply(sums, filters + step * kWeightStep<Config>, inputs + step * kPixelStep);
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

  // Calls `visit(address in the results, its eight sums)` for each 16 columns of each product.
  template <class Visit>
  static DLOPS_DEVICE void for_parts(u32 results, u32 warp, Sums& sums, const Visit& visit) {
    DLOPS_UNROLL
    for (int product = 0; product < Product::kProducts; ++product) {
      DLOPS_UNROLL
      for (int part = 0; part < Product::kColumns / 16; ++part) {
        visit(Product::address(results, warp, product, part), sums[product] + part * 8);
      }
    }
  }

  static DLOPS_DEVICE void add_bias(const Product& product, Sums& sums) {
    DLOPS_UNROLL
    for (int index = 0; index < Product::kColumns / 2; ++index) {
      const float bias = product.bias_of_sum(index);
      DLOPS_UNROLL
      for (auto& own : sums) own[index] += bias;
    }
  }

  // Finishes sums that have their bias, and leaves them for the storing warps.
  static DLOPS_DEVICE void hand_over(const Args& args, Shared& shared, u32 results, u32 warp,
                                     u32 lap, Sums& sums) {
    wait(shared_address(&shared.results_free), lap);
    if (args.residual.data != nullptr) add_residual(results, warp, sums);
    DLOPS_UNROLL
    for (auto& own : sums) activate_all(args.activation, own);
    leave_results(results, warp, sums);
    arrive(shared_address(&shared.results_full));
  }

  static DLOPS_DEVICE void add_residual(u32 results, u32 warp, Sums& sums) {
    if constexpr (sizeof(T) == 4) {
      DLOPS_UNROLL
      for (int index = 0; index < Product::kColumns / 2; ++index) {
        sums[0][index] += load_float(Product::address_of_sum(results, warp, index));
      }
    } else {
      for_parts(results, warp, sums, [](u32 address, float* part) {
        u32 pairs[4];
        load_matrices<Product::kTransposes>(pairs, address);
        DLOPS_UNROLL
        for (int pair = 0; pair < 4; ++pair) {
          part[pair * 2] += low_of_pair<T>(pairs[pair]);
          part[pair * 2 + 1] += high_of_pair<T>(pairs[pair]);
        }
      });
    }
  }

  static DLOPS_DEVICE void leave_results(u32 results, u32 warp, Sums& sums) {
    if constexpr (sizeof(T) == 4) {
      DLOPS_UNROLL
      for (int index = 0; index < Product::kColumns / 2; ++index) {
        store_float(Product::address_of_sum(results, warp, index), sums[0][index]);
      }
    } else {
      for_parts(results, warp, sums, [](u32 address, const float* part) {
        u32 pairs[4];
        DLOPS_UNROLL
        for (int pair = 0; pair < 4; ++pair)
          pairs[pair] = pack_pair<T>(part[pair * 2], part[pair * 2 + 1]);
        store_matrices<Product::kTransposes>(address, pairs);
      });
    }
  }

  static DLOPS_DEVICE void pin_all(Sums& sums) {
    DLOPS_UNROLL
    for (auto& own : sums) pin(own);
  }

  static DLOPS_DEVICE void multiply_tile(const Args& args, const Phase& phase, int taps,
                                         u32 warpgroup, Ring& weights, Ring& pixels, Sums& sums) {
    // A last row that is at most half full takes half the multiplies.
    const int half_blocks = ceil_div(args.in_channels, Block::kRowChannels / 2);
    pin_all(sums);
    Held held;
    multiply_blocks<4>(sums, phase, half_blocks / 2 * taps, warpgroup, weights, pixels, held);
    multiply_blocks<2>(sums, phase, half_blocks % 2 * taps, warpgroup, weights, pixels, held);
    await_multiplies<0>();
    pin_all(sums);
    held.release();
  }

  static DLOPS_DEVICE void multiply(const Args& args, Shared& shared, u32 warp) {
    const u32 warpgroup = warp / kWarpgroupWarps, block = Block::own_block(warpgroup);
    const u32 results = Block::own_results(shared, warpgroup);
    Ring weights = Block::weight_ring(args, shared);
    Ring pixels = Block::pixel_ring(args, shared);
    u32 lap = 0;
    for (u32 index = block_x() / kCluster; index < args.tiles; index += args.clusters, lap ^= 1) {
      const Tile tile = Block::tile_at(args, index);
      const int taps = tile.taps();
      const Product product(warp % kWarpgroupWarps, [&](int own) {
        const int channel =
            min_of<int>(tile.first_channel + block * kBlockChannels + own, args.out_channels - 1);
        return channel_value(args.bias, tile.group * args.out_channels + channel, 0.f);
      });

      Sums sums = {};
      multiply_tile(args, tile.phase, taps, warpgroup, weights, pixels, sums);
      if (args.bias.data != nullptr) add_bias(product, sums);
      hand_over(args, shared, results, warp % kWarpgroupWarps, lap, sums);
    }
  }

  static DLOPS_DEVICE void set_up(const Args& args, Shared& shared) {
    if (thread_index() < kMaxStages) {
      shared.weights.init(thread_index(), kMultiplyWarps * kCluster);
      shared.pixels.init(thread_index(), kMultiplyWarps);
      publish_barriers();
    } else if (thread_index() == kWaveSize) {
      init_barrier(shared_address(&shared.results_free), Block::kStoreWarps * kWaveSize);
      init_barrier(shared_address(&shared.results_full), kMultiplyWarps * kWaveSize);
      if (args.phase[0].filter.taps[0] > 0) {
        prefetch_map(&args.phase[0].x);
        prefetch_map(&args.phase[0].weight);
      }
    }
    block_barrier();
    if constexpr (kCluster > 1) cluster_barrier();
  }

  // Before a block ends: the other one may still signal its barriers.
  static DLOPS_DEVICE void await_cluster() {
    if constexpr (kCluster > 1) {
      warp_barrier();
      cluster_barrier();
    }
  }

  static DLOPS_DEVICE void run(const Args& args, Shared& shared) {
    set_up(args, shared);
    const u32 warp = wave_index();
    if (warp > 0) wait_for_stream();
    if (warp >= kWarpgroupWarps) {
      multiply(args, shared, warp - kWarpgroupWarps);
    } else if (warp > 0) {
      ConvStore<Config>::run(args, shared, warp - 1);
    } else if (elect_one()) {
      load(args, shared);
    }
    await_cluster();
  }
};

}  // namespace dlops::hopper
