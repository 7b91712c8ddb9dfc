// Softmax of one dense row, in place.
#pragma once

#include "src_cpu/simd/activation.h"

namespace dlops::cpu {
namespace {

void softmax(float* row, i64 count, float scale) {
  Floats peaks = splat(-__FLT_MAX__);
  i64 column = 0;
  for (; column + kLanes <= count; column += kLanes) {
    peaks = at_least(read<Floats>(row + column), peaks);
  }
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  for (; column < count; ++column) peak = row[column] > peak ? row[column] : peak;

  constexpr i64 kRun = 512;  // short float32 sums, so that a long row loses no accuracy
  double total = 0;
  for (i64 start = 0; start < count; start += kRun) {
    Floats sums{};
    for_each_vector(lesser(kRun, count - start), [&](i64 at, const auto& lanes) {
      const Floats weights = decay_plus((peak - lanes.load(row + start + at)) * scale, 0.f);
      lanes.store(row + start + at, weights);
      sums += lanes.keep(weights);
    });
    total += sum_of_lanes(sums);
  }
  const float factor = static_cast<float>(1 / total);
  for_each_vector(count, [&](i64 at, const auto& lanes) {
    lanes.store(row + at, lanes.load(row + at) * factor);
  });
}

}  // namespace
}  // namespace dlops::cpu
