// Softmax over channels. A task turns a few pixels into float32 rows, and works on those.
#include "src_cpu/block.h"
#include "src_cpu/parallel.h"

namespace dlops::cpu {
namespace {

Declined plan(const Softmax& op, Builder& builder) {
  constexpr i64 kTaskFloats = 16384;
  constexpr double kCyclesPerElement = 16;
  const Kernels& kernels = kernels_of(builder);
  const i64 channels = op.x.shape[kC];
  Tiling tasks{op.x.shape};
  tasks.tile[kC] = channels;
  for (const int axis : {kW, kH, kD, kN}) {
    tasks.tile[axis] = even_piece(op.x.shape[axis], kTaskFloats / product(tasks.tile));
  }
  MemoryLayout memory;
  const auto rows = memory.add<float>(product(tasks.tile));
  const Work work{tasks.count(), kCyclesPerElement * op.x.elements(), memory.bytes()};
  parallel_step(builder, work, [=, &kernels](const RunContext& context, i64 index, char* own) {
    const Box box = tasks.box(index);
    const Block dense(rows.in(own), dense_strides(box.shape, kChannelsLast));
    copy_block(kernels, Block(context, op.x).at(box.origin), dense, box.shape);
    for (i64 start = 0; start < product(box.shape); start += channels) {
      kernels.softmax(rows.in(own) + start, channels, op.scale);
    }
    copy_block(kernels, dense, Block(context, op.out).at(box.origin), box.shape);
  });
  return kAccepted;
}

const Planner kPlanner(kAlgorithm, plan);

}  // namespace
}  // namespace dlops::cpu
