// Turns each six rows of the input into the six planes of F(4, 3). Neighbouring tiles share two
// rows, so a thread walks down a column and keeps them.
#pragma once

#include "conv/winograd/source.h"

namespace dlops::winograd {

template <class Config, int kVectors, int kVector>
class RowTransform {
  static constexpr int kChannels = kVectors * kVector, kShared = kTileInputs - kTileOutputs;

 public:
  using Args = RowInputArgs;
  struct Shared {
    ChannelTerms terms[kChannels][Args::kThreads];
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    u32 run = block_x();
    const u32 first_thread = args.row_blocks.peel(run) * Args::kThreads;
    u32 column = first_thread + thread_index();
    const u32 vector = args.team.peel(column);
    const u32 first = run * args.run_tiles, end = min_of(first + args.run_tiles, args.tile_rows);
    RowTransform own(args, vector, column);
    const bool stores = column < args.columns && vector < args.vectors;
    const u32 row_pitch = args.columns * args.vectors;
    u32 to = (block_y() * args.tile_rows + first) * row_pitch + column * args.vectors + vector;

    auto above = own.template load<kShared>(first * kTileOutputs);
    auto next = own.template load<kTileOutputs>(first * kTileOutputs + kShared);
    own.find_terms(shared, first_thread);
    float kept[kChannels][kShared];
    own.normalise(above, kept);
    DLOPS_NO_UNROLL
    for (u32 tile = first; tile < end; ++tile, to += row_pitch) {
      float fresh[kChannels][kTileOutputs];
      own.normalise(next, fresh);
      if (tile + 1 < end) next = own.template load<kTileOutputs>(tile * kTileOutputs + kTileInputs);
      Plane planes[kTileInputs][kVectors];
      DLOPS_UNROLL
      for (int pair = 0; pair < kChannels / 2; ++pair) {
        float positions[2][kTileInputs];
        DLOPS_UNROLL
        for (int half = 0; half < 2; ++half) {
          auto& top = kept[2 * pair + half];
          auto& rest = fresh[2 * pair + half];
          Transform::spread_inputs({top[0], top[1], rest[0], rest[1], rest[2], rest[3]},
                                   positions[half]);
          top[0] = rest[2];
          top[1] = rest[3];
        }
        DLOPS_UNROLL
        for (int plane = 0; plane < kTileInputs; ++plane) {
          planes[plane][2 * pair / kVector].word[pair % (kVector / 2)] =
              pack_f16(positions[0][plane], positions[1][plane]);
        }
      }
      DLOPS_UNROLL
      for (u32 at = 0; at < kTileInputs * kVectors; ++at) {
        const u32 plane = at / kVectors, part = at % kVectors;
        const u32 offset = plane * args.plane_stride + part * args.team.value;
        if (stores) static_cast<Plane*>(args.planes)[to + offset] = planes[plane][part];
      }
    }
  }

 private:
  using Plane = Vector<f16, kVector>;

  template <int kCount>
  struct Rows {
    typename Frame<Config, kChannels>::Pixel pixels[kCount];
    u32 first, present;
  };

  DLOPS_DEVICE RowTransform(const Args& args, u32 vector, u32 column)
      : args_(args), frame_(args.source, vector * kVector) {
    const i32 source = source_in(args.source.width, column);
    frame_.exists &= source >= 0;
    frame_.channels += max_of(source, 0) * frame_.column_stride;
    if (frame_.inverse_rms != nullptr) frame_.inverse_rms += max_of(source, 0);
  }

  // A channel's terms cost as much as many of its values, so the block finds each of them once.
  DLOPS_DEVICE void find_terms(Shared& shared, u32 first_thread) {
    const u32 vectors = min_of<u32>(args_.team.value, Args::kThreads);
    DLOPS_NO_UNROLL
    for (u32 at = thread_index(); at < vectors * kChannels; at += Args::kThreads) {
      u32 thread = first_thread + at / kChannels;
      const u32 vector = args_.team.peel(thread) + at % kChannels / kVector * args_.team.value;
      const u32 channel = vector * kVector + at % kVector;
      shared.terms[at % kChannels][at / kChannels] = frame_.terms_of(args_.source, channel);
    }
    block_barrier();
    u32 thread = thread_index();
    const u32 own = args_.team.peel(thread);
    DLOPS_UNROLL
    for (int at = 0; at < kChannels; ++at) frame_.terms[at] = shared.terms[at][own];
  }

