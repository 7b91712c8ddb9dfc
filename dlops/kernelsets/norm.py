"""GroupNorm, BatchNorm and RMSNorm: one source for every family."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

from .declare import Config, Entry, KernelSet, size_of
from .targets import FAMILIES, Family

VECTOR_BYTES = 16


class Access(IntEnum):
    """What one thread moves at a time; see src_hip/norm/args.h."""

    CHANNELS = 0
    PIXELS = 1
    STRIDED = 2
    TRANSPOSING = 3


@dataclass(frozen=True)
class TiledNormConfig(Config):
    """The knobs of a kernel whose threads own channels and walk over pixels."""

    accesses: ClassVar[tuple[Access, ...]]  # that the kernels are written for

    access: Access
    threads: int = 256
    unroll: int = 4  # positions that a thread reads before it uses the first
    blocks: int = 2  # resident on a compute unit
    waves: int = 1  # the most times that a pass fills the device with blocks

    def elements(self, dtype: str) -> int:
        """Of one position."""
        return 4 if self.access == Access.STRIDED else VECTOR_BYTES // size_of(dtype)

    def sums_bytes(self, dtype: str) -> int:
        """Of the table in which a block adds two sums for each thread and channel."""
        return 8 * self.threads * (1 if self.access == Access.PIXELS else self.elements(dtype))

    def pass_entry(self, role: str, kernel: str, lds_bytes: int) -> Entry:
        return Entry(role, f"norm::{kernel}", self.threads, lds_bytes, self.blocks)

    def gradient_totals(self) -> Entry:
        return Entry("gradient_totals", "norm::GradientTotals", self.threads, 8 * self.threads)

    def label(self) -> str:
        return f"{self.algorithm}_{Access(self.access).name.lower()}"

    def knobs(self, family: Family, dtype: str) -> dict[str, int]:
        return super().knobs(family, dtype) | {"elements": self.elements(dtype)}

    def objection(self, family: Family, dtype: str) -> str | None:
        if self.threads & (self.threads - 1):
            return f"threads is {self.threads}; use a power of two"
        if min(self.unroll, self.blocks, self.waves) < 1:
            return "unroll, blocks and waves must be at least 1"
        if self.access not in self.accesses:
            return f"access must be one of {[access.name for access in self.accesses]}"
        return None


@dataclass(frozen=True)
class NormConfig(TiledNormConfig):
    """GroupNorm and BatchNorm."""

    algorithm = "norm"
    header = "norm/forward.h"
    accesses = tuple(Access)

    moments_unroll: int = 8  # the first pass only reads, so it needs more reads under way
    columns: int = 16  # threads side by side along the channels of a pixel

    def ops(self) -> tuple[str, ...]:
        measuring = ("group_norm_stats", "batch_norm_training")
        return ("group_norm", "batch_norm", *(() if self.only_applies() else measuring))

    def only_applies(self) -> bool:
        return self.access == Access.TRANSPOSING

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        normalize = self.pass_entry("normalize", "Normalize", 12 * self.threads)
        if self.only_applies():
            return (normalize,)
        return (
            self.pass_entry("moments", "Moments", self.sums_bytes(dtype) + 4 * self.threads),
            Entry("statistics", "norm::Statistics", self.threads, 16 * self.threads),
            normalize,
        )


@dataclass(frozen=True)
class NormBackwardConfig(TiledNormConfig):
    """The gradients of GroupNorm and BatchNorm."""

    algorithm = "norm_backward"
    header = "norm/backward.h"
    accesses = (Access.CHANNELS, Access.PIXELS, Access.STRIDED)

    unroll: int = 2
    columns: int = 16

    def ops(self) -> tuple[str, ...]:
        return ("group_norm_backward", "batch_norm_backward")

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        sums_bytes = max(self.sums_bytes(dtype), 12 * self.threads) + 4 * self.threads
        return (
            self.pass_entry("gradient_sums", "GradientSums", sums_bytes),
            self.gradient_totals(),
            self.pass_entry("input_gradient", "InputGradient", 20 * self.threads),
        )


@dataclass(frozen=True)
class RmsNormConfig(TiledNormConfig):
    algorithm = "rms_norm"
    header = "norm/rms.h"
    accesses: ClassVar[tuple[Access, ...]] = (Access.STRIDED,)

    def ops(self) -> tuple[str, ...]:
        return (self.algorithm,)

    def table_bytes(self) -> int:
        return 2 * self.threads * 8 * math.ceil(self.unroll / 2)

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        return (self.pass_entry("normalize", "RmsNormalize", self.table_bytes()),)


@dataclass(frozen=True)
class RmsInWaveConfig(RmsNormConfig):
    header = "norm/rms_wave.h"
    accesses = (Access.CHANNELS,)

    unroll: int = 2
    tiles: int = 4  # the most vectors of a pixel that a lane holds
    columns: int = 32  # the most lanes that share a pixel

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        lds_bytes = 8 * self.tiles * self.columns * self.elements(dtype)
        return (self.pass_entry("normalize", "RmsInWave", lds_bytes),)

    def objection(self, family: Family, dtype: str) -> str | None:
        if self.columns not in (4, 8, 16, 32) or self.tiles < 1 or self.threads < family.wave_size:
            return "columns must be 4, 8, 16 or 32, tiles at least 1, and threads at least a wave"
        return super().objection(family, dtype)


@dataclass(frozen=True)
class RmsNormBackwardConfig(RmsNormConfig):
    algorithm = "rms_norm_backward"
    accesses = (Access.CHANNELS, Access.STRIDED)

    unroll: int = 2

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        lds_bytes = self.table_bytes() + self.sums_bytes(dtype)
        return (self.pass_entry("gradient", "RmsGradient", lds_bytes), self.gradient_totals())


@dataclass(frozen=True)
class MergeStatsConfig(Config):
    algorithm = "merge_stats"
    header = "norm/merge_stats.h"

    threads: int = 64

    def ops(self) -> tuple[str, ...]:
        return ("merge_stats",)

    def label(self) -> str:
        return self.algorithm

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        return (Entry("merge", "norm::MergeStatistics", self.threads),)


KERNEL_SETS = (
    KernelSet(
        "norm",
        (
            NormConfig(Access.CHANNELS),
            NormConfig(Access.PIXELS, waves=4),
            NormConfig(Access.STRIDED, columns=32),
            NormConfig(Access.TRANSPOSING, unroll=2, columns=4),
        ),
        FAMILIES,
    ),
    KernelSet(
        "norm_backward",
        (
            NormBackwardConfig(Access.CHANNELS),
            NormBackwardConfig(Access.PIXELS),
            NormBackwardConfig(Access.STRIDED, columns=32),
        ),
        FAMILIES,
    ),
    KernelSet(
        "rms_norm",
        (
            RmsInWaveConfig(Access.CHANNELS, blocks=3),
            RmsNormConfig(Access.STRIDED, unroll=2, blocks=3),
            RmsNormBackwardConfig(Access.CHANNELS),
            RmsNormBackwardConfig(Access.STRIDED),
        ),
        FAMILIES,
    ),
    KernelSet("merge_stats", (MergeStatsConfig(),), FAMILIES, ("float32",)),
)
