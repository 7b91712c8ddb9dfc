// The definitions of GroupNorm, RMSNorm, LayerNorm, BatchNorm and softmax.
#include "checks/circular.h"
#include "checks/parameters.h"
#include "core/error.h"

namespace dlops {
namespace {

using enum Slot::Traits;

constexpr unsigned kAffine = kOptional | kMayBeConstant;  // a weight or a bias
constexpr Rule kEps{.initial = 1e-5};

template <class Params>
Fields grouping_fields(At<Grouping> grouping) {
  using Op = Grouping;
  // The check bounds the groups, because a skipped norm ignores them.
  return {parameter("num_groups", PARAM(num_groups), grouping / MEMBER(groups),
                    {.initial = 1, .least = kAnyValue, .key = "groups"}),
          parameter("per_frame", PARAM(per_frame), grouping / MEMBER(per_frame)),
          parameter("eps", PARAM(eps), grouping / MEMBER(eps), kEps)};
}

Layout layout_of(const char* text, const Dims& shape) {
  const int spatial_rank = static_cast<int>(shape.size()) - 2;
  if (text == nullptr && (spatial_rank < 0 || spatial_rank > 3)) {
    fail(DLOPS_ERROR_VALUE, "x has the shape ", tuple_text(shape),
         "; pass 2 to 5 axes (batch, channels, then the spatial ones), or name them in layout");
  }
  return Layout::of_image(text, spatial_rank);
}

// Binds a norm's tensors. Its kernels know no G axis, so each image's is folded into C.
class Norm {
 public:
  // With `wide_dy`, the first argument is float32.
  Norm(Checker& call, const dlops_params& base, int x_slot, bool wide_dy = false)
      : call_(call),
        layout_(layout_of(base.layout, call.operand(x_slot).shape)),
        like_x_{call.operand(x_slot).dtype, layout_,
                layout_.extents(call.operand(x_slot).shape, "x"), "that of x"},
        order_(memory_order_of(call.input(0, like_x(wide_dy)))) {}

  const Layout& layout() const { return layout_; }
  i64 channels() const { return like_x_.shape[kG] * like_x_.shape[kC]; }
  bool empty() const { return std::ranges::count(like_x_.shape, 0) > 0; }

  View image(int slot, bool wide = false) { return folded(call_.input(slot, like_x(wide)), false); }
  View image_result(int slot) { return folded(call_.result(slot, like_x_, order_), true); }
  View parameter(int slot) const { return call_.channel_input(slot, like_x_.dtype, channels()); }

  // Sums over nothing are zero.
  View channel_result(int slot) {
    const View result = call_.channel_result(slot, channels());
    if (empty()) call_.fill(result);
    return result;
  }

  void check_groups(const Grouping& grouping) const {
    check_grouping("num_groups", grouping, like_x_, "x");
  }

  Expected statistics_of(const Grouping& grouping) const {
    return statistics(like_x_.shape, grouping);
  }

  // Settles the op's `padding`, and sets its `history` and `out`.
  template <class Op>
  void bind_padded(Op& op, const dlops_padding& given, int history_slot, int out_slot) {
    if (given.same) fail(DLOPS_ERROR_VALUE, "padding='same' is for convolutions; pass the amounts");
    settle_modes(op.padding, spatial_of(like_x_.shape), call_.has(history_slot));
    Expected padded{like_x_.dtype, layout_, like_x_.shape, "that of x with its padding"};
    for (int spatial = 0; spatial < 3; ++spatial) {
      padded.shape[kD + spatial] += op.padding.before[spatial] + op.padding.after[spatial];
    }
    const View out = call_.result(out_slot, padded, order_);

    if (call_.has(history_slot)) check_history_rank(layout_);
    padded.shape[kD] = op.padding.before[0];
    padded.why = "that of the result, with as many frames as the front padding";
    const View history = call_.input(history_slot, padded);
    if (empty()) return call_.fill(out, history);
    const CircularBorder border(op.padding, call_.has(history_slot));
    if (history.elements() > 0) op.history = folded(border.inside_of_history(history), false);
    op.out = folded(border.inside(out), true);
    border.fill(out, history, call_);
  }

  void submit(Problem problem) {
    if (!empty()) call_.work().problem = std::move(problem);
  }

