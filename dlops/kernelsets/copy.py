"""The copy that repacks, pads, fills and converts any view."""

from dataclasses import dataclass
from typing import ClassVar

from .declare import Config, Entry, KernelSet
from .targets import FAMILIES, Family


@dataclass(frozen=True)
class Copy(Config):
    algorithm: ClassVar[str] = "copy"
    header: ClassVar[str] = "copy/copy.h"

    def ops(self) -> tuple[str, ...]:
        return ("copy",)

    def label(self) -> str:
        return "copy"

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        return (
            Entry("move", "Move", threads=256, min_blocks=4),
            Entry("transpose", "Transpose", threads=256, lds_bytes=4608 * 4, min_blocks=3),
        )


KERNEL_SETS = (KernelSet("copy", (Copy(),), FAMILIES, type_erased=True),)
