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


@dataclass(frozen=True)
class Unfolded(Config):
    """Few channels or a large stride, as a convolution whose channels are the windows."""

    algorithm: ClassVar[str] = "unfolded"
    header: ClassVar[str] = "composed/unfold.h"

    def ops(self) -> tuple[str, ...]:
        return ("conv", "conv_backward_data", "conv_backward_weight")

    def label(self) -> str:
        return "unfolded"

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        return Entry("unfold", "Unfold", threads=256), Entry("refold", "Refold", threads=256)


@dataclass(frozen=True)
class SplitSum(Config):
    """A long sum for few outputs, as groups of the implicit GEMM whose results are added up."""

    algorithm: ClassVar[str] = "split_sum"
    header: ClassVar[str] = "composed/finish.h"

    def ops(self) -> tuple[str, ...]:
        return ("conv", "conv_backward_data")

    def label(self) -> str:
        return "split_sum"

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        return (Entry("finish", "FinishSums", threads=256),)


@dataclass(frozen=True)
class TapsAsFilters(Config):
    """A few float32 filters, as a layer whose filters are their taps."""

    algorithm: ClassVar[str] = "taps_as_filters"
    header: ClassVar[str] = "composed/add_taps.h"

    def ops(self) -> tuple[str, ...]:
        return ("conv", "conv_backward_data")

    def label(self) -> str:
        return "taps_as_filters"

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        return (Entry("add", "AddTaps", threads=256),)

    def objection(self, family: Family, dtype: str) -> str | None:
        return None if dtype == "float32" else "a 16-bit type would round the products; use float32"


KERNEL_SETS = (
    KernelSet("taps_as_filters", (TapsAsFilters(),), FAMILIES, ("float32",)),
    KernelSet("composed", (Composed(), Unfolded(), SplitSum()), FAMILIES, type_erased=True),
)
