"""Softmax, which turns two 1x1 convolutions into attention."""

from typing import Any

from dlops.dispatch import Array, call
from dlops.ops import table


def softmax(
    x: Array,
    *,
    scale: float = 1.0,
    layout: str | None = None,
    out: Array | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """Returns `exp(scale * x)` divided by its sum over each pixel's channels.

    Args:
        x: [N, C, *spatial] unless `layout` says otherwise. A value of -inf gets the weight 0.
        scale: A positive number.
        out: A view to write into. It may be exactly `x`.
    """
    return call(table.SOFTMAX, (x,), (layout, kernel, scale), out, stream)
