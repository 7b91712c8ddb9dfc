// Pads and normalises the input, and turns each 6x6 tile into its 36 positions. Neighbouring tiles
// share two columns, so a thread walks along a row and keeps them.
#pragma once

#include "conv/winograd/source.h"

namespace dlops::winograd {

// Six rows of two channels of one frame.
template <class Config>
class Band {
 public:
  using T = typename Config::T;
  using Column = float[2][kTileInputs];

  DLOPS_DEVICE Band(const Source& args, u32 pair, u32 tile_row)
      : args_(args), frame_(args, 2 * pair) {
    DLOPS_UNROLL
    for (u32 at = 0; at < 2; ++at) frame_.terms[at] = frame_.terms_of(args, 2 * pair + at);
    DLOPS_UNROLL
    for (u32 at = 0; at < kTileInputs; ++at) {
      const i32 row = source_in(args.height, tile_row * kTileOutputs + at);
      row_exists_ |= u32{row >= 0 && frame_.exists} << at;
      rows_[at] = frame_.channels + max_of(row, 0) * frame_.row_stride;
      row_pixels_[at] = max_of(row, 0) * args.width.extent;
    }
  }

  // `kCount` columns from the strip's `first`, each transformed down its length.
  template <int kCount>
  DLOPS_DEVICE void load(u32 first, Column* columns) const {
    i32 sources[kCount];
    Vector<T, 2> pairs[kCount][kTileInputs];
    float inverse_rms[kCount][kTileInputs];
    DLOPS_UNROLL
    for (int column = 0; column < kCount; ++column) {
      sources[column] = source_in(args_.width, first + column);
      const u32 source = max_of(sources[column], 0);
      const i64 offset = source * frame_.column_stride;
      DLOPS_UNROLL
      for (int row = 0; row < kTileInputs; ++row) {
        pairs[column][row] = load_vector<2>(rows_[row] + offset);
        inverse_rms[column][row] = 1.f;
      }
      if (frame_.inverse_rms == nullptr) continue;
      DLOPS_UNROLL
      for (int row = 0; row < kTileInputs; ++row) {
        inverse_rms[column][row] = frame_.inverse_rms[row_pixels_[row] + source];
      }
    }
    DLOPS_UNROLL
    for (int column = 0; column < kCount; ++column) {
      Column values;
      frame_.normalise(pairs[column], inverse_rms[column], sources[column] >= 0 ? row_exists_ : 0,
                       values);
      DLOPS_UNROLL
      for (int half = 0; half < 2; ++half)
        Transform::spread_inputs(values[half], columns[column][half]);
    }
  }

 private:
  const Source& args_;
  Frame<Config, 2> frame_;
  const T* rows_[kTileInputs];
  u32 row_pixels_[kTileInputs], row_exists_ = 0;
};

template <class Config>
struct TransformInputs {
  using Args = InputArgs;
  using Shared = NoSharedMemory;
  static constexpr int kShared = kTileInputs - kTileOutputs;

  DLOPS_DEVICE static void run(const Args& args, Shared&) {
    u32 tile_row = block_x() * Args::kThreads + thread_index();
    if (tile_row >= args.items) return;
    const u32 pair = args.pairs.peel(tile_row), first = args.runs.peel(tile_row) * args.run_tiles;
    const u32 end = min_of(first + args.run_tiles, args.row_tiles);
    const Band<Config> band(args.source, pair, tile_row);
    const u32 frame = block_z() * args.frames + block_y();
    u32 to = (frame * args.frame_tiles + tile_row * args.row_tiles + first) * kPositions *
                 args.pairs.value +
             pair;

    typename Band<Config>::Column columns[kTileInputs];
    band.template load<kShared>(first * kTileOutputs, columns + kTileOutputs);
    DLOPS_NO_UNROLL
    for (u32 tile = first; tile < end; ++tile) {
      DLOPS_UNROLL
      for (int at = 0; at < kShared * 2 * kTileInputs; ++at) {
        const int column = at / (2 * kTileInputs), half = at % 2, row = at / 2 % kTileInputs;
        columns[column][half][row] = columns[column + kTileOutputs][half][row];
      }
      band.template load<kTileOutputs>(tile * kTileOutputs + kShared, columns + kShared);
      DLOPS_UNROLL
      for (int row = 0; row < kTileInputs; ++row) {
        float positions[2][kTileInputs];
        DLOPS_UNROLL
        for (int half = 0; half < 2; ++half) {
          float line[kTileInputs];
          DLOPS_UNROLL
          for (int at = 0; at < kTileInputs; ++at) line[at] = columns[at][half][row];
          Transform::spread_inputs(line, positions[half]);
        }
        DLOPS_UNROLL
        for (int at = 0; at < kTileInputs; ++at, to += args.pairs.value) {
          args.planes[to] = pack_f16(positions[0][at], positions[1][at]);
        }
      }
    }
  }
};

}  // namespace dlops::winograd
