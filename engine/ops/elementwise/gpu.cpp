// Plans the kernels of src_hip/elementwise.
#include <utility>

#include "elementwise/args.h"
#include "ops/elementwise/problem.h"
#include "planners/threshold.h"
#include "planning/select.h"

namespace dlops {
namespace {

using Args = ElementwiseArgs;

constexpr i64 kMostElements = i64{1} << 30;

// Lets a step take the last one's value where it is, and keeps no value that is not read again.
// `latest` is the register that the kernel starts with.
Expression streamlined(Expression expression, i32 latest) {
  const std::span steps(expression.steps, expression.count);
  for (Expression::Step& step : steps) {
    if (!is_binary(step.function)) step.right.source = Args::kLatest;
    for (Expression::Term* term : {&step.left, &step.right}) {
      if (term->source == latest) term->source = Args::kLatest;
    }
    latest = step.target;
  }
  std::array<bool, Expression::kRegisters> needed{};
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    if (!std::exchange(needed[step->target], false)) step->target = Args::kLatest;
    for (const i32 source : {step->left.source, step->right.source}) {
      if (source >= 0) needed[source] = true;
    }
  }
  return expression;
}

int registers_of(const Elementwise& op) {
  int highest = 0;
  for (int t = 0; t < Expression::kTensors; ++t) highest = op.in[t] ? t : highest;
  for (int at = 0; at < op.expression.count; ++at) {
    highest = std::max(highest, op.expression.steps[at].target);
  }
  return highest + 1;
}

Args::Tensor tensor_of(const View& view) {
  Args::Tensor tensor{nullptr, view.stride[kW], {}, view.dtype, view && view.aligned_along(kW)};
  for (int outer = 0; outer < Args::kOuterAxes; ++outer) {
    tensor.outer_stride[outer] = view.stride[kW - 1 - outer];
  }
  return tensor;
}

Elementwise sliced(Elementwise op, int axis, i64 start, i64 count) {
  for (View& view : op.in) view = view ? view.slice(axis, start, count) : view;
  op.out = op.out.slice(axis, start, count);
  return op;
}

double memory_seconds(const Elementwise& op, const Builder& builder) {
  double bytes = op.out.bytes();
  for (const View& view : op.in) {
    if (view) bytes += std::min(view.elements(), view.reach() + 1) * size_of(view.dtype);
  }
  return builder.device().memory_seconds(bytes);
}

auto binder(const Elementwise& op) {
  return [in = op.in, out = op.out](auto& bound, const RunContext& context) {
    for (size_t t = 0; t < in.size(); ++t) bound.in[t].data = context.address(in[t]);
    bound.out.data = context.address(out);
  };
}

void launch(const Elementwise& op, Builder& builder) {
  const Extents& shape = op.out.shape;
  if (op.out.elements() > threshold(kMostElements)) {
    const int axis = std::ranges::max_element(shape) - shape.begin();
    const i64 half = shape[axis] / 2;
    const i64 first = half > Args::kWidth ? half - half % Args::kWidth : half;  // keeps alignment
    launch(sliced(op, axis, 0, first), builder);
    return launch(sliced(op, axis, first, shape[axis] - first), builder);
  }
  Args args{.out = tensor_of(op.out), .expression = op.expression};
  for (int t = 0; t < Expression::kTensors; ++t) args.in[t] = tensor_of(op.in[t]);
  args.row = shape[kW];
  args.row_threads = Divisor::of(ceil_div(shape[kW], Args::kWidth));
  args.threads = op.out.elements() / shape[kW] * args.row_threads.value;
  for (int outer = 0; outer < Args::kOuterAxes; ++outer) {
    args.outer_extent[outer] = Divisor::of(shape[kW - 1 - outer]);
    if (shape[kW - 1 - outer] > 1) args.outer_axes = outer + 1;
  }
  // More registers leave room for fewer loads under way.
  const double crowding = 1 + builder.instance().knob("registers") / 32.0;
  builder.launch("evaluate", {ceil_div(args.threads, Args::kThreads)},
                 memory_seconds(op, builder) * crowding, args, binder(op));
}

Declined plan(const Elementwise& given, Builder& builder) {
  if (given.is_periodic() != (builder.instance().knob("periodic") != 0)) {
    return concat("the expression has ", given.is_periodic() ? "a" : "no", " sin or cos");
  }
  Elementwise op = given;
  op.expression = streamlined(op.expression, 0);
  if (registers_of(op) > builder.instance().knob("registers")) {
    return concat("the expression needs ", registers_of(op), " registers");
  }
  launch(op, builder);
  return kAccepted;
}

ChainArgs::Tensor chained(const View& view) {
  if (!view) return {};
  if (!view.aligned_along(kW) || view.reach() >= threshold(kMostElements)) {
    decline("the rows of ", view.name, " are not dense and aligned, or lie too far apart");
  }
  const auto stride = [&](int axis) -> i32 { return view.shape[axis] > 1 ? view.stride[axis] : 0; };
  return {nullptr, stride(kH), stride(kD), view.dtype};
}

Declined plan_chain(const Elementwise& op, Builder& builder) {
  constexpr double kLongerThreadSeconds = 0.2e-6;  // which a small tensor waits for
  const Extents& shape = op.out.shape;
  if (shape[kD] * shape[kH] * shape[kW] < op.out.elements() || shape[kW] % Args::kWidth != 0) {
    return "the tensors are not up to three axes of whole vectors";
  }
  ChainArgs args{.out = chained(op.out), .expression = streamlined(op.expression, Args::kLatest)};
  for (const Expression::Step& step : std::span(args.expression.steps, args.expression.count)) {
    if (!is_light(step.function)) return "the expression has a function that it lacks";
    if (step.target != Args::kLatest) return "the expression keeps a value for a later step";
  }
  for (int t = 0; t < Expression::kTensors; ++t) args.in[t] = chained(op.in[t]);
  args.row_vectors = Divisor::of(shape[kW] / Args::kWidth);
  args.rows = Divisor::of(shape[kH]);
  args.vectors = op.out.elements() / Args::kWidth;
  builder.launch("evaluate", {ceil_div(args.vectors, ChainArgs::kThreads * ChainArgs::kTurns)},
                 memory_seconds(op, builder) + kLongerThreadSeconds, args, binder(op));
  return kAccepted;
}

const Planner kPlanners[] = {{"elementwise", plan}, {"elementwise_chain", plan_chain}};

}  // namespace
}  // namespace dlops
