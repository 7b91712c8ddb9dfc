// Depthwise convolution on the vector units. A thread owns a few channels of a few columns and
// walks down a strip of rows, with its filter and its unfinished outputs in registers.
#pragma once

#include "activation.h"
#include "arch/predicated.h"
#include "conv/direct/args.h"
#include "conv/reduce_partials.h"
#include "element.h"

namespace dlops {

// What both kernels derive from a Config, and the place of one thread.
template <class Config>
struct DepthwiseThread {
  static constexpr int kVector = Config::vector, kColumns = Config::columns;
  static constexpr int kDepth = Config::depth, kSide = Config::side, kStride = Config::stride;
  static constexpr int kTaps = kDepth * kSide * kSide;
  // The output rows that one input row reaches.
  static constexpr int kRing = ceil_div(kSide, kStride);
  static constexpr int kInputs = ((kColumns - 1) * kStride + kSide - 1) / Config::spread + 1;
  using T = typename Config::T;
  using Channels = Vector<T, kVector>;

  u32 lane, group;  // `group` counts the blocks of one strip and slab
  i32 first_channel, channel;
  Corner corner;
  bool active;

  // A slab's threads are numbered across its blocks, channels first.
  DLOPS_DEVICE DepthwiseThread(const DirectTiling& tiling, const DirectSlabs& slabs, i32 channels) {
    group = block_x();
    first_channel = slabs.count.peel(group) * slabs.outputs;
    u32 tile = group * Config::threads + thread_index();
    lane = slabs.lanes.peel(tile);
    channel = first_channel + lane * kVector;
    corner = tiling.output_corner(tile);
    corner.row = tiling.first_row + block_y() * tiling.tile_rows;
    active = tile < tiling.count && channel < channels;
  }
};

// `kCount` neighbouring pixels of one row, which moves down an image.
template <class T, int kVector, int kCount, int kOwn = kCount>
struct RowCursor {
  i64 offset;
  u32 inside;  // a bit for each pixel that the image's width has

  DLOPS_DEVICE void start(const DirectImage& image, Corner corner, i32 channel, bool active) {
    const i32 first = min_of(max_of(-corner.column, 0), kCount);
    const i32 end = min_of(max_of(image.columns - corner.column, first), kCount);
    offset = image.offset_of(corner, channel);
    inside = active && corner.frame >= 0 ? (1u << end) - (1u << first) : 0;
    keep(inside);
  }

  // Calls `visit(index, address, 0 unless the pixel exists)`.
  template <class Visit>
  DLOPS_DEVICE void each(const DirectImage& image, bool has_row, const Visit& visit) const {
    u32 present = has_row ? inside : 0;
    keep(present);
    char* first = image.data + offset;
    DLOPS_UNROLL
    for (int at = 0; at < kCount; ++at) {
      visit(at, reinterpret_cast<T*>(first + u32(at * image.column_stride)), present & 1u << at);
    }
  }

  // Neighbouring lanes share a sector, so between them they ask for every pixel of a later row.
  DLOPS_DEVICE void prefetch(const DirectImage& image, bool has_row, int rows_ahead) const {
    const u32 at = kCount / 2 - kOwn / 2 + thread_index() % kOwn;
    prefetch_if(has_row ? inside & 1u << at : 0,
                image.data + offset + (at * image.column_stride + rows_ahead * image.row_stride));
  }

  DLOPS_DEVICE void move(const DirectImage& image, int rows) {
    offset += u32(rows * image.row_stride);
    keep(offset);
  }
};

// Loads each row one step ahead of its use.
template <class T, int kVector, int kCount, int kOwn = kCount>
struct RowReader : RowCursor<T, kVector, kCount, kOwn> {
  Vector<T, kVector> loaded[kCount];

  DLOPS_DEVICE void fetch(const DirectImage& image, bool has_row, int step) {
    this->each(image, has_row, [&](int at, const T* from, u32 exists) {
      loaded[at] = load_vector_if<kVector>(exists, from);
    });
    this->move(image, step);
  }