 private:
  Expected like_x(bool wide) const {
    return {wide ? DType::f32 : like_x_.dtype, layout_, like_x_.shape, like_x_.why};
  }

  View folded(View view, bool is_result) {
    if (view.shape[kG] == 1 || empty()) return view;
    if (!view.groups_adjoin()) {
      const View dense = call_.temporary(view.name, view.dtype, view.shape);
      Work& work = call_.work();
      work.copies.push_back(concat(view.name, ": its G and C axes do not form one axis in memory"));
      is_result ? work.after.push_back({dense, view}) : work.before.push_back({view, dense});
      view = dense;
    }
    return view.ungrouped();
  }

  Checker& call_;
  const Layout layout_;
  const Expected like_x_;
  const MemoryOrder order_;  // the first argument's: dy in a backward op
};

void check_frozen(bool frozen_stats, const View& stats, const char* names) {
  if (!frozen_stats || stats) return;
  fail(DLOPS_ERROR_VALUE, "frozen_stats is set without ", names, "; pass the statistics");
}

struct GroupNormOp {
  using Params = dlops_group_norm_params;
  using Op = GroupNorm;

  static Fields fields() {
    return {tensor(DLOPS_GROUP_NORM_X, "x", MEMBER(x), kMayBeOut),
            tensor(DLOPS_GROUP_NORM_WEIGHT, "weight", MEMBER(weight), kAffine),
            tensor(DLOPS_GROUP_NORM_BIAS, "bias", MEMBER(bias), kAffine),
            tensor(DLOPS_GROUP_NORM_HISTORY, "history", MEMBER(history), kOptional),
            tensor(DLOPS_GROUP_NORM_STATS, "stats", MEMBER(stats), kOptional),
            tensor(DLOPS_GROUP_NORM_OUT, "out", MEMBER(out), kResult),
            grouping_fields<Params>(MEMBER(grouping)),
            padding_fields(PARAM(padding), MEMBER(padding)),
            activation_fields(PARAM(activation), PARAM(activation_slope), MEMBER(activation)),
            parameter("skip_norm", PARAM(skip_norm), MEMBER(skip_norm))};
  }

  static void check(const Params& params, Checker& call) {
    Norm norm(call, params.base, DLOPS_GROUP_NORM_X);
    Op op = call.parameters<Op>(norm.layout());
    for (const int slot :
         {DLOPS_GROUP_NORM_WEIGHT, DLOPS_GROUP_NORM_BIAS, DLOPS_GROUP_NORM_STATS}) {
      if (!op.skip_norm || !call.has(slot)) continue;
      fail(DLOPS_ERROR_VALUE, call.name(slot), " is given but the norm is skipped; leave it out");
    }
    if (op.skip_norm) op.grouping = {};
    norm.check_groups(op.grouping);
    op.x = norm.image(DLOPS_GROUP_NORM_X);
    op.weight = norm.parameter(DLOPS_GROUP_NORM_WEIGHT);
    op.bias = norm.parameter(DLOPS_GROUP_NORM_BIAS);
    op.stats = call.input(DLOPS_GROUP_NORM_STATS, norm.statistics_of(op.grouping));
    norm.bind_padded(op, params.padding, DLOPS_GROUP_NORM_HISTORY, DLOPS_GROUP_NORM_OUT);
    norm.submit(op);
  }
};
const Defined<GroupNormOp> kGroupNorm(DLOPS_OP_GROUP_NORM, "group_norm");

struct GroupNormStatsOp {
  using Params = dlops_group_norm_stats_params;
  using Op = GroupNormStats;

  static Fields fields() {
    return {tensor(DLOPS_GROUP_NORM_STATS_X, "x", MEMBER(x)),
            tensor(DLOPS_GROUP_NORM_STATS_OUT, "out", MEMBER(stats), kResult, "stats"),
            grouping_fields<Params>(MEMBER(grouping)),
            parameter("raw_moments", PARAM(raw_moments), MEMBER(raw_moments))};
  }

