// Sums the float32 partials of a split-K weight gradient, in an order that only the shape decides.
#pragma once

#include "conv/reduce_partials_args.h"
#include "element.h"

namespace dlops {

template <class Config>
struct ReducePartials {
  using Args = ReducePartialsArgs;
  static constexpr int kThreads = Args::kThreads, kVector = Args::kVector;
  struct Shared {
    Vector<f32, kVector> sums[kThreads];
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const u32 width = 1u << args.width_shift, ways = kThreads >> args.width_shift;
    const u32 way = thread_index() >> args.width_shift;
    const u32 first = (block_x() * width + (thread_index() & (width - 1))) * kVector;

    float sums[kVector] = {};
    if (first < args.elements) add_splits(args, first, way, ways, sums);
    if (ways > 1) {
      shared.sums[thread_index()] = Vector<f32, kVector>::rounded(sums);
      block_barrier();
    }
    if (way > 0 || first >= args.elements) return;
    DLOPS_NO_UNROLL
    for (u32 other = 1; other < ways; ++other)
      add(shared.sums[other * width + thread_index()], sums);
    store(args, first, sums);
  }

 private:
  DLOPS_DEVICE static void add(Vector<f32, kVector> part, float (&sums)[kVector]) {
    DLOPS_UNROLL
    for (int index = 0; index < kVector; ++index) sums[index] += part[index];
  }

  DLOPS_DEVICE static void add_splits(const Args& args, u32 first, u32 split, u32 ways,
                                      float (&sums)[kVector]) {
    constexpr int kInFlight = 4;
    const auto source = [&](u32 at) { return args.partials + at * args.split_stride + first; };
    DLOPS_NO_UNROLL
    for (; args.vector_loads && split < args.splits; split += kInFlight * ways) {
      Vector<f32, kVector> parts[kInFlight] = {};
      DLOPS_UNROLL
      for (int index = 0; index < kInFlight; ++index) {
        const u32 at = split + index * ways;
        if (at < args.splits) parts[index] = load_vector<kVector>(source(at));
      }
      DLOPS_UNROLL
      for (int index = 0; index < kInFlight; ++index) add(parts[index], sums);
    }
    DLOPS_NO_UNROLL
    for (; split < args.splits; split += ways) {
      DLOPS_UNROLL
      for (int index = 0; index < kVector; ++index) {
        if (first + index < args.elements) sums[index] += source(split)[index];
      }
    }
  }

  DLOPS_DEVICE static i64 target_of(const Args& args, u32 element) {
    i64 offset = args.channels.peel(element) * args.channel_stride;
    offset += args.width.peel(element) * args.width_stride;
    offset += args.height.peel(element) * args.height_stride;
    offset += args.depth.peel(element) * args.depth_stride;
    element += args.first_filter;
    offset += args.filters.peel(element) * args.filter_stride;
    return offset + element * args.group_stride;
  }

  DLOPS_DEVICE static void store(const Args& args, u32 first, float (&sums)[kVector]) {
    using T = typename Config::T;
    if (args.vector_stores) {
      const i64 target = target_of(args, first);
      if (args.dtype == DType::f32) {
        store_vector(static_cast<f32*>(args.dweight) + target, Vector<f32, kVector>::rounded(sums));
      } else {
        store_vector(static_cast<T*>(args.dweight) + target, Vector<T, kVector>::rounded(sums));
      }
      return;
    }
    DLOPS_NO_UNROLL
    for (u32 element = first; element < min_of(first + kVector, args.elements); ++element) {
      store_from_float(args.dweight, target_of(args, element), args.dtype, sums[0]);
      DLOPS_UNROLL
      for (int index = 1; index < kVector; ++index) sums[index - 1] = sums[index];
    }
  }
};

}  // namespace dlops
