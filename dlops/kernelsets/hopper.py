"""Hopper's dense convolutions, on TMA and wgmma."""

from dataclasses import dataclass, field
from typing import ClassVar

from .declare import HALF_DTYPES, IN_LABEL, Config, Entry, KernelSet
from .reduce_partials import MERGE_MOMENTS, REDUCE_PARTIALS
from .targets import HOPPER, KIB, Family

WARPGROUP_THREADS = 128
# By a tile's channels: the step of its pixels, and the most.
_PIXEL_RANGES = {64: (32, 512), 96: (128, 256), 128: (16, 256)}


def multiply_source(columns: int) -> str:
    """`hopper::Multiply<columns>`, whose instruction names each of its registers."""
    count = columns // 2
    registers = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    start = f'asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}'
    a, b, c, d, e, f = (f"%{count + index}" for index in range(6))
    words = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])'

    def of_either_type(operands: str) -> str:
        return " ".join(
            f"if constexpr (kDTypeOf<T> == DType::{name}) "
            f"{start}k16.f32.{name}.{name} {{{registers}}}, {operands});"
            for name in ("f16", "bf16")
        )

    from_memory = of_either_type(
        f'{a}, {b}, {e}, 1, 1, {c}, {d};" : {sums} '
        ': "l"(a), "l"(b), "n"(kTransposeA), "n"(kTransposeB), "n"(kAdds)'
    )
    by_transposed = of_either_type(
        f'{{{a}, {b}, {c}, {d}}}, {e}, 1, 1, 1, 1;" : {sums} : {words}, "l"(b)'
    )
    start += f"k8.f32.tf32.tf32 {{{registers}}}"
    return f"""\
#if !DLOPS_HOST_MODEL && !DLOPS_HAS_MULTIPLY_{columns}
#define DLOPS_HAS_MULTIPLY_{columns} 1
namespace dlops::hopper {{
template <> struct Multiply<{columns}> {{
  template <class T, int kTransposeA, int kTransposeB, int kAdds = 1>
  static DLOPS_DEVICE void run(float (&sums)[{count}], u64 a, u64 b) {{
    {from_memory}
    if constexpr (kDTypeOf<T> == DType::f32) {{
      {start}, {a}, {b}, {c}, 1, 1;" : {sums} : "l"(a), "l"(b), "n"(kAdds));
    }}
  }}
  template <class T>
  static DLOPS_DEVICE void by_transposed(float (&sums)[{count}], const u32 (&a)[4], u64 b) {{
    {by_transposed}
  }}
  template <int kAdds>
  static DLOPS_DEVICE void from_registers(float (&sums)[{count}], const u32 (&a)[4], u64 b) {{
    {start}, {{{a}, {b}, {c}, {d}}}, {e}, {f}, 1, 1;" : {sums} : {words}, "l"(b), "n"(kAdds));
  }}
}};
}}
#endif"""


def _needs_hopper(family: Family, dtype: str, transposed: bool) -> str | None:
    if family != HOPPER:
        return "wgmma exists only on sm_90a"
    if transposed and dtype not in HALF_DTYPES:
        return "wgmma cannot read float32 transposed; use a 16-bit type"
    return None


def _phases(dtype: str, transposed: bool) -> int:
    """Of a launch. Long arguments slow it, so only the instances of backward-data hold several."""
    return 4 if transposed or dtype == "float32" else 1


