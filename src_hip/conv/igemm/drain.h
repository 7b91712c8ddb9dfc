// Turns a wave's sums, whatever their layout in registers, into runs of neighbouring columns.
#pragma once

#include "arch/tile.h"

namespace dlops {

// Each pass takes one row of fragments through LDS, and gives a lane `kVector` columns of `kRounds`
// rows. Callers keep the loop over passes rolled, so that an epilogue's code exists once.
template <class Tile, int kVector>
class Drain {
  using Instruction = typename Tile::Instruction;
  using A = typename Tile::A;
  using B = typename Tile::B;
  static constexpr int kRows = Instruction::extent(Side::rows), kColumns = B::kWaveExtent;
  static constexpr int kLanesPerRow = kColumns / kVector;
  static constexpr int kRowsPerRound = min_of(kWaveSize / kLanesPerRow, kRows);
  static constexpr bool kRagged = kRowsPerRound * kLanesPerRow < kWaveSize || kRows % kRowsPerRound;

 public:
  static constexpr int kPasses = A::kFragments, kRounds = ceil_div(kRows, kRowsPerRound);

  using Values = float[kRounds * kVector];

  struct Shared {
    alignas(16) float sums[Tile::kWaves][kRows][kColumns + 4];
  };

  DLOPS_DEVICE explicit Drain(Shared& shared) : staged_(shared.sums[wave_index()]) {}

  // Both count from the corner of the block's tile. A lane with no work gets the row kNowhere.
  DLOPS_DEVICE u32 column() const { return first_column_ + lane_column(); }
  DLOPS_DEVICE u32 row(int pass, int round) const {
    if (kRagged && (lane_index() >= kRowsPerRound * kLanesPerRow || lane_row(round) >= kRows)) {
      return kNowhere;
    }
    return first_row_ + A::index_of(pass, lane_row(round));
  }

  // Moves the later rows of fragments up, because registers cannot be indexed by the pass.
  DLOPS_DEVICE void take_pass(Tile& tile, Values& values) {
    wave_barrier();
    DLOPS_UNROLL
    for (int fragment = 0; fragment < B::kFragments; ++fragment) {
      DLOPS_UNROLL
      for (int sum = 0; sum < Instruction::kSums; ++sum) {
        const u32 column = B::index_of(fragment, Instruction::position_of_sum(Side::columns, sum));
        staged_[Instruction::position_of_sum(Side::rows, sum)][column] =
            tile.sums[0][fragment][sum];
      }
      DLOPS_UNROLL
      for (int pass = 1; pass < kPasses; ++pass) {
        tile.sums[pass - 1][fragment] = tile.sums[pass][fragment];
      }
    }
    wave_barrier();
    DLOPS_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const u32 row = kRagged ? min_of<u32>(lane_row(round), kRows - 1) : lane_row(round);
      const auto run = load_vector<kVector>(&staged_[row][lane_column()]);
      DLOPS_UNROLL
      for (int index = 0; index < kVector; ++index) values[round * kVector + index] = run[index];
    }
  }

  template <class T>
  DLOPS_DEVICE static Vector<T, kVector> rounded(const Values& values, int round) {
    float run[kVector];
    DLOPS_UNROLL
    for (int index = 0; index < kVector; ++index) run[index] = values[round * kVector + index];
    return Vector<T, kVector>::rounded(run);
  }

  // For edges: calls `visit(round, value)` on the first `columns` of the lane's columns, in order.
  template <class Visit>
  DLOPS_DEVICE static void for_each_column(Values& values, i32 columns, const Visit& visit) {
    DLOPS_NO_UNROLL
    for (int column = 0; column < kVector; ++column) {
      DLOPS_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        float* const run = values + round * kVector;
        float value = run[0];
        if (column < columns) visit(round, value);
        DLOPS_UNROLL
        for (int index = 1; index < kVector; ++index) run[index - 1] = run[index];
        run[kVector - 1] = value;
      }
    }
  }

 private:
  DLOPS_DEVICE static u32 lane_column() { return lane_index() % kLanesPerRow * kVector; }
  DLOPS_DEVICE static u32 lane_row(int round) {
    return round * kRowsPerRound + lane_index() / kLanesPerRow;
  }

  float (&staged_)[kRows][kColumns + 4];
  const u32 first_row_ = Tile::first_row(), first_column_ = Tile::first_column();
};

}  // namespace dlops