  static void check(const Params& params, Checker& call) {
    Norm norm(call, params.base, DLOPS_GROUP_NORM_STATS_X);
    Op op = call.parameters<Op>(norm.layout());
    norm.check_groups(op.grouping);
    op.x = norm.image(DLOPS_GROUP_NORM_STATS_X);
    op.stats = call.result(DLOPS_GROUP_NORM_STATS_OUT, norm.statistics_of(op.grouping));
    if (norm.empty()) call.fill(op.stats);
    norm.submit(op);
  }
};
const Defined<GroupNormStatsOp> kGroupNormStats(DLOPS_OP_GROUP_NORM_STATS, "group_norm_stats");

struct MergeStatsOp {
  using Params = dlops_merge_stats_params;
  using Op = MergeStats;

  static Fields fields() {
    return {tensor(0, "parts", MEMBER(parts)), tensor(1, "out", MEMBER(stats), kResult, "stats"),
            parameter("num_parts", PARAM(num_parts), {.key = kUnkeyed}),
            parameter("counts", PARAM(counts), {.key = kUnkeyed})};
  }

  static void check(const Params& params, Checker& call) {
    const int parts = static_cast<int>(params.num_parts);
    const Dims& first = call.operand(0).shape;
    if (first.size() != 3) {
      fail(DLOPS_ERROR_VALUE, "parts[0] has the shape ", tuple_text(first),
           "; pass results of group_norm_stats, which have 3 axes");
    }
    const Expected expected = statistics(first[0], first[1]);
    MergeStats op;
    double total = 0;
    for (int slot = 0; slot < parts; ++slot) {
      const i64 count = params.counts[slot];
      if (count < 0) fail(DLOPS_ERROR_VALUE, "counts[", slot, "] is ", count, "; use at least 0");
      const View part = call.input(slot, expected);
      if (count == 0) continue;
      op.parts.push_back(part);
      total += op.shares.emplace_back(static_cast<double>(count));
    }
    if (total == 0) fail(DLOPS_ERROR_VALUE, "counts are all 0; give each part's size");
    for (double& share : op.shares) share /= total;
    op.stats = call.result(parts, expected);
    if (op.stats.elements() > 0) call.work().problem = std::move(op);
  }
};
const Defined<MergeStatsOp> kMergeStats(DLOPS_OP_MERGE_STATS, "merge_stats");

struct GroupNormBackwardOp {
  using Params = dlops_group_norm_backward_params;
  using Op = GroupNormBackward;

  static Fields fields() {
    return {
        tensor(DLOPS_GROUP_NORM_BACKWARD_X, "x", MEMBER(x)),
        tensor(DLOPS_GROUP_NORM_BACKWARD_DY, "dy", MEMBER(dy)),
        tensor(DLOPS_GROUP_NORM_BACKWARD_WEIGHT, "weight", MEMBER(weight), kAffine),
        tensor(DLOPS_GROUP_NORM_BACKWARD_BIAS, "bias", MEMBER(bias), kAffine),
        tensor(DLOPS_GROUP_NORM_BACKWARD_STATS, "stats", MEMBER(stats), kOptional),
        tensor(DLOPS_GROUP_NORM_BACKWARD_DX, "out[0]", MEMBER(dx), kResult, "dx"),
        tensor(DLOPS_GROUP_NORM_BACKWARD_DWEIGHT, "out[1]", MEMBER(dweight), kResult, "dweight"),
        tensor(DLOPS_GROUP_NORM_BACKWARD_DBIAS, "out[2]", MEMBER(dbias), kResult, kUnkeyed),
        grouping_fields<Params>(MEMBER(grouping)),
        activation_fields(PARAM(activation), PARAM(activation_slope), MEMBER(activation)),
        parameter("frozen_stats", PARAM(frozen_stats), MEMBER(frozen_stats))};
  }

