// Numbering a launch's blocks, and adding across a block in a fixed order.
#pragma once

#include "element.h"
#include "norm/args.h"

namespace dlops::norm {

DLOPS_DEVICE u32 block_number(const Blocks& blocks) {
  return block_y() * blocks.per_grid_row + block_x();
}

DLOPS_DEVICE Pair operator+(Pair a, Pair b) { return {a.first + b.first, a.second + b.second}; }

// Adds the rows of table[rows][width] into its first row, as a tree. Barriers before and after.
template <int kThreads, class Value>
DLOPS_DEVICE void add_rows(Value* table, u32 rows, u32 width) {
  block_barrier();
  DLOPS_NO_UNROLL
  while (rows > 1) {
    const u32 kept = (rows + 1) / 2;
    DLOPS_NO_UNROLL
    for (u32 at = thread_index(); at < (rows - kept) * width; at += kThreads) {
      table[at] = table[at] + table[at + kept * width];
    }
    rows = kept;
    block_barrier();
  }
}

DLOPS_DEVICE float reciprocal_root(float value) { return 1.f / square_root(value); }

}  // namespace dlops::norm
