// The padding around a norm's result.
#pragma once

#include "src_cpu/norm/sweep.h"

namespace dlops::cpu {

struct PaddedResult {
  View out;
  Padding padding;
  View history;

  // The part that lies over x.
  View interior() const;

  // Writes the padding along W that repeats a finished tile, or lies next to it. These cells share
  // cache lines with the tile, so a later pass would be slow.
  void pad_columns(const RunContext& context, const Sweep& sweep, const Box& tile) const;

  // Appends the steps that pad along H and D, from the rows that the result already holds.
  void pad_rows_and_frames(Builder& builder) const;
};

}  // namespace dlops::cpu
