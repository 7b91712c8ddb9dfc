"""Convolutions that are planned as several simpler problems, each with its own best kernel."""

from dataclasses import dataclass
from typing import ClassVar

from .declare import Config, Entry, KernelSet
from .targets import FAMILIES, Family


@dataclass(frozen=True)
class Composed(Config):
    algorithm: ClassVar[str] = "composed"
    header: ClassVar[str] = "composed/fold.h"

    def ops(self) -> tuple[str, ...]:
        return ("conv", "fused_conv")

    def label(self) -> str:
        return "composed"

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        return (Entry("fold", "Fold", threads=256),)


KERNEL_SETS = (KernelSet("composed", (Composed(),), FAMILIES, type_erased=True),)
