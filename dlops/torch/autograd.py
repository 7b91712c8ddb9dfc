"""Connects `dlops.gradients` to torch's autograd."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dlops import gradients
from dlops.frameworks.torch import is_forward_ad_enabled
from dlops.ops.table import Op, Settings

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


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, ctx.op, ctx.settings, *tensors = inputs
    results = output if isinstance(output, tuple) else (output,)
    saved = gradients.saved_for_backward(ctx.op, ctx.settings, tensors, results)
    ctx.names = tuple(saved)
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)
    if ctx.op.kind == "batch_norm_training":
        ctx.mark_non_differentiable(*results[1:])


def _backward(ctx: Any, dy: Any, *others: Any) -> tuple[Any, ...]:
    op = ctx.op
    if dy is None and all(other is None for other in others):
        return (None,) * (3 + len(op.inputs))
    saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    wanted = {name for name, need in zip(op.inputs, ctx.needs_input_grad[3:], strict=True) if need}
    # The saved tensors already have the types that autocast gave the forward op.
    is_autocasting = torch._C._is_any_autocast_enabled()
    with torch._C._DisableAutocast() if is_autocasting else contextlib.nullcontext():
        return (None,) * 3 + tuple(gradients.backward(op, ctx.settings, saved, dy, wanted, _Glue()))


class Dlops(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, op: Op, settings: Settings, *inputs: Any) -> Any:
        output = forward(op, settings, inputs)
        _remember(ctx, (forward, op, settings, *inputs), output)
        return output

    backward = staticmethod(_backward)


class _Transformable(torch.autograd.Function):
    """The form that `torch.func` needs. It costs more host time, so other calls avoid it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(forward: Forward, op: Op, settings: Settings, *inputs: Any) -> Any:
        return forward(op, settings, inputs)

    setup_context = staticmethod(_remember)
    backward = staticmethod(_backward)


def is_needed(op: Op, inputs: Sequence[Any]) -> bool:
    if gradients.is_constant(op):
        return False
    # A Function refuses a tangent, which a plain call would silently drop.
    return is_forward_ad_enabled() or (
        torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
    )


def apply(forward: Forward, op: Op, settings: Settings, inputs: Sequence[Any]) -> Any:
    function: Any = _Transformable if torch._C._are_functorch_transforms_active() else Dlops
    return function.apply(forward, op, settings, *inputs)
