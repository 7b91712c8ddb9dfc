// Gathers a forward convolution's operands: rows are output pixels, columns are filters, and the
// terms are taps times channels. A tile lies at one output depth, so each depth tap reads a single
// plane, of x or of the history, and taps that meet only zeros are left out.
#pragma once

#include "conv/igemm/forward_args.h"
#include "conv/igemm/main_loop.h"

namespace dlops {

struct ForwardBlock {
  u32 first_filter, depth, first_pixel, group;

  // Blocks that read the same input run at the same time.
  template <class Config>
  DLOPS_DEVICE static ForwardBlock find(const IgemmForwardArgs& args) {
    u32 index = block_in_cache_order(args.blocks);
    return {args.filter_tiles.peel(index) * Config::tile_n, args.depth.outputs.peel(index),
            args.pixel_tiles.peel(index) * Config::tile_m, index};
  }
};

template <class Config>
class ForwardLoader {
  using Args = IgemmForwardArgs;
  static constexpr u32 kStep = Config::tile_k, kSize = sizeof(typename Config::T);

 public:
  using Loop = MainLoop<Config, true, Config::weight_along_k>;
  using A = typename Loop::A;
  using B = typename Loop::B;
  A a;
  B b;
  u32 steps;

  DLOPS_DEVICE ForwardLoader(const Args& args, const ForwardBlock& block)
      : args_(args), block_(block), end_tap_(args.depth.taps.value), run_(args.runs_per_frame) {
    DLOPS_UNROLL
    for (int slot = 0; slot < kOwned; ++slot) {
      // Rows past the end repeat the last pixel, and are never stored.
      u32 pixel = min_of(block.first_pixel + owned_row(slot), args.pixels - 1);
      owned_[slot].column = args.width.first_input(args.width.outputs.peel(pixel));
      owned_[slot].row = args.height.first_input(args.height.outputs.peel(pixel));
      owned_[slot].sample = pixel;
    }
    DLOPS_NO_UNROLL
    while (depth_tap_ < end_tap_ && meets_zeros(depth_tap_)) ++depth_tap_;
    DLOPS_NO_UNROLL
    while (depth_tap_ < end_tap_ && meets_zeros(end_tap_ - 1)) --end_tap_;
    steps = (end_tap_ - depth_tap_) * args.steps_per_frame;
    --depth_tap_;  // the first advance() finds an empty frame, and leaves it
  }

  DLOPS_DEVICE void advance() {
    term_ += kStep;
    if (!Config::flat && term_ + kStep <= run_terms_) {
      a.base += kStep * kSize;
      b.base += kStep * (Config::weight_along_k ? kSize : i64{i32(args_.weight.channel_stride)});
      return;
    }
    if (term_ >= run_terms_) {
      term_ = 0;
      if (++run_ >= args_.runs_per_frame) {
        run_ = 0;
        ++depth_tap_;
        enter_frame();
      }
    }
    aim();
  }

 private:
  // The input position of a pixel's first tap.
  struct Corner {
    u32 sample;
    i32 row, column;
  };

  // Many lanes load from each row. One of them owns the row, and the others ask it.
  static constexpr int kRowsPerLoad = max_of(kWaveSize / A::kThreadsPerRow, 1);
  static constexpr int kWaveRows = A::kLoads * kRowsPerLoad,
                       kOwned = ceil_div(kWaveRows, kWaveSize);

  DLOPS_DEVICE static u32 owned_row(int slot) {
    const u32 index = (slot * kWaveSize + lane_index()) % kWaveRows;
    return wave_index() * kWaveSize / A::kThreadsPerRow + index / kRowsPerLoad * A::kRowStep +
           index % kRowsPerLoad;
  }
  DLOPS_DEVICE static int slot_of(int load) { return load * kRowsPerLoad / kWaveSize; }
  DLOPS_DEVICE static u32 ask_owner(u32 value, int load) {
    return read_lane(value, load * kRowsPerLoad % kWaveSize + lane_index() / A::kThreadsPerRow);
  }

  // Folds a padded coordinate back into the axis. Zero padding leaves it outside.
  DLOPS_DEVICE static i32 folded(i32 at, const Sweep& sweep, const Border& border) {
    const i32 last = sweep.extent - 1, mirrored = max_of(at, -at);
    if (border.mode == PadMode::reflect) return min_of(mirrored, 2 * last - mirrored);
    return border.mode == PadMode::replicate ? min_of(max_of(at, 0), last) : at;
  }

