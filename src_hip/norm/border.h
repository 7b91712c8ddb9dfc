// Where a padded result's frames and positions come from.
#pragma once

#include "norm/tile.h"

namespace dlops::norm {

class Sources {
 public:
  DLOPS_DEVICE Sources(const Border& border, u32 frame)
      : border_(border), frame_(along(0, frame)) {}

  // The first one stands in for a frame of zeros.
  DLOPS_DEVICE u32 frame() const { return max_of(frame_, 0); }

  // Not valid for a zero.
  DLOPS_DEVICE Position of(Position at) const {
    u32 row = at.row - border_.before[1], pixel = at.pixel - border_.before[2];
    bool valid = at.valid && frame_ >= 0;
    if (row >= static_cast<u32>(border_.extent[1]) ||
        pixel >= static_cast<u32>(border_.extent[2])) {
      const i32 mapped_row = along(1, at.row), mapped_pixel = along(2, at.pixel);
      valid = valid && (mapped_row | mapped_pixel) >= 0;
      row = mapped_row;
      pixel = mapped_pixel;
    }
    return {row, pixel, valid};
  }

 private:
  // Negative for a zero.
  DLOPS_DEVICE i32 along(int axis, u32 at) const {
    return padded_source(static_cast<i32>(at - border_.before[axis]), border_.extent[axis],
                         border_.mode[axis]);
  }

  const Border& border_;
  i32 frame_;
};

}  // namespace dlops::norm
