#include "planners/igemm/tiling.h"

#include <cmath>

#include "planners/fitted.h"

namespace dlops::igemm {

// These are fitted on Hopper, and stand for every family.
inline Fitted kVectorShare = 1.07;
inline Fitted kTf32Share = 0.499;
inline Fitted kInstructionsPerLoad = 14.6;
inline Fitted kInstructionsPerWaveAim = 13.3;
inline Fitted kAimInstructionsPerLoad = 4.73;
inline Fitted kFlatAimInstructionsPerLoad = 18.8;
inline Fitted kCyclesPerResultByte = 0.0391;
inline Fitted kSetUpCyclesPerWave = 61.8;
inline Fitted kLoadLatencyCycles = 489;
inline Fitted kBlockLatencyCycles = 6480;
inline Fitted kLatencyCyclesPerSum = 12.2;
inline Fitted kLoneFmaSlowdown = 1.6;  // one wave cannot keep a SIMD's FMA units busy
inline Fitted kScalarStoreCycles = 1;

namespace {

// Of one compute unit. Hopper's are fitted to timings; the others are nominal.
struct FamilyCosts {
  std::string_view family;  // or a target that differs from its family
  double vector_flops_per_cycle;
  double matrix_share;  // of the device's 16-bit rate that this loop's instruction can reach
  double lds_bytes_per_cycle;
  double cycles_per_instruction;  // of one wave on its SIMD
};

constexpr FamilyCosts kFamilyCosts[] = {
    {"hopper", 256, 0.73, 128, 1}, {"ampere", 128, 0.95, 128, 1}, {"rdna2", 256, 0.9, 256, 1},
    {"rdna3", 256, 0.9, 256, 1},   {"rdna4", 256, 0.9, 256, 1},   {"cdna2", 256, 0.9, 128, 4},
    {"cdna3", 256, 0.7, 128, 4},   {"cdna4", 256, 0.7, 256, 4},   {"sm_86", 256, 0.95, 128, 1},
    {"sm_89", 256, 0.95, 128, 1},  {"sm_120", 256, 0.95, 128, 1},
};

const FamilyCosts& costs_of(const Device& device) {
  for (const std::string* name : {&device.name, &device.family}) {
    const auto found = std::ranges::find(kFamilyCosts, *name, &FamilyCosts::family);
    if (found != std::end(kFamilyCosts)) return *found;
  }
  return kFamilyCosts[0];
}

constexpr double kSimds = 4;

// Between the larger of two times that overlap, and their sum.
double overlapped(double a, double b, double sharpness) {
  return std::pow(std::pow(a, sharpness) + std::pow(b, sharpness), 1 / sharpness);
}

double hertz_of(const Device& device) {
  return device.vector_flops / costs_of(device).vector_flops_per_cycle;
}

// How long one step of one block occupies its compute unit.
double step_cycles(const Device& device, const Tiling& tiling, const Work& work) {
  const FamilyCosts& costs = costs_of(device);
  const bool packed = tiling.dtype != DType::f32 &&
                      (tiling.matrix || (device.family == "rdna2" && tiling.dtype == DType::f16));
  const double flops = packed || tiling.tf32 ? device.matrix_flops * costs.matrix_share *
                                                   (tiling.tf32 ? kTf32Share : 1)
                                             : device.vector_flops * kVectorShare;
  const double math = 2. * tiling.m * tiling.n * tiling.k * hertz_of(device) / flops;

  const double written = (tiling.m + tiling.n) * tiling.k;
  const double read = (tiling.m * tiling.waves_n + tiling.n * tiling.waves_m) * tiling.k;
  const double lds = (written + read) * size_of(tiling.dtype) / costs.lds_bytes_per_cycle;

  const double loads = written / tiling.vector / device.wave_size;
  const double aim = loads * (tiling.flat ? kFlatAimInstructionsPerLoad : kAimInstructionsPerLoad) +
                     tiling.waves() * kInstructionsPerWaveAim;
  const double instructions = loads * kInstructionsPerLoad + work.aims_per_step * aim;
  return std::max(math, lds) + instructions * costs.cycles_per_instruction / kSimds;
}

}  // namespace

Tiling::Tiling(const Instance& instance, DType element)
    : m(instance.knob("tile_m")),
      n(instance.knob("tile_n")),
      k(instance.knob("tile_k")),
      waves_m(instance.knob("waves_m")),
      waves_n(instance.knob("waves_n")),
      stages(instance.knob("stages")),
      vector(instance.knob("vector")),
      resident_blocks(instance.knob("blocks")),
      dtype(element),
      matrix(instance.knob("matrix")),
      async_copy(instance.knob("async_copy")),
      flat(instance.knob("flat")),
      tf32(instance.knob("tf32")) {}

void Tiling::require(Precision precision) const {
  if (tf32 && precision != Precision::fast)
    decline("it multiplies TF32, which needs precision='fast'");
}

// A compute unit works through its blocks in rounds. A round takes as long as its blocks keep the
// unit busy, and no less than one block takes alone, with nothing to hide its latencies.
double estimate_seconds(const Device& device, const Tiling& tiling, const Work& work) {
  const double step = step_cycles(device, tiling, work), sums = tiling.m * tiling.n;
  const double busy = work.steps * step + sums * size_of(work.result) * kCyclesPerResultByte +
                      tiling.m * work.scalar_columns * kScalarStoreCycles +
                      tiling.waves() * kSetUpCyclesPerWave;

  const double lone_step =
      step * std::max(kSimds / tiling.waves(), 1.) * (tiling.matrix ? 1 : kLoneFmaSlowdown);
  const double steps_ahead = tiling.async_copy ? tiling.stages - 1 : 1;
  const double alone = kBlockLatencyCycles +
                       sums / tiling.waves() / device.wave_size * kLatencyCyclesPerSum +
                       work.steps * std::max(lone_step, kLoadLatencyCycles / steps_ahead);

  const auto round = [&](i64 blocks) { return blocks ? overlapped(blocks * busy, alone, 4) : 0; };
  const i64 queue = ceil_div(work.blocks, device.compute_units), most = tiling.resident_blocks;
  const double cycles = queue / most * round(most) + round(queue % most);
  return overlapped(cycles / hertz_of(device), traffic_seconds(device, work.memory_bytes), 3);
}

}  // namespace dlops::igemm
