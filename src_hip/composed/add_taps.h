// Ends a float32 convolution whose taps were multiplied as filters: adds each tap's product from
// the pixel that it meets, then the epilogue.
#pragma once

#include "activation.h"
#include "composed/add_taps_args.h"
#include "element.h"

namespace dlops {

template <class Config>
struct AddTaps {
  using Args = AddTapsArgs;
  using Shared = NoSharedMemory;

  DLOPS_DEVICE static i32 source_of(const Args::Axis& axis, i32 output, i32 tap) {
    return padded_source(output + tap * axis.dilation - axis.before, axis.extent, axis.mode);
  }

  DLOPS_DEVICE static void run(const Args& args, Shared&) {
    u32 index = block_x() * Args::kThreads + thread_index();
    if (index >= args.items) return;
    const u32 filter = args.filters.peel(index), column = args.columns.outputs.peel(index);
    const u32 row = args.rows.outputs.peel(index), frame = index;
    float sum[1] = {};
    u32 product = filter;
    DLOPS_NO_UNROLL
    for (i32 down = 0; down < args.rows.taps; ++down) {
      const i32 line = source_of(args.rows, row, down);
      for (i32 across = 0; across < args.columns.taps; ++across, product += args.filters.value) {
        const i32 at = source_of(args.columns, column, across);
        const u32 pixel = (frame * args.rows.extent + line) * args.columns.extent + at;
        if (line >= 0 && at >= 0) sum[0] += args.products[u64{pixel} * args.pitch + product];
      }
    }

    const u32 depth = args.depth.peel(index);
    const auto element_of = [&](const Destination& view) {
      return static_cast<float*>(view.data) +
             (index * view.sample_stride + depth * view.depth_stride + row * view.row_stride +
              column * view.column_stride + filter * view.channel_stride);
    };
    sum[0] += channel_value(args.bias, filter, 0.f);
    if (args.residual.data != nullptr) sum[0] += *element_of(args.residual);
    activate_all(args.activation, sum);
    *element_of(args.out) = sum[0];
  }
};

}  // namespace dlops
