// The arguments of Winograd's F(4x4, 3x3) and F(4, 3). docs/internals/winograd.md has the method.
#pragma once

#include "conv/moments_args.h"

namespace dlops::winograd {

inline constexpr int kTileOutputs = 4, kTileInputs = 6, kPositions = kTileInputs * kTileInputs;

// Channels are dense. Strides are in elements.
struct Image {
  void* data;
  i64 sample_stride, depth_stride, row_stride, column_stride;
};

// The part of the input's norm that acts on each channel.
struct Affine {
  const void *weight, *bias;
  i64 weight_stride, bias_stride;
  DType weight_type, bias_type;
  u32 channels;
  float reach;  // no normalised value is larger, before its weight and bias
};

struct Rms {
  float inverse_channels, eps, least_square;
};

// A team of lanes reads each pixel: for its inverse RMS, or else for the sample's largest value.
struct MeasureArgs {
  static constexpr int kThreads = 256, kTeam = 8, kVector = 8;

  Image x;
  u32 pixels, vectors;  // of a sample; of a pixel
  u32 blocks;           // of a sample
  Divisor width, height;
  float* peaks;  // [sample][peaks_per_sample], of which each block writes one
  u32 peaks_per_sample;
  float* inverse_rms;  // [sample][pixels]
  Rms rms;
};

// A block finds the unit of one sample's inputs.
struct UnitArgs {
  static constexpr int kThreads = 256;

  const float* peaks;
  u32 peaks_per_sample;
  Affine norm;  // without channels if there is none
  float* units;
};

// A block transforms one filter. It has no padding: programs share a weight between equal bytes.
struct FilterArgs {
  static constexpr int kThreads = 256;

  const void* weight;
  i64 filter_stride, channel_stride, tap_stride[3];
  u32 filters, channels, items;
  Divisor pairs;  // of padded channels
  Affine norm;    // with channels, each input channel has a unit of its own
  u32* planes;    // [position][padded filters][tap that is not transformed][pairs]
  i64 position_stride;
  float* units;  // of each filter
};

// Where a strip's inputs lie along one axis of the padded image.
struct Span {
  i32 first, end;  // as coordinates of the image; all from `end` on are zeros
  i32 extent;
  PadMode mode;
};

// A strip's input, before its padding and its norm.
struct Source {
  Image x, history;
  i32 history_frames;
  Span depth, height, width;
  u32 stored_channels;
  const float* units;  // of each sample. Without them, each channel has one from `norm`

  Affine norm;
  bool silu;
  const float* inverse_rms;  // [sample][depth][height][width]
  const float* stats;
  i64 stats_sample_stride, stats_frame_stride, stats_group_stride, stats_column_stride;
  Divisor group_channels;
};

// A thread transforms two channels of a run of tiles along a row.
struct InputArgs {
  static constexpr int kThreads = 128;

  Source source;
  u32 items;            // of a frame
  Divisor pairs, runs;  // of padded channels; of a row
  u32 run_tiles, row_tiles;
  u32* planes;  // [sample][frame][tile][position][pairs]
  u32 frames, frame_tiles;
};

// For F(4, 3), a thread transforms some channels of a run of tiles down a column: one vector, or
// three half as long that lie a team apart.
struct RowInputArgs {
  static constexpr int kThreads = 128, kChannels = 8, kThirdChannels = 4;

  Source source;
  Rms rms;  // all zeros, unless a pixel's team finds its inverse RMS: it is then a power of two
  Divisor team, row_blocks;  // the threads of a pixel, and the blocks of a row
  u32 vectors, columns;      // of a pixel; of a row
  u32 run_tiles, tile_rows;
  u32 plane_stride;
  void* planes;  // [plane][frame][tile_rows][columns][vectors]
};

// A thread finishes four channels of a run of tiles. The grid's y is the sample.
struct OutputArgs {
  static constexpr int kThreads = 128, kChannels = QuadMoments::kChannels;

  const void* products;  // [sample][frame][tile][position][padded_channels]
  u32 padded_channels, channels;
  u32 items, tiles, run_tiles;  // of a sample
  Divisor quads, row_tiles, tile_rows;
  u32 height, width;
  const float *sample_units, *filter_units;

  Image out, residual;
  ChannelVector bias;
  Activation activation;
  QuadMoments* moments;  // [sample][moment_rows][quads], of which each run writes one row
  u32 moment_rows;
};

}  // namespace dlops::winograd
