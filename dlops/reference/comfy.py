"""The functions with comfy-kitchen's meanings, on [B, C, T, H, W]."""

from collections.abc import Sequence
from typing import Any, Unpack

from . import pointwise
from .arrays import Array, CallOptions, deliver, float64
from .convolution import conv
from .normalisation import group_norm, group_norm_stats


def fp16_conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    residual: Any = None,
    stride: pointwise.PerAxis = 1,
    out: Any = None,
    **call: Any,
) -> Array:
    """conv(x) + bias + residual, with no padding."""
    return conv(x, weight, bias, stride=stride, residual=residual, out=out, **call)


def group_norm_stats3d(
    x: Any, num_groups: int = 32, eps: float = 1e-6, **call: Unpack[CallOptions]
) -> Array:
    """[B * T, G, 2]: each frame's mean and 1 / sqrt(variance + eps)."""
    return group_norm_stats(x, num_groups, eps=eps, per_frame=True, **call)


def group_norm_silu_pad3d(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    num_groups: int = 32,
    eps: float = 1e-6,
    pad: Sequence[int] = (0, 0, 0, 0, 0),
    silu: bool = True,
    zero_pad: bool = False,
    out: Any = None,
    stats: Any = None,
    **call: Any,
) -> Array:
    """Per-frame GroupNorm, SiLU, then a pad of (left, right, top, bottom, front)."""
    if weight is None:
        image = float64(x)
    else:
        image = group_norm(x, num_groups, weight, bias, eps=eps, per_frame=True, stats=stats)
    left, right, top, bottom, front = pad
    border = "zeros" if zero_pad else "reflect"
    result = pointwise.pad(
        pointwise.activate(image, "silu" if silu else None),
        [(front, 0), (top, bottom), (left, right)],
        ["zeros", border, border],
    )
    return deliver(result, out, **call)
