"""Winograd's algorithm: F(4x4, 3x3) on every GPU, and F(4, 3) along H on Hopper."""

from dataclasses import dataclass
from typing import ClassVar

from .declare import HALF_DTYPES, Config, Entry, KernelSet
from .hopper import WARPGROUP_THREADS, WgmmaConv
from .reduce_partials import MERGE_MOMENTS
from .targets import CDNA2, FAMILIES, HOPPER, KIB, Family

_PREPARATION = (
    Entry("measure", "winograd::Measure", threads=256, lds_bytes=32),
    Entry("unit", "winograd::FindUnit", threads=256, lds_bytes=32),
    Entry("filters", "winograd::TransformFilters", threads=256, lds_bytes=32),
)


@dataclass(frozen=True)
class Winograd(Config):
    """The transforms around a convolution of 36 groups."""

    algorithm: ClassVar[str] = "winograd"
    header: ClassVar[str] = "conv/winograd/winograd.h"

    def ops(self) -> tuple[str, ...]:
        return ("conv", "conv_backward_data", "fused_conv")

    def label(self) -> str:
        return "winograd"

    def knobs(self, family: Family, dtype: str) -> dict[str, int]:
        # CDNA2's matrix cores take a subnormal float16 for zero, so its operands need more room.
        return {"wide_products": int(family == CDNA2), "planes": 36, "emits_stats": 1}

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        return (
            *_PREPARATION,
            Entry("inputs", "winograd::TransformInputs", threads=128, min_blocks=3),
            Entry("outputs", "winograd::TransformOutputs", threads=128, min_blocks=3),
            MERGE_MOMENTS,
        )


@dataclass(frozen=True)
class WinogradRows(Config):
    """Six planes that Hopper's persistent kernel multiplies in turn, and finishes in registers."""

    algorithm: ClassVar[str] = "winograd_rows"
    header: ClassVar[str] = "conv/hopper/winograd.h"

    tile_channels: int
    tile_pixels: int
    multiply_registers: int  # of each thread that multiplies; the other threads have the rest
    cluster: int = 2

    @property
    def _product(self) -> WgmmaConv:
        return WgmmaConv(self.tile_channels, self.tile_pixels, cluster=self.cluster)

    def ops(self) -> tuple[str, ...]:
        return ("conv", "conv_backward_data", "fused_conv")

    def label(self) -> str:
        return self._product.label().replace("wgmma", "winograd_rows")

    def knobs(self, family: Family, dtype: str) -> dict[str, int]:
        derived = {
            "planes": 6,
            "wide_products": 0,
            "emits_stats": int(self.tile_channels == 128),
            "other_registers": 3 * 168 - 2 * self.multiply_registers,
        }
        return self._product.knobs(family, dtype) | super().knobs(family, dtype) | derived

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        threads, lds_bytes = 3 * WARPGROUP_THREADS, family.lds_per_block
        conv = Entry("conv", "hopper::WinogradRows", threads, lds_bytes, cluster=self.cluster)
        inputs = Entry("inputs", "winograd::TransformRows", 128, lds_bytes=16 * KIB, min_blocks=4)
        thirds = Entry("thirds", "winograd::TransformRowsInThirds", 128, 24 * KIB, min_blocks=3)
        return (conv, *_PREPARATION, inputs, thirds, *[MERGE_MOMENTS] * (self.tile_channels == 128))

    def objection(self, family: Family, dtype: str) -> str | None:
        if dtype not in HALF_DTYPES:
            return "it needs a 16-bit type"
        if self.tile_channels == 64 or self.tile_channels * self.tile_pixels > 128 * 144:
            return "its tile has 128 channels and up to 144 pixels, or 96 channels and 128 pixels"
        if self.multiply_registers not in range(176, 241, 8):
            return "multiply_registers is a multiple of 8 from 176 to 240"
        return self._product.objection(family, dtype)

    def prelude(self) -> str:
        return self._product.prelude()


_ROWS = (
    WinogradRows(128, 144, 208),
    WinogradRows(96, 128, 192),
)

KERNEL_SETS = (
    KernelSet("winograd", (Winograd(),), FAMILIES, HALF_DTYPES),
    KernelSet("winograd_rows", _ROWS, (HOPPER,), HALF_DTYPES),
)
