// The arithmetic of one element. Every instance runs exactly this, so that their bits agree.
#pragma once

#include "activation.h"
#include "norm/block.h"

namespace dlops::norm {

struct Terms {
  float mean, scale, bias;

  // Subtracting first keeps the precision when the mean is far from zero.
  DLOPS_DEVICE float apply(float x) const { return fused_multiply_add(x - mean, scale, bias); }
};

DLOPS_DEVICE float statistic(const Normalization& norm, const ChannelVector& vector, u32 sample,
                             u32 channel, float if_absent) {
  if (vector.data == nullptr) return if_absent;
  const i64 index = sample * norm.sample_stride + norm.group_width.divide(channel) * vector.stride;
  return load_as_float(vector.data, index, vector.dtype);
}

DLOPS_DEVICE float rstd_of(const Normalization& norm, u32 sample, u32 channel) {
  const float spread = statistic(norm, norm.spread, sample, channel, 1.f);
  return norm.spread_is_variance ? reciprocal_root(spread + norm.eps) : spread;
}

DLOPS_DEVICE Terms terms_of(const Normalization& norm, u32 sample, u32 channel) {
  const u32 parameter = norm.plane.divide(channel);
  const float mean = statistic(norm, norm.mean, sample, channel, 0.f);
  const float weight = channel_value(norm.weight, parameter, 1.f);
  const float bias = channel_value(norm.bias, parameter, -0.f);  // adding -0 changes no value
  return {mean, rstd_of(norm, sample, channel) * weight, bias};
}

template <Activation kKind, int kCount>
DLOPS_DEVICE void scale_by_slopes(const float (&inputs)[kCount], float (&gradients)[kCount]) {
  DLOPS_UNROLL
  for (int index = 0; index < kCount; ++index) {
    gradients[index] *= activation_slope<kKind>(inputs[index]);
  }
}

// Turns gradients of an activation's results into those of its inputs.
template <int kCount>
DLOPS_DEVICE void undo_activation(Activation kind, const float (&inputs)[kCount],
                                  float (&gradients)[kCount]) {
  if (kind == Activation::none) return;
  if (kind == Activation::silu) return scale_by_slopes<Activation::silu>(inputs, gradients);
  if (kind == Activation::relu) return scale_by_slopes<Activation::relu>(inputs, gradients);
  if (kind == Activation::gelu) return scale_by_slopes<Activation::gelu>(inputs, gradients);
  scale_by_slopes<Activation::gelu_tanh>(inputs, gradients);
}

}  // namespace dlops::norm
