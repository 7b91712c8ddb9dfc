#pragma once

#include "common.h"

namespace dlops {

inline constexpr int kCopyThreads = 256, kCopyAxes = 6;

// Strides are in bytes. Past `valid` the source has ended, and the target gets zeros.
struct CopyAxis {
  Divisor extent;
  u32 valid;
  i64 from_stride, to_stride;
};

// Consecutive threads take consecutive items of the target.
struct MoveArgs {
  static constexpr int kItemsPerThread = 4;
  static constexpr int kConvertedTogether = 4;
  // An item is 2, 4 or 16 bytes; a vector gathered from 2- or 4-byte elements; a converted value;
  // or a few neighbours, converted from or to float32.
  enum class Mode : i32 { move2, move4, move16, gather2, gather4, convert, narrow, widen };

  const char* from;
  char* to;
  u32 items, rank;
  Mode mode;
  DType from_dtype, to_dtype;
  CopyAxis axes[kCopyAxes];  // fastest first; the first counts items, but its `valid` elements
};

// A block turns one tile. Columns are adjacent in the source, and rows in the target.
struct TransposeArgs {
  static constexpr int kTileBytes = 16384, kPaddedBytes = 18432;
  static constexpr int kMostSingleLoads = 16;  // of one thread
  // `flat` is for lines that are no whole number of vectors, but follow each other in memory, as a
  // filter's taps do. The whole tile is then one line of vectors.
  enum class Access : i32 { elements, vectors, flat };

  const char* from;
  char* to;
  u32 element_bytes, rank;
  Access loads, stores;
  u32 tile_rows, tile_columns, pitch;  // in elements
  Divisor loads_per_row;
  Divisor stores_per_column;  // if flat, the elements of a column
  Divisor row_tiles, column_tiles;
  CopyAxis rows, columns;
  // Columns can be two axes of the target, such as a filter's taps and its channels.
  Divisor columns_per_run;
  i64 run_stride;
  CopyAxis axes[kCopyAxes - 2];  // the others
};

}  // namespace dlops
