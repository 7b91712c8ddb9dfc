// GroupNorm statistics of a convolution's result, gathered from the vectors that it stores.
#pragma once

#include "conv/moments_args.h"
#include "element.h"

namespace dlops {

// From the sums of the values' differences from `pivot`, and of their squares.
DLOPS_DEVICE QuadMoments moments_about(float pivot, float count, float sum, float squares) {
  const float offset = sum * fast_reciprocal(max_of(count, 1.f));
  return {count, pivot + offset, squares - sum * offset};
}

// One lane's sums for the two halves of a vector. They are taken about the first value that it
// sees, so a large mean does not cancel the variance.
template <class T>
struct Spread {
  float count = 0.f, pivot[2] = {}, sum[2] = {}, squares[2] = {};

  template <int kCount>
  DLOPS_DEVICE void add(const Vector<T, 8> (&values)[kCount], const bool (&exists)[kCount]) {
    // Added one by one, a large image's terms would fall below the totals' last place.
    float new_sum[2] = {}, new_squares[2] = {};
    const auto add_vector = [&](const Vector<T, 8>& vector) {
      DLOPS_UNROLL
      for (int element = 0; element < 8; ++element) {
        const int quad = element / QuadMoments::kChannels;
        const float difference = vector[element] - pivot[quad];
        new_sum[quad] += difference;
        new_squares[quad] = fused_multiply_add(difference, difference, new_squares[quad]);
      }
    };
    bool is_plain = count > 0.f;
    DLOPS_UNROLL
    for (const bool each : exists) is_plain &= each;
    if (is_plain) {
      DLOPS_UNROLL
      for (const auto& vector : values) add_vector(vector);
      count += kCount * QuadMoments::kChannels;
    } else {
      DLOPS_UNROLL
      for (int turn = 0; turn < kCount; ++turn) {
        if (!exists[turn]) continue;
        if (count == 0.f) pivot[0] = values[turn][0], pivot[1] = values[turn][4];
        add_vector(values[turn]);
        count += QuadMoments::kChannels;
      }
    }
    DLOPS_UNROLL
    for (int quad = 0; quad < 2; ++quad) {
      sum[quad] += new_sum[quad];
      squares[quad] += new_squares[quad];
    }
  }

  DLOPS_DEVICE QuadMoments moments(int quad) const {
    return moments_about(pivot[quad], count, sum[quad], squares[quad]);
  }
};

DLOPS_DEVICE QuadMoments merged(const QuadMoments& a, const QuadMoments& b) {
  const float count = a.count + b.count, step = b.mean - a.mean;
  const float share = b.count == count ? 1.f : b.count * fast_reciprocal(count);
  return {count, a.mean + step * share, a.squares + b.squares + step * step * a.count * share};
}

DLOPS_DEVICE QuadMoments merged_with_lane(const QuadMoments& own, u32 other) {
  return merged(own, {read_lane(own.count, other), read_lane(own.mean, other),
                      read_lane(own.squares, other)});
}

DLOPS_DEVICE QuadMoments merged_over_wave(QuadMoments own) {
  DLOPS_UNROLL
  for (u32 distance = kWaveSize / 2; distance > 0; distance /= 2) {
    own = merged_with_lane(own, lane_index() ^ distance);
  }
  return own;
}

template <class Config>
struct MergeMoments {
  using Args = MergeMomentsArgs;
  static constexpr int kWaves = Args::kThreads / kWaveSize;

  struct Shared {
    QuadMoments of_wave[kWaves];
  };

  static DLOPS_DEVICE QuadMoments moments_at(const Args& args, u32 group, u32 index) {
    u32 tile = group * args.group_quads.value + args.group_quads.peel(index);
    const u32 quad = args.tile_quads.peel(tile);
    index += block_y() * args.rows;
    const u32 row = args.block_rows.peel(index);
    const u64 block = u64{index} * args.channel_tiles + tile;
    return args.moments[(block * args.block_rows.value + row) * args.tile_quads.value + quad];
  }

  static DLOPS_DEVICE void run(const Args& args, Shared& shared) {
    constexpr int kInFlight = 4;
    const u32 group = block_x(), count = args.rows * args.group_quads.value;
    QuadMoments own{};
    DLOPS_NO_UNROLL
    for (u32 first = thread_index(); first < count; first += kInFlight * Args::kThreads) {
      QuadMoments parts[kInFlight];
      DLOPS_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        const u32 index = first + turn * Args::kThreads;
        parts[turn] = index < count ? moments_at(args, group, index) : QuadMoments{};
      }
      DLOPS_UNROLL
      for (const QuadMoments& part : parts) own = merged(own, part);
    }
    own = merged_over_wave(own);
    if (lane_index() == 0) shared.of_wave[thread_index() / kWaveSize] = own;
    block_barrier();
    own = merged_over_wave(lane_index() < kWaves ? shared.of_wave[lane_index()] : QuadMoments{});
    if (thread_index() != 0) return;
    const float variance = own.squares < 0.f ? 0.f : own.squares / own.count;
    float* const stats = args.stats + block_y() * args.sample_stride + group * args.group_stride;
    stats[0] = own.mean;
    stats[args.column_stride] = 1.f / square_root(variance + args.eps);
  }
};

}  // namespace dlops
