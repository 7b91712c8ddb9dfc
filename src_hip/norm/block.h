// Numbering a launch's blocks, and adding across a block in a fixed order.
#pragma once

#include "arch/scalar_registers.h"
#include "element.h"
#include "norm/args.h"

namespace dlops::norm {

DLOPS_DEVICE u32 block_number(const Blocks& blocks) {
  return block_y() * blocks.per_grid_row + block_x();
}

DLOPS_DEVICE Pair operator+(Pair a, Pair b) { return {a.first + b.first, a.second + b.second}; }

// Adds the rows of table[rows][width] into its first row, as a shallow tree. Begins and ends with a
// barrier.
template <int kThreads, class Value>
DLOPS_DEVICE void add_rows(Value* table, u32 rows, u32 width) {
  constexpr u32 kBranches = 16;
  block_barrier();
  DLOPS_NO_UNROLL
  while (rows > 1) {
    const u32 end = rows * width;
    rows = ceil_div(rows, kBranches);
    const u32 apart = per_lane(rows * width);
    DLOPS_NO_UNROLL
    for (u32 at = thread_index(); at < apart; at += kThreads) {
      Value sums[2] = {};
      DLOPS_UNROLL
      for (u32 branch = 0; branch < kBranches; ++branch) {
        const u32 from = at + branch * apart;
        sums[branch % 2] = sums[branch % 2] + (from < end ? table[from] : Value{});
      }
      table[at] = sums[0] + sums[1];
    }
    block_barrier();
  }
}

// A value of any type as it was read. Converting it later lets several reads wait together.
class Fetched {
 public:
  template <class AnyVector>
  DLOPS_DEVICE Fetched(const AnyVector& vector, u32 channel, i64 offset = 0)
      : present_(vector.data != nullptr), dtype_(vector.dtype) {
    const i64 index = offset + channel * vector.stride;
    if (present_ && dtype_ == DType::f32) word_ = static_cast<const f32*>(vector.data)[index];
    if (present_ && dtype_ != DType::f32) half_ = static_cast<const u16*>(vector.data)[index];
  }

  DLOPS_DEVICE float value_or(float if_absent) const {
    const float half = dtype_ == DType::f16 ? to_float(f16{half_}) : to_float(bf16{half_});
    return !present_ ? if_absent : dtype_ == DType::f32 ? word_ : half;
  }

 private:
  bool present_;
  DType dtype_;
  float word_ = 0.f;
  u16 half_ = 0;
};

DLOPS_DEVICE float reciprocal_root(float value) { return 1.f / square_root(value); }

}  // namespace dlops::norm
