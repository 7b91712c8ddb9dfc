"""Softmax over channels: one source for every family."""

from dataclasses import dataclass
from typing import ClassVar

from .declare import VECTOR_BYTES, Config, Entry, KernelSet, size_of
from .targets import FAMILIES, Family


@dataclass(frozen=True)
class Softmax(Config):
    algorithm: ClassVar[str] = "softmax"
    header: ClassVar[str] = "softmax/softmax.h"

    team: int  # the threads that share a pixel: a block, or 1
    values: int  # that a thread holds at a time
    vectors: bool = True  # needs dense, aligned channels

    @property
    def threads(self) -> int:
        return self.team if self.team > 1 else 128

    def ops(self) -> tuple[str, ...]:
        return ("softmax",)

    def label(self) -> str:
        return f"softmax_{self.team}x{self.values}{'' if self.vectors else '_strided'}"

    def knobs(self, family: Family, dtype: str) -> dict[str, int]:
        width = VECTOR_BYTES // size_of(dtype) if self.vectors else 1
        return super().knobs(family, dtype) | {"width": width, "threads": self.threads}

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        totals = 8 * self.threads // family.wave_size
        return (Entry("softmax", "Softmax", threads=self.threads, lds_bytes=totals),)


_CONFIGS = (
    Softmax(64, 16),
    Softmax(256, 32),
    Softmax(256, 64),
    Softmax(1024, 32),
    Softmax(256, 8, vectors=False),
    Softmax(1, 8, vectors=False),
)
KERNEL_SETS = (KernelSet("softmax", _CONFIGS, FAMILIES),)
