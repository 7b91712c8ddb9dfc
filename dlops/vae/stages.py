"""The stages of the image decoder. Each turns one whole feature map into the next.

A stage owns its input: it writes over it, or frees it as soon as it can.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import dlops
from dlops.vae.arrays import Arrays
from dlops.vae.layers import Attention, Conv, spans
from dlops.vae.strips import (
    Band,
    GroupNorm,
    Span,
    Strips,
    Upsampled,
    convolve,
    fused,
    with_halo,
)

_LEAST_ROWS, _MOST_STRIPS = 4, 1024
# Starting a strip costs about as much as this many pixels, and a layer this share of its stage.
_STRIP_PIXELS, _LAYER_SHARE = 4096, 0.4


@dataclass(frozen=True)
class Way:
    """How a stage trades time for memory. What is not kept is computed again."""

    rows: int  # of a strip
    keeps_hidden: bool = True
    keeps_upsampled: bool = True

    def relative_time(self, width: int) -> float:
        repeats = (not self.keeps_hidden) + (not self.keeps_upsampled) * (2 - self.keeps_hidden)
        overhead = _STRIP_PIXELS / (self.rows * width) + 2 * repeats / self.rows
        return (1 + _LAYER_SHARE * repeats) * (1 + overhead)


def _strip_heights(most: int, height: int, least: int = _LEAST_ROWS) -> list[int]:
    """Even heights, falling by about a third at a time."""
    counts = sorted(base << power for base in (2, 3) for power in range(10))
    even = {2 * -(-height // (2 * count)) for count in counts if count <= _MOST_STRIPS}
    return [most, *sorted((rows for rows in even if least <= rows < most), reverse=True)]


def _whole(arrays: Arrays, height: int, width: int, channels: int) -> Band:
    return Band(arrays.empty((1, height, width, channels)), height)


class Stage(ABC):
    @abstractmethod
    def result_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """Height, width and channels."""

    @abstractmethod
    def run(self, arrays: Arrays, x: Band, way: Way) -> Band: ...

    def whole(self, height: int, width: int) -> Way:
        """The fastest way, for an input of this size."""
        return Way(self.result_shape(height, width)[0])

    def ways(self, height: int, width: int) -> list[Way]:
        """The fastest first."""
        return [Way(rows) for rows in _strip_heights(height, height)]


@dataclass(frozen=True)
class Entrance(Stage):
    post_quant: Conv | None
    conv: Conv
    groups: int

    def result_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return height, width, self.conv.width

    def run(self, arrays: Arrays, x: Band, way: Way) -> Band:
        if self.post_quant:
            x.data = self.post_quant(arrays, x.data)
        out = _whole(arrays, *self.result_shape(x.height, x.width))
        strips = Strips(arrays, self.groups, x.height, way.rows)
        for span in strips.spans:
            convolve(arrays, self.conv, x, span, into=out, stats=strips.stats[span])
        out.stats = strips.merged()
        return out


@dataclass(frozen=True)
class Exit(Stage):
    norm: GroupNorm
    conv: Conv

    def result_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return height, width, self.conv.width

    def run(self, arrays: Arrays, x: Band, way: Way) -> Band:
        out = _whole(arrays, *self.result_shape(x.height, x.width))
        for span in arrays.visited(spans(x.height, way.rows)):
            convolve(arrays, self.conv, x, span, into=out, norm=self.norm)
        return out


@dataclass(frozen=True)
class SelfAttention(Stage):
    norm: GroupNorm
    attention: Attention
    groups: int

    def result_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return height, width, self.attention.project.width

    def whole(self, height: int, width: int) -> Way:
        return Way(Attention.rows_at_a_time(height, width))

    def ways(self, height: int, width: int) -> list[Way]:
        return [Way(rows) for rows in _strip_heights(self.whole(height, width).rows, height, 2)]

    def run(self, arrays: Arrays, x: Band, way: Way) -> Band:
        tokens = arrays.empty(tuple(x.data.shape))
        norm = (self.groups, self.norm.weight, self.norm.bias)
        arrays.run(dlops.group_norm, x.data, *norm, stats=x.stats, layout="NHWC", out=tokens)
        strips = Strips(arrays, self.groups, x.height, way.rows)
        for span in strips.spans:
            mixed, out = self.attention.mix(arrays, tokens, *span), x.rows(span)
            fused(arrays, self.attention.project, mixed, out, strips.stats[span], residual=out)
        x.stats = strips.merged()
        return x


@dataclass(frozen=True)
class Resnet(Stage):
    """conv2(norm2(conv1(norm1(x)))) + shortcut(x), where x may first be upsampled and convolved."""

    upsample: Conv | None
    norm1: GroupNorm
    conv1: Conv
    norm2: GroupNorm
    conv2: Conv
    shortcut: Conv | None
    groups: int

    def result_shape(self, height: int, width: int) -> tuple[int, int, int]:
        factor = 2 if self.upsample else 1
        return factor * height, factor * width, self.conv2.width

    def ways(self, height: int, width: int) -> list[Way]:
        height, width, _ = self.result_shape(height, width)
        # Without a shortcut the result takes the upsampled map's place, so keeping it is free.
        keeps = (True, False) if self.upsample and self.shortcut else (True,)
        ways = [
            Way(rows, keeps_hidden, keeps_upsampled)
            for rows in _strip_heights(height, height)
            for keeps_hidden in (True, False)
            for keeps_upsampled in keeps
        ]
        return sorted(ways, key=lambda way: way.relative_time(width))

    def run(self, arrays: Arrays, x: Band, way: Way) -> Band:
        source = self._upsampled(arrays, self.upsample, x, way) if self.upsample else x
        shape = (source.height, source.width, self.conv2.width)
        hidden = _whole(arrays, *shape) if way.keeps_hidden else None
        in_place = self.shortcut is None and isinstance(source, Band)
        out = source.covering((0, source.height)) if in_place else _whole(arrays, *shape)

        def first_half(span: Span, stats: object, finishes: Span | None) -> Band:
            """Rows `span` of the hidden map, and rows `finishes` of the shortcut."""
            rows = source.covering(with_halo(span, source.height))
            if self.shortcut and finishes:
                self.shortcut(arrays, rows.rows(finishes), out.rows(finishes))
            return convolve(
                arrays, self.conv1, rows, span, into=hidden, stats=stats, norm=self.norm1
            )

        strips = Strips(arrays, self.groups, source.height, way.rows)
        for span in strips.spans:
            first_half(span, strips.stats[span], span if hidden else None)
        hidden_stats = strips.merged()
        if hidden and not in_place:
            source.release()

        def hidden_around(span: Span) -> Band:
            band = hidden or first_half(with_halo(span, out.height), None, span)
            band.stats = hidden_stats
            return band

        strips = Strips(arrays, self.groups, out.height, way.rows)
        ahead = None
        for span, following in zip(strips.spans, [*strips.spans[1:], None], strict=True):
            band = ahead or hidden_around(span)
            # The next strip's halo must be read before this strip's result takes its place.
            ahead = hidden_around(following) if following and in_place else None
            stats = strips.stats[span]
            convolve(
                arrays, self.conv2, band, span, into=out, stats=stats, norm=self.norm2, add=True
            )
            del band
        out.stats = strips.merged()
        return out

    def _upsampled(self, arrays: Arrays, conv: Conv, x: Band, way: Way) -> Band | Upsampled:
        height = 2 * x.height
        kept = _whole(arrays, height, 2 * x.width, conv.width) if way.keeps_upsampled else None
        strips = Strips(arrays, self.groups, height, way.rows, first=way.rows + 1)
        for span in strips.spans:
            convolve(arrays, conv, x, span, into=kept, stats=strips.stats[span], upsample=2)
        if kept is None:
            return Upsampled(arrays, conv, x, strips.merged())
        kept.stats = strips.merged()
        x.release()
        return kept
