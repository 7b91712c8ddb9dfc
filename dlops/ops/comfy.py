"""comfy-kitchen's three functions, with its meanings, on [B, C, T, H, W] of any framework.

Results are channels-last in memory, except in JAX. An `out` that overlaps `x` is refused.
"""

from collections.abc import Sequence
from typing import Any

from dlops.dispatch import Array, call
from dlops.errors import InvalidValueError
from dlops.ops import table
from dlops.options import PerAxis


def fp16_conv3d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    stride: PerAxis = 1,
    out: Array | None = None,
    *,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """Returns `conv3d(x, weight) + bias + residual`, without padding.

    Despite the name it takes float32 and bfloat16 too, and it always sums in float32.
    """
    options = (None, kernel, None, stride, 0, 1, 1, "zeros", 1, None)
    return call(table.FP16_CONV3D, (x, weight, bias, residual, None), options, out, stream)


def group_norm_stats3d(
    x: Array,
    num_groups: int = 32,
    eps: float = 1e-6,
    *,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """Each frame's statistics, as float32 [B * T, G, 2]: the mean and 1 / sqrt(var + eps)."""
    return call(table.GROUP_NORM_STATS3D, (x,), (None, kernel, num_groups, eps, True), None, stream)


def group_norm_silu_pad3d(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    num_groups: int = 32,
    eps: float = 1e-6,
    pad: Sequence[int] = (0, 0, 0, 0, 0),
    silu: bool = True,
    zero_pad: bool = False,
    out: Array | None = None,
    stats: Array | None = None,
    *,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """Normalises each frame, applies SiLU, and pads.

    Args:
        weight: None skips the norm, and with it `bias` and `stats`, but not the SiLU.
        pad: (left, right, top, bottom, front). Front frames are zero.
        zero_pad: Fills the border with zeros. By default it is reflected.
        stats: From `group_norm_stats3d`, so that a strip can use its whole frame's statistics.
    """
    try:
        left, right, top, bottom, front = pad
    except (TypeError, ValueError):
        raise InvalidValueError(
            f"group_norm_silu_pad3d: pad is {pad!r}; pass (left, right, top, bottom, front)"
        ) from None
    skip_norm = weight is None
    border = "zeros" if zero_pad else "reflect"
    options = (
        None,
        kernel,
        1 if skip_norm else num_groups,
        eps,
        True,
        "silu" if silu else None,
        ((front, 0), (top, bottom), (left, right)),
        ("zeros", border, border),
        skip_norm,
    )
    inputs = (x, None, None, None, None) if skip_norm else (x, weight, bias, stats, None)
    return call(table.GROUP_NORM_SILU_PAD3D, inputs, options, out, stream)
