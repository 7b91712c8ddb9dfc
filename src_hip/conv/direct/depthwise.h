// Depthwise convolution on the vector units. A thread owns a few channels of a few columns and
// walks down a strip of rows, with its filter and its unfinished outputs in registers.
#pragma once

#include "activation.h"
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

  u32 lane, way, group;  // `group` counts the blocks of one strip and slab
  i32 first_channel, channel;
  Corner corner;
  bool active;

  DLOPS_DEVICE DepthwiseThread(const DirectTiling& tiling, const DirectSlabs& slabs, i32 channels) {
    way = thread_index();
    lane = slabs.lanes.peel(way);
    group = block_x();
    first_channel = slabs.count.peel(group) * slabs.outputs;
    channel = first_channel + lane * kVector;
    const u32 ways = slabs.lanes.divide(Config::threads), tile = group * ways + way;
    corner = tiling.output_corner(tile);
    corner.row = tiling.first_row + block_y() * tiling.tile_rows;
    active = way < ways && tile < tiling.count && channel < channels;
  }
};

// `kCount` columns of successive rows, loaded one row ahead of their use.
template <class T, int kVector, int kCount>
struct RowReader {
  const char* next_row;
  i32 row, column;
  bool wanted;
  // Columns outside the image are never loaded, and so keep these zeros.
  Vector<T, kVector> loaded[kCount] = {};

  DLOPS_DEVICE void start(const DirectImage& image, Corner corner, i32 channel, bool active) {
    next_row = image.at(corner, channel);
    row = corner.row;
    column = corner.column;
    wanted = active && corner.frame >= 0;
  }

