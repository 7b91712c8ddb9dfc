// The weight gradient as an implicit GEMM: rows are filters, columns are taps times channels, and
// the terms are the pixels of dy. A block sums one split of the pixels, for one depth tap.
#pragma once

#include "conv/igemm/backward_weight_args.h"
#include "conv/igemm/drain.h"
#include "conv/igemm/main_loop.h"
#include "conv/reduce_partials.h"

namespace dlops {

struct BackwardWeightBlock {
  u32 first_column, run, depth_tap, first_filter, split, group;

  // Blocks that read the same pixels run at the same time.
  template <class Config>
  DLOPS_DEVICE static BackwardWeightBlock find(const IgemmBackwardWeightArgs& args) {
    u32 index = block_in_cache_order(args.blocks);
    return {args.tiles_per_run.peel(index) * Config::tile_n,
            args.runs_per_frame.peel(index),
            args.depth.taps.peel(index),
            args.filter_tiles.peel(index) * Config::tile_m,
            args.splits.peel(index),
            index};
  }
};

template <class Config>
class BackwardWeightLoader {
  using Args = IgemmBackwardWeightArgs;
  static constexpr u32 kStep = Config::tile_k;
  static_assert(kStep <= kWaveSize, "each lane locates one pixel of a step");

 public:
  using Loop = MainLoop<Config, false, false>;
  using A = typename Loop::A;
  using B = typename Loop::B;
  A a;
  B b;
  u32 steps;

  DLOPS_DEVICE BackwardWeightLoader(const Args& args, const BackwardWeightBlock& block)
      : args_(args), group_(block.group) {
    const u32 filter = block.first_filter + A::column(), column = block.first_column + B::column();
    u32 tap_row = Config::flat ? column : block.run;
    const u32 channel = Config::flat ? args.channels.peel(tap_row) : column;
    tap_column_ = args.width.taps.peel(tap_row) * args.width.dilation;
    tap_row_ = tap_row * args.height.dilation;
    dy_column_ = {filter * args.dy.channel_stride, filter < args.filters ? 0 : kNowhere};
    x_column_ = {channel * args.x.channel_stride + tap_row_ * args.x.row_stride +
                     tap_column_ * args.x.column_stride,
                 column < args.run_columns ? 0 : kNowhere};

    // Depths of dy at which this tap meets only padding are left out.
    depth_shift_ = block.depth_tap * args.depth.dilation - args.depth.before;
    const u32 first_depth = depths_below(0), end_depth = depths_below(args.depth.extent);
    const u32 all_steps = (end_depth - first_depth) * args.steps_per_frame.value;
    const u32 share = args.splits.divide(all_steps + args.splits.value - 1);
    const u32 skipped = min_of(block.split * share, all_steps);
    steps = min_of(share, all_steps - skipped);
    step_ = first_depth * args.steps_per_frame.value + skipped;
    end_step_ = step_ + steps;
  }

  DLOPS_DEVICE void advance() {
    aim();
    ++step_;
  }

 private:
  // What a thread's column adds to a pixel's offset.
  struct Column {
    u32 offset, past_end;
  };

  // How many depths of dy meet an input depth below `limit`.
  DLOPS_DEVICE u32 depths_below(i32 limit) const {
    const u32 distance = max_of(limit - depth_shift_, 0);
    return min_of(args_.depth_stride.divide(distance + args_.depth.stride - 1),
                  args_.depth.outputs.value);
  }

  DLOPS_DEVICE bool meets_input(u32 row, u32 column) const {
    return (row + tap_row_ < args_.height.extent) & (column + tap_column_ < args_.width.extent);
  }

