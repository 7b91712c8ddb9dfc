// Narrow groups with any filter, stride, dilation and padding, on the vector units. Every tap loads
// its input again, from the caches. It serves what the kernels for one filter leave.
#pragma once

#include "activation.h"
#include "arch/predicated.h"
#include "conv/direct/args.h"
#include "conv/reduce_partials.h"

namespace dlops {

// The start of the input row under one tap of an output, or null if that row is zeros.
DLOPS_DEVICE const char* row_under(const DirectImage& x, const DirectWindow& window, Corner output,
                                   i32 depth, i32 height, i32 channel) {
  const i32 frame = window.depth.source(output.frame, depth, x.frames);
  const i32 row = window.height.source(output.row, height, x.rows);
  return frame < 0 || row < 0 ? nullptr : x.at({output.sample, frame, row, 0}, channel);
}

// Zeros for a negative column.
template <class T, int kVector>
DLOPS_DEVICE Vector<T, kVector> load_column(const DirectImage& image, const char* row, i32 column) {
  const char* from = row + i64{column} * image.column_stride;
  return load_vector_if<kVector>(column >= 0, reinterpret_cast<const T*>(from));
}

// Forward. A thread takes `vector` filters of a few columns; more than one only if depthwise.
template <class Config>
struct Narrow {
  using Args = DirectArgs;
  using Shared = NoSharedMemory;
  using T = typename Config::T;
  static constexpr int kVector = Config::vector, kColumns = Config::columns;

  DLOPS_DEVICE static void run(const Args& args, Shared&) {
    u32 tile = block_x() * Config::threads + thread_index();
    const i32 filter = args.slabs.lanes.peel(tile) * kVector;
    if (tile >= args.tiling.count) return;
    const Corner corner = args.tiling.output_corner(tile);
    const i32 inputs = args.slabs.group_inputs.value;
    const i32 channel = args.slabs.group_outputs.divide(filter) * inputs;

    float sums[kColumns * kVector] = {};
    const T* weights =
        reinterpret_cast<const T*>(args.weight.data) + filter;  // [T][R][S][C][G * K]
    DLOPS_NO_UNROLL
    for (i32 depth = 0; depth < args.window.depth.taps; ++depth) {
      DLOPS_NO_UNROLL
      for (i32 height = 0; height < args.window.height.taps; ++height) {
        const char* row = row_under(args.x, args.window, corner, depth, height, channel);
        if (row != nullptr) add_row(args, row, corner.column, weights, sums);
        weights += args.window.width.taps * inputs * args.out.channels;
      }
    }
    store(args, corner, filter, sums);
  }

 private:
  DLOPS_DEVICE static void add_row(const Args& args, const char* row, i32 first_column,
                                   const T* weights, float (&sums)[kColumns * kVector]) {
    const u32 inputs = kVector > 1 ? 1 : args.slabs.group_inputs.value;
    DLOPS_NO_UNROLL
    for (i32 width = 0; width < args.window.width.taps; ++width) {
      i32 columns[kColumns];
      DLOPS_UNROLL
      for (int at = 0; at < kColumns; ++at) {
        const i32 output = min_of(first_column + at, args.out.columns - 1);
        columns[at] = args.window.width.source(output, width, args.x.columns);
      }
      DLOPS_NO_UNROLL
      for (u32 input = 0; input < inputs; ++input, weights += args.out.channels) {
        const auto weight = load_vector<kVector>(weights);
        DLOPS_UNROLL
        for (int at = 0; at < kColumns; ++at) {
          const auto x = load_column<T, kVector>(args.x, row + input * sizeof(T), columns[at]);
          DLOPS_UNROLL
          for (int index = 0; index < kVector; ++index) {
            float& sum = sums[at * kVector + index];
            sum = fused_multiply_add(x[index], weight[index], sum);
          }
        }
      }
    }
  }