  DLOPS_DEVICE void fetch(const DirectImage& image, i32 end_row, int step) {
    if (row >= 0 && row < end_row) {
      DLOPS_UNROLL
      for (int at = 0; at < kCount; ++at) {
        const char* from = next_row + i64{at} * image.column_stride;
        if (wanted && image.has_column(column + at)) {
          loaded[at] = load_vector<kVector>(reinterpret_cast<const T*>(from));
        }
      }
    } else {
      DLOPS_UNROLL
      for (int at = 0; at < kCount; ++at) loaded[at] = {};
    }
    row += step;
    next_row += i64{step} * image.row_stride;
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

  RowReader<typename Config::T, kVector, Thread::kInputs> readers[kReaders];
  i32 first_step, end_step, end_row;  // steps outside these would bring only padding

  // `may_skip` says how many steps of padding at the top the caller can do without.
  DLOPS_DEVICE DepthwiseInput(const DirectImage& x, const DirectTiling& tiling,
                              const Thread& thread, i32 output_rows, i32 may_skip) {
    const i32 top = tiling.input_corner(thread.corner, kStride, 0, x).row / kSpread;
    end_row = min_of(x.rows, top + ((output_rows - 1) * kStride + kSide - 1) / kSpread + 1);
    first_step = min_of(max_of(-top, 0) / kStride, may_skip);
    end_step = ceil_div(end_row - top, kStride);
    DLOPS_UNROLL
    for (int reader = 0; reader < kReaders; ++reader) {
      Corner corner = tiling.input_corner(thread.corner, kStride, reader / kStride, x);
      corner.row = top + first_step * kStride + reader % kStride;
      corner.column /= kSpread;
      readers[reader].start(x, corner, thread.channel, thread.active);
      readers[reader].fetch(x, end_row, kStride);
    }
  }

  // Calls `use(tap, age, column, channel, value)` for each product of this step, where `age` counts
  // output rows back from the newest that the step reaches.
  template <class Use>
  DLOPS_DEVICE void step(const DirectImage& x, const Use& use) {
    DLOPS_UNROLL
    for (int reader = 0; reader < kReaders; ++reader) {
      float values[Thread::kInputs][kVector];
      readers[reader].take(values);
      readers[reader].fetch(x, end_row, kStride);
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
  static_assert(kColumns % kSpread == 0 && kRing >= kSpread);

  struct Shared {
    float filters[Config::lanes][kVector * kTaps | 1];  // odd, so that lanes meet different banks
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

    const auto age_sums = [&] {
      DLOPS_UNROLL
      for (int at = kRing * kValues - 1; at >= 0; --at) {
        const int age = at / kValues, value = at % kValues;
        sums[age][value] = age < kSpread ? bias[at % kVector] : sums[age - kSpread][value];
      }
    };
    DLOPS_NO_UNROLL
    for (i32 step = input.first_step; step * kSpread - (kRing - 1) < rows; ++step) {
      if (step < input.end_step) {
        age_sums();
        input.step(args.x, [&](int tap, int age, int column, int channel, float value) {
          float& sum = sums[age][column * kVector + channel];
          sum = fused_multiply_add(value, filter[tap][channel], sum);
        });
      } else {
        age_sums();
      }
      DLOPS_UNROLL
      for (int age = kRing - kSpread; age < kRing; ++age) {
        const i32 row = step * kSpread - age;
        if (row >= max_of(0, -thread.corner.row) && row < rows) store(args, thread, row, sums[age]);
      }
    }
  }

 private:
  // Through LDS, as the taps of one channel are neighbours in memory and lanes want channels.
  DLOPS_DEVICE static void load_filter(const Args& args, const Thread& thread, Shared& shared,
                                       float (&filter)[kTaps][kVector]) {
    constexpr int kInFlight = 4;
    const u32 count = min_of(args.slabs.outputs, args.out.channels - thread.first_channel) * kTaps;
    DLOPS_NO_UNROLL
    for (u32 first = thread_index(); first < count; first += kInFlight * Config::threads) {
      T values[kInFlight];
      DLOPS_UNROLL
      for (int round = 0; round < kInFlight; ++round) {
        const u32 at = min_of(first + round * Config::threads, count - 1), tap = at % kTaps;
        values[round] = *reinterpret_cast<const T*>(
            args.weight.at(thread.first_channel + at / kTaps, 0, 0, tap / (kSide * kSide),
                           tap / kSide % kSide, tap % kSide));
      }
      DLOPS_UNROLL
      for (int round = 0; round < kInFlight; ++round) {
        const u32 at = first + round * Config::threads, lane_size = kVector * kTaps;
        if (at < count) shared.filters[at / lane_size][at % lane_size] = to_float(values[round]);
      }
    }
    block_barrier();
    DLOPS_UNROLL
    for (int at = 0; at < kVector * kTaps; ++at) {
      filter[at % kTaps][at / kTaps] = shared.filters[thread.lane][at];
    }
  }

  DLOPS_DEVICE static void store(const Args& args, const Thread& thread, i32 row,
                                 float (&values)[kValues]) {
    Corner corner = thread.corner;
    corner.row += row;
    const auto each_column = [&](const DirectImage& image, const auto& visit) {
      char* first = image.at(corner, thread.channel);
      DLOPS_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        T* at = reinterpret_cast<T*>(first + i64{column} * image.column_stride);
        visit(column * kVector, at, args.out.has_column(corner.column + column));
      }
    };
    if (args.residual.data != nullptr) {
      each_column(args.residual, [&](int first, const T* from, bool inside) {
        const auto residual = inside ? load_vector<kVector>(from) : typename Thread::Channels{};
        DLOPS_UNROLL
        for (int at = 0; at < kVector; ++at) values[first + at] += residual[at];
      });
    }
    if constexpr (kSpread == 1) activate_all(args.activation, values);
    each_column(args.out, [&](int first, T* to, bool inside) {
      float pixel[kVector];
      DLOPS_UNROLL
      for (int at = 0; at < kVector; ++at) pixel[at] = values[first + at];
      if (inside) store_vector(to, Thread::Channels::rounded(pixel));
    });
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
    const i32 end_row = thread.corner.row + rows;
    DepthwiseInput<Config> input(args.x, args.tiling, thread, rows, 0);
    RowReader<typename Config::T, kVector, kColumns> dy;
    dy.start(args.dy, thread.corner, thread.channel, thread.active);
    dy.fetch(args.dy, end_row, 1);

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
      dy.fetch(args.dy, end_row, 1);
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
    const u32 lanes = args.slabs.lanes.value;
    const u32 channels = min_of(args.slabs.outputs, args.dy.channels - thread.first_channel);
    const u32 split = thread.group * args.splits + block_y();
    float* to = args.partials + split * args.split_stride + i64{thread.first_channel} * kTaps;
    DLOPS_NO_UNROLL
    for (u32 at = thread_index(); at < channels * kTapsAtOnce; at += Config::threads) {
      float sum = 0;
      DLOPS_NO_UNROLL
      for (u32 from = at / kAtOnce; from < Config::threads; from += lanes) {
        sum += shared.sums[from][at % kAtOnce];
      }
      to[at / kTapsAtOnce * kTaps + first_tap + at % kTapsAtOnce] = sum;
    }
  }
};

}  // namespace dlops
