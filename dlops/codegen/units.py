"""A unit is one translation unit: the instances of a kernel set for one family and type."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..kernelsets import Config, Entry, Family, KernelSet
from ..kernelsets.declare import SHORT_DTYPE, ceil_div

SIMDS_PER_COMPUTE_UNIT = 4


@dataclass(frozen=True)
class Instance:
    name: str
    config: Config
    knobs: dict[str, int]
    entries: tuple[Entry, ...]

    def symbol(self, entry: Entry) -> str:
        return f"{self.name}_{entry.role}"


@dataclass(frozen=True)
class Unit:
    kernel_set: KernelSet
    family: Family
    dtypes: tuple[str, ...]  # more than one only if the set is type-erased

    @property
    def name(self) -> str:
        return self._typed(self.kernel_set.name)

    def instances(self) -> list[Instance]:
        family, dtype = self.family, self.dtypes[0]
        return [
            Instance(
                self._typed(self.kernel_set.label_of(config)),
                config,
                config.knobs(family, dtype),
                config.entries(family, dtype),
            )
            for config in self.kernel_set.configs
        ]

    def source(self) -> str:
        family, configs = self.family, self.kernel_set.configs
        lines = [
            f"#define DLOPS_FAMILY_{family.name.upper()} 1",
            f"#define DLOPS_VENDOR_{family.vendor.upper()} 1",
            f"#define DLOPS_WAVE_SIZE {family.wave_size}",
            *dict.fromkeys(f'#include "{config.header}"' for config in configs),
            *dict.fromkeys(config.prelude() for config in configs),
        ]
        for instance in self.instances():
            lines += self._instance_source(instance)
        return "\n".join(lines) + "\n"

    def _typed(self, name: str) -> str:
        return name if self.kernel_set.type_erased else f"{name}_{SHORT_DTYPE[self.dtypes[0]]}"

    def _instance_source(self, instance: Instance) -> Iterator[str]:
        yield f"struct {instance.name} {{"
        yield f"  using T = dlops::{SHORT_DTYPE[self.dtypes[0]]};"
        yield from (f"  static constexpr int {k} = {v};" for k, v in instance.knobs.items())
        yield "};"
        for entry in instance.entries:
            symbol = instance.symbol(entry)
            waves = entry.min_blocks * entry.threads // self.family.wave_size
            waves_per_simd = ceil_div(waves, SIMDS_PER_COMPUTE_UNIT)
            yield f"using {symbol}_kernel = dlops::{entry.kernel}<{instance.name}>;"
            yield (
                f"static_assert(sizeof({symbol}_kernel::Shared) <= {max(entry.lds_bytes, 1)}, "
                f'"{symbol} declares too little LDS");'
            )
            yield (
                f"DLOPS_ENTRY({symbol}, {symbol}_kernel, {entry.threads}, {entry.min_blocks}, "
                f"{waves_per_simd}, {entry.cluster})"
            )


def units_of(kernel_sets: Iterable[KernelSet], family: Family) -> list[Unit]:
    return [
        Unit(kernel_set, family, dtypes)
        for kernel_set in kernel_sets
        if family in kernel_set.families
        for dtypes in (
            [kernel_set.dtypes] if kernel_set.type_erased else [(d,) for d in kernel_set.dtypes]
        )
    ]
