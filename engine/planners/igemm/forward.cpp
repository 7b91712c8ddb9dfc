// Plans forward convolution, and backward-data as one forward convolution for each phase.
#include "conv/igemm/forward_args.h"
#include "planners/igemm/operands.h"
#include "planners/igemm/parts.h"
#include "planning/conv_phases.h"
#include "planning/select.h"

namespace dlops::igemm {
namespace {

using Args = IgemmForwardArgs;
constexpr i64 kBlocksPerLaunch = i64{1} << 22;  // HIP counts a grid's threads in 32 bits
constexpr i64 kMostTerms = i64{1} << 30;

bool stores_in_place(const View& view) {
  return view.dense_along(kC) || view.shape[kC] <= kFewChannels;
}

Border border_of(const ConvForward& conv, Axis axis) {
  return {conv.geometry.padding.mode[axis - kD], Divisor::of(conv.upsample[axis - kD])};
}

Args arguments(const ConvForward& conv, const Tiling& tiling) {
  const Extents& filter = conv.weight.shape;
  const Padding& padding = conv.geometry.padding;
  const i64 channels = round_up(filter[kC], tiling.flat ? tiling.vector : 1);
  const i64 taps = conv.weight.elements() == 0 ? 0 : filter[kH] * filter[kW];
  Args args{};
  args.depth = sweep_of(conv, kD);
  args.height = sweep_of(conv, kH);
  args.width = sweep_of(conv, kW);
  args.depth_border = border_of(conv, kD);
  args.height_border = border_of(conv, kH);
  args.width_border = border_of(conv, kW);
  args.plain = padding.mode[1] == PadMode::zeros && padding.mode[2] == PadMode::zeros &&
               conv.upsample[1] == 1 && conv.upsample[2] == 1;
  args.history_frames = conv.history ? conv.history.shape[kD] : 0;

  args.filters = filter[kK];
  args.pixels = conv.out.shape[kN] * conv.out.shape[kH] * conv.out.shape[kW];
  args.filter_tiles = Divisor::of(ceil_div(args.filters, tiling.n));
  args.pixel_tiles = Divisor::of(ceil_div(args.pixels, tiling.m));
  args.channels = Divisor::of(channels);
  args.run_terms = channels * (tiling.flat ? taps : taps > 0);
  args.runs_per_frame = tiling.flat ? 1 : taps;
  args.steps_per_frame = args.runs_per_frame * ceil_div(args.run_terms, tiling.k);

  args.out = destination_of(conv.out);
  args.residual = destination_of(conv.residual);
  args.activation = conv.activation;
  args.stores_sums = conv.out.dtype != tiling.dtype;
  args.vector_stores = conv.out.aligned_along(kC) && conv.residual.aligned_along(kC);
  return args;
}

Work work_of(const ConvForward& conv, const Tiling& tiling, const Args& args, i64 blocks) {
  const double steps_per_run = std::max(ceil_div(args.run_terms, tiling.k), 1u);
  const double aims_per_run = args.run_terms % tiling.k == 0 ? 1 : 2;
  return {.blocks = blocks,
          .steps = args.steps_per_frame * live_depth_share(conv) * conv.weight.shape[kD],
          .aims_per_step = tiling.flat ? 1 : std::min(aims_per_run / steps_per_run, 1.),
          .memory_bytes =
              1. * conv.x.bytes() + conv.weight.bytes() + conv.out.bytes() + conv.residual.bytes(),
          .result = conv.out.dtype,
          .scalar_columns = args.vector_stores ? 0 : std::min<i64>(args.filters, tiling.n)};
}

void launch(Builder& builder, const Tiling& tiling, const ConvForward& whole) {
  if (round_up(whole.weight.shape[kC], tiling.vector) * whole.weight.pixels() > kMostTerms) {
    decline("it takes filters of at most 2^30 elements");
  }
  if (whole.out.dtype != tiling.dtype && !builder.instance().knob("stores_sums")) {
    decline("it writes only its own type");
  }
  const i64 groups = whole.out.shape[kG], filters = whole.out.shape[kC];
  const i64 pixel_tiles =
      std::max<i64>(threshold(kBlocksPerLaunch) / groups / ceil_div(filters, tiling.n), 1);
  // At worst, the pixels of a frame fill this much of its tiles.
  const i64 frame = whole.out.shape[kN] * whole.out.shape[kH] * whole.out.shape[kW];
  const i64 pixels = pixel_tiles * std::min<i64>(frame, tiling.m / 2);

  for (const ConvForward& conv : parts_of(whole, {.pixels = pixels, .loads_weight = true})) {
    const BoundSource x(conv.x), history(conv.history), weight(conv.weight);
    Args args = arguments(conv, tiling);
    const i64 blocks =
        groups * conv.out.shape[kD] * args.pixel_tiles.value * args.filter_tiles.value;
    args.blocks = blocks;
    args.x = x.source;
    args.history = history.source;
    args.weight = weight.source;
    args.bias_group_stride = filters;
    const double seconds =
        estimate_seconds(builder.device(), tiling, work_of(conv, tiling, args, blocks));
    builder.launch("conv", {blocks}, seconds, args,
                   [x = x.lowest, history = history.lowest, weight = weight.lowest,
                    out = conv.out.buffer, residual = conv.residual.buffer,
                    bias = conv.bias](Args& bound, const RunContext& context) {
                     bound.x.data = context.address<char>(x);
                     bound.history.data = context.address<char>(history);
                     bound.weight.data = context.address<char>(weight);
                     bound.out.data = context.address(out);
                     bound.residual.data = context.address(residual);
                     bound.bias = context.channels(bias);
                   });
  }
}

Axis dense_weight_axis(const Builder& builder) {
  return builder.instance().knob("weight_along_k") ? kC : kK;
}

// Calls `compute` with `out`, or with a stand-in that is then copied to it.
template <class Compute>
void compute_into(Builder& builder, const View& out, const Compute& compute) {
  if (stores_in_place(out)) return compute(out);
  const View staged = builder.staged(out, kChannelsLast, "its channels are not dense",
                                     kVectorBytes / size_of(out.dtype));
  compute(staged.slice(kC, 0, out.shape[kC]));
  builder.write_back(staged, out);
}

Declined plan_forward(const ConvForward& problem, Builder& builder) {
  const Tiling tiling(builder.instance(), problem.x.dtype);
  tiling.require(problem.geometry.precision);
  ConvForward conv = problem;
  conv.x = loadable_image(builder, tiling, problem.x, window_of(problem));
  conv.history = loadable_image(builder, tiling, problem.history, window_of(problem));
  conv.weight = loadable_weight(builder, tiling, problem.weight, dense_weight_axis(builder));
  if (!stores_in_place(problem.residual)) {
    conv.residual = builder.repacked(problem.residual, kChannelsLast, "its channels are not dense",
                                     kVectorBytes / size_of(tiling.dtype));
  }
  compute_into(builder, problem.out, [&](const View& out) {
    conv.out = out;
    launch(builder, tiling, conv);
  });
  return kAccepted;
}

Declined plan_backward_data(const ConvBackwardData& problem, Builder& builder) {
  const Tiling tiling(builder.instance(), problem.dy.dtype);
  tiling.require(problem.geometry.precision);
  ConvBackwardData packed = problem;
  const Spatial window = window_of({.weight = problem.weight, .geometry = problem.geometry});
  packed.dy = loadable_image(builder, tiling, problem.dy, window);
  packed.weight =
      loadable_weight(builder, tiling, problem.weight.swapped(kK, kC), dense_weight_axis(builder))
          .swapped(kK, kC);
  compute_into(builder, problem.dx, [&](const View& dx) {
    packed.dx = dx;
    for (const ConvForward& phase : backward_data_phases(packed)) launch(builder, tiling, phase);
  });
  return kAccepted;
}

const Planner kForward("igemm", plan_forward);
const Planner kBackwardData("igemm", plan_backward_data);

}  // namespace
}  // namespace dlops::igemm
