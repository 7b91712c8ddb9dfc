// Softmax over channels. A team, which is a block or one thread, takes a pixel in batches.
//
// The last batch stays in registers, so a pixel of one batch is read once. The others are read
// again, newest first, while the cache still has them.
#pragma once

#include "element.h"
#include "softmax/args.h"

namespace dlops {

template <class Config>
struct Softmax {
  using T = typename Config::T;
  using Args = SoftmaxArgs;
  static constexpr int kWidth = Config::width, kLoads = Config::values / kWidth;
  static constexpr u32 kTeam = Config::team, kBatch = kTeam * kLoads;
  static constexpr int kWaves = Config::threads / kWaveSize;
  using Batch = float[kLoads][kWidth];

  // The sum of exp(scale * (x - peak)). The peak is finite, so that -inf never meets itself.
  struct Total {
    float peak, sum;
  };
  struct Shared {
    Total of_wave[kWaves];
  };

  static DLOPS_DEVICE float weight(const Args& args, float value, float peak) {
    return fast_exp2((value - peak) * args.log2_scale);
  }

  // Every lane gets the total of each `kLanes` neighbours.
  template <int kLanes>
  static DLOPS_DEVICE Total across_lanes(const Args& args, Total own) {
    float peak = own.peak;
    DLOPS_UNROLL
    for (int apart = 1; apart < kLanes; apart *= 2) {
      peak = max_of(peak, read_lane(peak, lane_index() ^ apart));
    }
    float sum = own.sum * weight(args, own.peak, peak);
    DLOPS_UNROLL
    for (int apart = 1; apart < kLanes; apart *= 2) sum += read_lane(sum, lane_index() ^ apart);
    return {peak, sum};
  }

  static DLOPS_DEVICE Total across_team(const Args& args, Shared& shared, Total own) {
    if constexpr (kTeam == 1) return own;
    const Total of_wave = across_lanes<kWaveSize>(args, own);
    if (lane_index() == 0) shared.of_wave[thread_index() / kWaveSize] = of_wave;
    block_barrier();
    return across_lanes<kWaves>(args, shared.of_wave[lane_index() % kWaves]);
  }

  static DLOPS_DEVICE i64 offset_of(const Args& args, const Args::Strides& stride, u32 pixel) {
    i64 offset = 0;
    DLOPS_UNROLL
    for (int axis = 2; axis >= 0; --axis) {
      offset += args.extent[axis].peel(pixel) * stride.spatial[axis];
    }
    return offset + pixel * stride.sample;
  }

  static DLOPS_DEVICE i64 step(const Args::Strides& stride) {
    return kWidth > 1 ? kWidth : stride.channel;
  }

  // Past the end it reads the last vector again, so that no load waits behind a branch.
  static DLOPS_DEVICE void load(const Args& args, const T* x, u32 first, Batch& batch) {
    Vector<T, kWidth> loaded[kLoads];
    DLOPS_UNROLL
    for (int at = 0; at < kLoads; ++at) {
      const u32 vector = min_of(first + at * kTeam, args.vectors - 1);
      loaded[at] = load_vector<kWidth>(x + vector * step(args.x_stride));
    }
    DLOPS_UNROLL
    for (int at = 0; at < kLoads; ++at) {
      DLOPS_UNROLL
      for (int lane = 0; lane < kWidth; ++lane) batch[at][lane] = loaded[at][lane];
    }
  }

  template <class Visit>
  static DLOPS_DEVICE void for_each(Batch& batch, const Visit& visit) {
    DLOPS_UNROLL
    for (int at = 0; at < kLoads; ++at) {
      DLOPS_UNROLL
      for (int lane = 0; lane < kWidth; ++lane) visit(batch[at][lane], at);
    }
  }

  static DLOPS_DEVICE void run(const Args& args, Shared& shared) {
    const u32 pixel = block_x() * (Config::threads / kTeam) + (kTeam == 1 ? thread_index() : 0);
    if (pixel >= args.pixels) return;
    const T* x = static_cast<const T*>(args.x) + offset_of(args, args.x_stride, pixel);
    T* out = static_cast<T*>(args.out) + offset_of(args, args.out_stride, pixel);
    const u32 member = thread_index() % kTeam;

    Batch batch;
    Total own{-0x1.fffffep127f, 0.f};
    u32 start = 0;
    DLOPS_NO_UNROLL
    for (;; start += kBatch) {
      load(args, x, start + member, batch);
      float peak = own.peak, sums[kLoads] = {};
      for_each(batch, [&](float value, int) { peak = max_of(peak, value); });
      for_each(batch, [&](float& value, int at) { sums[at] += value = weight(args, value, peak); });
      float sum = 0.f;
      DLOPS_UNROLL
      for (int at = 0; at < kLoads; ++at) {
        sum += start + member + at * kTeam < args.vectors ? sums[at] : 0.f;
      }
      own = {peak, own.sum * weight(args, own.peak, peak) + sum};
      if (start + kBatch >= args.vectors) break;
    }

    const Total whole = across_team(args, shared, own);
    const float factor = weight(args, own.peak, whole.peak) / whole.sum;
    DLOPS_NO_UNROLL
    for (;; start -= kBatch) {
      for_each(batch, [&](float& value, int) { value *= factor; });
      DLOPS_UNROLL
      for (int at = 0; at < kLoads; ++at) {
        const u32 vector = start + member + at * kTeam;
        if (vector >= args.vectors) continue;
        store_vector(out + vector * step(args.out_stride), Vector<T, kWidth>::rounded(batch[at]));
      }
      if (start == 0) break;
      load(args, x, start - kBatch + member, batch);
      for_each(batch, [&](float& value, int) { value = weight(args, value, own.peak); });
    }
  }
};

}  // namespace dlops