  DLOPS_DEVICE void take(float (&values)[kCount][kVector]) const {
    DLOPS_UNROLL
    for (int at = 0; at < kCount * kVector; ++at) {
      values[at / kVector][at % kVector] = loaded[at / kVector][at % kVector];
    }
  }
};

// The input of a strip. One step brings `stride` rows of each frame under the filter.
template <class Config>
struct DepthwiseInput {
  using Thread = DepthwiseThread<Config>;
  static constexpr int kStride = Config::stride, kSpread = Config::spread, kSide = Config::side;
  static constexpr int kReaders = Config::depth * kStride, kVector = Config::vector;

  RowReader<typename Config::T, kVector, Thread::kInputs, Config::columns * kStride / kSpread>
      readers[kReaders];
  i32 first_step, end_step;  // steps outside these would bring only padding
  i32 row, end_row;          // the first that is being loaded, and the end of those needed

  DLOPS_DEVICE void fetch(const DirectImage& x, int reader) {
    const i32 at = row + reader % kStride, ahead = Config::ahead * kStride;
    if (ahead > 0 && reader / kStride == Config::depth / 2)
      readers[reader].prefetch(x, u32(at + ahead) < u32(end_row), ahead);
    readers[reader].fetch(x, u32(at) < u32(end_row), kStride);
  }

  // `may_skip` says how many steps of padding at the top the caller can do without.
  DLOPS_DEVICE DepthwiseInput(const DirectImage& x, const DirectTiling& tiling,
                              const Thread& thread, i32 output_rows, i32 may_skip) {
    const i32 top = tiling.input_corner(thread.corner, kStride, 0, x).row / kSpread;
    end_row = min_of(x.rows, top + ((output_rows - 1) * kStride + kSide - 1) / kSpread + 1);
    first_step = min_of(max_of(-top, 0) / kStride, may_skip);
    end_step = ceil_div(end_row - top, kStride);
    end_row = max_of(end_row, 0);
    row = top + first_step * kStride;
    DLOPS_UNROLL
    for (int reader = 0; reader < kReaders; ++reader) {
      Corner corner = tiling.input_corner(thread.corner, kStride, reader / kStride, x);
      corner.row = row + reader % kStride;
      corner.column /= kSpread;
      readers[reader].start(x, corner, thread.channel, thread.active);
      fetch(x, reader);
    }
  }

  // Calls `use(tap, age, column, channel, value)` for each product of this step, where `age` counts
  // output rows back from the newest that the step reaches.
  template <class Use>
  DLOPS_DEVICE void step(const DirectImage& x, const Use& use) {
    row += kStride;
    DLOPS_UNROLL
    for (int reader = 0; reader < kReaders; ++reader) {
      float values[Thread::kInputs][kVector];
      readers[reader].take(values);
      fetch(x, reader);
      DLOPS_UNROLL
      for (int width = 0; width < kSide; ++width) {
        DLOPS_UNROLL
        for (int age = Thread::kRing - 1; age >= 0; --age) {
          const int height = reader % kStride + age * kStride;
          const int tap = (reader / kStride * kSide + height) * kSide + width;
          DLOPS_UNROLL
          for (int at = 0; at < Config::columns * kVector; ++at) {
            const int column = at / kVector, input = column * kStride + width;
            if (height >= kSide || input % kSpread != 0) continue;
            use(tap, age, column, at % kVector, values[input / kSpread][at % kVector]);
          }
        }
      }
    }
  }
};

// Forward and backward-data.
template <class Config>
struct Depthwise {
  using Args = DirectArgs;
  using Thread = DepthwiseThread<Config>;
  using T = typename Config::T;
  static constexpr int kVector = Config::vector, kColumns = Config::columns, kSide = Config::side;
  static constexpr int kTaps = Thread::kTaps, kRing = Thread::kRing, kSpread = Config::spread;
  static constexpr int kValues = kColumns * kVector;
  using Cursor = RowCursor<T, kVector, kColumns>;
  static_assert(kColumns % kSpread == 0 && kRing >= kSpread);

