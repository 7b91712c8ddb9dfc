// Forward convolution, and backward-data as a few of them. A task owns a tile of one output frame.
// For each frame tap and chunk of channels, it gathers a patch and multiplies it by packed panels.
#include <bit>
#include <cstring>

#include "planning/conv_phases.h"
#include "src_cpu/conv/patch.h"
#include "src_cpu/conv/tiles.h"
#include "src_cpu/parallel.h"

namespace dlops::cpu {
namespace {

i64 channel_chunk(const Extents& filter) {
  constexpr i64 kMaxChunk = 128;  // each may lie in a cache line of its own
  const i64 fitting = std::max<i64>(kMaxDepth / std::max<i64>(filter[kH] * filter[kW], 1), 1);
  const i64 limit = std::min(fitting, kMaxChunk);
  return filter[kC] <= limit ? std::max<i64>(filter[kC], 1) : std::bit_floor<u64>(limit);
}

class Forward {
 public:
  Forward(const ConvForward& op, const Kernels& kernels, Lanes lanes)
      : op_(op),
        input_{op.x, op.history, op.geometry, op.upsample},
        kernels_(&kernels),
        registers_(kernels, lanes, filter()[kK]),
        chunk_(channel_chunk(filter())),
        granule_{1, registers_.group_lanes, registers_.filters(), 1, 1, registers_.input_lanes},
        tiling_{op.out.shape, choose_tile()},
        patch_(patch_of(tiling_.tile)) {
    const Extents& tile = tiling_.tile;
    patch_values_ = memory_.add<float>(patch_.floats());
    sums_ = memory_.add<float>(product(tile));
    pixel_offsets_ = memory_.add<i64>(tile[kN] * tile[kH] * tile[kW]);
    tap_offsets_ = memory_.add<i64>(chunk_ * plane_taps());
  }

  double cycles() const { return cost_of(tiling_.tile).cycles; }
  i64 memory_bytes() const { return memory_.bytes(); }
  i64 packed_bytes() const {
    return panel_at(round_up(filter()[kG], registers_.group_lanes), 0) * sizeof(float);
  }

  void add_steps(Builder& builder, AlignedScratch packed, AlignedScratch memory) const {
    const Tiling panels = panel_tiling();
    parallel_step(builder, {panels.count(), 8.0 * op_.weight.elements()},
                  [=, *this](const RunContext& context, i64 index, char*) {
                    pack(context, panels.box(index), packed.in<float>(context));
                  });
    const double products = 1.0 * op_.out.elements() * filter()[kC] * filter()[kD] * plane_taps();
    parallel_step(builder, {tiling_.count(), products / 2, memory_bytes()}, memory,
                  [packed, *this](const RunContext& context, i64 index, char* own) {
                    compute(context, tiling_.box(index), packed.in<float>(context), own);
                  });
  }

 private:
  const Extents& filter() const { return op_.weight.shape; }
  i64 plane_taps() const { return filter()[kH] * filter()[kW]; }

  const AxisOrder& sums_order() const {
    if (registers_.lanes == Lanes::filters) return kChannelsLast;
    return registers_.lanes == Lanes::groups ? kGroupsLast : kPlanes;
  }

  // Single floats can be read from either order, so there the patch follows x.
  const AxisOrder& patch_order() const {
    return registers_.lanes == Lanes::filters && op_.x.stride[kC] != 1 ? kPlanes : sums_order();
  }

  Patch patch_of(Extents tile) const {
    tile[kC] = chunk_;
    return {input_, filter(), tile, patch_order(), registers_.lanes == Lanes::input ? kW : -1};
  }

  TileCost cost_of(const Extents& tile) const {
    constexpr double kTaskCycles = 500, kBorderCycles = 600, kWeightCycles = 0.4;
    const Patch patch = patch_of(tile);
    const double panels = tile[kG] / granule_[kG] * (tile[kC] / granule_[kC]);
    const double rows = tile[kN] * tile[kH] * tile[kW] / granule_[kW];
    const double depth = chunk_ * plane_taps();
    const double chunk =
        kBorderCycles + copy_cycles(op_.x, patch.shape(), patch_order().back()) +
        panels * (registers_.cycles(rows, depth) + kWeightCycles * depth * registers_.panel_row());
    const double task = kTaskCycles + chunk * filter()[kD] * filter()[kC] / chunk_ +
                        copy_cycles(op_.out, tile, sums_order().back());
    // Tiles at the far ends do only their share.
    const double tasks = 1.0 * product(rounded_up(op_.out.shape, granule_)) / product(tile);
    return {task * (tasks + kIdleThreads), patch.floats() + product(tile)};
  }

