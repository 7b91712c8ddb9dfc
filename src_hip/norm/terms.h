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

// A value of any type as it was read. Converting it later lets several reads wait together.
class Fetched {
 public:
  DLOPS_DEVICE Fetched(const ChannelVector& vector, i64 index) : vector_(vector) {
    if (vector.data == nullptr) return;
    if (vector.dtype == DType::f32) word_ = static_cast<const f32*>(vector.data)[index];
    if (vector.dtype != DType::f32) half_ = static_cast<const u16*>(vector.data)[index];
  }

  DLOPS_DEVICE float value_or(float if_absent) const {
    const float half = vector_.dtype == DType::f16 ? to_float(f16{half_}) : to_float(bf16{half_});
    return vector_.data == nullptr ? if_absent : vector_.dtype == DType::f32 ? word_ : half;
  }

 private:
  const ChannelVector& vector_;
  float word_ = 0.f;
  u16 half_ = 0;
};

struct ChannelTerms {
  Terms terms;
  float rstd;
};

DLOPS_DEVICE ChannelTerms terms_of(const Normalization& norm, u32 sample, u32 channel) {
  const u32 group = norm.group_width.divide(channel), parameter = norm.plane.divide(channel);
  const Fetched mean(norm.mean, sample * norm.sample_stride + group * norm.mean.stride),
      spread(norm.spread, sample * norm.sample_stride + group * norm.spread.stride),
      weight(norm.weight, parameter * norm.weight.stride),
      bias(norm.bias, parameter * norm.bias.stride);
  float rstd = spread.value_or(1.f);
  if (norm.spread_is_variance) rstd = reciprocal_root(rstd + norm.eps);
  // Adding -0 changes no value, not even a zero's sign.
  return {{mean.value_or(0.f), rstd * weight.value_or(1.f), bias.value_or(-0.f)}, rstd};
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
