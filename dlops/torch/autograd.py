"""Connects `dlops.gradients` to torch's autograd."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dlops import _core, gradients
from dlops.frameworks.torch import is_forward_ad_enabled
from dlops.ops.table import Op, Options, Settings

Forward = Callable[[Op, Settings, tuple[Any, ...]], Any]


class _Glue:
    def float32(self, x: Any) -> Any:
        return x.float()

    def cast(self, x: Any, like: Any) -> Any:
        return x.to(like.dtype)

    def sum(self, x: Any, axes: Sequence[int]) -> Any:
        return x.sum(axes, dtype=torch.float32)

    def concatenate(self, parts: Sequence[Any], axis: int) -> Any:
        return torch.cat(list(parts), axis)

    def flip(self, x: Any, axis: int) -> Any:
        return x.flip(axis)

    def repeat(self, x: Any, count: int, axis: int) -> Any:
        return x.repeat_interleave(count, axis)

    def zero_pad(self, x: Any, before: int, after: int, axis: int) -> Any:
        return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - axis) + (before, after))

    def activation_backward(self, dy: Any, z: Any, activation: str) -> Any:
        if activation == "relu":
            return torch.ops.aten.threshold_backward(dy, z, 0)
        if activation != "silu":
            approximate = "tanh" if activation == "gelu_tanh" else "none"
            return torch.ops.aten.gelu_backward(dy, z, approximate=approximate)
        if not torch.is_grad_enabled():
            return torch.ops.aten.silu_backward(dy, z)  # which has no derivative of its own
        gate = torch.sigmoid(z)
        return dy * gate * (1 + z * (1 - gate))


_GLUE = _Glue()


def _remember(ctx: Any, op: Op, settings: Settings, inputs: Sequence[Any], output: Any) -> None:
    results = output if isinstance(output, tuple) else (output,)
    saved = gradients.saved_for_backward(op, settings, inputs, results)
    ctx.call = op, settings, tuple(saved)
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)
    if op.kind == "batch_norm_training":
        ctx.mark_non_differentiable(*results[1:])


def _backward(ctx: Any, dy: Any, *others: Any) -> tuple[Any, ...]:
    op, settings, names = ctx.call
    needs = ctx.needs_input_grad
    if dy is None and all(other is None for other in others):
        return (None,) * len(needs)
    if torch._C._is_any_autocast_enabled():  # the saved tensors already have the forward op's types
        with torch._C._DisableAutocast():
            return _backward(ctx, dy, *others)
    saved = dict(zip(names, ctx.saved_tensors, strict=True))
    leading = len(needs) - len(op.inputs)
    wanted = set(itertools.compress(op.inputs, needs[leading:]))
    return (*[None] * leading, *gradients.backward(op, settings, saved, dy, wanted, _GLUE))


@functools.lru_cache(maxsize=1024)
def _settle(op: Op, options: Options, first_ndim: int, second_ndim: int | None) -> Settings:
    return op.settle(options, (first_ndim, second_ndim))


class Dlops(torch.autograd.Function):
    """Runs the op directly, on plain tensors."""

    @staticmethod
    def forward(ctx: Any, op: Op, options: Options, *inputs: Any) -> Any:
        output = _core.run(op, inputs, options, None, None, False)  # which checks the options
        ndims = inputs[0].ndim, inputs[1].ndim if "weight_layout" in op.options else None
        try:
            settings = _settle(op, options, *ndims)
        except TypeError:  # an option is a list
            settings = op.settle(options, ndims)
        _remember(ctx, op, settings, inputs, output)
        return output

    backward = staticmethod(_backward)


# Function.apply only adds what `torch.func` needs.
apply_eagerly: Any = super(torch.autograd.Function, Dlops).apply


class DispatchedDlops(torch.autograd.Function):
    """Runs the op through `forward`, where a tracer, a subclass or `torch.func` can see it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(forward: Forward, op: Op, settings: Settings, *inputs: Any) -> Any:
        return forward(op, settings, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, op, settings, *tensors = inputs
        _remember(ctx, op, settings, tensors, output)

    backward = staticmethod(_backward)


def is_needed(op: Op, inputs: Sequence[Any]) -> bool:
    if gradients.is_constant(op):
        return False
    if torch.is_grad_enabled():
        for x in inputs:
            if getattr(x, "requires_grad", False):
                return True
    return is_forward_ad_enabled()  # a Function refuses a tangent, which a plain call would drop


def apply(forward: Forward, op: Op, settings: Settings, inputs: Sequence[Any]) -> Any:
    return DispatchedDlops.apply(forward, op, settings, *inputs)  # type: ignore[no-untyped-call]
