// The vector unit, dressed as a matrix instruction in which each lane holds one sum.
#pragma once

#include "arch/operand.h"
#include "element.h"

namespace dlops {

template <class T>
struct VectorInstruction {
#if DLOPS_FAMILY_RDNA2
  static constexpr bool kPackedDot = kDTypeOf<T> == DType::f16;
#else
  static constexpr bool kPackedDot = false;
#endif
  static constexpr int kLaneDepth = 16 / sizeof(T), kDepth = kLaneDepth;
  static constexpr int kParts = kPackedDot ? kDepth / 2 : kDepth, kSums = 1;
  using Result = Sums<1>;
  template <class Shape>
  using Reader = LaneReader<VectorInstruction, Shape>;

  DLOPS_SHARED_CODE static constexpr int extent(Side side) {
    return side == Side::rows ? 8 : kWaveSize / 8;
  }

  // Lanes l and l ^ 1 share a row, and l and l ^ 2 a column: NVIDIA then serves a 16-byte read in
  // two cycles, not four.
  DLOPS_DEVICE static u32 position(Side side) {
    const u32 lane = lane_index();
    return side == Side::rows ? lane / 2 % 8 : lane / 16 * 2 + lane % 2;
  }
  DLOPS_DEVICE static u32 first_term() { return 0; }
  DLOPS_DEVICE static u32 position_of_sum(Side side, int) { return position(side); }

  DLOPS_DEVICE static Result multiply(Packet<16> a, Packet<16> b, int part, Result c) {
#if DLOPS_FAMILY_RDNA2
    if constexpr (kPackedDot) return Result{dot2_f16(a.word[part], b.word[part], c[0])};
#endif
    using Terms = Vector<T, kDepth>;
    return Result{fused_multiply_add(bit_cast<Terms>(a)[part], bit_cast<Terms>(b)[part], c[0])};
  }
};

}  // namespace dlops
