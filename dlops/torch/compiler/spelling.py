"""Other spellings of the ops that torch's tracer would take apart beyond recognition.

It turns an interpolation into index arithmetic, an InstanceNorm into a BatchNorm of one row-major
sample, and circular padding into writes that each copy the whole tensor.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from .nodes import aten

_LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}
_PADS = ("reflect", "replicate", "circular", "constant")  # as ATen numbers them
NEAREST = {"nearest": "upsample_nearest{}d", "nearest-exact": "_upsample_nearest_exact{}d"}


def _aten_call(rank: int, mode: str, corners: bool, scales: Any) -> tuple[str, list[Any]]:
    """The op's name, and its arguments after the sizes."""
    scales = scales or [None] * rank
    if mode in NEAREST:
        return NEAREST[mode].format(rank), [*scales]
    return f"upsample_{mode}{rank}d", [corners, *scales]


def _run(x: torch.Tensor, shape: Sequence[int], scales: Any, mode: str, corners: bool) -> Any:
    name, options = _aten_call(len(shape), mode, corners, scales)
    return getattr(aten, name).default(x, shape, *options)


def _fake(x: torch.Tensor, shape: Sequence[int], *_: Any) -> torch.Tensor:
    memory_format = torch._prims_common.suggest_memory_format(x)
    result = (*x.shape[:2], *shape)
    return torch.empty(result, dtype=x.dtype, device=x.device, memory_format=memory_format)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.call = inputs[0].shape, *inputs[1:]


def _gradient(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
    source, shape, scales, mode, corners = ctx.call
    name, options = _aten_call(len(shape), mode, corners, scales)
    return getattr(aten, f"{name}_backward").default(dy, shape, source, *options), *[None] * 4


def _resample(x: torch.Tensor, *options: Any) -> Any:
    return _run(x, *options).contiguous(memory_format=torch._prims_common.suggest_memory_format(x))


_LIBRARY = torch.library.Library("dlops_traced", "DEF")
_LIBRARY.define(
    "interpolate(Tensor x, SymInt[] shape, float[]? scales, str mode, bool a) -> Tensor"
)
_LIBRARY.impl("interpolate", _resample, "CompositeExplicitAutograd")
INTERPOLATE = torch.ops.dlops_traced.interpolate
torch.library.register_fake(INTERPOLATE.default, _fake, lib=_LIBRARY)
torch.library.register_autograd(INTERPOLATE.default, _gradient, setup_context=_keep, lib=_LIBRARY)


def _scaled(x: torch.Tensor, scales: Sequence[float]) -> list[Any]:
    pairs = zip(x.shape[2:], scales, strict=True)
    return [n * int(f) if f == int(f) else torch.sym_int(n * f) for n, f in pairs]


def _interpolate_to(mode: str, x: torch.Tensor, size: Any, corners: bool, scales: Any) -> Any:
    return INTERPOLATE(x, _scaled(x, scales) if size is None else size, scales, mode, corners)


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Dynamo has run `F.interpolate` on these arguments, so they are valid."""
    given = scale_factor if size is None else size
    values = [*given] if isinstance(given, list | tuple) else [given] * (input.ndim - 2)
    numbers = all(isinstance(value, int | float | torch.SymInt) for value in values)
    plain = numbers and input.is_floating_point() and not antialias
    if not plain or mode not in (*NEAREST, *_LINEAR.values(), "bicubic"):
        options = mode, align_corners, recompute_scale_factor, antialias
        return F.interpolate(input, size, scale_factor, *options)
    if torch._C._is_any_autocast_enabled():  # which has rules for torch's op, and none for ours
        # The tracer takes `F.interpolate` apart before the op that has a GPU's rule.
        cell = input.new_zeros((1,) * input.ndim)
        input = input.to(_run(cell, cell.shape[2:], None, mode, False).dtype)
    size, scales = (None, [*map(float, values)]) if size is None else (values, None)
    if scales and recompute_scale_factor:
        size, scales = _scaled(input, scales), None
    return _interpolate_to(mode, input, size, bool(align_corners), scales)


def _upsample_bilinear(*args: Any, **kwargs: Any) -> Any:
    kwargs |= {"mode": "bilinear", "align_corners": True}
    return interpolate(*args, **kwargs)


def instance_norm(
    input: torch.Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    types = {p.dtype for p in (weight, bias) if p is not None}
    own = running_mean is None and running_var is None and use_input_stats
    is_mixed = types == {torch.float32} and input.dtype in (torch.float16, torch.bfloat16)
    if not own or not (types <= {input.dtype} or is_mixed):
        stats = running_mean, running_var
        return F.instance_norm(input, *stats, weight, bias, use_input_stats, momentum, eps)
    # Autocast leaves an InstanceNorm's types alone, and on a GPU a GroupNorm takes no mixed ones.
    with torch._C._DisableAutocast():
        x = input.contiguous().to(*types or [input.dtype])
        return torch.group_norm(x, x.shape[1], weight, bias, eps).to(input.dtype)


def _wrapped(input: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    axes = range(input.ndim - 1, input.ndim - 1 - len(pad) // 2, -1)
    is_plain = mode == "circular" and not value and len(pad) % 2 == 0 and 0 < len(axes) <= 3
    sides = [*zip(axes, pad[::2], pad[1::2], strict=False)]
    fits = (isinstance(n, int) and 0 <= n <= input.shape[a] for a, *pair in sides for n in pair)
    if not (is_plain and input.ndim - len(axes) in (1, 2) and all(fits)):
        return None
    for axis, before, after in sides:
        last = input.narrow(axis, input.shape[axis] - before, before)
        input = torch.cat([last, input, input.narrow(axis, 0, after)], axis)
    return input.contiguous()


def pad(*args: Any, **kwargs: Any) -> Any:
    result = _wrapped(*args, **kwargs)
    return F.pad(*args, **kwargs) if result is None else result


def respell(module: fx.GraphModule) -> None:
    """For a graph of TorchDynamo's."""
    spellings: dict[Any, Any] = {F.interpolate: interpolate, F.instance_norm: instance_norm}
    spellings |= {F.upsample: interpolate, F.upsample_nearest: interpolate}
    spellings[F.upsample_bilinear] = _upsample_bilinear
    spellings |= dict.fromkeys((F.pad, torch._C._nn.pad), pad)
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.target = spellings.get(node.target, node.target)
    module.recompile()


def decompositions() -> dict[Any, Any]:
    """For `torch.export`."""

    def nearest(mode: str, x: torch.Tensor, size: Any, scales: Any) -> Any:
        return _interpolate_to(mode, x, size, False, scales)

    def norm(x: Any, weight: Any, bias: Any, mean: Any, var: Any, *settings: Any) -> Any:
        if mean is not None or not settings[0]:
            return F.batch_norm(x, mean, var, weight, bias, *settings[:3])
        return instance_norm(x, None, None, weight, bias, *settings[:3])

    def padded(x: Any, amounts: Any, mode: str = "constant", value: Any = None) -> Any:
        result = _wrapped(x, amounts, mode, value)
        return aten._pad_enum(x, amounts, _PADS.index(mode), value) if result is None else result

    table: dict[Any, Any] = {aten.instance_norm.default: norm, aten.pad.default: padded}
    table[aten.upsample_bicubic2d.vec] = partial(_interpolate_to, "bicubic")
    for axes, linear in _LINEAR.items():
        table[getattr(aten, f"upsample_{linear}{axes - 2}d").vec] = partial(_interpolate_to, linear)
        for mode, name in NEAREST.items():
            table[getattr(aten, name.format(axes - 2)).vec] = partial(nearest, mode)
    return table
