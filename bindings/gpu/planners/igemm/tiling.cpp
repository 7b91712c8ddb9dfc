#include "gpu/planners/igemm/tiling.h"

#include <cmath>

namespace dlops::igemm {
namespace {

// Of one compute unit. Hopper's are fitted to timings; the others come from the vendors' guides.
struct FamilyCosts {
  std::string_view family;
  double vector_flops_per_cycle;
  double matrix_share;  // of the data sheet's rate that this main loop's instruction can reach
  double lds_bytes_per_cycle, cache_bytes_per_cycle;
  double cycles_per_instruction;  // of one wave on its SIMD
};

constexpr FamilyCosts kFamilyCosts[] = {
    {"hopper", 256, 0.62, 128, 32, 1}, {"ampere", 128, 0.95, 128, 32, 1},
    {"rdna2", 256, 1, 256, 48, 1},     {"rdna3", 256, 0.9, 256, 48, 1},
    {"rdna4", 256, 0.9, 256, 48, 1},   {"cdna2", 256, 0.9, 128, 32, 4},
    {"cdna3", 256, 0.7, 128, 32, 4},   {"cdna4", 256, 0.7, 256, 32, 4},
};

const FamilyCosts& costs_of(const Device& device) {
  const auto found = std::ranges::find(kFamilyCosts, device.family, &FamilyCosts::family);
  return found == std::end(kFamilyCosts) ? kFamilyCosts[0] : *found;
}

constexpr double kSimds = 4;
constexpr double kLoadLatencyCycles = 700, kBlockLatencyCycles = 3000;

}  // namespace

Tiling::Tiling(const Instance& instance, DType dtype)
    : m(instance.knob("tile_m")),
      n(instance.knob("tile_n")),
      k(instance.knob("tile_k")),
      waves_m(instance.knob("waves_m")),
      waves_n(instance.knob("waves_n")),
      stages(instance.knob("stages")),
      vector(instance.knob("vector")),
      resident_blocks(instance.knob("blocks")),
      element_bytes(size_of(dtype)),
      matrix(instance.knob("matrix")),
      async_copy(instance.knob("async_copy")),
      flat(instance.knob("flat")) {}

double estimate_seconds(const Device& device, const Tiling& tiling, const Work& work) {
  const FamilyCosts& costs = costs_of(device);
  const double hertz = device.vector_flops / costs.vector_flops_per_cycle;
  const double flops = tiling.matrix && tiling.element_bytes == 2
                           ? device.matrix_flops * costs.matrix_share
                           : device.vector_flops * 0.85;
  const double elements = (tiling.m + tiling.n) * tiling.k;
  const double bytes = elements * tiling.element_bytes;
  const double read_bytes =
      (tiling.m * tiling.waves_n + tiling.n * tiling.waves_m) * tiling.k * tiling.element_bytes;
  const double loads = elements / tiling.vector / device.wave_size;

  const double math = 2. * tiling.m * tiling.n * tiling.k * hertz / flops;
  const double lds = (bytes + read_bytes) / costs.lds_bytes_per_cycle;
  const double cache = bytes * work.operand_fill / costs.cache_bytes_per_cycle;
  const double issue =
      (loads * 4 + work.aims_per_step * (loads * (tiling.flat ? 14 : 3) + tiling.waves() * 40)) *
      costs.cycles_per_instruction / kSimds;
  const double step =
      std::cbrt(math * math * math + lds * lds * lds + cache * cache * cache) + issue;
  const double block = work.steps * step + tiling.m * tiling.n * 0.08;

  const double queue = std::ceil(work.blocks / device.compute_units);
  const double rounds = std::ceil(queue / tiling.resident_blocks);
  const double ahead = tiling.async_copy ? tiling.stages - 1 : 1;
  const double alone =
      kBlockLatencyCycles + work.steps * std::max(step, kLoadLatencyCycles / ahead);
  const double cycles = std::max(queue * block + kBlockLatencyCycles, rounds * alone);
  return std::max(cycles / hertz, device.memory_seconds(work.memory_bytes));
}

}  // namespace dlops::igemm
