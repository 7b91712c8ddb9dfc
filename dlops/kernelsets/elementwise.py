"""The kernels that evaluate an expression: one source for every family and type."""

from dataclasses import dataclass
from typing import ClassVar

from .declare import Config, Entry, KernelSet, ReferencePasses
from .targets import FAMILIES, Family


@dataclass(frozen=True)
class Elementwise(Config):
    algorithm: ClassVar[str] = "elementwise"
    header: ClassVar[str] = "elementwise/elementwise.h"

    registers: int  # of the expression; each takes 8 of a thread's
    periodic: bool = False  # whether it serves the expressions with sin or cos, or the others

    def ops(self) -> tuple[str, ...]:
        return ("elementwise",)

    def label(self) -> str:
        return f"elementwise_{self.registers}{'_periodic' * self.periodic}"

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        return (Entry("evaluate", "Evaluate", threads=256),)


@dataclass(frozen=True)
class Chain(Config):
    """For long runs of whole vectors, where each step goes on from the last one's value."""

    algorithm: ClassVar[str] = "elementwise_chain"
    header: ClassVar[str] = "elementwise/chain.h"

    def ops(self) -> tuple[str, ...]:
        return ("elementwise",)

    def label(self) -> str:
        return self.algorithm

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        return (Entry("evaluate", "EvaluateChain", threads=128),)


_CONFIGS = (Elementwise(2), Elementwise(6), Elementwise(6, periodic=True), Chain())
_PASSES = ("Calculate", "CalculatePeriodic")

KERNEL_SETS = (KernelSet("elementwise", _CONFIGS, FAMILIES, type_erased=True),)
REFERENCE_PASSES = (ReferencePasses("elementwise/reference.h", ("elementwise",), _PASSES),)