  template <int kCount>
  DLOPS_DEVICE Rows<kCount> load(u32 first) const {
    const Span& height = args_.source.height;
    Rows<kCount> rows{.first = first};
    i32 sources[kCount];
    DLOPS_UNROLL
    for (u32 at = 0; at < kCount; ++at) sources[at] = height.first + first + at;
    rows.present = frame_.exists ? (1u << kCount) - 1 : 0;
    if (!is_inside(height, first, kCount)) {
      DLOPS_UNROLL
      for (u32 at = 0; at < kCount; ++at) {
        const i32 source = source_in(height, first + at);
        rows.present &= ~(u32{source < 0} << at);
        sources[at] = max_of(source, 0);
      }
    }
    DLOPS_UNROLL
    for (u32 at = 0; at < kCount; ++at) {
      const auto* const pixel = frame_.channels + static_cast<u32>(sources[at]) * frame_.row_stride;
      DLOPS_UNROLL
      for (u32 part = 0; part < kVectors; ++part) {
        const auto loaded = load_vector<kVector>(pixel + part * args_.team.value * kVector);
        DLOPS_UNROLL
        for (int word = 0; word < kVector / 2; ++word) {
          rows.pixels[at].word[part * kVector / 2 + word] = loaded.word[word];
        }
      }
    }
    return rows;
  }

  template <int kCount>
  DLOPS_DEVICE void normalise(Rows<kCount>& rows, float (&to)[kChannels][kCount]) const {
    float inverse_rms[kCount];
    DLOPS_UNROLL
    for (float& each : inverse_rms) each = 1.f;
    if (frame_.inverse_rms != nullptr) {
      DLOPS_UNROLL
      for (u32 at = 0; at < kCount; ++at) {
        const i32 row = max_of(source_in(args_.source.height, rows.first + at), 0);
        inverse_rms[at] = frame_.inverse_rms[row * args_.source.width.extent];
      }
    } else if (args_.rms.inverse_channels > 0 && frame_.normalises) {
      float squares[kCount] = {};
      DLOPS_UNROLL
      for (int at = 0; at < kCount * kChannels; ++at) {
        const float value = rows.pixels[at % kCount][at / kCount];
        squares[at % kCount] = fused_multiply_add(value, value, squares[at % kCount]);
      }
      DLOPS_UNROLL
      for (float& sum : squares) sum = frame_.exists ? sum : 0.f;
      DLOPS_NO_UNROLL
      for (u32 distance = args_.team.value / 2; distance > 0; distance /= 2) {
        DLOPS_UNROLL
        for (float& sum : squares) sum += read_lane(sum, lane_index() ^ distance);
      }
      // A root and a division are slow, so neighbouring lanes each do those of one row.
      float own = squares[0];
      DLOPS_UNROLL
      for (u32 at = 1; at < kCount; ++at) own = lane_index() % kCount == at ? squares[at] : own;
      own = inverse_rms_of(own, args_.rms);
      DLOPS_UNROLL
      for (u32 at = 0; at < kCount; ++at) {
        inverse_rms[at] = read_lane(own, lane_index() / kCount * kCount + at);
      }
    }
    frame_.normalise(rows.pixels, inverse_rms, rows.present, to);
  }

  const Args& args_;
  Frame<Config, kChannels> frame_;
};

template <class Config>
using TransformRows = RowTransform<Config, 1, RowInputArgs::kChannels>;
// A team is a power of two, and at 96, 192 or 384 channels the other form would idle a quarter.
template <class Config>
using TransformRowsInThirds = RowTransform<Config, 3, RowInputArgs::kThirdChannels>;

}  // namespace dlops::winograd
