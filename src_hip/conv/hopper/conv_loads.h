// How the convolution kernels find their tiles, and how they load a tile's operands.
#pragma once

#include "conv/hopper/pipeline.h"

namespace dlops::hopper {

// The steps of a tile's sum: the taps along W, H and D, and then the next row of channels. One
// thread issues about an instruction in five cycles, so a step costs only a few.
struct StepWalk {
  struct Axis {
    int first, step, taps;
  };
  Axis axes[3];
  int at[3], left[3], block;

  DLOPS_DEVICE void seek(u32 step) {
    DLOPS_UNROLL
    for (int axis = 2; axis >= 0; --axis) {
      const u32 tap = step == 0 ? 0 : step % axes[axis].taps;
      step = step == 0 ? 0 : step / axes[axis].taps;
      at[axis] = axes[axis].first + tap * axes[axis].step;
      left[axis] = axes[axis].taps - tap;
    }
    block = step;
  }

  template <int kAxis = 2>
  DLOPS_DEVICE void advance() {
    if constexpr (kAxis < 0) {
      ++block;
    } else {
      at[kAxis] += axes[kAxis].step;
      if (--left[kAxis] > 0) return;
      at[kAxis] = axes[kAxis].first;
      left[kAxis] = axes[kAxis].taps;
      advance<kAxis - 1>();
    }
  }
};

// What is multiplied. Winograd's planes are float16 in every model.
template <class Config, bool kIsDirect = Config::planes == 1>
struct OperandOf {
  using Type = typename Config::T;
};
template <class Config>
struct OperandOf<Config, false> {
  using Type = f16;
};

template <class Config>
struct ConvLoads {
  using Args = ConvArgsOf<Config::phases + Config::half_rows>;
  static constexpr int kRowChannels = kRowBytes / sizeof(typename Config::T);
  static constexpr int kCluster = Config::cluster;
  static constexpr int kWeightBoxes = ceil_div(Config::tile_channels, Config::box_channels);
  static constexpr int kWeightBoxBytes = Config::box_channels * kRowBytes;
  static constexpr int kWeightPartBytes = kWeightBoxes * kWeightBoxBytes;
  static constexpr int kWeightStageBytes = Config::weight_parts * kWeightPartBytes;
  static_assert(kWeightBoxes % kCluster == 0);

  struct Tile {
    const Phase& phase;
    u32 first_pixel, first_channel, group;
    int first_depth_tap, depth_taps;

    DLOPS_DEVICE int taps() const {
      return depth_taps * phase.filter.taps[1] * phase.filter.taps[2];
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
    const u32 next = args.next_tiles.peel(index);
    const u32 group = Config::by_group ? index : next;
    const u32 start = (Config::by_group ? next : index) * kCluster * Config::tile_pixels;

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
    const u32 first_pixel = start + cluster_rank() * Config::tile_pixels;
    return {phase, first_pixel, channel, group, first_tap, end_tap - first_tap};
  }

  static DLOPS_DEVICE int channel_blocks(const Args& args) {
    return ceil_div<u32>(args.in_channels, kRowChannels);
  }

  // Each loader starts at its load `first`, and `next` fills one stage of a ring.
  class Pixels {
   public:
    DLOPS_DEVICE Pixels(const Args& args, const Tile& tile, u32 first)
        : map_(&tile.phase.x),
          corner_(input_of(tile.phase.walk, pixel_at(tile.phase.walk, tile.first_pixel))),
          channel_(tile.group * args.in_channels),
          bytes_(tile.phase.load_bytes),
          is_3d_(tile.phase.walk.is_3d) {
      const int (&taps)[3] = tile.phase.filter.taps, (&dilation)[3] = tile.phase.filter.dilation;
      walk_.axes[0] = {tile.first_depth_tap * dilation[0], dilation[0], tile.depth_taps};
      walk_.axes[1] = {0, dilation[1], taps[1]};
      walk_.axes[2] = {0, dilation[2], tile.phase.taps_per_load == 1 ? taps[2] : 1};
      walk_.seek(first);
    }

    DLOPS_DEVICE void next(Ring& ring) {
      ring.begin_fill(bytes_);
      load_pixels(ring.data(), *map_, ring.full(), is_3d_, corner_,
                  channel_ + walk_.block * kRowChannels, walk_.at);
      ring.advance();
      walk_.advance();
    }

    DLOPS_DEVICE void take_half_rows(const TensorMap& map) { map_ = &map, bytes_ /= 2; }

   private:
    const TensorMap* map_;
    const Pixel corner_;
    const int channel_;
    u32 bytes_;
    const bool is_3d_;
    StepWalk walk_;
  };

  class Weights {
   public:
    DLOPS_DEVICE Weights(const Args& args, const Tile& tile, u32 first)
        : map_(&tile.phase.weight),
          summed_(tile.group * args.weight_group_step[kSummed]),
          written_(tile.group * args.weight_group_step[kWritten] + tile.first_channel),
          low_row_(args.low_weight_row),
          bytes_(args.weight_load_bytes) {
      DLOPS_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        const int tap = axis == 0 ? tile.first_depth_tap : 0, taps = tile.phase.filter.taps[axis];
        const bool flipped = tile.phase.flipped[axis];
        walk_.axes[axis] = {flipped ? taps - 1 - tap : tap, flipped ? -1 : 1,
                            axis == 0 ? tile.depth_taps : taps};
      }
      walk_.seek(first);
    }

    DLOPS_DEVICE void next(Ring& ring) {
      ring.begin_fill(bytes_);
      int at[5] = {0, 0, walk_.at[2], walk_.at[1], walk_.at[0]};
      at[kSummed] = summed_ + walk_.block * kRowChannels;
      DLOPS_UNROLL
      for (int own = 0; own < Config::weight_parts * kWeightBoxes / kCluster; ++own) {
        const u32 box = own + cluster_rank();
        at[kWritten] =
            written_ + box % kWeightBoxes * Config::box_channels + box / kWeightBoxes * low_row_;
        const u32 to = ring.data() + box * kWeightBoxBytes;
        if constexpr (kCluster == 1) {
          load_box(to, map_, ring.full(), at);
        } else {
          load_box_for_pair(to, map_, ring.full(), at);
        }
      }
      ring.advance();
      walk_.advance();
    }

    DLOPS_DEVICE void take_half_rows(const TensorMap& map) { map_ = &map, bytes_ /= 2; }

   private:
    static constexpr int kSummed = Config::transposed, kWritten = 1 - kSummed;
    const TensorMap* map_;
    const int summed_, written_, low_row_;
    u32 bytes_;
    StepWalk walk_;
  };
};

// Descriptors count 16 bytes. This is how far one moves for the next quarter of a row of channels.
inline constexpr int kPixelStep = 2;
template <class Config>
inline constexpr int kWeightStep = Config::transposed ? kRowBytes : kPixelStep;

// A row holds 128 bytes of a pixel's channels in eight vectors, swizzled as TMA does it.
DLOPS_DEVICE u32 vector_address(u32 rows, u32 row, u32 vector) {
  return rows + row * kRowBytes + (vector ^ row % 8) * 16;
}

}  // namespace dlops::hopper
