#include "src_cpu/instances.h"

#include "core/error.h"

namespace dlops {
namespace cpu {
namespace {

// Best first.
std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 has F16C, which not every compiler can ask for.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    usable.push_back(&kAvx512Kernels);
  }
  if (avx2) usable.push_back(&kAvx2Kernels);
#endif
  usable.push_back(&kPortableKernels);
  return usable;
}

template <class... Ops>
std::vector<std::string> op_names(std::type_identity<std::variant<Ops...>>) {
  RmsNorm forward;
  RmsNormBackward backward;
  forward.centred = backward.centred = true;
  return {op_name(Ops{})..., op_name(forward), op_name(backward)};
}

}  // namespace

const char* isa_name() { return usable_kernels().front()->isa; }

const Kernels& kernels_of(const Builder& builder) {
  for (const Kernels* kernels : usable_kernels()) {
    if (kernels->lanes == builder.instance().knob("lanes")) return *kernels;
  }
  fail(DLOPS_ERROR_INTERNAL, builder.instance().name, " has no kernels on this processor");
}

}  // namespace cpu

std::vector<Instance> cpu_instances() {
  std::vector<Instance> instances;
  for (const cpu::Kernels* kernels : cpu::usable_kernels()) {
    instances.push_back({.name = concat("cpu_", kernels->isa),
                         .algorithm = cpu::kAlgorithm,
                         .ops = cpu::op_names(std::type_identity<Problem>{}),
                         .dtypes = {DType::f32, DType::f16, DType::bf16},
                         .knobs = {{"lanes", kernels->lanes}}});
  }
  // It keeps the portable instance's lanes, which size its tasks for the thread pool.
  Instance& reference = instances.emplace_back(instances.back());
  reference.name = reference.algorithm = kReference;
  for (Instance& instance : instances) {
    if (!instance.is_reference()) std::erase(instance.ops, op_name(FusedConv{}));
  }
  instances.push_back({.name = "composed",
                       .algorithm = "composed",
                       .ops = {op_name(ConvForward{}), op_name(FusedConv{})},
                       .dtypes = {DType::f32, DType::f16, DType::bf16}});
  return instances;
}

}  // namespace dlops