  DLOPS_DEVICE i32 input_depth(u32 tap) const {
    return args_.depth.first_input(block_.depth) + tap * args_.depth.dilation;
  }
  DLOPS_DEVICE bool meets_zeros(u32 tap) const {
    const i32 at = input_depth(tap);
    if (at < 0 && args_.history_frames > 0) return false;
    return args_.depth_border.mode == PadMode::zeros && static_cast<u32>(at) >= args_.depth.extent;
  }

  DLOPS_DEVICE void enter_frame() {
    const i32 at = input_depth(depth_tap_);
    if (at < 0 && args_.history_frames > 0) {
      image_ = args_.history;
      image_.data = image_.plane(block_.group, at + args_.history_frames);
    } else {
      const u32 frame = folded(at, args_.depth, args_.depth_border);
      image_ = args_.x;
      image_.data = image_.plane(block_.group, args_.depth_border.upsample.divide(frame));
    }
    run_terms_ = depth_tap_ < end_tap_ ? args_.run_terms : 0;
  }

  // The offset of the input that a pixel meets at a tap, plus `extra`.
  DLOPS_DEVICE u32 locate(Corner at, u32 tap_row, u32 tap_column, u32 extra) const {
    u32 row = at.row + tap_row * args_.height.dilation;
    u32 column = at.column + tap_column * args_.width.dilation;
    if (!args_.plain) {
      row = folded(row, args_.height, args_.height_border);
      column = folded(column, args_.width, args_.width_border);
    }
    const bool inside = (row < args_.height.extent) & (column < args_.width.extent);
    if (!args_.plain) {
      row = args_.height_border.upsample.divide(row);
      column = args_.width_border.upsample.divide(column);
    }
    return inside ? image_.offset(at.sample, row, column) + extra : kNowhere;
  }

  DLOPS_DEVICE void aim() {
    const u32 term = term_ + A::column();
    const u32 past_end = term < run_terms_ ? 0 : kNowhere;
    u32 tap_row = Config::flat ? term : run_;
    const u32 channel = Config::flat ? args_.channels.peel(tap_row) : term;
    const u32 tap_column = args_.width.taps.peel(tap_row);

    a.base = image_.data;
    u32 located[kOwned];
    DLOPS_UNROLL
    for (int slot = 0; slot < (Config::flat ? 0 : kOwned); ++slot) {
      located[slot] = locate(owned_[slot], tap_row, tap_column, 0);
    }
    DLOPS_UNROLL
    for (int load = 0; load < A::kLoads; ++load) {
      if constexpr (Config::flat) {
        const Corner& own = owned_[slot_of(load)];
        const Corner corner{ask_owner(own.sample, load), i32(ask_owner(own.row, load)),
                            i32(ask_owner(own.column, load))};
        a.offsets[load] = locate(corner, tap_row, tap_column, channel * image_.channel_stride);
      } else {
        a.offsets[load] = ask_owner(located[slot_of(load)], load) + channel * kSize;
      }
      a.offsets[load] |= past_end;
    }
    aim_weight(tap_row, tap_column, channel, past_end);
  }

  DLOPS_DEVICE void aim_weight(u32 tap_row, u32 tap_column, u32 channel, u32 past_end) {
    const Source& weight = args_.weight;
    b.base = weight.plane(block_.group, depth_tap_);
    const u32 filter = block_.first_filter + (Config::weight_along_k ? B::row(0) : B::column());
    if constexpr (!Config::weight_along_k) channel = term_ + B::row(0);
    const u32 first = weight.offset(filter, tap_row, tap_column) + channel * weight.channel_stride;
    // Rows are filters or channels, and so many of them remain.
    const i32 rows = Config::weight_along_k ? (past_end ? 0 : args_.filters - filter)
                                            : (filter < args_.filters ? run_terms_ - channel : 0);
    const u32 stride = Config::weight_along_k ? weight.outer_stride : weight.channel_stride;
    DLOPS_UNROLL
    for (int load = 0; load < B::kLoads; ++load) {
      b.offsets[load] = load * B::kRowStep < rows ? first + load * B::kRowStep * stride : kNowhere;
    }
  }

  const Args& args_;
  const ForwardBlock block_;
  Corner owned_[kOwned];
  Source image_;  // `data` is the present plane
  u32 depth_tap_ = 0, end_tap_, run_, term_ = 0;
  u32 run_terms_ = 0;  // 0 before the first tap and after the last
};

}  // namespace dlops
