// Arguments of the Hopper convolution kernels.
#pragma once

#include "conv/moments_args.h"

namespace dlops::hopper {

// TMA moves rows of 128 bytes: one span of the swizzle. A block is the 64 rows of a multiply, and
// in a 16-bit type also the channels of such a row.
inline constexpr int kBlockChannels = 64;
inline constexpr int kRowBytes = 128;
inline constexpr int kBlockBytes = kBlockChannels * kRowBytes;
inline constexpr int kMaxStages = 12;
inline constexpr int kMaxSplits = 8;  // the blocks of a cluster
// Of a block's 227 KB; the last KB holds the barriers.
inline constexpr int kTileMemoryBytes = 226 * 1024;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The order in which an im2col map visits pixels: W, H, D, then N. Arrays are in D, H, W order.
//
// With row reuse, one load serves all of a filter row's taps, each reading it a few pixels further
// on. For that the walk's rows are longer than the output's, and their last columns are dropped.
struct Walk {
  Divisor extent[3];
  int origin[3], stride[3];  // of the input pixel that the first tap meets
  int is_3d;
};

struct Filter {
  int taps[3], dilation[3];
};

// Where an output lies. Strides count elements, or 16-byte vectors where the persistent kernel
// moves those.
struct OutputView {
  void* data;
  int sample_stride, group_stride, stride[3];
};

// A whole forward convolution, or one stride phase of a backward-data one.
struct Phase {
  TensorMap x, weight;
  Walk walk;
  Filter filter;
  int flipped[3];  // the weight map holds this axis's taps last first
  int input_depth;
  u32 out_width;
  u32 pixels;  // in the walk
  u32 end_tile;
  int taps_per_load;  // 1 without row reuse
  u32 load_bytes;
  OutputView out;
};

// Of a block's statistics.
inline constexpr int kTileQuads = 2 * kBlockChannels / QuadMoments::kChannels;

struct ConvCommon {
  OutputView residual;
  ChannelVector bias;
  Activation activation;
  int in_channels, out_channels;  // of one group
  int weight_group_step[2];       // in the weight map's first two coordinates
  // Tiles are numbered by channels first. Next come the groups or, `by_group`, a group's pixels.
  Divisor channel_tiles, next_tiles;
  u32 tiles, clusters;
  Divisor splits;         // of a tile's sum
  int aligned_channels;   // of `out` and `residual`: 1, 2 or 4
  int plane_stride;       // of a channels-first `out`, else 0
  int low_weight_row;     // where the weight map's second part starts
  QuadMoments* moments;   // null if no statistics are wanted
  int ends_in_half_rows;  // whose maps are those of a second phase, which has no tiles
  u32 weight_stages, pixel_stages, pixel_stage_bytes, weight_load_bytes;

  // For winograd.h, where each pixel of the walk has four rows of `out` and `residual`.
  const float *filter_units, *input_unit;  // the second may be null
  int out_height, bias_channels;
};

// Long arguments slow a launch, so an instance holds no more phases than it uses.
// The phases come last: the arguments for few are the start of those for more.
template <int kPhases>
struct ConvArgsOf : ConvCommon {
  Phase phase[kPhases];
};
inline constexpr int kMaxPhases = 4;
using ConvArgs = ConvArgsOf<kMaxPhases>;

// Writes the high parts of a dense weight, and then the low ones.
struct SplitWeightArgs {
  static constexpr int kThreads = 256;

  const float* weight;
  float* parts;
  u32 vectors;
};

// The product's rows are filters. Its columns come in blocks of 64 channels of one tap.
struct BackwardWeightArgs {
  static constexpr int kStepPixels = 64;

  TensorMap x, dy;
  Walk walk;
  Filter filter;
  int in_channels, out_channels;
  Divisor channel_blocks, load_taps[3];  // a load's index splits into these
  u32 loads;
  int blocks_per_load;  // with row reuse, the taps of a filter row; else 1
  u32 load_bytes, dy_load_bytes, load_pitch, block_pitch;
  u32 stages, stage_bytes;
  Divisor column_tiles, filter_tiles, groups;
  u32 steps, splits;

  void* out;
  DType out_dtype;
  i64 split_stride, group_stride, filter_stride, tap_stride[3];
};

}  // namespace dlops::hopper