  static void check(const Params& params, Checker& call) {
    Norm norm(call, params.base, DLOPS_GROUP_NORM_BACKWARD_X);
    Op op = call.parameters<Op>(norm.layout());
    norm.check_groups(op.grouping);
    op.dy = norm.image(DLOPS_GROUP_NORM_BACKWARD_DY);
    op.x = norm.image(DLOPS_GROUP_NORM_BACKWARD_X);
    op.weight = norm.parameter(DLOPS_GROUP_NORM_BACKWARD_WEIGHT);
    op.bias = norm.parameter(DLOPS_GROUP_NORM_BACKWARD_BIAS);
    op.stats = call.input(DLOPS_GROUP_NORM_BACKWARD_STATS, norm.statistics_of(op.grouping));
    check_frozen(op.frozen_stats, op.stats, "stats");
    op.dx = norm.image_result(DLOPS_GROUP_NORM_BACKWARD_DX);
    op.dweight = norm.channel_result(DLOPS_GROUP_NORM_BACKWARD_DWEIGHT);
    op.dbias = norm.channel_result(DLOPS_GROUP_NORM_BACKWARD_DBIAS);
    norm.submit(op);
  }
};
const Defined<GroupNormBackwardOp> kGroupNormBackward(DLOPS_OP_GROUP_NORM_BACKWARD,
                                                      "group_norm_backward");

// RMSNorm and LayerNorm have the same slots.
template <class Given, bool kCentred>
struct PixelNormOp {
  using Params = Given;
  using Op = RmsNorm;

  static Fields fields() {
    return {tensor(DLOPS_RMS_NORM_X, "x", MEMBER(x), kMayBeOut),
            tensor(DLOPS_RMS_NORM_WEIGHT, "weight", MEMBER(weight), kAffine),
            tensor(DLOPS_RMS_NORM_BIAS, "bias", MEMBER(bias), kAffine),
            tensor(DLOPS_RMS_NORM_HISTORY, "history", MEMBER(history), kOptional),
            tensor(DLOPS_RMS_NORM_OUT, "out", MEMBER(out), kResult),
            parameter("eps", PARAM(eps), MEMBER(eps), {.initial = kCentred ? 1e-5 : 1e-6}),
            padding_fields(PARAM(padding), MEMBER(padding)),
            activation_fields(PARAM(activation), PARAM(activation_slope), MEMBER(activation)),
            floor_field()};
  }

  static Fields floor_field() {
    if constexpr (kCentred) {
      return {};
    } else {
      return parameter("floor", PARAM(floor), MEMBER(floor));
    }
  }

  static void check(const Params& params, Checker& call) {
    Norm norm(call, params.base, DLOPS_RMS_NORM_X);
    Op op = call.parameters<Op>(norm.layout());
    op.centred = kCentred;
    op.x = norm.image(DLOPS_RMS_NORM_X);
    op.weight = norm.parameter(DLOPS_RMS_NORM_WEIGHT);
    op.bias = norm.parameter(DLOPS_RMS_NORM_BIAS);
    norm.bind_padded(op, params.padding, DLOPS_RMS_NORM_HISTORY, DLOPS_RMS_NORM_OUT);
    norm.submit(op);
  }
};
const Defined<PixelNormOp<dlops_rms_norm_params, false>> kRmsNorm(DLOPS_OP_RMS_NORM, "rms_norm");
const Defined<PixelNormOp<dlops_layer_norm_params, true>> kLayerNorm(DLOPS_OP_LAYER_NORM,
                                                                     "layer_norm");

template <class Given, bool kCentred>
struct PixelNormBackwardOp {
  using Params = Given;
  using Op = RmsNormBackward;

  static Fields fields() {
    return {tensor(DLOPS_RMS_NORM_BACKWARD_X, "x", MEMBER(x)),
            tensor(DLOPS_RMS_NORM_BACKWARD_DY, "dy", MEMBER(dy)),
            tensor(DLOPS_RMS_NORM_BACKWARD_WEIGHT, "weight", MEMBER(weight), kAffine),
            tensor(DLOPS_RMS_NORM_BACKWARD_BIAS, "bias", MEMBER(bias), kAffine),
            tensor(DLOPS_RMS_NORM_BACKWARD_DX, "out[0]", MEMBER(dx), kResult, "dx"),
            tensor(DLOPS_RMS_NORM_BACKWARD_DWEIGHT, "out[1]", MEMBER(dweight), kResult, "dweight"),
            tensor(DLOPS_RMS_NORM_BACKWARD_DBIAS, "out[2]", MEMBER(dbias), kResult, kUnkeyed),
            parameter("eps", PARAM(eps), MEMBER(eps), {.initial = kCentred ? 1e-5 : 1e-6}),
            activation_fields(PARAM(activation), PARAM(activation_slope), MEMBER(activation))};
  }

