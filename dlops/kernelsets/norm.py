"""GroupNorm, BatchNorm, RMSNorm and LayerNorm: one source for every family."""

from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

from .declare import VECTOR_BYTES, Config, Entry, KernelSet, size_of
from .targets import FAMILIES, Family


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
        wide = self.pass_entry("wide_gradient_sums", "WideGradientSums", sums_bytes)
        has_wide = size_of(dtype) == 2 and self.access != Access.PIXELS  # for a float32 dy
        return (
            self.pass_entry("gradient_sums", "GradientSums", sums_bytes),
            *([wide] if has_wide else []),
            self.gradient_totals(),
            self.pass_entry("input_gradient", "InputGradient", 20 * self.threads),
        )


@dataclass(frozen=True)
class RmsNormConfig(TiledNormConfig):
    """RMSNorm and LayerNorm, by single elements."""

    algorithm = "rms_norm"
    header = "norm/rms.h"
    accesses: ClassVar[tuple[Access, ...]] = (Access.STRIDED,)
    kernel: ClassVar[str] = "RmsNormalize"

    unroll: int = 2

    def ops(self) -> tuple[str, ...]:
        return self.algorithm, self.algorithm.replace("rms", "layer")

    def table_bytes(self, dtype: str) -> int:
        return 8 * self.threads * self.unroll

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        if self.algorithm == "rms_norm":
            return (self.pass_entry("normalize", self.kernel, self.table_bytes(dtype)),)
        lds_bytes = self.table_bytes(dtype) + self.sums_bytes(dtype)
        return (self.pass_entry("gradient", self.kernel, lds_bytes), self.gradient_totals())


@dataclass(frozen=True)
class RmsNormBackwardConfig(RmsNormConfig):
    algorithm = "rms_norm_backward"
    kernel = "RmsGradient"


@dataclass(frozen=True)
class RmsInWaveConfig(RmsNormConfig):
    """The same by vectors, with each pixel in the registers of a few lanes."""

    header = "norm/rms_wave.h"
    accesses = (Access.CHANNELS,)
    kernel = "RmsInWave"

    held: int = 32  # the most channels of a pixel that a lane holds
    columns: int = 32  # the most lanes that share a pixel

    def label(self) -> str:
        is_short = self.algorithm == "rms_norm" and self.held < 32
        return super().label() + "_wide" * (self.columns > 32) + "_short" * is_short

    def knobs(self, family: Family, dtype: str) -> dict[str, int]:
        unroll = max(self.unroll * 2 // size_of(dtype), 1)  # float32 takes twice the registers
        tiles = self.held // self.elements(dtype)
        return super().knobs(family, dtype) | {"unroll": unroll, "tiles": tiles}

    def table_bytes(self, dtype: str) -> int:
        return 8 * self.held * self.columns + self.threads * self.unroll

    def objection(self, family: Family, dtype: str) -> str | None:
        if self.columns & (self.columns - 1) or not 4 <= self.columns <= self.threads:
            return f"columns is {self.columns}; use a power of two from 4 to threads"
        if self.held < 8 or self.held % 8:
            return f"held is {self.held}; use a positive multiple of 8"
        return super().objection(family, dtype)


@dataclass(frozen=True)
class RmsGradientInWaveConfig(RmsInWaveConfig):
    algorithm = "rms_norm_backward"
    kernel = "RmsGradientInWave"

    unroll: int = 1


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
            RmsInWaveConfig(Access.CHANNELS, blocks=4, held=24),
            RmsInWaveConfig(Access.CHANNELS, blocks=1, columns=128),
            RmsNormConfig(Access.STRIDED, blocks=3),
            RmsGradientInWaveConfig(Access.CHANNELS, threads=128, blocks=3, held=24),
            RmsGradientInWaveConfig(Access.CHANNELS, threads=128, columns=128),
            RmsNormBackwardConfig(Access.STRIDED),
        ),
        FAMILIES,
    ),
    KernelSet("merge_stats", (MergeStatsConfig(),), FAMILIES, ("float32",)),
)