  struct Shared {
    // The padding spreads the taps of a channel over the banks.
    alignas(16) T filters[kTaps][(Config::lanes + 1) * kVector];
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const Thread thread(args.tiling, args.slabs, args.out.channels);
    const i32 rows = min_of(args.tiling.tile_rows, args.out.rows - thread.corner.row);
    DepthwiseInput<Config> input(args.x, args.tiling, thread, rows, (kRing - 1) / kSpread);
    float filter[kTaps][kVector], bias[kVector], sums[kRing][kValues];
    load_filter(args, thread, shared, filter);
    if (!thread.active) return;
    DLOPS_UNROLL
    for (int at = 0; at < kVector; ++at)
      bias[at] = channel_value(args.bias, thread.channel + at, 0);
    DLOPS_UNROLL
    for (int at = 0; at < kRing * kValues; ++at)
      sums[at / kValues][at % kValues] = bias[at % kVector];

    // The first step finishes rows above the strip, which are not stored.
    Corner corner = thread.corner;
    corner.row += input.first_step * kSpread - (kRing - 1);
    const i32 first_row = max_of(thread.corner.row, 0), end_row = thread.corner.row + rows;
    Cursor out, residual;
    out.start(args.out, corner, thread.channel, true);
    residual.start(args.residual, corner, thread.channel, true);
    DLOPS_NO_UNROLL
    for (i32 row = corner.row; row < end_row;) {
      DLOPS_UNROLL
      for (int at = kRing * kValues - 1; at >= 0; --at) {
        const int age = at / kValues, value = at % kValues;
        sums[age][value] = age < kSpread ? bias[at % kVector] : sums[age - kSpread][value];
      }
      input.step(args.x, [&](int tap, int age, int column, int channel, float value) {
        float& sum = sums[age][column * kVector + channel];
        sum = fused_multiply_add(value, filter[tap][channel], sum);
      });
      DLOPS_UNROLL
      for (int age = kRing - 1; age >= kRing - kSpread; --age, ++row) {
        store(args, out, residual, row >= first_row && row < end_row, sums[age]);
      }
    }
  }

 private:
  // Through LDS, as the taps of one channel are neighbours in memory and lanes want channels.
  DLOPS_DEVICE static void load_filter(const Args& args, const Thread& thread, Shared& shared,
                                       float (&filter)[kTaps][kVector]) {
    constexpr u32 kAtOnce = Config::threads / kTaps, kInFlight = 8;
    const u32 channels = min_of(args.slabs.outputs, args.out.channels - thread.first_channel);
    const u32 tap = thread_index() % kTaps;
    const char* first = args.weight.at(thread.first_channel, 0, 0, tap / (kSide * kSide),
                                       tap / kSide % kSide, tap % kSide);
    DLOPS_NO_UNROLL
    for (u32 from = thread_index() / kTaps; from < channels && thread_index() < kAtOnce * kTaps;
         from += kInFlight * kAtOnce) {
      const auto channel = [&](u32 round) { return min_of(from + round * kAtOnce, channels - 1); };
      T values[kInFlight];
      DLOPS_UNROLL
      for (u32 round = 0; round < kInFlight; ++round) {
        values[round] =
            *reinterpret_cast<const T*>(first + channel(round) * args.weight.group_stride);
      }
      DLOPS_UNROLL
      for (u32 round = 0; round < kInFlight; ++round) {
        if (from + round * kAtOnce < channels)
          shared.filters[tap][from + round * kAtOnce] = values[round];
      }
    }
    block_barrier();
    DLOPS_UNROLL
    for (int at = 0; at < kTaps; ++at) {
      const auto weights = load_vector<kVector>(&shared.filters[at][thread.lane * kVector]);
      DLOPS_UNROLL
      for (int channel = 0; channel < kVector; ++channel) {
        filter[at][channel] = weights[channel];
        keep(filter[at][channel]);
      }
    }
  }