  static void check(const Params& params, Checker& call) {
    Norm norm(call, params.base, DLOPS_RMS_NORM_BACKWARD_X);
    Op op = call.parameters<Op>(norm.layout());
    op.centred = kCentred;
    op.dy = norm.image(DLOPS_RMS_NORM_BACKWARD_DY);
    op.x = norm.image(DLOPS_RMS_NORM_BACKWARD_X);
    op.weight = norm.parameter(DLOPS_RMS_NORM_BACKWARD_WEIGHT);
    op.bias = norm.parameter(DLOPS_RMS_NORM_BACKWARD_BIAS);
    op.dx = norm.image_result(DLOPS_RMS_NORM_BACKWARD_DX);
    op.dweight = norm.channel_result(DLOPS_RMS_NORM_BACKWARD_DWEIGHT);
    op.dbias = norm.channel_result(DLOPS_RMS_NORM_BACKWARD_DBIAS);
    norm.submit(op);
  }
};
const Defined<PixelNormBackwardOp<dlops_rms_norm_backward_params, false>> kRmsNormBackward(
    DLOPS_OP_RMS_NORM_BACKWARD, "rms_norm_backward");
const Defined<PixelNormBackwardOp<dlops_layer_norm_backward_params, true>> kLayerNormBackward(
    DLOPS_OP_LAYER_NORM_BACKWARD, "layer_norm_backward");

struct SoftmaxOp {
  using Params = dlops_softmax_params;
  using Op = Softmax;

  static Fields fields() {
    return {tensor(DLOPS_SOFTMAX_X, "x", MEMBER(x), kMayBeOut),
            tensor(DLOPS_SOFTMAX_OUT, "out", MEMBER(out), kResult),
            parameter("scale", PARAM(scale), MEMBER(scale), {.initial = 1})};
  }

  static void check(const Params& params, Checker& call) {
    Norm norm(call, params.base, DLOPS_SOFTMAX_X);
    if (!(static_cast<float>(params.scale) > 0)) {
      fail(DLOPS_ERROR_VALUE, "scale is ", params.scale, "; use a positive float32 number");
    }
    Op op = call.parameters<Op>(norm.layout());
    op.x = norm.image(DLOPS_SOFTMAX_X);
    op.out = norm.image_result(DLOPS_SOFTMAX_OUT);
    norm.submit(op);
  }
};
const Defined<SoftmaxOp> kSoftmax(DLOPS_OP_SOFTMAX, "softmax");

struct BatchNormOp {
  using Params = dlops_batch_norm_params;
  using Op = BatchNorm;

  static Fields fields() {
    return {tensor(DLOPS_BATCH_NORM_X, "x", MEMBER(x), kMayBeOut),
            tensor(DLOPS_BATCH_NORM_WEIGHT, "weight", MEMBER(weight), kAffine),
            tensor(DLOPS_BATCH_NORM_BIAS, "bias", MEMBER(bias), kAffine),
            tensor(DLOPS_BATCH_NORM_RESIDUAL, "residual", MEMBER(residual), kOptional | kMayBeOut),
            tensor(DLOPS_BATCH_NORM_MEAN, "mean", MEMBER(mean)),
            tensor(DLOPS_BATCH_NORM_VAR, "var", MEMBER(var), kInput, kUnkeyed),
            tensor(DLOPS_BATCH_NORM_OUT, "out", MEMBER(out), kResult),
            parameter("eps", PARAM(eps), MEMBER(eps), kEps),
            activation_fields(PARAM(activation), PARAM(activation_slope), MEMBER(activation))};
  }

  static void check(const Params& params, Checker& call) {
    Norm norm(call, params.base, DLOPS_BATCH_NORM_X);
    Op op = call.parameters<Op>(norm.layout());
    op.x = norm.image(DLOPS_BATCH_NORM_X);
    op.mean = norm.parameter(DLOPS_BATCH_NORM_MEAN);
    op.var = norm.parameter(DLOPS_BATCH_NORM_VAR);
    op.weight = norm.parameter(DLOPS_BATCH_NORM_WEIGHT);
    op.bias = norm.parameter(DLOPS_BATCH_NORM_BIAS);
    op.residual = norm.image(DLOPS_BATCH_NORM_RESIDUAL);
    op.out = norm.image_result(DLOPS_BATCH_NORM_OUT);
    norm.submit(op);
  }
};
const Defined<BatchNormOp> kBatchNorm(DLOPS_OP_BATCH_NORM, "batch_norm");

struct BatchNormTrainingOp {
  using Params = dlops_batch_norm_training_params;
  using Op = BatchNormTraining;

