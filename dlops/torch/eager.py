"""Autograd for plain tensors outside any trace. A deep net is bound by the host unless this is
short, so all that does not depend on the data is worked out once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled

from dlops import _core, dispatch, gradients
from dlops.frameworks.torch import intercepts
from dlops.gradients import WITH_STATISTICS, tape
from dlops.ops.table import Op, Options
from dlops.torch import autocast, autograd
from dlops.torch.autocast import CONVS, WEIGHT
from dlops.torch.glue import GLUE
from dlops.torch.order import GradientOrder

_is_grad_enabled, _is_compiling = torch.is_grad_enabled, torch.compiler.is_dynamo_compiling


class _Backward:
    """The backward pass of the calls that agree in all these arguments."""

    def __init__(
        self,
        op: Op,
        options: Options,
        needs_input_grad: tuple[bool, ...],
        types: tuple[type, ...],
        first_shape: tuple[int, ...],
        first_strides: tuple[int, ...],
        second_shape: Sequence[int] | None,
        leaf_dtype: torch.dtype | None,
    ) -> None:
        ndims = len(first_shape), None if second_shape is None else len(second_shape)
        self.op, self.settings = op, op.settle(options, ndims)
        self.order = GradientOrder(op, self.settings, first_shape, first_strides, second_shape)
        self.wanted = autograd.wanted_inputs(op, needs_input_grad)
        slots = gradients.saved_slots(op, self.settings.get("activation"))
        kept = {name: s for name, s in slots if s >= len(types) or types[s] is not type(None)}
        self.names, self.slots = tuple(kept), tuple(kept.values())
        self.replay: Callable[..., Sequence[Any]] = self._record

    def _record(self, *arguments: Any) -> Sequence[Any]:
        # A tape would fix the number of groups in norm_stats, which the signature does not hold.
        recorded = None if "norm_stats" in self.names else tape.record(self._rule, arguments, GLUE)
        self.replay = recorded or functools.partial(self._rule, GLUE, dispatch.call)
        return self.replay(*arguments)

    def _rule(self, glue: Any, call: Any, dy: Any, weight_out: Any, *saved: Any) -> Sequence[Any]:
        named = dict(zip(self.names, saved, strict=True))
        step = gradients.Step(self.settings, named, dy, self.wanted, glue, weight_out, call)
        return gradients.backward(self.op, step)

    def run_rule(
        self, dy: Any, saved: Sequence[Any], leaf: Any, others: Sequence[Any]
    ) -> Sequence[Any]:
        """Through calls that autograd and tracers see."""
        named = dict(zip(self.names, saved, strict=True))
        if leaf is not None and leaf.dtype != named["weight"].dtype and _is_grad_enabled():
            # Autograd did not see the cast. Adding zero connects its result to the leaf.
            named["weight"] = named["weight"] + (leaf - leaf.detach()).to(named["weight"].dtype)
        return autograd.run_rule(self.op, self.settings, named, dy, self.wanted, others)


_cached_backward = functools.lru_cache(maxsize=4096)(_Backward)


class Dlops(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: tuple[Any, ...], *inputs: Any) -> Any:
        op, options, weight_dtype, statistics = request
        needs, leaf = ctx.needs_input_grad, None
        if op.kind in CONVS and needs[1 + WEIGHT] and inputs[WEIGHT].is_leaf:
            leaf = inputs[WEIGHT]
        if weight_dtype is not None:
            inputs = (inputs[0], inputs[WEIGHT].to(dtype=weight_dtype), *inputs[WEIGHT + 1 :])
        output = _core.run(op, inputs, options, None, None, False)  # which checks the options

        signature = (
            op,
            options,
            needs,
            tuple(map(type, inputs)),
            inputs[0].shape,
            inputs[0].stride(),
            inputs[1].shape if "weight_layout" in op.options else None,
            None if leaf is None else leaf.dtype,
        )
        try:
            backward = _cached_backward(*signature)
        except TypeError:  # an option is a list
            backward = _Backward(*signature)
        ctx.call = backward, leaf
        tensors = inputs + output if type(output) is tuple else (*inputs, output)
        ctx.save_for_backward(*map(tensors.__getitem__, backward.slots))
        ctx.set_materialize_grads(False)
        if statistics is None:
            return output
        statistics += output[1:]
        return output[0]

    @staticmethod
    def backward(ctx: Any, dy: Any, *others: Any) -> tuple[Any, ...]:
        backward, leaf = ctx.call
        if dy is None and all(other is None for other in others):
            return (None,) * len(ctx.needs_input_grad)
        dy = backward.order.of_result(dy)
        if (
            others
            or _is_compiling()
            or _is_grad_enabled()
            or intercepts()
            or type(dy) is not torch.Tensor
        ):
            first, *rest = backward.run_rule(dy, ctx.saved_tensors, leaf, others)
        else:
            # With the leaf's own type and strides, autograd keeps the gradient without a copy.
            weight_out = None if leaf is None else torch.empty_like(leaf)
            first, *rest = backward.replay(dy, weight_out, *ctx.saved_tensors)
        return None, backward.order.of_input(first), *rest


# Function.apply only adds what `torch.func` needs.
_apply: Any = super(torch.autograd.Function, Dlops).apply


def apply(op: Op, inputs: tuple[Any, ...], options: Options) -> Any:
    weight_dtype = None
    if _is_any_autocast_enabled():
        inputs, weight_dtype = autocast.cast(op, inputs, spare_weight=op.kind in CONVS)
    if op not in WITH_STATISTICS:
        return _apply((op, options, weight_dtype, None), *inputs)
    statistics: list[Any] = []  # constants, which would cost time as outputs of the Function
    return _apply((op, options, None, statistics), *inputs), *statistics
