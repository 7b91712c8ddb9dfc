// Where a padded result's frames and positions come from.
#pragma once

#include "norm/tile.h"

namespace dlops::norm {

// Negative for a zero.
DLOPS_DEVICE i32 source_along(const Border& border, int axis, u32 at) {
  return padded_source(static_cast<i32>(at) - border.before[axis], border.extent[axis],
                       border.mode[axis]);
}

DLOPS_DEVICE Position source_of(const Border& border, i32 source_frame, Position at) {
  const i32 row = source_along(border, 1, at.row), pixel = source_along(border, 2, at.pixel);
  if (!at.valid || (source_frame | row | pixel) < 0) return {0, 0, false};
  return {static_cast<u32>(row), static_cast<u32>(pixel), true};
}

}  // namespace dlops::norm
