"""Each ATen op that a program can hold, as nodes of `dlops.graph`.

A translation has its op's arguments, with nodes for tensors and `Dim`s for sizes. It raises
`NoProgramError` for a form that it lacks. It gives None for one of several results that it lacks.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from dlops.graph import Node, build, compound, layers, selections, sizes
from dlops.graph.nodes import Array
from dlops.graph.rules.rewriting import values_of
from dlops.graph.sizes import Dim

from . import spelling
from .nodes import TYPES, aten

Translation = TypeVar("Translation", bound=Callable[..., Any])

TRANSLATIONS: dict[Any, Callable[..., Any]] = {}
_FACTORS = range(1, 65)  # of an upsample
_NO_END = 2**62  # a slice's end from here on means the axis's


class NoProgramError(Exception):
    """The node must run on torch. The message is the reason."""


def translates(*ops: Any) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NoProgramError(reason)


def _count(shape: Sequence[Dim]) -> int:
    count = sizes.product(shape)
    require(isinstance(count, int), "the number of its terms is not fixed")
    return count  # type: ignore[return-value]


# Views and copies

TRANSLATIONS |= dict.fromkeys((aten.view, aten._unsafe_view, aten.reshape), build.reshape)
TRANSLATIONS[aten.permute] = build.permute
TRANSLATIONS[aten.transpose] = lambda x, a, b: build.swap_axes(x, a, b) if x.rank else x


@translates(aten.alias, aten.detach, aten.clone, aten.lift_fresh_copy)
def _same(x: Node, **_: Any) -> Node:
    return x


@translates(aten._to_copy, torch.ops.prims.convert_element_type)
def _to(x: Node, dtype: torch.dtype | None = None, **_: Any) -> Node:
    return x if dtype is None else build.convert(x, TYPES[dtype])


@translates(aten.copy)
def _copy(x: Node, source: Node, non_blocking: bool = False) -> Node:
    return build.broadcast_to(build.convert(source, x.dtype), x.shape)


@translates(aten.t)
def _t(x: Node) -> Node:
    return build.permute(x, range(x.rank)[::-1])


@translates(aten.expand)
def _expand(x: Node, shape: Sequence[Dim], implicit: bool = False) -> Node:
    own = build.with_rank(x, len(shape)).shape
    return build.broadcast_to(x, [a if b == -1 else b for a, b in zip(own, shape, strict=True)])


@translates(aten.squeeze)
def _squeeze(x: Node, dim: int | Sequence[int] | None = None) -> Node:
    named = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis % max(x.rank, 1) for axis in named}
    return build.reshape(x, [n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes])


@translates(aten.unsqueeze)
def _unsqueeze(x: Node, dim: int) -> Node:
    axis = dim % (x.rank + 1)
    return build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _bounds(extent: Dim, start: Dim | None, end: Dim | None) -> tuple[Dim, Dim]:
    def clamped(index: Dim) -> Dim:
        if isinstance(index, int):
            if index == 0 or index >= _NO_END:
                return extent if index else 0
            return sizes.minimum(index, extent) if index > 0 else sizes.maximum(extent + index, 0)
        # It counts from the end where it is negative.
        from_end = -sizes.maximum(sizes.minimum(index, 0), -1)
        return sizes.maximum(sizes.minimum(index + from_end * extent, extent), 0)

    first, last = clamped(start or 0), extent if end is None else clamped(end)
    return first, last if first == 0 or last == extent else sizes.maximum(last, first)


@translates(aten.slice)
def _slice(
    x: Node, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Node:
    require(isinstance(step, int), "its step is not fixed")
    first, last = _bounds(x.shape[dim], start, end)
    return build.narrow(x, dim, first, (last - first + step - 1) // step, step)


@translates(aten.select)
def _select(x: Node, dim: int, index: Dim) -> Node:
    start = index if isinstance(index, int) and index >= 0 else index % x.shape[dim]
    return _squeeze(build.narrow(x, dim, start, 1), dim)


@translates(aten.split_with_sizes)
def _split_with_sizes(x: Node, counts: Sequence[Dim], dim: int = 0) -> list[Node]:
    return [build.narrow(x, dim, sum(counts[:i]), count) for i, count in enumerate(counts)]


@translates(aten.split)
def _split(x: Node, count: Dim, dim: int = 0) -> list[Node]:
    extent, step = _count([x.shape[dim]]), _count([count])
    return _split_with_sizes(x, [min(step, extent - at) for at in range(0, extent, step)], dim)


@translates(aten.unbind)
def _unbind(x: Node, dim: int = 0) -> list[Node]:
    return [_select(x, dim, index) for index in range(_count([x.shape[dim]]))]


@translates(aten.flip)
def _flip(x: Node, dims: Sequence[int]) -> Node:
    for dim in dims:
        x = build.narrow(x, dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@translates(aten.roll)
def _roll(x: Node, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Node:
    y = x if dims else build.reshape(x, [-1])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        y = selections.roll(y, shift, dim)
    return build.reshape(y, x.shape)


@translates(aten.channel_shuffle)
def _channel_shuffle(x: Node, groups: int) -> Node:
    split = build.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return build.reshape(build.swap_axes(split, 1, 2), x.shape)


def _known(x: Node) -> Array:
    """Indices or a mask. A program takes no tensor of their types, so they are constants."""
    values = values_of(x)
    require(values is not None, "its indices or its mask are computed")
    return np.asarray(values)


@translates(aten.index_select)
def _index_select(x: Node, dim: int, index: Node) -> Node:
    require(np.all(_known(index) >= 0), "an index is negative")
    return selections.take(x, _known(index).reshape(-1), dim)


@translates(aten.index)
def _index(x: Node, indices: Sequence[Node | None]) -> Node:
    given = {axis: _known(index) for axis, index in enumerate(indices) if index is not None}
    (axis, values), *others = given.items()
    require(not others and values.itemsize > 1, "it takes a mask, or indices for several axes")
    return selections.take(x, values, axis)


@translates(aten.where)
def _where(mask: Node, a: Any, b: Any) -> Node:
    require(all(isinstance(x, Node | int | float) for x in (a, b)), "a size is its operand")
    return selections.where(_known(mask), a, b)


TRANSLATIONS[aten.masked_fill] = lambda x, mask, value: _where(mask, value, x)


@translates(aten.cat)
def _cat(parts: Sequence[Node], dim: int = 0) -> Node:
    kept = [part for part in parts if 0 not in part.shape]
    types = {part.dtype for part in kept}
    dtype = types.pop() if len(types) == 1 else "float32"
    return build.concat([build.convert(part, dtype) for part in kept], dim)


@translates(aten.stack)
def _stack(parts: Sequence[Node], dim: int = 0) -> Node:
    return _cat([_unsqueeze(part, dim) for part in parts], dim)


@translates(aten.slice_scatter)
def _slice_scatter(
    x: Node, part: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Node:
    require(step == 1, "its step is not 1")
    first, last = _bounds(x.shape[dim], start, end)
    before, after = build.narrow(x, dim, 0, first), build.narrow(x, dim, last, x.shape[dim] - last)
    return _cat([before, build.convert(part, x.dtype), after], dim)


@translates(aten.select_scatter)
def _select_scatter(x: Node, part: Node, dim: int, index: Dim) -> Node:
    start = index % x.shape[dim]
    return _slice_scatter(x, _unsqueeze(part, dim % x.rank), dim, start, start + 1)


TRANSLATIONS[aten.repeat] = compound.tile


def _pad(mode: str, x: Node, amounts: Sequence[Dim], value: float = 0.0) -> Node:
    pairs = [*zip(amounts[-2::-2], amounts[::-2], strict=True)]
    if mode == "constant":  # which crops where an amount is negative
        for axis, pair in enumerate(pairs, x.rank - len(pairs)):
            before, after = (sizes.maximum(-n, 0) for n in pair)
            x = build.narrow(x, axis, before, x.shape[axis] - before - after)
        pairs = [(sizes.maximum(a, 0), sizes.maximum(b, 0)) for a, b in pairs]
    require(isinstance(value, int | float), "its value is not fixed")
    return build.pad(x, pairs, mode, float(value))


TRANSLATIONS[aten.constant_pad_nd] = partial(_pad, "constant")
for _rank in (1, 2, 3):
    TRANSLATIONS[getattr(aten, f"reflection_pad{_rank}d")] = partial(_pad, "reflect")
    TRANSLATIONS[getattr(aten, f"replication_pad{_rank}d")] = partial(_pad, "replicate")


@translates(aten.pixel_shuffle)
def _pixel_shuffle(x: Node, factor: int) -> Node:
    require(x.rank == 4, "x does not have 4 axes")
    return build.depth_to_space(x, factor)


@translates(aten.pixel_unshuffle)
def _pixel_unshuffle(x: Node, factor: int) -> Node:
    require(x.rank == 4, "x does not have 4 axes")
    return compound.space_to_depth(x, factor)


def _filled(shape: Sequence[Dim], value: Any, **_: Any) -> Node:
    require(isinstance(value, Node | int | float), "its value is not fixed")
    return build.broadcast_to(
        value if isinstance(value, Node) else build.constant(float(value)), shape
    )


for _name, _value in (("empty", [0]), ("zeros", [0]), ("ones", [1]), ("full", [])):
    TRANSLATIONS |= {
        getattr(aten, _name): lambda shape, *v, _v=_value, **_: _filled(shape, *_v, *v),
        getattr(aten, f"new_{_name}"): lambda x, shape, *v, _v=_value, **_: _filled(shape, *_v, *v),
        getattr(aten, f"{_name}_like"): lambda x, *v, _v=_value, **_: _filled(x.shape, *_v, *v),
    }
TRANSLATIONS[aten.fill] = lambda x, value: _filled(x.shape, value)

# Elementwise. The importer gives the last function the result's type.


def _wide(function: str, *operands: Any) -> Node:
    require(all(isinstance(x, Node | int | float) for x in operands), "a size is its operand")
    return build.apply(function, *operands, dtype="float32")


for (
    _name
) in "neg abs sqrt rsqrt exp expm1 log log1p sin cos tanh sigmoid erf relu silu mul".split():
    TRANSLATIONS[getattr(aten, _name)] = partial(_wide, _name)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else _wide("mul", x, factor)


@translates(aten.clamp)
def _clamp(x: Node, min: Any = None, max: Any = None) -> Node:
    x = x if min is None else _wide("max", x, min)
    return x if max is None else _wide("min", x, max)


@translates(aten.div)
def _div(a: Node, b: Any, rounding_mode: str | None = None) -> Node:
    require(rounding_mode is None, "it rounds")
    return _wide("div", a, b)


@translates(aten.pow)
def _pow(x: Node, exponent: Any) -> Node:
    if isinstance(exponent, Node) and (values := values_of(exponent)) is not None:
        require(values.size == 1 and exponent.rank <= getattr(x, "rank", 0), "its exponents differ")
        exponent = values.item()
    require(isinstance(x, Node) and isinstance(exponent, int | float), "its exponent is not fixed")
    return compound.power(x, exponent)


@translates(aten.elu)
def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return _scaled(compound.elu(x, alpha, input_scale), scale)


@translates(aten.softplus)
def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Any:
    require(threshold >= 20, "its threshold shows in the result")
    return _scaled(compound.softplus(_scaled(x, beta)), 1 / beta)


@translates(aten.glu)
def _glu(x: Node, dim: int = -1) -> Node:
    values, gates = _split_with_sizes(x, [x.shape[dim] // 2] * 2, dim)
    return _wide("mul", values, _wide("sigmoid", gates))


@translates(aten.log_sigmoid_forward)
def _log_sigmoid(x: Node) -> Any:
    return _wide("neg", compound.softplus(_wide("neg", x))), None


TRANSLATIONS |= {
    aten.add: lambda a, b, alpha=1: _wide("add", a, _scaled(b, alpha)),
    aten.sub: lambda a, b, alpha=1: _wide("sub", a, _scaled(b, alpha)),
    aten.rsub: lambda a, b, alpha=1: _wide("sub", b, _scaled(a, alpha)),
    aten.addcmul: lambda x, a, b, value=1: _wide("add", x, _scaled(_wide("mul", a, b), value)),
    aten.addcdiv: lambda x, a, b, value=1: _wide("add", x, _scaled(_wide("div", a, b), value)),
    aten.log2: lambda x: _wide("mul", _wide("log", x), 1 / math.log(2)),
    aten.log10: lambda x: _wide("mul", _wide("log", x), 1 / math.log(10)),
    aten.celu: lambda x, alpha=1: compound.elu(x, alpha, 1 / alpha),
    aten.lerp: lambda a, b, weight: _wide("add", a, _wide("mul", _wide("sub", b, a), weight)),
    aten.reciprocal: lambda x: _wide("div", 1, x),
    aten.maximum: partial(_wide, "max"),
    aten.minimum: partial(_wide, "min"),
    aten.clamp_min: partial(_wide, "max"),
    aten.clamp_max: partial(_wide, "min"),
    aten.hardtanh: lambda x, low=-1, high=1: _clamp(x, low, high),
    aten.hardsigmoid: compound.hardsigmoid,
    aten.hardswish: compound.hardswish,
    aten.mish: compound.mish,
    aten.leaky_relu: lambda x, slope=0.01: _wide("leaky_relu", x, slope),
    aten._prelu_kernel: partial(_wide, "leaky_relu"),
    aten.gelu: lambda x, approximate="none": _wide(
        "gelu_tanh" if approximate == "tanh" else "gelu", x
    ),
}

# Reductions


def _axes(x: Node, dim: int | Sequence[int] | None) -> list[int]:
    require(x.rank, "x has no axes")
    return [axis % x.rank for axis in ([dim] if isinstance(dim, int) else dim or range(x.rank))]


def _reduced(x: Node, axes: Sequence[int], keepdim: bool) -> Node:
    return x if keepdim else _squeeze(x, axes)


@translates(aten.mean)
def _mean(x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return _reduced(build.mean(_to(x, dtype), _axes(x, dim)), _axes(x, dim), keepdim)


@translates(aten.sum)
def _sum(x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return _reduced(compound.total(_to(x, dtype), _axes(x, dim)), _axes(x, dim), keepdim)


@translates(aten.linalg_vector_norm)
def _norm(
    x: Node, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Node:
    require(ord in (1, 2), "its order is neither 1 nor 2")
    if ord == 1:
        return _sum(_wide("abs", x), dim, keepdim)
    return _wide("sqrt", _sum(_wide("mul", x, x), dim, keepdim))


def _extreme(pick: Callable[..., Node], x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    return _reduced(pick(x, _axes(x, dim)), _axes(x, dim), keepdim)


def _extreme_and_place(pick: Callable[..., Node], x: Node, dim: Any = None, *rest: Any) -> Any:
    require(not isinstance(dim, Node), "it compares two tensors")
    return _extreme(pick, x) if dim is None else (_extreme(pick, x, dim, *rest), None)


for _name, _pick in (("max", selections.largest), ("min", selections.smallest)):
    TRANSLATIONS[getattr(aten, f"a{_name}")] = partial(_extreme, _pick)
    TRANSLATIONS[getattr(aten, _name)] = partial(_extreme_and_place, _pick)


@translates(aten.var_mean)
def _var_mean(x: Node, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    axes, correction = _axes(x, dim), 1 if correction is None else correction
    var, mean = compound.variance(x, axes, correction), build.mean(x, axes)
    return _reduced(var, axes, keepdim), _reduced(mean, axes, keepdim)


TRANSLATIONS[aten.var] = lambda *args, **options: _var_mean(*args, **options)[0]
TRANSLATIONS[aten.std] = lambda *args, **options: _wide("sqrt", _var_mean(*args, **options)[0])


@translates(aten._weight_norm_interface)
def _weight_norm(v: Node, g: Node, dim: int = 0) -> Any:
    norm = _norm(v, 2, [axis for axis in range(v.rank) if axis != dim % v.rank], True)
    return _wide("mul", v, _wide("div", g, norm)), norm


# Layers


@translates(aten.convolution)
def _convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
) -> Node:
    _count([*stride, *padding, *dilation, *output_padding, groups])
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        return build.conv_transpose(x, weight, bias, output_padding=output_padding, **geometry)
    return build.conv(x, weight, bias, **geometry)


TRANSLATIONS |= dict.fromkeys((aten.mm, aten.bmm), build.matmul)
_FLASH = (aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_cudnn_attention)
_MOST_FLASH_SCORES = 1 << 25  # which take about as long as starting one more program
FUSED_ATTENTIONS = (
    *_FLASH,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_efficient_attention,
)
_ATTENTIONS = (aten.scaled_dot_product_attention, *FUSED_ATTENTIONS)
MATMULS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, *_ATTENTIONS)


@translates(aten.addmm, aten.baddbmm)
def _addmm(term: Node, a: Node, b: Node, *, beta: float = 1, alpha: float = 1) -> Node:
    if a.rank == 2 and term.shape == b.shape[1:] and beta == alpha == 1:
        return layers.MatMul()(a, b, term)
    product = _scaled(build.matmul(a, b), alpha)
    return _wide("add", product, _scaled(term, beta)) if beta else product


@translates(aten._softmax)
def _softmax(x: Node, dim: int, half_to_float: bool) -> Node:
    return build.softmax(build.convert(x, "float32") if half_to_float else x, dim)


@translates(aten._safe_softmax)
def _safe_softmax(x: Node, dim: int, dtype: Any = None) -> Node:
    require(dtype is None, "it converts its input")
    return compound.softmax_or_zeros(x, dim)


@translates(aten._log_softmax)
def _log_softmax(x: Node, dim: int, half_to_float: bool) -> Node:
    return compound.log_softmax(build.convert(x, "float32") if half_to_float else x, dim)


@translates(aten.scaled_dot_product_attention)
def _attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    """Only `export` keeps this op. The compiler meets torch's fused kernels in its place."""
    require(not dropout, "it has dropout")
    if is_causal:
        tokens = _count([q.shape[-2]]), _count([k.shape[-2]])
        future = build.constant(np.triu(np.full(tokens, -np.inf, np.float32), 1), q.dtype)
        mask = future if mask is None else build.apply("add", mask, future)
    scale = _count([q.shape[-1]]) ** -0.5 if scale is None else scale
    if not enable_gqa or q.shape[-3] == k.shape[-3] == v.shape[-3]:
        return compound.attention(q, k, v, scale, mask)
    heads, shared = _count([q.shape[-3]]), _count([k.shape[-3]])
    require(v.shape[-3] == shared, "its keys and values differ in their heads")

    def grouped(x: Node) -> Node:
        """The heads that share a key get an axis of their own."""
        if x.rank < 3:
            return x
        split = (shared, heads // shared) if x.shape[-3] == heads else (x.shape[-3], 1)
        return build.reshape(x, (*x.shape[:-3], *split, *x.shape[-2:]))

    y = compound.attention(grouped(q), grouped(k), grouped(v), scale, mask and grouped(mask))
    return build.reshape(y, (*y.shape[:-4], heads, *y.shape[-2:]))


def _fused_attention(op: Any, *args: Any, **named: Any) -> list[Node | None]:
    """The results after the first serve a backward pass."""
    schema = op.default._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | named
    require(not given.get("is_causal"), "torch's skips the keys that a causal mask hides")
    q, k, v = map(given.__getitem__, ("query", "key", "value"))
    if op in _FLASH:
        scores = sizes.product((*q.shape[:-1], k.shape[-2]))
        is_short = isinstance(scores, int) and scores <= _MOST_FLASH_SCORES
        require(is_short, "torch's kernel is made for this GPU, and the sequence may be long")
    mask, dropout = given.get("attn_mask") or given.get("attn_bias"), given.get("dropout_p", 0)
    y = _attention(q, k, v, mask, dropout, scale=given.get("scale"), enable_gqa=True)
    return [y, *[None] * (len(schema.returns) - 1)]


TRANSLATIONS |= {op: partial(_fused_attention, op) for op in FUSED_ATTENTIONS}


def _affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    x = x if weight is None else build.apply("mul", x, weight, dtype=x.dtype)
    return x if bias is None else build.apply("add", x, bias, dtype=x.dtype)


def _last_axes_norm(x: Node, shape: Any, weight: Any, bias: Any, eps: float, centred: bool) -> Node:
    if len(shape) == 1 and 2 <= x.rank <= 5:
        return layers.AxisNorm(eps, x.rank - 1, centred)(x, weight, bias)
    return _affine(build.normalise(x, range(-len(shape), 0), eps, centred=centred), weight, bias)


@translates(aten.native_layer_norm)
def _layer_norm(x: Node, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    return _last_axes_norm(x, shape, weight, bias, eps, True), None, None


@translates(getattr(aten, "_fused_rms_norm", None))  # the ops also serve a torch that lacks it
def _rms_norm(x: Node, shape: Any, weight: Any, eps: float | None) -> Any:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _last_axes_norm(x, shape, weight, None, eps, False), None


@translates(aten.native_group_norm)
def _group_norm(x: Node, weight: Any, bias: Any, *settings: Any) -> Any:
    groups, eps = settings[3:]
    return layers.GroupNorm(eps, _count([groups]))(x, weight, bias), None, None


@translates(aten._native_batch_norm_legit_no_training)
def _batch_norm(
    x: Node, weight: Any, bias: Any, mean: Node, var: Node, momentum: float, eps: float
) -> Any:
    return layers.BatchNorm(eps)(x, mean, var, weight, bias), None, None


@translates(aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
def _any_batch_norm(x: Node, weight: Any, bias: Any, mean: Any, var: Any, *settings: Any) -> Any:
    training, momentum, eps = settings
    require(not training, "it takes the batch's statistics")
    return (*_batch_norm(x, weight, bias, mean, var, momentum, eps), None)


@translates(spelling.INTERPOLATE)
def _interpolate(x: Node, shape: Sequence[Dim], scales: Any, mode: str, corners: bool) -> Node:
    pairs = zip(x.shape[2:], shape, strict=True)
    factors = scales or [next((f for f in _FACTORS if f * a == b), 0) for a, b in pairs]
    if mode.startswith("nearest") and all(factor in _FACTORS for factor in factors):
        return build.upsample(x, [*map(int, factors)])
    if mode == "bicubic":
        require(
            not corners and all(f in _FACTORS for f in factors), "it is bicubic, by no whole factor"
        )
        return compound.bicubic(x, [*map(int, factors)])
    require(mode != "nearest-exact", "it does not repeat whole pixels")
    options: Any = {"mode": mode if mode == "nearest" else "linear", "align_corners": corners}
    return build.resize(x, None if scales else shape, scale=scales, **options)


def _max_pool(
    x: Node, window: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> Any:
    options = {"padding": padding, "dilation": dilation, "ceil_mode": ceil}
    return build.max_pool(x, window, stride=stride or window, **options), None


def _avg_pool(
    x: Node,
    window: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Node:
    require(divisor is None, "it has a divisor of its own")
    _count([*window, *stride])
    options = {"padding": padding, "ceil_mode": ceil, "count_padding": count_padding}
    return build.avg_pool(x, window, stride=stride or window, **options)


def _adaptive_pool(pool: Callable[..., Node], x: Node, shape: Sequence[Dim]) -> Node:
    is_fixed = all(isinstance(extent, int) for extent in (*x.shape[2:], *shape))
    require(is_fixed, "its windows depend on a free axis")
    return selections.adaptive_pool(pool, x, shape)  # type: ignore[arg-type]


def _adaptive_max_pool(x: Node, shape: Sequence[Dim]) -> Any:
    if all(extent == 1 for extent in shape):
        return selections.largest(x, range(2, x.rank)), None
    return _adaptive_pool(build.max_pool, x, shape), None


def _batched(rank: int, translate: Callable[..., Any], x: Node, *args: Any) -> Any:
    if x.rank == rank + 2:
        return translate(x, *args)
    result = translate(_unsqueeze(x, 0), *args)
    return _squeeze(result, 0) if isinstance(result, Node) else (_squeeze(result[0], 0), None)


for _rank in (2, 3):
    TRANSLATIONS |= {
        getattr(aten, f"max_pool{_rank}d_with_indices"): partial(_batched, _rank, _max_pool),
        getattr(aten, f"avg_pool{_rank}d"): partial(_batched, _rank, _avg_pool),
        getattr(aten, f"adaptive_max_pool{_rank}d"): partial(_batched, _rank, _adaptive_max_pool),
        getattr(aten, f"_adaptive_avg_pool{_rank}d"): partial(
            _batched, _rank, partial(_adaptive_pool, build.avg_pool)
        ),
    }