  Extents choose_tile() const {
    Extents frame = op_.out.shape;
    frame[kD] = 1;
    return cheapest_tile(frame, granule_, [this](const Extents& tile) { return cost_of(tile); });
  }

  // A packed panel is its bias, then one row for each frame tap, channel, row tap and column tap.
  i64 panel_at(i64 group, i64 first_filter) const {
    const i64 rows = 1 + filter()[kD] * filter()[kC] * plane_taps();
    const i64 panels = ceil_div(filter()[kK], registers_.filters());
    return (group / registers_.group_lanes * panels + first_filter / registers_.filters()) * rows *
           registers_.panel_row();
  }

  Extents panel_strides() const {
    const i64 row = registers_.panel_row(), channel = plane_taps() * row;
    return {registers_.group_lanes, 1, channel, filter()[kC] * channel, filter()[kW] * row, row};
  }

  // Over filters, groups and channels. A weight without channels still has a bias to pack.
  Tiling panel_tiling() const {
    return {{filter()[kK], filter()[kG], std::max<i64>(filter()[kC], 1), 1, 1, 1},
            {registers_.filters(), registers_.group_lanes, 4 * chunk_, 1, 1, 1}};
  }

  void pack(const RunContext& context, const Box& box, float* packed) const {
    const auto put = [&](const Block& from, const Block& to, const Extents& shape) {
      Extents whole = shape;
      whole[kK] = registers_.filters();
      whole[kG] = registers_.group_lanes;
      if (whole != shape) fill_block(*kernels_, 0.f, to, whole);
      copy_block(*kernels_, from.at(box.origin), to, shape);
    };
    float* const panel = packed + panel_at(box.origin[kG], box.origin[kK]);
    if (op_.bias && box.origin[kC] == 0) {
      Block bias(context, op_.bias);
      bias.stride = {bias.stride[kC], filter()[kK] * bias.stride[kC]};
      put(bias, {panel, panel_strides()}, {box.shape[kK], box.shape[kG], 1, 1, 1, 1});
    }
    if (op_.weight.elements() == 0) return;
    put({context, op_.weight},
        Block(panel + registers_.panel_row(), panel_strides()).moved(kC, box.origin[kC]),
        {box.shape[kK], box.shape[kG], box.shape[kC], filter()[kD], filter()[kH], filter()[kW]});
  }

  void compute(const RunContext& context, const Box& box, const float* packed, char* memory) const {
    const Extents whole = rounded_up(box.shape, granule_);
    const Block sums(sums_.in(memory), dense_strides(whole, sums_order()));
    if (op_.residual) {
      copy_block(*kernels_, Block(context, op_.residual).at(box.origin), sums, box.shape);
    }
    // Unused lanes must not hold subnormal numbers, which are slow.
    if (whole[kG] != box.shape[kG] || whole[kW] != box.shape[kW]) {
      std::memset(patch_values_.in(memory), 0, patch_.floats() * sizeof(float));
    }
    accumulate(context, box, packed, sums.stride, memory);
    if (op_.activation != Activation::none) {
      const float zero = 0, one = 1;
      const Matrix values{sums_.in(memory), 0};
      kernels_->normalise({1, product(whole), false}, {values, {}, &zero, &one, &zero},
                          op_.activation, values);
    }
    copy_block(*kernels_, sums, Block(context, op_.out).at(box.origin), box.shape);
  }

