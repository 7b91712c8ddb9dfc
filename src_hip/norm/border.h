// Where a padded result's frames and positions come from.
#pragma once

#include "norm/tile.h"

namespace dlops::norm {

// Reads a step of the padded image.
template <class Share>
class PaddedReader {
 public:
  DLOPS_DEVICE PaddedReader(const Share& tile, const Border& border)
      : tile_(tile), border_(border), frame_(along(border.frames, tile.frame)) {}

  DLOPS_DEVICE u32 frame() const { return frame_; }
  DLOPS_DEVICE bool frame_is_zeros() const { return frame_ >= border_.frames.extent; }

  // It is valid unless the result there is a zero.
  DLOPS_DEVICE Position source(Position at) const {
    const u32 row = along(border_.rows, at.row), pixel = along(border_.pixels, at.pixel);
    const bool inside = (row < border_.rows.extent) & (pixel < border_.pixels.extent);
    return {row, pixel, inside};
  }

  // Returns a bit for each turn whose result is a zero.
  DLOPS_DEVICE u32 read(const Cursor& image, u32 step, typename Share::Raw& raw) const {
    u32 zeros = 0;
    DLOPS_UNROLL
    for (int turn = 0; turn < Share::kStepElements / Share::kElements; ++turn) {
      const Position at = tile_.position(step, turn), from = source(at);
      tile_.read(image, {from.row, from.pixel, at.valid && from.valid}, turn, raw);
      zeros |= from.valid ? 0 : 1 << turn;
    }
    return zeros;
  }

  DLOPS_DEVICE static void clear(u32 zeros, typename Share::Values& values) {
    if (zeros == 0) return;
    DLOPS_UNROLL
    for (int at = 0; at < Share::kStepElements; ++at) {
      values[at] = zeros >> (at / Share::kElements) & 1 ? 0.f : values[at];
    }
  }

  DLOPS_DEVICE void write_zeros(const Cursor& image) const {
    DLOPS_NO_UNROLL
    for (u32 step = 0; step < tile_.walk.steps; ++step) tile_.write_step(image, step, {});
  }

 private:
  DLOPS_DEVICE static u32 along(const PaddedAxis& axis, u32 padded) {
    const i32 at = padded - axis.before, nearest = min_of<i32>(max_of(at, 0), axis.extent - 1);
    return nearest + static_cast<u32>(axis.rebound) * (nearest - at);
  }

  const Share& tile_;
  const Border& border_;
  u32 frame_;
};

}  // namespace dlops::norm
