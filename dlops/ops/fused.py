"""Convolution with the steps that surround it in a decoder."""

from typing import Any

from dlops.dispatch import Array, call
from dlops.ops import table
from dlops.options import Padding, PaddingMode, PerAxis


def fused_conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    upsample: PerAxis = 1,
    residual: Array | None = None,
    activation: str | None = None,
    history: Array | None = None,
    norm_stats: Array | None = None,
    norm_weight: Array | None = None,
    norm_bias: Array | None = None,
    norm_activation: str | None = None,
    depth_to_space: PerAxis = 1,
    stats_groups: int | None = None,
    eps: float = 1e-5,
    per_frame: bool = False,
    layout: str | None = None,
    weight_layout: str | None = None,
    out: Any = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Any:
    """`conv`, with a GroupNorm of its input and the statistics of its result.

    Each step is fused into the convolution's kernel where that is faster, and runs on its own
    elsewhere. Returns the result, or (result, statistics) with `stats_groups`. In a gradient, both
    sets of statistics are constants.

    Args:
        norm_stats: The statistics of `x`, as `group_norm_stats` gives them. With them, the input is
            `group_norm` of `x` with `norm_weight`, `norm_bias` and `norm_activation`.
        depth_to_space: An int, or one per axis. As in torch's `pixel_shuffle`, filter c * R + r
            becomes cell r of channel c's block of R pixels. `residual` has that final shape.
        stats_groups: Also return `group_norm_stats(result, stats_groups, eps=eps)`, to rounding.
        per_frame: Holds for both sets of statistics.
    """
    inputs = (x, weight, bias, residual, history, norm_stats, norm_weight, norm_bias)
    options = (
        layout, kernel, weight_layout, stride, padding, dilation, groups, padding_mode, upsample,
        activation, norm_activation, depth_to_space, eps, per_frame,
    )  # fmt: skip
    if stats_groups is None:
        return call(table.FUSED_CONV, inputs, options, out, stream)
    return call(table.FUSED_CONV_WITH_STATS, inputs, (*options, stats_groups), out, stream)
