"""Rules for the ops of a backward pass."""

import numpy as np

from dlops.graph import build, compound
from dlops.graph.gradients import (
    DBIAS,
    DX,
    BatchNormGradient,
    ChannelSum,
    DataGradient,
    WeightGradient,
)
from dlops.graph.movement import Broadcast, Permute, Reshape
from dlops.graph.nodes import Node
from dlops.graph.pointwise import Pointwise, function_of
from dlops.graph.rules.rewriting import Alone, either_way, number, values_of
from dlops.graph.sizes import product


def _is_total(node: Node) -> bool:
    if isinstance(node.op, Permute | Reshape):
        return _is_total(node.x)
    return isinstance(node.op, WeightGradient | ChannelSum)


def _unrounded(node: Node) -> Node | None:
    """The same views of a parameter's gradient, before that was rounded."""
    if isinstance(node.op, Permute | Reshape):
        return node.op(wide) if (wide := _unrounded(node.x)) else None
    rounds = function_of(node) == "copy" and node.x.dtype == "float32"
    return node.x if rounds and _is_total(node.x) else None


def keep_sums_wide(node: Node, alone: Alone) -> Node | None:
    """Under autocast, a gradient takes 16 bits only on its way to a float32 parameter."""
    return _unrounded(node.x) if function_of(node) == "copy" and node.dtype == "float32" else None


def narrow_weight_gradient(node: Node, alone: Alone) -> Node | None:
    if function_of(node) != "copy" or not isinstance((wide := node.x).op, WeightGradient):
        return None
    fits = alone(wide) and wide.x.dtype == node.dtype
    return wide.with_options(dtype=node.dtype) if fits else None


def sum_before_views(node: Node, alone: Alone) -> Node | None:
    """So that the sum meets the layer that computes its terms."""
    if not isinstance(node.op, ChannelSum):
        return None
    view, axis = node.x, node.op.axis
    if isinstance(view.op, Permute):
        return ChannelSum(view.op.axes[axis])(view.x)
    if isinstance(view.op, Reshape) and 2 <= view.x.rank <= 5:
        wanted = product(view.shape[axis + 1 :]), view.shape[axis]
        for own, extent in enumerate(view.x.shape):
            if (product(view.x.shape[own + 1 :]), extent) == wanted:
                return ChannelSum(own)(view.x)
    return None


def join_channel_sum(node: Node, alone: Alone) -> Node | None:
    """Where a frozen norm only scales, the sum of its dx is its dbias times that scale."""
    if not isinstance(node.op, ChannelSum) or not isinstance(op := node.x.op, BatchNormGradient):
        return None
    if (op.frozen_stats, op.result, op.axis) != (True, DX, node.op.axis):
        return None
    if (rstd := values_of(node.x.inputs["rstd"])) is None or np.any(rstd != 1):
        return None
    dbias, weight = node.x.with_options(result=DBIAS), node.x.inputs.get("weight")
    return dbias if weight is None else build.apply("mul", dbias, weight, dtype="float32")


def spell_channel_sum(node: Node, alone: Alone) -> Node | None:
    """One that no layer took."""
    if not isinstance(node.op, ChannelSum):
        return None
    total = compound.total(node.x, node.op.others(node.x.rank))
    mean, count = total.operands
    return total.op(build.reshape(mean, node.shape), build.reshape(count, ()))


def join_gradients(node: Node, alone: Alone) -> Node | None:
    """Without a stride, a data gradient is a convolution, which adds the other branch's."""
    for layer, term in either_way(node, "add"):
        if not isinstance(op := layer.op, DataGradient) or not alone(layer):
            continue
        is_alike = all((x.shape, x.dtype) == (node.shape, node.dtype) for x in (layer, term))
        if not is_alike or op.groups != 1 or max(op.stride) > 1:
            continue
        weight, padding = build.swap_axes(layer.inputs["weight"], 0, 1), []
        for axis, (gap, pair) in enumerate(zip(op.dilation, op.padding, strict=True), 2):
            taps = weight.shape[axis]
            if not isinstance(taps, int) or max(pair) > (taps - 1) * gap:
                return None
            weight = build.narrow(weight, axis, taps - 1, taps, -1) if taps > 1 else weight
            padding.append(((taps - 1) * gap - pair[0], (taps - 1) * gap - pair[1]))
        conv = build.conv(layer.x, weight, padding=padding, dilation=op.dilation)
        if conv.shape == node.shape:
            return conv.with_inputs(residual=term)
    return None


def apply_before_broadcasting(node: Node, alone: Alone) -> Node | None:
    """As a mean's gradient divides. The result stays small, and imposes no memory order."""
    if not isinstance(node.op, Pointwise) or not isinstance(node.x.op, Broadcast):
        return None
    if function_of(node) != "div" or number(node.operands[1]) is None:
        return None
    return node.x.op(node.op(node.x.x, node.operands[1]))
