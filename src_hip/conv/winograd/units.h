// Powers of two in which inputs and filters are counted, so that float16 holds their transforms.
//
// The transform makes an input at most 27.9 times as large. With inputs of at most 1/2, and filters
// whose transformed elements add up to at most 2^12, no product can reach float16's limit.
#pragma once

#include "conv/winograd/args.h"
#include "conv/winograd/points.h"
#include "element.h"

namespace dlops::winograd {

struct ScalarMath {
  using Value = float;
  DLOPS_SHARED_CODE static float plus_times(float base, float factor, float value) {
#if defined(__CUDACC__)
    return fmaf(factor, value, base);
#else
    return __builtin_fmaf(factor, value, base);
#endif
  }
};
using Transform = Transforms<ScalarMath>;

DLOPS_DEVICE float magnitude(float value) {
  return bit_cast<float>(bit_cast<u32>(value) & 0x7fffffff);
}

// The least unit in which `largest` is below 2^kBits. It and its inverse are normal numbers.
template <int kBits>
DLOPS_DEVICE float unit_for(float largest) {
  const int exponent = static_cast<int>(bit_cast<u32>(largest) >> 23 & 255) + 1 - kBits;
  return bit_cast<float>(static_cast<u32>(min_of(max_of(exponent, 1), 253)) << 23);
}

DLOPS_DEVICE float inverse_of(float unit) {
  return bit_cast<float>((254u << 23) - bit_cast<u32>(unit));
}

// Float32 products set no limit, so the operands can use all of float16's range.
template <class Config>
DLOPS_DEVICE float input_unit(float largest) {
  return unit_for<Config::wide_products ? 11 : -1>(largest);
}

template <class Config>
DLOPS_DEVICE float filter_unit(float sum) {
  return unit_for<Config::wide_products ? 15 : 12>(sum);
}

DLOPS_DEVICE float weight_of(const Affine& norm, u32 channel) {
  return channel_value({norm.weight, norm.weight_stride, norm.weight_type}, channel, 1.f);
}

DLOPS_DEVICE float bias_of(const Affine& norm, u32 channel) {
  return channel_value({norm.bias, norm.bias_stride, norm.bias_type}, channel, 0.f);
}

DLOPS_DEVICE float largest_of_channel(const Affine& norm, float weight, float bias) {
  return fused_multiply_add(magnitude(weight), norm.reach, magnitude(bias));
}

DLOPS_DEVICE float largest_of_channel(const Affine& norm, u32 channel) {
  return largest_of_channel(norm, weight_of(norm, channel), bias_of(norm, channel));
}

// An infinity or a NaN spoils its own tiles, and must not make the others vanish.
DLOPS_DEVICE float finite_peak(float peak, float value) {
  return magnitude(value) < 0x1.fffffep127f ? max_of(peak, magnitude(value)) : peak;
}

// Joins the values of every `kWidth` lanes, in a fixed order, and gives each of them the result.
template <int kWidth, class Join>
DLOPS_DEVICE float across_lanes(float value, Join join) {
  DLOPS_UNROLL
  for (u32 distance = kWidth / 2; distance > 0; distance /= 2) {
    value = join(value, read_lane(value, lane_index() ^ distance));
  }
  return value;
}

template <int kThreads>
struct AcrossBlock {
  float of_wave[kThreads / kWaveSize];

  // Zero must be neutral for `join`.
  template <class Join>
  DLOPS_DEVICE float joined(float value, Join join) {
    value = across_lanes<kWaveSize>(value, join);
    if (lane_index() == 0) of_wave[thread_index() / kWaveSize] = value;
    block_barrier();
    return across_lanes<kWaveSize>(lane_index() < kThreads / kWaveSize ? of_wave[lane_index()] : 0,
                                   join);
  }
};

struct Sum {
  DLOPS_DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Peak {
  DLOPS_DEVICE float operator()(float a, float b) const { return max_of(a, b); }
};

DLOPS_DEVICE float inverse_rms_of(float squares, const Rms& rms) {
  return 1.f / square_root(max_of(squares * rms.inverse_channels, rms.least_square) + rms.eps);
}

template <class Config>
struct Measure {
  using Args = MeasureArgs;
  using Shared = AcrossBlock<Args::kThreads>;
  using T = typename Config::T;
  static constexpr u32 kTeams = Args::kThreads / Args::kTeam, kInFlight = 4;

  // Folds this lane's share of the pixel's values with `add`.
  template <class Add>
  DLOPS_DEVICE static float folded(const Args& args, u32 pixel, float total, Add add) {
    if (pixel >= args.pixels) return total;
    const u32 column = args.width.peel(pixel), row = args.height.peel(pixel);
    const T* const values = static_cast<const T*>(args.x.data) + block_y() * args.x.sample_stride +
                            pixel * args.x.depth_stride + row * args.x.row_stride +
                            column * args.x.column_stride;
    DLOPS_NO_UNROLL
    for (u32 first = thread_index() % Args::kTeam; first < args.vectors;
         first += kInFlight * Args::kTeam) {
      Vector<T, Args::kVector> loaded[kInFlight] = {};
      DLOPS_UNROLL
      for (u32 turn = 0; turn < kInFlight; ++turn) {
        const u32 at = first + turn * Args::kTeam;
        if (at < args.vectors)
          loaded[turn] = load_vector<Args::kVector>(values + at * Args::kVector);
      }
      DLOPS_UNROLL
      for (u32 at = 0; at < kInFlight * Args::kVector; ++at) {
        total = add(total, loaded[at / Args::kVector][at % Args::kVector]);
      }
    }
    return total;
  }

  struct AddSquare {
    DLOPS_DEVICE float operator()(float sum, float x) const {
      return fused_multiply_add(x, x, sum);
    }
  };
  struct KeepPeak {
    DLOPS_DEVICE float operator()(float peak, float x) const { return finite_peak(peak, x); }
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    float peak = 0.f;
    DLOPS_NO_UNROLL
    for (u32 first = block_x() * kTeams; first < args.pixels; first += args.blocks * kTeams) {
      const u32 pixel = first + thread_index() / Args::kTeam;
      if (args.inverse_rms == nullptr) {
        peak = folded(args, pixel, peak, KeepPeak{});
        continue;
      }
      const float squares = across_lanes<Args::kTeam>(folded(args, pixel, 0.f, AddSquare{}), Sum{});
      if (pixel < args.pixels && thread_index() % Args::kTeam == 0) {
        args.inverse_rms[u64{block_y()} * args.pixels + pixel] = inverse_rms_of(squares, args.rms);
      }
    }
    if (args.inverse_rms != nullptr) return;
    peak = shared.joined(peak, Peak{});
    if (thread_index() == 0) args.peaks[block_y() * args.peaks_per_sample + block_x()] = peak;
  }
};

template <class Config>
struct FindUnit {
  using Args = UnitArgs;
  using Shared = AcrossBlock<Args::kThreads>;

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    float peak = 0.f;
    for (u32 at = thread_index(); at < args.peaks_per_sample; at += Args::kThreads) {
      peak = max_of(peak, args.peaks[block_x() * args.peaks_per_sample + at]);
    }
    for (u32 channel = thread_index(); channel < args.norm.channels; channel += Args::kThreads) {
      peak = finite_peak(peak, largest_of_channel(args.norm, channel));
    }
    peak = shared.joined(peak, Peak{});
    if (thread_index() == 0) args.units[block_x()] = input_unit<Config>(peak);
  }
};

}  // namespace dlops::winograd