@dataclass(frozen=True)
class WgmmaConv(Config):
    """Forward and backward-data, in persistent blocks. Float32 is multiplied as TF32."""

    algorithm: ClassVar[str] = "wgmma"
    header: ClassVar[str] = "conv/hopper/conv.h"

    tile_channels: int
    tile_pixels: int
    # The weight is dense along the channels that are written, not those that are summed over:
    # backward-data with OHWI memory, or forward with HWIO.
    transposed: bool = False
    cluster: int = 1  # blocks that share each load of weights
    emits_stats: bool = False  # of its result, for the next GroupNorm
    normalizes: bool = False  # has no effect; declarations of dlops 0.1 may name it
    # Ends each group before the next, so that its weights and inputs stay in the cache.
    by_group: bool = field(default=False, metadata=IN_LABEL)

    @property
    def columns(self) -> int:
        """Of a multiply: the pixels of one of the two warpgroups, or else the tile's channels."""
        return 96 if self.tile_channels == 96 else self.tile_pixels * self.tile_channels // 128

    def ops(self) -> tuple[str, ...]:
        return ("fused_conv",) if self.emits_stats else ("conv", "conv_backward_data")

    def label(self) -> str:
        suffix = "_pair" * (self.cluster == 2) + "_t" * self.transposed
        suffix += "_stats" * self.emits_stats + "_by_group" * self.by_group
        return f"wgmma_{self.tile_channels}x{self.tile_pixels}{suffix}"

    def knobs(self, family: Family, dtype: str) -> dict[str, int]:
        # One load of weights brings the written channels of a box. A dense axis has at most 64.
        box_channels = 64 if self.transposed else self.tile_channels // self.cluster
        phases = _phases(dtype, self.transposed)
        half_rows = int(phases == 1)  # their maps take the place of a second phase
        derived = {"phases": phases, "box_channels": box_channels, "half_rows": half_rows}
        return (
            super().knobs(family, dtype) | derived | {"stages": 0, "weight_parts": 1, "planes": 1}
        )

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        threads = 3 * WARPGROUP_THREADS
        conv = Entry("conv", "hopper::Conv", threads, family.lds_per_block, cluster=self.cluster)
        return (conv, MERGE_MOMENTS) if self.emits_stats else (conv,)

    def objection(self, family: Family, dtype: str) -> str | None:
        if self.tile_channels not in _PIXEL_RANGES:
            return f"tile_channels is {self.tile_channels}; use 64, 96 or 128"
        step, most = _PIXEL_RANGES[self.tile_channels]
        if self.tile_pixels % step or not 0 < self.tile_pixels <= most:
            return f"tile_pixels is {self.tile_pixels}; use a multiple of {step} up to {most}"
        if self.cluster not in (1, 2 if self.tile_channels > 64 else 1):
            return f"cluster is {self.cluster}; use 1, or 2 with more than 64 tile_channels"
        if self.emits_stats and (self.tile_channels, self.cluster, self.transposed) != (
            128,
            1,
            False,
        ):
            return "emits_stats needs 128 tile_channels, no cluster and no transposed weight"
        if self.by_group and _phases(dtype, self.transposed) > 1:
            return "by_group needs a 16-bit type and no transposed weight"
        if dtype == "float32" and (
            self.tile_channels == 96 or self.emits_stats or self.columns > 192
        ):
            return "float32 needs 64 or 128 tile_channels, at most 24576 sums and no emits_stats"
        return _needs_hopper(family, dtype, self.transposed)

    def prelude(self) -> str:
        return multiply_source(self.columns)


