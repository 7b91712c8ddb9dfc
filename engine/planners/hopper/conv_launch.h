// One launch of src_hip/conv/hopper/conv.h or tile.h, for views that it can use in place.
#pragma once

#include <span>

#include "planners/hopper/cost.h"
#include "planners/hopper/tensor_map.h"

namespace dlops::hopper {

struct TileShape {
  TileShape(const Instance& instance, DType element);

  int rows() const { return planes == 1 ? 1 : 4; }  // of results, for each pixel of the walk
  bool persistent() const { return stages == 0; }
  int row_channels() const { return kRowBytes / size_of(dtype); }
  // The persistent kernel multiplies only the first half of a row, if that holds all channels.
  int loaded_row_bytes(i64 in_channels) const {
    return persistent() && 2 * in_channels <= row_channels() ? kRowBytes / 2 : kRowBytes;
  }
  bool ends_in_half_rows(i64 in_channels) const {
    return half_rows && in_channels > row_channels() &&
           2 * ((in_channels - 1) % row_channels()) < row_channels();
  }
  i64 weight_stage_bytes() const {
    return weight_parts * round_up(channels, box_channels) * kRowBytes;
  }

  DType dtype;
  int channels, pixels, box_channels, cluster, weight_parts;
  int planes;            // of Winograd's rows, else 1
  int stages, resident;  // of a kernel that is not persistent
  bool transposed, emits_stats, by_group, half_rows;
};

struct ConvLaunch {
  ConvArgs args{};
  struct PhaseMemory {
    std::optional<MapSpec> x, weight;  // absent if no tap reaches the phase
    Buffer out;
  };
  std::vector<PhaseMemory> phases;
  View bias, residual;
  Grid grid;
  i64 longest_load = 0;  // in pixels
  double cycles = 0, memory_bytes = 0;

  // `bind_more(args, context)` sets the addresses of a fusion.
  template <class Bind>
  void add_to(Builder& builder, Bind bind_more) const {
    builder.launch("conv", grid, launch_seconds(builder.device(), cycles, memory_bytes), args,
                   [phases = phases, bias = bias, residual = residual, bind_more](
                       ConvArgs& bound, const RunContext& context) {
                     bound.bias = context.channels(bias);
                     bound.residual.data = context.address(residual);
                     Phase* phase = bound.phase;
                     for (const PhaseMemory& memory : phases) {
                       if (memory.x) memory.x->encode(phase->x, context);
                       if (memory.weight) memory.weight->encode(phase->weight, context);
                       (phase++)->out.data = context.address(memory.out);
                     }
                     bind_more(bound, context);
                   });
  }
};

inline constexpr i64 kBlockMomentBytes = kTileQuads * sizeof(QuadMoments);

// Of the statistics that `blocks` persistent blocks have left, one after another.
MergeMomentsArgs moments_layout(const Builder& builder, const View& out, i64 blocks);

// The phases come heaviest first, and share x and their channels. A weight of two parts has twice
// the filters. Planes are the samples of x and the groups of the weight. Empty if TMA cannot do it.
std::optional<ConvLaunch> plan_conv_launch(std::span<const ConvForward> phases,
                                           const Builder& builder);

// A weight as TMA sees it: a matrix for each tap, whose rows are dense along `inner`. Its groups
// must continue the matrix along one of the two axes; this returns the step along each.
std::optional<std::array<i64, 2>> group_steps(const View& weight, int inner);

}  // namespace dlops::hopper
