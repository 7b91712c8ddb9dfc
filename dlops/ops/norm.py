"""GroupNorm, RMSNorm, LayerNorm and BatchNorm, forward and backward.

`layout`, `out`, `stream` and `kernel` mean what they do in `conv`. For an op with several results,
`out` is a tuple, with None for each result that dlops should allocate. Parameters are [C], in
float32 or in the type of `x`. Their gradients are float32.
"""

from collections.abc import Sequence
from typing import Any

from dlops.dispatch import Array, call
from dlops.errors import InvalidTypeError, InvalidValueError
from dlops.ops import table
from dlops.options import Padding, PaddingMode


def group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
    padding: Padding = 0,
    padding_mode: PaddingMode = "zeros",
    per_frame: bool = False,
    stats: Array | None = None,
    history: Array | None = None,
    layout: str | None = None,
    out: Array | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """Returns `pad(activation(normalise(x) * weight + bias))`, in one fused op.

    Args:
        x: [N, C, *spatial] unless `layout` says otherwise.
        num_groups: Divides C. Each group of a sample has its own mean and biased variance.
        activation, padding, padding_mode: As in `conv`, but without "same".
        per_frame: Gives each frame of a video its own statistics.
        stats: Statistics from `group_norm_stats` or `merge_stats`, to use in place of those of `x`.
        history: The last frames of the previous chunk's padded result. They take the place of the
            front padding in time, and must be exactly that many.
        out: A view to write into. Without padding it may be exactly `x`.
    """
    options = (layout, kernel, num_groups, eps, per_frame, activation, padding, padding_mode, False)
    return call(table.GROUP_NORM, (x, weight, bias, stats, history), options, out, stream)


def group_norm_stats(
    x: Array,
    num_groups: int,
    *,
    eps: float = 1e-5,
    per_frame: bool = False,
    layout: str | None = None,
    out: Array | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """The statistics that `group_norm` would calculate, bit for bit.

    Returns float32 [N, G, 2], or [N * T, G, 2] with `per_frame`: the mean and 1 / sqrt(var + eps).
    """
    options = (layout, kernel, num_groups, eps, per_frame)
    return call(table.GROUP_NORM_STATS, (x,), options, out, stream)


def merge_stats(
    parts: Sequence[Array],
    counts: Sequence[int],
    *,
    out: Array | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """Turns the statistics of strips into those of the whole.

    Args:
        parts: Results of `group_norm_stats`, all of one shape and calculated with one `eps`.
        counts: The size of each strip, in any one unit such as rows.
    """
    try:
        inputs, sizes = tuple(parts), tuple(counts)
    except TypeError:
        raise InvalidTypeError("merge_stats: parts and counts must both be sequences") from None
    if not inputs or len(inputs) != len(sizes):
        raise InvalidValueError(
            f"merge_stats: there are {len(inputs)} parts and {len(sizes)} counts; "
            "pass at least one part, and one count for each"
        )
    return call(table.MERGE_STATS, inputs, (kernel, sizes), out, stream)


def group_norm_backward(
    dy: Array,
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
    per_frame: bool = False,
    stats: Array | None = None,
    frozen_stats: bool = False,
    layout: str | None = None,
    out: tuple[Array | None, ...] | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Any:
    """Returns (dx, dweight, dbias) of an unpadded `group_norm`, through its activation.

    Args:
        stats: The statistics saved from this `x`. They are calculated again if absent.
        frozen_stats: Treats `stats` as constants, so that no gradient flows through them.
    """
    options = (layout, kernel, num_groups, eps, per_frame, activation, frozen_stats)
    return call(table.GROUP_NORM_BACKWARD, (dy, x, weight, bias, stats), options, out, stream)


def rms_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    activation: str | None = None,
    padding: Padding = 0,
    padding_mode: PaddingMode = "zeros",
    history: Array | None = None,
    layout: str | None = None,
    out: Array | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """Returns `pad(activation(x / sqrt(mean(x^2) + eps) * weight + bias))`.

    The mean is over each pixel's channels. See `group_norm` for the arguments.
    """
    options = (layout, kernel, eps, activation, padding, padding_mode)
    return call(table.RMS_NORM, (x, weight, bias, history), options, out, stream)


def rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    activation: str | None = None,
    layout: str | None = None,
    out: tuple[Array | None, ...] | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Any:
    """Returns (dx, dweight, dbias) of an unpadded `rms_norm`, through its activation."""
    options = (layout, kernel, eps, activation)
    return call(table.RMS_NORM_BACKWARD, (dy, x, weight, bias), options, out, stream)


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
    padding: Padding = 0,
    padding_mode: PaddingMode = "zeros",
    history: Array | None = None,
    layout: str | None = None,
    out: Array | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """Returns `pad(activation((x - mean) / sqrt(var + eps) * weight + bias))`.

    The statistics are over each pixel's channels. For torch's last axis, name it in `layout`, as in
    "NWC". See `group_norm` for the arguments.
    """
    options = (layout, kernel, eps, activation, padding, padding_mode)
    return call(table.LAYER_NORM, (x, weight, bias, history), options, out, stream)


def layer_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
    layout: str | None = None,
    out: tuple[Array | None, ...] | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Any:
    """Returns (dx, dweight, dbias) of an unpadded `layer_norm`, through its activation."""
    options = (layout, kernel, eps, activation)
    return call(table.LAYER_NORM_BACKWARD, (dy, x, weight, bias), options, out, stream)


def batch_norm(
    x: Array,
    mean: Array,
    var: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    residual: Array | None = None,
    activation: str | None = None,
    layout: str | None = None,
    out: Array | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """Returns `activation((x - mean) / sqrt(var + eps) * weight + bias + residual)`.

    This is BatchNorm at inference. `x` has 2 to 5 axes. `out` may be exactly `x` or `residual`.
    """
    options = (layout, kernel, eps, activation)
    return call(table.BATCH_NORM, (x, mean, var, weight, bias, residual), options, out, stream)


def batch_norm_training(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    momentum: float = 0.1,
    residual: Array | None = None,
    activation: str | None = None,
    layout: str | None = None,
    out: tuple[Array | None, ...] | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Any:
    """`batch_norm` with the batch's own statistics. Returns (y, mean, rstd).

    `mean` and `rstd`, which is 1 / sqrt(var + eps), are float32 [C].

    Args:
        running_mean, running_var: Updated in place as torch does it, to
            (1 - momentum) * old + momentum * new, with the unbiased variance.
    """
    inputs = (x, weight, bias, residual, running_mean, running_var)
    options = (layout, kernel, eps, activation, momentum)
    return call(table.BATCH_NORM_TRAINING, inputs, options, out, stream)


def batch_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    mean: Array | None = None,
    rstd: Array | None = None,
    eps: float = 1e-5,
    residual: Array | None = None,
    activation: str | None = None,
    frozen_stats: bool = False,
    layout: str | None = None,
    out: tuple[Array | None, ...] | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Any:
    """Returns (dx, dweight, dbias) of a BatchNorm, and dresidual too if `residual` is given.

    Args:
        mean, rstd: From `batch_norm_training`. Pass both, or neither to have them calculated.
        frozen_stats: Treats them as constants, which gives the gradient of `batch_norm`.
    """
    inputs = (dy, x, weight, bias, mean, rstd, residual)
    options = (layout, kernel, eps, activation, frozen_stats)
    return call(table.BATCH_NORM_BACKWARD, inputs, options, out, stream)
