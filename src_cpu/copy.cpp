#include "src_cpu/copy.h"

#include "src_cpu/block.h"
#include "src_cpu/parallel.h"

namespace dlops::cpu {
namespace {

constexpr i64 kTileElements = 1 << 13;

// Halves the axis that spans the most memory on its denser side, so that both keep long runs.
Tiling tiling_of(const View& from, const View& to) {
  Tiling tiling{to.shape, to.shape};
  const auto span = [&](int axis) {
    const i64 read = std::abs(from.stride[axis]), written = std::abs(to.stride[axis]);
    return (tiling.tile[axis] - 1) * (read > 0 ? std::min(read, written) : written);
  };
  while (product(tiling.tile) > kTileElements) {
    const int widest = std::ranges::max(kChannelsFirst, {}, span);
    tiling.tile[widest] = ceil_div(tiling.tile[widest], 2);
  }
  return tiling;
}

// `from` is absent, or has the shape of `to`.
void add_copy(const View& from, const View& to, Builder& builder) {
  if (to.elements() == 0) return;
  const Kernels& kernels = kernels_of(builder);
  const Tiling tiling = tiling_of(from, to);
  parallel_step(builder, {tiling.count(), 4.0 * to.elements()},
                [=, &kernels](const RunContext& context, i64 index, char*) {
                  const Box box = tiling.box(index);
                  const Block target = Block(context, to).at(box.origin);
                  if (!from) return fill_block(kernels, 0.f, target, box.shape);
                  copy_block(kernels, Block(context, from).at(box.origin), target, box.shape);
                });
}

const Planner kCopy(kAlgorithm, plan_copy);

}  // namespace

Declined plan_copy(const Copy& op, Builder& builder) {
  View shared = op.to;
  for (int axis = 0; op.from && axis < kAxes; ++axis) {
    const i64 extent = std::min(op.from.shape[axis], shared.shape[axis]);
    add_copy({}, shared.slice(axis, extent, shared.shape[axis] - extent), builder);
    shared = shared.slice(axis, 0, extent);
  }
  add_copy(op.from, shared, builder);
  return kAccepted;
}

}  // namespace dlops::cpu
