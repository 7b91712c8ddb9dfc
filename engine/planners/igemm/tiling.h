// An implicit-GEMM instance's knobs, and what a launch of it costs.
#pragma once

#include "planning/schedule.h"

namespace dlops::igemm {

struct Tiling {
  Tiling(const Instance& instance, DType element);

  int m, n, k, waves_m, waves_n, stages, vector, resident_blocks;
  DType dtype;
  bool matrix, async_copy, flat, tf32;

  // Declines a precision that the instance does not have.
  void require(Precision precision) const;

  int waves() const { return waves_m * waves_n; }
};

// One launch, as the cost model sees it.
struct Work {
  i64 blocks;
  double steps;          // of an average block
  double aims_per_step;  // how often the loader works its addresses out afresh
  double memory_bytes;   // each tensor counted once
  DType result;
  i64 scalar_columns = 0;  // of a tile, whose results are stored one by one
};

double estimate_seconds(const Device& device, const Tiling& tiling, const Work& work);

}  // namespace dlops::igemm
