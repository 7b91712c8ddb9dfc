// Some channels of one frame of the input, as the convolution sees them: padded and normalised.
#pragma once

#include "conv/winograd/units.h"

namespace dlops::winograd {

// The element that a strip's `at`-th input reads, or -1 for a zero.
DLOPS_DEVICE i32 source_in(const Span& span, u32 at) {
  const i32 coordinate = span.first + static_cast<i32>(at);
  return coordinate < span.end ? padded_source(coordinate, span.extent, span.mode) : -1;
}

// Whether `count` inputs from the strip's `at`-th meet no padding.
DLOPS_DEVICE bool is_inside(const Span& span, u32 at, i32 count) {
  const i32 coordinate = span.first + static_cast<i32>(at);
  return coordinate >= 0 && coordinate + count <= min_of(span.end, span.extent);
}

// What a channel's values go through: v = (x * inverse_rms - mean) * factor + shift, which counts
// in the channel's unit. For SiLU, v is the exponent in v / (divisor * (2^v + 1)).
struct alignas(16) ChannelTerms {
  float mean, factor, shift, divisor;
};

// The grid's y is the frame, and its z the sample.
template <class Config, int kChannels>
class Frame {
 public:
  using T = typename Config::T;
  using Pixel = Vector<T, kChannels>;

  const T* channels;
  i64 row_stride, column_stride;
  const float* inverse_rms = nullptr;  // [row][column]
  bool normalises;
  bool exists;  // or else it is all zeros
  ChannelTerms terms[kChannels];

  // The caller fills in `terms`.
  DLOPS_DEVICE Frame(const Source& args, u32 first) {
    const i32 earlier = args.depth.first + static_cast<i32>(block_y()) + args.history_frames;
    const bool is_history = args.history_frames > 0 && earlier < args.history_frames;
    const i32 source = is_history ? earlier : source_in(args.depth, block_y());
    index_ = max_of(source, 0);
    const Image& image = is_history ? args.history : args.x;
    channels = static_cast<const T*>(image.data) + block_z() * image.sample_stride +
               index_ * image.depth_stride + min_of(first, args.stored_channels - kChannels);
    row_stride = image.row_stride;
    column_stride = image.column_stride;
    // A channel that only fills up a plane meets zeros, but must be finite itself.
    exists = source >= 0 && first < args.stored_channels;

    normalises = args.norm.channels > 0 && !is_history;
    silu_ = normalises && args.silu;
    if (normalises && args.inverse_rms != nullptr) {
      inverse_rms = args.inverse_rms + (u64{block_z()} * args.depth.extent + index_) *
                                           args.height.extent * args.width.extent;
    }
  }

  DLOPS_DEVICE ChannelTerms terms_of(const Source& args, u32 channel) const {
    float unit = args.units != nullptr ? args.units[block_z()] : 1.f;
    if (!normalises) return {0.f, inverse_of(unit), 0.f, 0.f};
    if (channel >= args.norm.channels) return {0.f, 0.f, 0.f, 1.f};
    const float weight = weight_of(args.norm, channel), bias = bias_of(args.norm, channel);
    float mean = 0.f, inverse_deviation = 1.f;
    if (args.stats != nullptr) {
      const float* const stats = args.stats + block_z() * args.stats_sample_stride +
                                 index_ * args.stats_frame_stride +
                                 args.group_channels.divide(channel) * args.stats_group_stride;
      mean = stats[0];
      inverse_deviation = stats[args.stats_column_stride];
      unit = input_unit<Config>(largest_of_channel(args.norm, weight, bias));
    }
    constexpr float kToExponent = -1.4426950409f;
    const float scale = silu_ ? kToExponent : inverse_of(unit);
    return {mean, weight * scale * inverse_deviation, bias * scale, kToExponent * unit};
  }

  // Each channel's values, in its unit. Bit i of `present` is clear where pixel i is a zero.
  template <int kCount>
  DLOPS_DEVICE void normalise(const Pixel (&pixels)[kCount], const float (&inverse)[kCount],
                              u32 present, float (&to)[kChannels][kCount]) const {
    each_value(to, [&](float& value, int own, int pixel) {
      const float centred =
          fused_multiply_add(pixels[pixel][own], inverse[pixel], -terms[own].mean);
      value = fused_multiply_add(centred, terms[own].factor, terms[own].shift);
    });
    if (silu_) {
      each_value(to, [&](float& value, int own, int) {
        const float divisor = terms[own].divisor;
        value *= fast_reciprocal(fused_multiply_add(fast_exp2(value), divisor, divisor));
      });
    }
    if (present == (1u << kCount) - 1) return;
    each_value(to, [&](float& value, int, int pixel) { value = present >> pixel & 1 ? value : 0; });
  }

 private:
  template <int kCount, class Visit>
  DLOPS_DEVICE static void each_value(float (&values)[kChannels][kCount], const Visit& visit) {
    DLOPS_UNROLL
    for (int at = 0; at < kChannels * kCount; ++at) {
      visit(values[at / kCount][at % kCount], at / kCount, at % kCount);
    }
  }

  u32 index_;
  bool silu_;
};

}  // namespace dlops::winograd
