"""Functions and layers that importers meet, written with the graph's own ops."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from dlops.errors import UnsupportedError
from dlops.graph import build, layers, movement, selections, sizes
from dlops.graph.build import Operand, PerAxis, apply
from dlops.graph.nodes import Node

_HIGHEST_POWER = 16
_MOST_PHASES = 8  # each takes a launch
_BASE = 4096


def power(x: Node, exponent: float) -> Node:
    """Whole and half exponents must be small: they multiply, which keeps signs and precision."""
    if math.isfinite(exponent) and exponent * 2 % 1:  # a negative base has no such power
        logarithm = apply("log", x, dtype="float32")
        return apply("exp", apply("mul", logarithm, exponent), dtype=x.dtype)
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if not 1 <= abs(exponent) <= _HIGHEST_POWER:
        raise UnsupportedError(f"a program has no power of {exponent}")
    if exponent < 0:
        return apply("div", 1, power(x, -exponent))
    if exponent % 1:
        return apply("mul", power(x, exponent - 0.5), apply("sqrt", x))
    if exponent == 1:
        return x
    half = power(x, exponent // 2)
    return apply("mul", apply("mul", half, half), x) if exponent % 2 else apply("mul", half, half)


def clamp(x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def hardsigmoid(x: Node, slope: float = 1 / 6, offset: float = 0.5) -> Node:
    return clamp(apply("add", apply("mul", x, slope), offset), 0, 1)


def hardswish(x: Node) -> Node:
    return apply("mul", x, hardsigmoid(x))


def elu(x: Node, alpha: float = 1.0, input_scale: float = 1.0) -> Node:
    below = apply("expm1", apply("mul", apply("min", x, 0), input_scale))
    return apply("add", apply("max", x, 0), apply("mul", below, alpha))


def softplus(x: Node) -> Node:
    tail = apply("log1p", apply("exp", apply("neg", apply("abs", x))))
    return apply("add", apply("max", x, 0), tail)


def mish(x: Node) -> Node:
    return apply("mul", x, apply("tanh", softplus(x)))


def size_as_tensor(size: sizes.Dim) -> Node:
    """A float32 of no axes, from a size below 2^36 that is not negative."""
    if isinstance(size, int):
        return build.constant(float(size))
    # Steps take sizes only as positions, so each digit is a view of a table of the digits.
    table = build.constant(np.arange(_BASE, dtype=np.float32))
    low, middle, high = (
        build.reshape(build.narrow(table, 0, digit, 1), ())
        for digit in (size % _BASE, size // _BASE % _BASE, size // _BASE**2)
    )
    return apply("add", apply("mul", apply("add", apply("mul", high, _BASE), middle), _BASE), low)


def _count(x: Node, axes: Sequence[int]) -> Node:
    reduced = {build.axis_of(x, axis) for axis in axes}
    return size_as_tensor(sizes.product(x.shape[axis] for axis in reduced))


def total(x: Node, axes: Sequence[int]) -> Node:
    """The sum, in float32. The axes stay, with extent 1."""
    return apply("mul", build.mean(x, axes), _count(x, axes))


def variance(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    """In float32. The axes stay, with extent 1."""
    centred = apply("sub", x, build.mean(x, axes), dtype="float32")
    result = build.mean(apply("mul", centred, centred), axes)
    if correction == 0:
        return result
    count = _count(x, axes)
    return apply("div", apply("mul", result, count), apply("relu", apply("sub", count, correction)))


def log_softmax(x: Node, axis: int) -> Node:
    scores = apply("sub", x, selections.largest(x, [axis]), dtype="float32")
    return apply("sub", scores, apply("log", total(apply("exp", scores), [axis])), dtype=x.dtype)


def softmax_or_zeros(x: Node, axis: int) -> Node:
    """Zeros where every score is -inf."""
    lowest = float(np.finfo(np.float32).min)
    is_hidden = clamp(apply("sub", lowest, selections.largest(x, [axis]), dtype="float32"), 0, 1)
    weights = apply("neg", build.softmax(x, axis), dtype="float32")
    # A slope is ignored above zero, so a hidden row's NaN becomes 1.
    or_ones = apply("leaky_relu", apply("sub", apply("mul", is_hidden, 2), 1), weights)
    return apply("sub", or_ones, is_hidden, dtype=x.dtype)


def without_axes(x: Node, axes: Sequence[int]) -> Node:
    """Drops axes of extent 1."""
    dropped = {build.axis_of(x, axis) for axis in axes}
    return build.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def tile(x: Node, repeats: Sequence[sizes.Dim]) -> Node:
    """NumPy's."""
    x = build.with_rank(x, max(x.rank, len(repeats)))
    pairs = [*zip([1] * (x.rank - len(repeats)) + [*repeats], x.shape, strict=True)]
    if all(1 in pair for pair in pairs):
        return build.broadcast_to(x, [count * size for count, size in pairs])
    spaced = build.reshape(x, [n for _, size in pairs for n in (1, size)])
    repeated = build.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return build.reshape(repeated, [count * size for count, size in pairs])


def space_to_depth(x: Node, factors: PerAxis) -> Node:
    """torch's `pixel_unshuffle`, with a factor for each spatial axis."""
    cell = build.per_axis(factors, x)
    space = [size // factor for size, factor in zip(x.shape[2:], cell, strict=True)]
    split = build.reshape(x, (*x.shape[:2], *(n for p in zip(space, cell, strict=True) for n in p)))
    moved = build.permute(split, movement.inverse(build.shuffle_axes(len(cell))))
    return build.reshape(moved, (x.shape[0], x.shape[1] * math.prod(cell), *space))


def _cubic_weight(distance: float, a: float) -> float:
    if distance <= 1:
        return ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return a * (((distance - 5) * distance + 8) * distance - 4)


def bicubic(x: Node, factors: Sequence[int], a: float = -0.75) -> Node:
    """torch's, by whole factors. Each place within a cell is a sum of four shifted images."""
    if max(factors) > _MOST_PHASES:
        raise UnsupportedError(f"a bicubic resize has factors of at most {_MOST_PHASES}")
    dtype, last = x.dtype, x.rank - 1
    for axis, factor in enumerate(factors, 2):
        extent, phases = x.shape[axis], []
        padded = build.pad(x, [(2, 2), *[(0, 0)] * (last - axis)], "replicate")
        for phase in range(factor):
            centre = (phase + 0.5) / factor + 1.5
            taps = (
                (build.narrow(padded, axis, at, extent), _cubic_weight(abs(at - centre), a))
                for at in range(int(centre) - 1, int(centre) + 3)
            )
            first, *others, final = (apply("mul", *tap, dtype="float32") for tap in taps)
            total = reduce(partial(apply, "add"), others, first)
            phases.append(apply("add", total, final, dtype=dtype if axis == last else "float32"))
        spaced = (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :])
        cells = build.concat([build.reshape(each, spaced) for each in phases], axis + 1)
        x = build.reshape(cells, movement.with_extent(x.shape, axis, extent * factor))
    return x


def attention(q: Node, k: Node, v: Node, scale: float, mask: Node | None = None) -> Node:
    """[..., tokens, size] each. The mask is added to the scores."""
    if mask is not None and mask.dtype != q.dtype:
        mask = build.convert(mask, "float32")
    return layers.Attention(scale)(q, k, v, mask)
