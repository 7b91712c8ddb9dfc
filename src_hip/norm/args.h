// The arguments of the norm kernels, shared with their planners.
#pragma once

#include "common.h"

namespace dlops::norm {

// What one thread moves at a time.
enum class Access : i32 {
  channels,     // a vector of one pixel's channels
  pixels,       // a vector of one channel's pixels
  strided,      // single elements of a few channels, from any view
  transposing,  // reads as `strided` and writes as `channels`
};

inline constexpr int kMergedParts = 32;

struct alignas(8) Pair {
  float first, second;
};

// An image as slices (batch, frame) of positions (row, pixel). Strides are in bytes.
struct Operand {
  char* data;
  i64 batch, frame, row, pixel, channel;
};

// A launch may hold more blocks than one axis of a grid does.
struct Blocks {
  u32 count, per_grid_row;
};

// A block takes a tile of channels and a chunk of one slice's positions. Its threads form columns,
// which own channels, and rows, which take turns at positions. Except in RMSNorm and LayerNorm,
// a tile has no more channels than the block has threads.
struct Walk {
  Blocks blocks;
  Divisor tiles, chunks, frames;  // the digits of a block's index, lowest first
  Divisor width;                  // positions in a row of the image
  Divisor neighbours;             // `rows` if `rows_adjacent`, else `columns`
  u32 columns, rows, rows_adjacent;
  u32 channels, positions;
  u32 steps;  // in a chunk, each of rows * unroll positions
  Divisor slices_per_sample;
};

struct PaddedAxis {
  u32 before, extent;
  // The source of a cell outside lies this many times its distance back from the edge: 1 reflects,
  // 0 replicates, and -1 leaves it outside, which makes a zero.
  i32 rebound;
};

// How the positions of a padded result map to the input.
struct Border {
  PaddedAxis frames, rows, pixels;
};

// The terms of (x - mean) * rstd * weight + bias for each sample and channel. All may be absent.
struct Normalization {
  ChannelVector mean, spread, weight, bias;
  i64 sample_stride;  // of mean and spread
  Divisor group_width;
  Divisor plane;           // above 1 where the pixels of a plane are walked as channels
  u32 spread_is_variance;  // and not rstd
  float eps;
};

// Every block's sums, as [sample][channel][piece]. A piece is a chunk of one of a sample's slices.
struct Partials {
  Pair* data;
  Divisor pieces;
};

// Threads of a block that add up one list of partials together.
struct Teams {
  Blocks blocks;
  Divisor members;
  u32 lists;
};

struct MomentsArgs {
  Walk walk;
  Operand x;
  Partials moments;  // mean, and the sum of squared deviations from it
};

struct WritableVector {
  void* data;
  i64 stride;
  DType dtype;
};

struct StatisticsArgs {
  Teams teams;  // one for each sample and group
  Partials moments;
  Divisor groups, chunks;
  u32 group_width;
  float chunk_elements, last_chunk_elements;
  double per_element;  // 1 / the elements of a group
  float unbiasing;
  float eps;
  WritableVector mean, rstd;
  i64 sample_stride;
  WritableVector running_mean, running_var;
  float momentum;
};

struct NormalizeArgs {
  Walk walk;  // over `out`
  Operand x, residual, out;
  Border border;
  Normalization norm;
  Activation activation;
  u32 images_are_ready;  // the previous kernel is ours, and writes no image
};

// Both passes of the backward ops. dz is the gradient before the activation.
struct GradientArgs {
  Walk walk;
  Operand x, dy, residual;
  Operand out;  // dz in the first pass, where it is optional; dx in the second
  Normalization norm;
  Activation activation;
  Partials sums;            // of dz, and of dz times the normalised x
  const Pair* group_means;  // of the same times the weight; null for frozen statistics
  u32 groups;
  u32 images_are_ready;  // as for NormalizeArgs
  u32 is_only_pass;      // with frozen statistics, so that the first pass writes dx
};

struct GradientTotalsArgs {
  Teams channel_teams, group_teams;  // the channels' blocks come first
  Blocks blocks;
  Partials sums;
  u32 samples, channels;  // as walked
  Divisor plane;
  Divisor channel_partials;  // of one sample
  WritableVector dweight, dbias;
  ChannelVector weight;
  Divisor groups;
  u32 group_width;
  float per_element;
  Pair* group_means;
};

struct RmsTerms {
  ChannelVector weight, bias;
  u32 tiles;          // that each block goes through
  float per_channel;  // 1 / channels
  float eps;
  u32 centred;  // which makes it LayerNorm
  float floor;  // of the variance, before eps is added
};

struct RmsArgs {
  Walk walk;  // over `out`
  Operand x, out;
  Border border;
  RmsTerms norm;
  Activation activation;
};

struct RmsGradientArgs {
  Walk walk;
  Operand x, dy, dx;
  RmsTerms norm;
  Activation activation;
  Partials sums;  // of dz, and of dz times the normalised x
};

struct StatisticsTable {
  float* data;
  i64 sample, group, rstd;  // strides
};

struct MergeArgs {
  Blocks blocks;
  Divisor groups;
  u32 entries, parts;
  StatisticsTable out, part[kMergedParts];
  float share[kMergedParts];
};

}  // namespace dlops::norm