  DLOPS_DEVICE static void store(const Args& args, Cursor& out, Cursor& residual, bool has_row,
                                 float (&values)[kValues]) {
    // Backward-data, the only direction that spreads its input, has neither of these.
    if (kSpread == 1 && args.residual.data != nullptr) {
      residual.each(args.residual, has_row, [&](int column, const T* from, u32 exists) {
        const auto addend = load_vector_if<kVector>(exists, from);
        DLOPS_UNROLL
        for (int at = 0; at < kVector; ++at) values[column * kVector + at] += addend[at];
      });
      residual.move(args.residual, 1);
    }
    if constexpr (kSpread == 1) activate_all(args.activation, values);
    out.each(args.out, has_row, [&](int column, T* to, u32 exists) {
      float pixel[kVector];
      DLOPS_UNROLL
      for (int at = 0; at < kVector; ++at) pixel[at] = values[column * kVector + at];
      store_vector_if(exists, to, Thread::Channels::rounded(pixel));
    });
    out.move(args.out, 1);
  }
};

// Backward-weight. Each block writes one split's partial sums for its channels.
template <class Config>
struct DepthwiseGradient {
  using Args = DirectGradientArgs;
  using Thread = DepthwiseThread<Config>;
  static constexpr int kVector = Config::vector, kColumns = Config::columns;
  static constexpr int kTaps = Thread::kTaps, kRing = Thread::kRing;
  static constexpr int kTapsAtOnce = Config::taps_at_once, kAtOnce = kVector * kTapsAtOnce;

  struct Shared {
    float sums[Config::threads][kAtOnce | 1];
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const Thread thread(args.tiling, args.slabs, args.dy.channels);
    const i32 rows = min_of(args.tiling.tile_rows, args.dy.rows - thread.corner.row);
    DepthwiseInput<Config> input(args.x, args.tiling, thread, rows, 0);
    RowReader<typename Config::T, kVector, kColumns> dy;
    dy.start(args.dy, thread.corner, thread.channel, thread.active);
    dy.fetch(args.dy, true, 1);

    float sums[kTaps][kVector] = {}, recent[kRing][kColumns][kVector] = {};
    DLOPS_NO_UNROLL
    for (i32 step = 0; step < input.end_step; ++step) {
      DLOPS_UNROLL
      for (int age = kRing - 1; age > 0; --age) {
        DLOPS_UNROLL
        for (int at = 0; at < kColumns * kVector; ++at) {
          recent[age][at / kVector][at % kVector] = recent[age - 1][at / kVector][at % kVector];
        }
      }
      dy.take(recent[0]);
      if constexpr (Config::ahead > 0)
        dy.prefetch(args.dy, step + 1 + Config::ahead < rows, Config::ahead);
      dy.fetch(args.dy, step + 1 < rows, 1);
      input.step(args.x, [&](int tap, int age, int column, int channel, float value) {
        float& sum = sums[tap][channel];
        sum = fused_multiply_add(value, recent[age][column][channel], sum);
      });
    }

    DLOPS_UNROLL
    for (int first = 0; first < kTaps; first += kTapsAtOnce) {
      if (first > 0) block_barrier();
      DLOPS_UNROLL
      for (int at = 0; at < kAtOnce; ++at) {
        shared.sums[thread_index()][at] = sums[first + at % kTapsAtOnce][at / kTapsAtOnce];
      }
      block_barrier();
      add_ways(args, thread, shared, first);
    }
  }

 private:
  DLOPS_DEVICE static void add_ways(const Args& args, const Thread& thread, const Shared& shared,
                                    int first_tap) {
    u32 start = thread.group * Config::threads;
    const u32 lanes = args.slabs.lanes.value, first_lane = args.slabs.lanes.peel(start);
    const u32 channels = min_of(args.slabs.outputs, args.dy.channels - thread.first_channel);
    const u32 split = thread.group * args.splits + block_y();
    float* to = args.partials + split * args.split_stride + i64{thread.first_channel} * kTaps;
    DLOPS_NO_UNROLL
    for (u32 at = thread_index(); at < channels * kTapsAtOnce; at += Config::threads) {
      const u32 first = at / kAtOnce + lanes - first_lane;  // the first thread with this channel
      float sum = 0;
      DLOPS_NO_UNROLL
      for (u32 from = first < lanes ? first : first - lanes; from < Config::threads;
           from += lanes) {
        sum += shared.sums[from][at % kAtOnce];
      }
      to[at / kTapsAtOnce * kTaps + first_tap + at % kTapsAtOnce] = sum;
    }
  }
};

}  // namespace dlops