@dataclass(frozen=True)
class WgmmaTile(Config):
    """Forward and backward-data, with one tile to a block, or to a cluster that splits its sum."""

    algorithm: ClassVar[str] = "wgmma"
    header: ClassVar[str] = "conv/hopper/tile.h"

    tile_channels: int
    tile_pixels: int
    transposed: bool = False  # as for WgmmaConv
    exact: bool = False  # float32 in split products, not as TF32
    blocks: int = 2  # resident on an SM; they share its memory

    def ops(self) -> tuple[str, ...]:
        return ("conv", "conv_backward_data")

    def label(self) -> str:
        suffix = "_t" * self.transposed + "_exact" * self.exact
        return f"wgmma_tile_{self.tile_channels}x{self.tile_pixels}_b{self.blocks}{suffix}"

    def knobs(self, family: Family, dtype: str) -> dict[str, int]:
        return super().knobs(family, dtype) | {
            "phases": _phases(dtype, self.transposed),
            "box_channels": 64 if self.transposed else self.tile_channels,
            "weight_parts": 1 + self.exact,
            "by_group": 0,
            "half_rows": 0,
            "planes": 1,
            "stages": self._stages(family),
            "cluster": 1,
            "emits_stats": 0,
        }

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        threads = 2 * self.tile_pixels + 2 * family.wave_size
        conv = Entry("conv", "hopper::TileConv", threads, self._lds_bytes(family), self.blocks)
        return (conv, Entry("split", "hopper::SplitWeight", 256)) if self.exact else (conv,)

    def objection(self, family: Family, dtype: str) -> str | None:
        if self.tile_channels not in (16, 32, 64, 128, 256) or self.tile_pixels not in (64, 128):
            return "tile_channels must be a power of two from 16 to 256, and tile_pixels 64 or 128"
        if self.exact and (dtype != "float32" or self.tile_channels > 64):
            return "exact is for float32, with at most 64 tile_channels"
        sums = 4 * self.tile_pixels * (self.tile_channels + 8)
        if self.blocks < 1 or self._stages(family) < 2 or sums > self._tile_bytes(family):
            return f"blocks is {self.blocks}, which leaves each too little shared memory"
        return _needs_hopper(family, dtype, self.transposed)

    def prelude(self) -> str:
        return multiply_source(self.tile_channels)

    def _lds_bytes(self, family: Family) -> int:
        """The driver keeps 1 KB for each block."""
        return family.lds_per_unit // max(self.blocks, 1) // KIB * KIB - KIB

    def _tile_bytes(self, family: Family) -> int:
        return self._lds_bytes(family) - 8 * self.tile_pixels - 256

    def _stages(self, family: Family) -> int:
        weight_rows = max(self.tile_channels, 64 * self.transposed) * (1 + self.exact)
        return min(self._tile_bytes(family) // (128 * (self.tile_pixels + weight_rows)), 12)


@dataclass(frozen=True)
class WgmmaBackwardWeight(Config):
    """A warpgroup sums 64 filters by `columns` of the taps and channels."""

    algorithm: ClassVar[str] = "wgmma_backward_weight"
    header: ClassVar[str] = "conv/hopper/backward_weight.h"

    tile_filters: int
    columns: int  # 192 lets the three taps of a filter row share one load
    column_groups: int = 1

    @property
    def warpgroups(self) -> int:
        return self.tile_filters // 64 * self.column_groups

    def ops(self) -> tuple[str, ...]:
        return ("conv_backward_weight",)

    def label(self) -> str:
        return f"wgmma_weight_{self.tile_filters}x{self.column_groups}x{self.columns}"

    def entries(self, family: Family, dtype: str) -> tuple[Entry, ...]:
        threads = self.warpgroups * WARPGROUP_THREADS + family.wave_size
        conv = Entry("conv", "hopper::BackwardWeight", threads, family.lds_per_block)
        return (conv, REDUCE_PARTIALS)

    def objection(self, family: Family, dtype: str) -> str | None:
        if self.tile_filters % 64 or self.tile_filters <= 0 or not 1 <= self.warpgroups <= 3:
            return "tile_filters / 64 times column_groups counts warpgroups; use 1 to 3 whole ones"
        most = 192 if self.warpgroups == 3 else 256
        if self.columns % 64 or not 0 < self.columns <= most:
            return f"columns is {self.columns}; the registers hold a multiple of 64 up to {most}"
        return _needs_hopper(family, dtype, transposed=True)

    def prelude(self) -> str:
        return multiply_source(self.columns)


_TILES = (
    (128, 256, 1),
    (128, 208, 1),
    (128, 192, 1),
    (128, 192, 2),
    (128, 160, 2),
    (128, 144, 1),
    (128, 128, 1),
    (128, 64, 1),
    (96, 256, 1),
    (96, 256, 2),
    (64, 448, 1),
    (64, 256, 1),
    (64, 64, 1),
)

_BRIEF_TILES = ((128, 128), (128, 64), (64, 128), (64, 64))
_FEW_FILTERS = (WgmmaTile(32, 128, blocks=3), WgmmaTile(32, 64, blocks=3))

KERNEL_SETS = [
    KernelSet(
        "wgmma_tile",
        (*(WgmmaTile(*tile) for tile in _BRIEF_TILES), *_FEW_FILTERS),
        (HOPPER,),
        HALF_DTYPES,
    ),
    KernelSet(
        "wgmma_tile_t",
        tuple(WgmmaTile(*tile, transposed=True) for tile in _BRIEF_TILES),
        (HOPPER,),
        HALF_DTYPES,
    ),
    KernelSet(
        "wgmma_tf32",
        (
            WgmmaConv(128, 192),
            WgmmaConv(128, 128),
            WgmmaConv(64, 384),
            WgmmaConv(64, 256),
            WgmmaTile(128, 128, blocks=1),
            WgmmaTile(64, 128),
            WgmmaTile(64, 64),
            WgmmaTile(32, 64, blocks=3),
        ),
        (HOPPER,),
        ("float32",),
    ),
    KernelSet(
        "wgmma_exact",
        (
            WgmmaTile(64, 128, exact=True, blocks=1),
            WgmmaTile(64, 64, exact=True),
            WgmmaTile(32, 64, exact=True, blocks=3),
        ),
        (HOPPER,),
        ("float32",),
    ),
    *(
        KernelSet(
            "wgmma" + "_t" * transposed,
            tuple(WgmmaConv(k, pixels, transposed, cluster) for k, pixels, cluster in _TILES),
            (HOPPER,),
            HALF_DTYPES,
        )
        for transposed in (False, True)
    ),
    KernelSet(  # for Winograd's products, which are float16 in every model
        "wgmma_by_group",
        (
            WgmmaConv(128, 256, by_group=True),
            WgmmaConv(128, 192, cluster=2, by_group=True),
            WgmmaConv(96, 256, cluster=2, by_group=True),
        ),
        (HOPPER,),
        ("float16",),
    ),
    KernelSet(
        "wgmma_fused",
        (
            WgmmaConv(128, 256, emits_stats=True),
            WgmmaConv(128, 192, emits_stats=True),
        ),
        (HOPPER,),
        HALF_DTYPES,
    ),
    KernelSet(
        "wgmma_weight",
        (
            WgmmaBackwardWeight(128, 192),
            WgmmaBackwardWeight(128, 256),
            WgmmaBackwardWeight(128, 128),
            WgmmaBackwardWeight(64, 192, column_groups=3),
            WgmmaBackwardWeight(64, 192, column_groups=2),
            WgmmaBackwardWeight(64, 64),
        ),
        (HOPPER,),
        HALF_DTYPES,
    ),
]