  static Fields fields() {
    return {tensor(DLOPS_BATCH_NORM_TRAINING_X, "x", MEMBER(x), kMayBeOut),
            tensor(DLOPS_BATCH_NORM_TRAINING_WEIGHT, "weight", MEMBER(weight), kAffine),
            tensor(DLOPS_BATCH_NORM_TRAINING_BIAS, "bias", MEMBER(bias), kAffine),
            tensor(DLOPS_BATCH_NORM_TRAINING_RESIDUAL, "residual", MEMBER(residual),
                   kOptional | kMayBeOut),
            tensor(DLOPS_BATCH_NORM_TRAINING_RUNNING_MEAN, "running_mean", MEMBER(running_mean),
                   kOptional | kWritten, kUnkeyed),
            tensor(DLOPS_BATCH_NORM_TRAINING_RUNNING_VAR, "running_var", MEMBER(running_var),
                   kOptional | kWritten, kUnkeyed),
            tensor(DLOPS_BATCH_NORM_TRAINING_MEAN, "out[1]", MEMBER(mean), kResult, "mean"),
            tensor(DLOPS_BATCH_NORM_TRAINING_RSTD, "out[2]", MEMBER(rstd), kResult, kUnkeyed),
            tensor(DLOPS_BATCH_NORM_TRAINING_OUT, "out[0]", MEMBER(out), kResult, "out"),
            parameter("eps", PARAM(eps), MEMBER(eps), kEps),
            parameter("momentum", PARAM(momentum), MEMBER(momentum), {.initial = 0.1}),
            activation_fields(PARAM(activation), PARAM(activation_slope), MEMBER(activation))};
  }

  static void check(const Params& params, Checker& call) {
    Norm norm(call, params.base, DLOPS_BATCH_NORM_TRAINING_X);
    Op op = call.parameters<Op>(norm.layout());
    op.x = norm.image(DLOPS_BATCH_NORM_TRAINING_X);
    if (!norm.empty() && op.x.elements() == norm.channels()) {
      fail(DLOPS_ERROR_VALUE, "x has the shape ",
           tuple_text(call.operand(DLOPS_BATCH_NORM_TRAINING_X).shape),
           ", one value per channel, which has no variance; use a larger batch, or batch_norm");
    }
    op.weight = norm.parameter(DLOPS_BATCH_NORM_TRAINING_WEIGHT);
    op.bias = norm.parameter(DLOPS_BATCH_NORM_TRAINING_BIAS);
    op.residual = norm.image(DLOPS_BATCH_NORM_TRAINING_RESIDUAL);
    op.running_mean = norm.parameter(DLOPS_BATCH_NORM_TRAINING_RUNNING_MEAN);
    op.running_var = norm.parameter(DLOPS_BATCH_NORM_TRAINING_RUNNING_VAR);
    call.require_together(DLOPS_BATCH_NORM_TRAINING_RUNNING_MEAN,
                          DLOPS_BATCH_NORM_TRAINING_RUNNING_VAR);
    op.out = norm.image_result(DLOPS_BATCH_NORM_TRAINING_OUT);
    op.mean = norm.channel_result(DLOPS_BATCH_NORM_TRAINING_MEAN);
    op.rstd = norm.channel_result(DLOPS_BATCH_NORM_TRAINING_RSTD);
    norm.submit(op);
  }
};
const Defined<BatchNormTrainingOp> kBatchNormTraining(DLOPS_OP_BATCH_NORM_TRAINING,
                                                      "batch_norm_training");

struct BatchNormBackwardOp {
  using Params = dlops_batch_norm_backward_params;
  using Op = BatchNormBackward;

