"""Each op's gradient, written once for torch and JAX, from dlops' backward ops and a little glue.

Statistics, as results or as arguments, get no gradient.
"""

import functools
from collections.abc import Callable, Sequence

from dlops.dispatch import Array
from dlops.gradients import conv, fused, norm
from dlops.gradients.glue import Glue, Gradients, Saved, Step
from dlops.gradients.norm_backward import norm_backward
from dlops.ops.table import OPS, Op, Settings

__all__ = [
    "WITH_STATISTICS",
    "Glue",
    "Step",
    "backward",
    "is_constant",
    "saved_for_backward",
    "saved_slots",
]

_RULES: dict[str, Callable[[Step], Gradients]] = {
    "conv": conv.conv,
    "conv_transpose": conv.conv_transpose,
    "conv_backward_data": conv.conv_backward_data,
    "conv_backward_weight": conv.conv_backward_weight,
    "fused_conv": fused.fused_conv,
    "group_norm": norm.group_norm,
    "rms_norm": norm.rms_norm,
    "layer_norm": norm.layer_norm,
    "batch_norm": norm.batch_norm,
    "batch_norm_training": norm.batch_norm_training,
    "softmax": norm.softmax,
    "copy": lambda step: {"x": step.dy},
    **{
        op.kind: functools.partial(norm_backward, op)
        for op in OPS.values()
        if op.kind.endswith("norm_backward")
    },
}
# The ops whose results after the first are statistics.
WITH_STATISTICS = frozenset((OPS["batch_norm_training"], OPS["fused_conv_with_stats"]))


def is_constant(op: Op) -> bool:
    return op.kind in ("group_norm_stats", "merge_stats")


def saved_for_backward(
    op: Op, settings: Settings, inputs: Sequence[Array], results: Sequence[Array]
) -> Saved:
    """The tensors that the op's rule reads. Holding others would waste memory, and would forbid
    writing to them in place."""
    tensors = (*inputs, *results)
    slots = saved_slots(op, settings.get("activation"))
    return {name: tensors[slot] for name, slot in slots if tensors[slot] is not None}


@functools.cache
def saved_slots(op: Op, activation: str | None) -> list[tuple[str, int]]:
    """The names of those tensors, and their places among the inputs and then the results."""
    if op.kind not in _RULES:
        return []
    names = {"out"} if op.kind == "softmax" else set(op.inputs) - set(op.mutates)
    if op.kind in ("conv", "fused_conv") and activation == "relu":
        names = names - {"bias", "residual"} | {"out"}
    elif activation is None:
        names -= {"bias", "residual"} if "conv" in op.kind else {"residual"}
    if op.kind == "batch_norm_training":
        names |= {"mean", "rstd"}
    return [(name, slot) for slot, name in enumerate(op.inputs + op.results) if name in names]


def backward(op: Op, step: Step) -> list[Array | None]:
    """A gradient or None for each input. One may be float32 where its input is not."""
    gradients = _RULES[op.kind](step)
    return [gradients.get(name) if name in step.wanted else None for name in op.inputs]
