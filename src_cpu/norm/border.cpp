#include "src_cpu/norm/border.h"

#include "src_cpu/copy.h"

namespace dlops::cpu {
namespace {

View without_padding(const View& view, const Padding& padding, int axis) {
  const i64 before = padding.before[axis - kD], after = padding.after[axis - kD];
  return view.slice(axis, before, view.shape[axis] - before - after);
}

// The padding at one end of an axis, in the coordinates of x: cell `first + i` repeats
// `source - i` if it reflects, and `source` if not.
struct Side {
  i64 first, count, source;
};

std::array<Side, 2> sides_of(const Padding& padding, int axis, i64 extent) {
  const i64 before = padding.before[axis - kD], after = padding.after[axis - kD];
  const bool reflects = padding.mode[axis - kD] == PadMode::reflect;
  return {Side{-before, before, reflects ? before : 0},
          Side{extent, after, extent - (reflects ? 2 : 1)}};
}

}  // namespace

View PaddedResult::interior() const {
  View view = out;
  for (const int axis : {kD, kH, kW}) view = without_padding(view, padding, axis);
  return view;
}

void PaddedResult::pad_columns(const RunContext& context, const Sweep& sweep,
                               const Box& tile) const {
  const PadMode mode = padding.mode[kW - kD];
  const i64 begin = tile.origin[kW], end = begin + tile.shape[kW];
  for (const Side& side : sides_of(padding, kW, sweep.tasks().shape[kW])) {
    i64 skipped = 0, stop = side.source >= begin && side.source < end ? side.count : 0;
    if (mode == PadMode::reflect) {
      skipped = std::max<i64>(side.source - end + 1, 0);
      stop = std::min(side.source - begin + 1, side.count);
    }
    if (stop <= skipped) continue;
    Block rows = sweep.block_of(context, interior(), tile);
    rows.stride[kW] = out.stride[kW];  // which an interior of one column lacks
    Block from = rows.moved(kW, side.source - skipped - begin);
    const Block to = rows.moved(kW, side.first + skipped - begin);
    from.stride[kW] = mode == PadMode::reflect ? -out.stride[kW] : 0;
    Extents shape = tile.shape;
    shape[kW] = stop - skipped;
    mode == PadMode::zeros ? fill_block(sweep.kernels(), 0.f, to, shape)
                           : copy_block(sweep.kernels(), from, to, shape);
  }
}

void PaddedResult::pad_rows_and_frames(Builder& builder) const {
  for (const int axis : {kH, kD}) {
    const View region = axis == kH ? without_padding(out, padding, kD) : out;
    const PadMode mode = padding.mode[axis - kD];
    const i64 before = padding.before[axis - kD];
    for (const Side& side : sides_of(padding, axis, interior().shape[axis])) {
      View from =
          region.slice(axis, before + side.source, side.count, mode == PadMode::reflect ? -1 : 0);
      if (mode == PadMode::zeros) from = {};
      if (axis == kD && side.first < 0 && history) from = history;
      plan_copy({from, region.slice(axis, before + side.first, side.count)}, builder);
    }
  }
}

}  // namespace dlops::cpu