  static Fields fields() {
    return {
        tensor(DLOPS_BATCH_NORM_BACKWARD_X, "x", MEMBER(x)),
        tensor(DLOPS_BATCH_NORM_BACKWARD_DY, "dy", MEMBER(dy)),
        tensor(DLOPS_BATCH_NORM_BACKWARD_WEIGHT, "weight", MEMBER(weight), kAffine),
        tensor(DLOPS_BATCH_NORM_BACKWARD_BIAS, "bias", MEMBER(bias), kAffine),
        tensor(DLOPS_BATCH_NORM_BACKWARD_RESIDUAL, "residual", MEMBER(residual), kOptional),
        tensor(DLOPS_BATCH_NORM_BACKWARD_MEAN, "mean", MEMBER(mean), kOptional),
        tensor(DLOPS_BATCH_NORM_BACKWARD_RSTD, "rstd", MEMBER(rstd), kOptional, kUnkeyed),
        tensor(DLOPS_BATCH_NORM_BACKWARD_DX, "out[0]", MEMBER(dx), kResult, "dx"),
        tensor(DLOPS_BATCH_NORM_BACKWARD_DWEIGHT, "out[1]", MEMBER(dweight), kResult, "dweight"),
        tensor(DLOPS_BATCH_NORM_BACKWARD_DBIAS, "out[2]", MEMBER(dbias), kResult, kUnkeyed),
        tensor(DLOPS_BATCH_NORM_BACKWARD_DRESIDUAL, "out[3]", MEMBER(dresidual),
               kResult | kOptional, kUnkeyed),
        parameter("eps", PARAM(eps), MEMBER(eps), kEps),
        activation_fields(PARAM(activation), PARAM(activation_slope), MEMBER(activation)),
        parameter("frozen_stats", PARAM(frozen_stats), MEMBER(frozen_stats))};
  }

  static void check(const Params& params, Checker& call) {
    // A front end would allocate dx in dy's type, so the caller must bring it.
    const bool wide_dy = params.frozen_stats && params.activation == Activation::none &&
                         call.has(DLOPS_BATCH_NORM_BACKWARD_DX) &&
                         !call.has(DLOPS_BATCH_NORM_BACKWARD_RESIDUAL) &&
                         call.operand(DLOPS_BATCH_NORM_BACKWARD_DY).dtype == DType::f32;
    Norm norm(call, params.base, DLOPS_BATCH_NORM_BACKWARD_X, wide_dy);
    Op op = call.parameters<Op>(norm.layout());
    op.dy = norm.image(DLOPS_BATCH_NORM_BACKWARD_DY, wide_dy);
    op.x = norm.image(DLOPS_BATCH_NORM_BACKWARD_X);
    op.weight = norm.parameter(DLOPS_BATCH_NORM_BACKWARD_WEIGHT);
    op.bias = norm.parameter(DLOPS_BATCH_NORM_BACKWARD_BIAS);
    call.require_together(DLOPS_BATCH_NORM_BACKWARD_MEAN, DLOPS_BATCH_NORM_BACKWARD_RSTD);
    op.mean = norm.parameter(DLOPS_BATCH_NORM_BACKWARD_MEAN);
    op.rstd = norm.parameter(DLOPS_BATCH_NORM_BACKWARD_RSTD);
    check_frozen(op.frozen_stats, op.mean, "mean and rstd");
    op.residual = norm.image(DLOPS_BATCH_NORM_BACKWARD_RESIDUAL);
    op.dx = norm.image_result(DLOPS_BATCH_NORM_BACKWARD_DX);
    op.dweight = norm.channel_result(DLOPS_BATCH_NORM_BACKWARD_DWEIGHT);
    op.dbias = norm.channel_result(DLOPS_BATCH_NORM_BACKWARD_DBIAS);
    if (op.residual) {
      op.dresidual = norm.image_result(DLOPS_BATCH_NORM_BACKWARD_DRESIDUAL);
    } else {
      call.require_together(DLOPS_BATCH_NORM_BACKWARD_RESIDUAL,
                            DLOPS_BATCH_NORM_BACKWARD_DRESIDUAL);
    }
    norm.submit(op);
  }
};
const Defined<BatchNormBackwardOp> kBatchNormBackward(DLOPS_OP_BATCH_NORM_BACKWARD,
                                                      "batch_norm_backward");

}  // namespace
}  // namespace dlops
