// GroupNorm and BatchNorm. BatchNorm is the case of one sample, with a group for each channel.
#include "planners/norm/totals.h"

namespace dlops::norm {
namespace {

// What both directions know about a norm.
struct Norm {
  Scope scope;
  i64 groups;
  StatisticsViews statistics;
  View weight, bias;
  Activation activation;

  Normalization layout(const Images& images) const {
    Normalization terms{};
    terms.sample_stride = statistics.sample_stride;
    terms.group_width = Divisor::of(images.shape()[kC] / groups);
    terms.plane = Divisor::of(images.plane);
    terms.spread_is_variance = statistics.spread_is_variance;
    terms.eps = statistics.eps;
    return terms;
  }

  void bind(Normalization& terms, const RunContext& context) const {
    terms.mean = context.channels(statistics.mean);
    terms.spread = context.channels(statistics.spread);
    terms.weight = context.channels(weight);
    terms.bias = context.channels(bias);
  }
};

Scope scope_of(const Grouping& grouping) {
  return grouping.per_frame ? Scope::frame : Scope::sample;
}

void calculate_statistics(Builder& builder, const View& x, Scope scope, i64 groups,
                          const StatisticsViews& out, const RunningStatistics& running = {}) {
  const Access access = access_of(builder);
  const Images images = arranged({x}, scope, access);
  const Pass pass = plan_pass(builder, images, "moments_unroll");
  const PartialSums moments(builder, images, pass);
  builder.launch("moments", grid_of(pass.walk.blocks), pass.seconds,
                 MomentsArgs{pass.walk, operand(images.views[0], access), moments.layout()},
                 [=](MomentsArgs& bound, const RunContext& context) {
                   bound.x.data = context.address<char>(x);
                   bound.moments.data = context.address<Pair>(moments.buffer);
                 });
  const i64 pixels = images.shape()[kH] * images.shape()[kW];
  const i64 chunk_positions =
      pass.walk.steps * pass.walk.rows * builder.instance().knob("moments_unroll");
  add_statistics(builder, moments, pass, pixels, chunk_positions * (pixels / pass.walk.positions),
                 groups, out, running);
}

// Calculated as group_norm_stats would, whichever instance applies them, so that the bits agree.
StatisticsViews group_statistics(Builder& builder, const View& x, const View& given,
                                 const Grouping& grouping) {
  if (given) return StatisticsViews::of_table(given);
  const i64 samples = x.shape[kN] * (grouping.per_frame ? x.shape[kD] : 1);
  const View stats = builder.temporary("stats", DType::f32, {samples, grouping.groups, 2, 1, 1, 1},
                                       kChannelsFirst);
  builder.delegate(GroupNormStats{x, stats, grouping});
  return StatisticsViews::of_table(stats);
}

// `images` are x, the residual and out.
void normalize(Builder& builder, const Images& images, const Norm& norm, const Padding& padding,
               bool follows_statistics) {
  const Access access = access_of(builder);
  const Pass pass = plan_pass(builder, images);
  const View x = images.views[0], residual = images.views[1], out = images.views[2];
  const NormalizeArgs args{pass.walk,
                           operand(x, access),
                           operand(residual, access),
                           operand(out, access),
                           border_of(x, padding, access),
                           norm.layout(images),
                           norm.activation,
                           follows_statistics};
  builder.launch("normalize", grid_of(pass.walk.blocks), pass.seconds, args,
                 [=](NormalizeArgs& bound, const RunContext& context) {
                   bound.x.data = context.address<char>(x);
                   bound.residual.data = context.address<char>(residual);
                   bound.out.data = context.address<char>(out);
                   norm.bind(bound.norm, context);
                 });
}

struct Gradients {
  View x, dy, residual, dresidual, dx, dweight, dbias;
  bool frozen_stats;
  View means;  // if present, the only result
};

void differentiate(Builder& builder, const Gradients& op, const Norm& norm) {
  const Access access = access_of(builder);
  const bool is_wide = op.dy.dtype != op.x.dtype;
  if (is_wide && access == Access::pixels) decline("dy is wider than x");
  const Images images = arranged({op.x, ordered_like(builder, op.dy, op.x),
                                  ordered_like(builder, op.residual, op.x), op.dresidual, op.dx},
                                 norm.scope, access);
  const Pass pass = plan_pass(builder, images);
  const PartialSums sums(builder, images, pass);
  const bool is_only_pass = op.frozen_stats && !op.dresidual;  // dx needs none of the sums
  const auto launch = [&](const char* role, const View& dy, const View& residual, const View& out,
                          Activation activation, Buffer group_means, bool images_are_ready) {
    const View x = images.views[0];
    const GradientArgs args{pass.walk,
                            operand(x, access),
                            operand(dy, access),
                            operand(residual, access),
                            operand(out, access),
                            norm.layout(images),
                            activation,
                            sums.layout(),
                            nullptr,
                            static_cast<u32>(norm.groups),
                            images_are_ready,
                            is_only_pass};
    const double seconds = pass.seconds * Images{{x, dy, residual, out}}.bytes() / images.bytes();
    builder.launch(role, grid_of(pass.walk.blocks), seconds, args,
                   [=](GradientArgs& bound, const RunContext& context) {
                     bound.x.data = context.address<char>(x);
                     bound.dy.data = context.address<char>(dy);
                     bound.residual.data = context.address<char>(residual);
                     bound.out.data = context.address<char>(out);
                     bound.sums.data = context.address<Pair>(sums.buffer);
                     bound.group_means = context.address<Pair>(group_means);
                     norm.bind(bound.norm, context);
                   });
  };

  const View &dy = images.views[1], &residual = images.views[2];
  const View &dresidual = images.views[3], &dx = images.views[4];
  launch(is_wide ? "wide_gradient_sums" : "gradient_sums", dy, residual,
         is_only_pass ? dx : dresidual, norm.activation, {}, false);
  const Buffer group_means =
      add_gradient_totals(builder, sums, op.frozen_stats ? 0 : norm.groups, norm.weight, op.dweight,
                          op.dbias, op.means.buffer);
  if (op.means || is_only_pass) return;
  // The residual's gradient is dz. Where it was stored exactly, it spares one image to read.
  if (dresidual && (norm.activation == Activation::none || norm.activation == Activation::relu)) {
    launch("input_gradient", dresidual, {}, dx, Activation::none, group_means, false);
  } else {
    launch("input_gradient", dy, residual, dx, norm.activation, group_means, true);
  }
}

// The backward op's first pass sums dy and dy * x with no pivot, so an infinity stays one.
void calculate_raw_moments(Builder& builder, const GroupNormStats& op) {
  const View dense = View::dense("", {}, DType::f32, op.stats.shape, kChannelsFirst);
  const bool holds_pairs =
      op.stats.stride == dense.stride && op.stats.aligned_along(kC, sizeof(Pair));
  const View means =
      holds_pairs ? op.stats
                  : builder.staged(op.stats, kChannelsFirst, "the sums are written in pairs");
  builder.delegate(
      GroupNormBackward{.dy = op.x, .x = op.x, .grouping = op.grouping, .means = means});
  if (!holds_pairs) builder.write_back(means, op.stats);
}

Declined plan_group_norm_stats(const GroupNormStats& op, Builder& builder) {
  if (op.raw_moments) {
    calculate_raw_moments(builder, op);
    return kAccepted;
  }
  StatisticsViews out = StatisticsViews::of_table(op.stats);
  out.eps = op.grouping.eps;
  calculate_statistics(builder, op.x, scope_of(op.grouping), op.grouping.groups, out);
  return kAccepted;
}

Declined plan_group_norm(const GroupNorm& op, Builder& builder) {
  View out = op.out;
  Padding padding = op.padding;
  take_history(builder, op.history, out, padding);
  Norm norm{scope_of(op.grouping), 1, {}, op.weight, op.bias, op.activation};
  const Images images = arranged_with_padding(op.x, out, padding, norm.scope, access_of(builder));
  if (!op.skip_norm) {
    norm.groups = op.grouping.groups;
    norm.statistics = group_statistics(builder, op.x, op.stats, op.grouping);
  }
  normalize(builder, images, norm, padding, !op.skip_norm && !op.stats);
  return kAccepted;
}

Declined plan_group_norm_backward(const GroupNormBackward& op, Builder& builder) {
  const StatisticsViews statistics =
      op.means ? StatisticsViews{} : group_statistics(builder, op.x, op.stats, op.grouping);
  differentiate(
      builder, {op.x, op.dy, {}, {}, op.dx, op.dweight, op.dbias, op.frozen_stats, op.means},
      {scope_of(op.grouping), op.grouping.groups, statistics, op.weight, op.bias, op.activation});
  return kAccepted;
}

template <class Op>
Norm batch_norm_of(const Op& op, const StatisticsViews& statistics) {
  return {Scope::batch, op.x.shape[kC], statistics, op.weight, op.bias, op.activation};
}

template <class Op>
void normalize_batch(Builder& builder, const Op& op, const View& residual,
                     const StatisticsViews& statistics) {
  normalize(builder, arranged({op.x, residual, op.out}, Scope::batch, access_of(builder)),
            batch_norm_of(op, statistics), {}, std::is_same_v<Op, BatchNormTraining>);
}

Declined plan_batch_norm(const BatchNorm& op, Builder& builder) {
  normalize_batch(builder, op, ordered_like(builder, op.residual, op.x),
                  {op.mean, op.var, 0, true, op.eps});
  return kAccepted;
}

Declined plan_batch_norm_training(const BatchNormTraining& op, Builder& builder) {
  const View residual = ordered_like(builder, op.residual, op.x);
  const StatisticsViews statistics{op.mean, op.rstd, 0, false, op.eps};
  calculate_statistics(builder, op.x, Scope::batch, op.x.shape[kC], statistics,
                       {op.running_mean, op.running_var, op.momentum});
  if (op.out) normalize_batch(builder, op, residual, statistics);  // the backward op asks for none
  return kAccepted;
}

Declined plan_batch_norm_backward(const BatchNormBackward& op, Builder& builder) {
  StatisticsViews statistics{op.mean, op.rstd, 0, false, op.eps};
  if (!op.mean) {
    const Extents shape{1, 1, op.x.shape[kC], 1, 1, 1};
    statistics.mean = builder.temporary("mean", DType::f32, shape, kChannelsFirst);
    statistics.spread = builder.temporary("rstd", DType::f32, shape, kChannelsFirst);
    builder.delegate(BatchNormTraining{
        .x = op.x, .mean = statistics.mean, .rstd = statistics.spread, .eps = op.eps});
  }
  differentiate(
      builder,
      {op.x, op.dy, op.residual, op.dresidual, op.dx, op.dweight, op.dbias, op.frozen_stats},
      batch_norm_of(op, statistics));
  return kAccepted;
}

const Planner kPlanners[] = {
    {"norm", plan_group_norm_stats},
    {"norm", plan_group_norm},
    {"norm_backward", plan_group_norm_backward},
    {"norm", plan_batch_norm},
    {"norm", plan_batch_norm_training},
    {"norm_backward", plan_batch_norm_backward},
};

}  // namespace
}  // namespace dlops::norm