  void accumulate(const RunContext& context, const Box& box, const float* packed,
                  const Extents& sums_stride, char* memory) const {
    const Extents output_stride = patch_.output_strides(), panel_stride = panel_strides();
    list_offsets({1, 1, chunk_, 1, filter()[kH], filter()[kW]}, kOneElement, patch_.tap_strides(),
                 kChannelsFirst, tap_offsets_.in(memory));
    Product product{
        .row_offsets = pixel_offsets_.in(memory),
        .depth_offsets = tap_offsets_.in(memory),
        .rows = list_offsets({box.shape[kN], 1, 1, 1, box.shape[kH], box.shape[kW]}, granule_,
                             output_stride, kChannelsFirst, pixel_offsets_.in(memory)),
        .c_row_stride = sums_stride[kW] * granule_[kW],
        .c_vector_stride = sums_stride[kC] * registers_.filter_lanes,
    };
    const i64 panel_floats = panel_at(0, registers_.filters());
    bool started = false;
    const auto multiply = [&](i64 within_panel, i64 depth) {
      product.depth = depth;
      product.accumulate = started || op_.residual;
      for (i64 group = 0; group < box.shape[kG]; group += granule_[kG]) {
        const float* panel = packed + panel_at(box.origin[kG] + group, box.origin[kC]);
        const float* const first_b = panel + registers_.panel_row() + within_panel;
        for (i64 first = 0; first < box.shape[kC]; first += granule_[kC], panel += panel_floats) {
          product.a = patch_values_.in(memory) + group * output_stride[kG];
          product.b = panel + registers_.panel_row() + within_panel;
          const bool last = first + granule_[kC] >= box.shape[kC];
          product.next_b =
              last ? first_b + depth * registers_.panel_row() : product.b + panel_floats;
          product.bias = op_.bias && !started ? panel : nullptr;
          product.c = sums_.in(memory) + group * sums_stride[kG] + first * sums_stride[kC];
          registers_.multiplier.run(product);
        }
      }
      started = true;
    };

    for (i64 tap = 0; tap < filter()[kD] && plane_taps() > 0; ++tap) {
      const View frame = input_.frame_at(box.origin[kD], tap);
      for (i64 channel = 0; frame && channel < filter()[kC]; channel += chunk_) {
        Box chunk = box;
        chunk.origin[kC] = channel;
        chunk.shape[kC] = std::min(chunk_, filter()[kC] - channel);
        patch_.gather(*kernels_, input_, {context, frame}, chunk, patch_values_.in(memory));
        multiply(tap * panel_stride[kD] + channel * panel_stride[kC],
                 chunk.shape[kC] * plane_taps());
      }
    }
    if (!started) multiply(0, 0);  // no tap meets the input, which leaves the bias
  }

  ConvForward op_;
  ConvInput input_;
  const Kernels* kernels_;
  RegisterTile registers_;
  i64 chunk_;
  Extents granule_;  // of a tile of outputs
  Tiling tiling_;
  Patch patch_;
  MemoryLayout memory_;
  MemoryLayout::Array<float> patch_values_, sums_;
  MemoryLayout::Array<i64> pixel_offsets_, tap_offsets_;
};

// The convolutions run one after another, so they share their scratch.
void add_convolutions(const std::vector<ConvForward>& ops, Builder& builder) {
  std::vector<Forward> plans;
  i64 packed_bytes = 0, memory_bytes = 0;
  for (const ConvForward& op : ops) {
    plans.push_back(cheapest_plan<Forward>(op, kernels_of(builder)));
    packed_bytes = std::max(packed_bytes, plans.back().packed_bytes());
    memory_bytes = std::max(memory_bytes, plans.back().memory_bytes());
  }
  const AlignedScratch packed(builder, packed_bytes), memory(builder, memory_bytes);
  for (const Forward& plan : plans) plan.add_steps(builder, packed, memory);
}

Declined plan_forward(const ConvForward& op, Builder& builder) {
  add_convolutions({op}, builder);
  return kAccepted;
}

Declined plan_backward_data(const ConvBackwardData& op, Builder& builder) {
  add_convolutions(backward_data_phases(op), builder);
  return kAccepted;
}

const Planner kForward(kAlgorithm, plan_forward);
const Planner kBackwardData(kAlgorithm, plan_backward_data);

}  // namespace
}  // namespace dlops::cpu