  // Lane l locates the step's pixel l, and the lanes that load from that pixel ask it.
  DLOPS_DEVICE void aim() {
    u32 depth = step_;
    u32 sample = args_.steps_per_frame.peel(depth) * kStep + lane_index() % kStep;
    const bool exists = sample < (step_ < end_step_ ? args_.pixels : 0);
    const u32 dy_column = args_.width.outputs.peel(sample);
    const u32 dy_row = args_.height.outputs.peel(sample);
    const u32 dy_offset = args_.dy.offset(sample, dy_row, dy_column);
    a.base = args_.dy.plane(group_, depth);
    // No channel stride is negative, so kNowhere survives the addition of a column's offset.
    const u32 dy_marked = exists ? dy_offset : kNowhere;
    DLOPS_UNROLL
    for (int load = 0; load < A::kLoads; ++load) {
      a.offsets[load] =
          (read_lane(dy_marked, A::row(load)) + dy_column_.offset) | dy_column_.past_end;
    }

    const u32 row = exists ? args_.height.first_input(dy_row) : kNowhere;
    const u32 column = args_.width.first_input(dy_column);
    const u32 corner = args_.x.offset(sample, row, column);
    b.base = args_.x.plane(group_, i32(depth * args_.depth.stride + depth_shift_));
    DLOPS_UNROLL
    for (int load = 0; load < B::kLoads; ++load) {
      const u32 owner = B::row(load);
      if constexpr (Config::flat) {
        const bool inside = meets_input(read_lane(row, owner), read_lane(column, owner));
        const u32 offset = read_lane(corner, owner) + x_column_.offset;
        b.offsets[load] = inside ? offset | x_column_.past_end : kNowhere;
      } else {
        // All lanes share the tap, so a pixel's owner can test it for the others.
        const u32 tap = tap_row_ * args_.x.row_stride + tap_column_ * args_.x.column_stride;
        const u32 marked = meets_input(row, column) ? corner : kNowhere - tap;
        b.offsets[load] = (read_lane(marked, owner) + x_column_.offset) | x_column_.past_end;
      }
    }
  }

  const Args& args_;
  const u32 group_;
  u32 tap_row_, tap_column_;  // dilated
  Column dy_column_, x_column_;
  i32 depth_shift_;  // the input depth that depth 0 of dy meets
  u32 step_, end_step_;
};

template <class Config>
struct IgemmBackwardWeight {
  using Args = IgemmBackwardWeightArgs;
  using T = typename Config::T;
  using Loader = BackwardWeightLoader<Config>;
  using Loop = typename Loader::Loop;
  using Tile = typename Loop::Tile;
  static constexpr int kVector = 4;
  using Rows = Drain<Tile, kVector>;

  union Shared {
    typename Loop::Shared loop;
    typename Rows::Shared drain;
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const BackwardWeightBlock block = BackwardWeightBlock::find<Config>(args);
    Loader loader(args, block);
    Tile tile;
    Loop::run(loader, tile, shared.loop);

    Rows drain(shared.drain);
    const u32 column = block.first_column + drain.column();
    const i32 columns = args.run_columns - column;  // from this lane's first on
    const u32 rows = columns > 0 ? args.filters - block.first_filter : 0;
    const i64 corner = block.split * args.split_stride + block.group * args.group_stride +
                       block.first_filter * args.filter_stride +
                       block.depth_tap * args.frame_stride + block.run * args.run_columns + column;

    DLOPS_NO_UNROLL
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      typename Rows::Values values;
      drain.take_pass(tile, values);
      const auto store = [&]<class Out>(Out* out) {
        const auto row_of = [&](int round) { return drain.row(pass, round); };
        if (args.vector_stores) {
          DLOPS_UNROLL
          for (int round = 0; round < Rows::kRounds; ++round) {
            if (row_of(round) >= rows) continue;
            store_vector(out + row_of(round) * args.filter_stride,
                         Rows::template rounded<Out>(values, round));
          }
          return;
        }
        Rows::for_each_column(values, columns, [&](int round, float value) {
          if (row_of(round) < rows)
            out[row_of(round) * args.filter_stride] = from_float<Out>(value);
          out += round == Rows::kRounds - 1;
        });
      };
      if (sizeof(T) == 4 || args.out_dtype == DType::f32) {
        store(static_cast<f32*>(args.out) + corner);
      } else {
        store(static_cast<T*>(args.out) + corner);
      }
    }
  }
};

}  // namespace dlops
