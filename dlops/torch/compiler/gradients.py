"""The backward ops, as nodes of `dlops.graph`. See `aten` for what a translation is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dlops.graph import Node, build, gradients
from dlops.graph.gradients import ChannelSum, NormGradient, WeightGradient
from dlops.graph.sizes import Dim

from .aten import require

Results = list[Node | None]


def _rounded(total: Node, like: Node) -> Node:
    """In a node of its own, which a rule drops if float32 is wanted after all."""
    return build.convert(total, like.dtype)


def convolution(
    dy: Node,
    x: Node,
    weight: Node,
    bias_shape: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
    wanted: Sequence[bool],
) -> Results:
    options = (*stride, *padding, *dilation, *output_padding, groups)
    require(all(isinstance(n, int) for n in options), "its geometry is not fixed")
    require(3 <= x.rank <= 5, "x does not have 3 to 5 axes")
    stride, pairs = build.per_axis(stride, x), build.pairs(padding, x)
    geometry = stride, pairs, build.per_axis(dilation, x), groups
    if transposed:
        extras = zip(build.per_axis(output_padding, x), stride, strict=True)
        require(all(extra < step for extra, step in extras), "output_padding reaches the stride")
        dx = build.conv(dy, weight, stride=stride, padding=pairs, dilation=dilation, groups=groups)
    else:
        dx = gradients.DataGradient(*geometry, x.shape)(dy, weight)
    dweight = WeightGradient(*geometry, weight.shape)(*((dy, x) if transposed else (x, dy)))
    return [dx, _rounded(dweight, x), _rounded(ChannelSum(1)(dy), dy)]


def linear_weight(a: Node, b: Node) -> Node:
    """`aten.mm`, where both operands have the long axis outermost."""
    op = WeightGradient((), (), (), 1, (a.shape[0], b.shape[1]))
    return _rounded(op(b, build.swap_axes(a, 0, 1)), b)


def channel_sum(
    axis: int, x: Node, dims: Sequence[int], keepdim: bool = False, dtype: Any = None
) -> Node:
    """`aten.sum`, where only `axis` is left. Its `dtype` can only be float32."""
    summed = {dim % x.rank for dim in dims}
    shape = [1 if a in summed else n for a, n in enumerate(x.shape) if keepdim or a not in summed]
    total = ChannelSum(axis)(x)
    return build.reshape(total if dtype else _rounded(total, x), shape)


def _of_identity(x: Node, dy: Node, weight: Node | None, axis: int, kind: Any = None) -> Node:
    """The backward op of a BatchNorm that normalises nothing sums each channel as it writes dx."""
    channels: Any = x.shape[axis]
    require(isinstance(channels, int), "the number of its channels is not fixed")
    op = gradients.BatchNormGradient(eps=0.0, activation=kind, axis=axis, frozen_stats=True)
    mean, rstd = (build.constant(np.full(channels, n, np.float32)) for n in (0, 1))
    return op(x, dy, weight, mean=mean, rstd=rstd)


def activation(kind: Any, axis: int, dy: Node, x: Node, *_: Any, **__: Any) -> Node:
    return _of_identity(x, dy, None, axis, kind)


def scale(dy: Node, x: Node, weight: Node, axis: int, dtype: Any) -> Results:
    dx = _of_identity(x, dy, build.reshape(weight, (x.shape[axis],)), axis)
    return [dx, build.along(dx.with_options(result=gradients.DWEIGHT), axis, x.rank)]


def _all_results(op: NormGradient, *inputs: Node | None, **named: Node | None) -> Results:
    dx = op(*inputs, **named)
    return [dx.with_options(result=index) for index in range(3 + ("residual" in dx.inputs))]


def batch_norm(
    dy: Node,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    *,
    types: Any,
    mean: Node,
    residual: Node | None,
    rstd: Node | None = None,
    var: Node | None = None,
    **options: Any,
) -> Results:
    if var is not None:
        rstd = build.apply("rsqrt", build.apply("add", var, options["eps"], dtype="float32"))
    op = gradients.BatchNormGradient(frozen_stats=var is not None, **options)
    return _all_results(op, x, dy, weight, bias, mean=mean, rstd=rstd, residual=residual)


def group_norm(dy: Node, x: Node, *affine: Any, types: Any, groups: Dim, **options: Any) -> Results:
    require(isinstance(groups, int), "the number of its groups is not fixed")
    op = gradients.GroupNormGradient(num_groups=groups, **options)  # type: ignore[arg-type]
    return _all_results(op, x, dy, *affine)


def layer_norm(dy: Node, x: Node, *affine: Any, types: Any, **options: Any) -> Results:
    return _all_results(gradients.LayerNormGradient(axis=x.rank - 1, **options), x, dy, *affine)
