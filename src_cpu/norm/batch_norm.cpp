// The planners of BatchNorm.
#include <cmath>

#include "src_cpu/copy.h"
#include "src_cpu/norm/passes.h"

namespace dlops::cpu {
namespace {

Declined plan_inference(const BatchNorm& op, Builder& builder) {
  const Sweep sweep(kernels_of(builder), op.x, Unit::batch);
  const Table variance = channel_table(builder, op.var);
  const Table rstd = scratch_table(builder, sweep, sweep.channels());
  for_each_step(builder, sweep.channels(), 1,
                [=, eps = double{op.eps}](const RunContext& context, i64 channel) {
                  rstd.at(context, 0, channel) =
                      1 / std::sqrt(variance.at(context, 0, channel) + eps);
                });
  Normalisation norm{channel_table(builder, op.mean), rstd};
  norm.set_parameters(builder, op.weight, op.bias);
  apply(builder, sweep, {op.x, op.residual, norm, op.activation}, {op.out});
  return kAccepted;
}

void update_running(Builder& builder, const View& running, const Table& batch, double momentum) {
  const Table floats = channel_table(builder, running);
  for_each_step(builder, floats.groups(), 1, [=](const RunContext& context, i64 channel) {
    float& value = floats.at(context, 0, channel);
    value = (1 - momentum) * value + momentum * batch.at(context, 0, channel);
  });
  if (running.dtype != DType::f32) plan_copy({floats.view, running}, builder);
}

Declined plan_training(const BatchNormTraining& op, Builder& builder) {
  const Sweep sweep(kernels_of(builder), op.x, Unit::batch);
  Normalisation norm{{op.mean}, {op.rstd}};
  norm.set_parameters(builder, op.weight, op.bias);
  const Table variance = op.running_var ? scratch_table(builder, sweep, sweep.channels()) : Table{};
  measure(builder, sweep, op.x, op.eps, norm, variance);
  apply(builder, sweep, {op.x, op.residual, norm, op.activation}, {op.out});
  if (op.running_mean) update_running(builder, op.running_mean, norm.mean, op.momentum);
  if (op.running_var) update_running(builder, op.running_var, variance, op.momentum);
  return kAccepted;
}

Declined plan_backward(const BatchNormBackward& op, Builder& builder) {
  const Sweep sweep(kernels_of(builder), op.x, Unit::batch);
  const auto statistic = [&](const View& given) {
    return given ? channel_table(builder, given) : scratch_table(builder, sweep, sweep.channels());
  };
  Normalisation norm{statistic(op.mean), statistic(op.rstd)};
  norm.set_parameters(builder, op.weight, op.bias);
  if (!op.mean) measure(builder, sweep, op.x, op.eps, norm);
  differentiate(builder, sweep, {op.x, op.residual, norm, op.activation},
                {op.dy, op.dx, op.dweight, op.dbias, op.dresidual, op.frozen_stats});
  return kAccepted;
}

const Planner kInference(kAlgorithm, plan_inference);
const Planner kTraining(kAlgorithm, plan_training);
const Planner kBackward(kAlgorithm, plan_backward);

}  // namespace
}  // namespace dlops::cpu