  DLOPS_DEVICE static void store(const Args& args, Corner corner, i32 filter,
                                 float (&sums)[kColumns * kVector]) {
    const auto exists = [&](int at) { return args.out.has_column(corner.column + at); };
    float bias[kVector];
    DLOPS_UNROLL
    for (int index = 0; index < kVector; ++index)
      bias[index] = channel_value(args.bias, filter + index, 0);
    DLOPS_UNROLL
    for (int at = 0; at < kColumns; ++at) {
      const bool wanted = args.residual.data != nullptr && exists(at);
      const auto residual = load_column<T, kVector>(args.residual, args.residual.at(corner, filter),
                                                    wanted ? at : -1);
      DLOPS_UNROLL
      for (int index = 0; index < kVector; ++index)
        sums[at * kVector + index] += bias[index] + residual[index];
    }
    activate_all(args.activation, sums);
    DLOPS_UNROLL
    for (int at = 0; at < kColumns; ++at) {
      float pixel[kVector];
      DLOPS_UNROLL
      for (int index = 0; index < kVector; ++index) pixel[index] = sums[at * kVector + index];
      char* to = args.out.at(corner, filter) + u32(at * args.out.column_stride);
      store_vector_if(exists(at), reinterpret_cast<T*>(to), Vector<T, kVector>::rounded(pixel));
    }
  }
};

// Backward-weight. A block sums a few taps of one filter row. Its lanes lie along the pairs of a
// filter and a channel, and its ways share out the split's tiles.
template <class Config>
struct NarrowGradient {
  using Args = DirectGradientArgs;
  using T = typename Config::T;
  static constexpr int kVector = Config::vector, kTaps = Config::taps_at_once;

  struct Shared {
    float sums[kTaps * kVector][Config::threads];
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const DirectWindow& window = args.window;
    const u32 lanes = args.slabs.lanes.value, ways = args.slabs.lanes.divide(Config::threads);
    u32 way = thread_index(), block = block_x();
    u32 filter = (args.slabs.count.peel(block) * lanes + args.slabs.lanes.peel(way)) * kVector;
    const u32 input = args.slabs.group_inputs.peel(filter), inputs = args.slabs.group_inputs.value;
    const u32 row_taps = window.depth.taps * window.height.taps, row_tap = block % row_taps;
    const i32 first_tap = block / row_taps * kTaps,
              taps = min_of(kTaps, window.width.taps - first_tap);
    const i32 depth = row_tap / window.height.taps, height = row_tap % window.height.taps;
    const i32 channel = args.slabs.group_outputs.divide(filter) * inputs + input;
    const bool active = way < ways && i32(filter) < args.dy.channels;

    float sums[kTaps * kVector] = {};
    DLOPS_NO_UNROLL
    for (u32 tile = block_y() * ways + way; active && tile < args.tiling.count;
         tile += args.splits * ways) {
      const Corner corner = args.tiling.output_corner(tile);
      const char* row = row_under(args.x, window, corner, depth, height, channel);
      if (row != nullptr)
        add_tile(args, row, args.dy.at(corner, filter), corner.column, first_tap, taps, sums);
    }

    DLOPS_UNROLL
    for (int at = 0; at < kTaps * kVector; ++at) shared.sums[at][thread_index()] = sums[at];
    block_barrier();
    float* partials = args.partials + block_y() * args.split_stride;
    DLOPS_NO_UNROLL
    for (u32 at = way; active && at < u32(taps * kVector); at += ways) {
      float sum = 0;
      DLOPS_NO_UNROLL
      for (u32 other = 0; other < ways; ++other)
        sum += shared.sums[at][thread_index() + (other - way) * lanes];
      const u32 filter_row = (filter + at % kVector) * row_taps + row_tap;
      partials[(filter_row * window.width.taps + first_tap + at / kVector) * inputs + input] = sum;
    }
  }

 private:
  DLOPS_DEVICE static void add_tile(const Args& args, const char* x_row, const char* dy_row,
                                    i32 first_column, i32 first_tap, i32 taps,
                                    float (&sums)[kTaps * kVector]) {
    DLOPS_UNROLL
    for (int at = 0; at < Config::columns; ++at) {
      const bool exists = args.dy.has_column(first_column + at);
      const auto dy = load_column<T, kVector>(args.dy, dy_row, exists ? at : -1);
      DLOPS_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        const i32 column =
            args.window.width.source(first_column + at, first_tap + tap, args.x.columns);
        const auto x = load_column<T, kVector>(args.x, x_row, exists && tap < taps ? column : -1);
        DLOPS_UNROLL
        for (int index = 0; index < kVector; ++index) {
          float& sum = sums[tap * kVector + index];
          sum = fused_multiply_add(x[index], dy[index], sum);
        }
      }
    }
  }
};

}  // namespace dlops
