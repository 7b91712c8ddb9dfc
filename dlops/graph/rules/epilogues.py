"""Rules that let a layer finish its result in the same pass."""

import math
from dataclasses import replace

import numpy as np

from dlops.graph import build, compound
from dlops.graph.layers import (
    Activated,
    AxisNorm,
    Conv,
    ConvTranspose,
    GroupNorm,
    MatMul,
    Norm,
    Statistics,
)
from dlops.graph.movement import Concat, Permute, Reshape, inverse
from dlops.graph.nodes import Node
from dlops.graph.pointwise import (
    ACTIVATIONS,
    MAX_RANK,
    Elementwise,
    Hardswish,
    Pointwise,
    function_of,
)
from dlops.graph.rules.rewriting import Alone, channel_vector, either_way, number, values_of
from dlops.schema.options import Activation


def _is_open(layer: Node, user: Node, alone: Alone) -> bool:
    """Whether the layer can take over more work from its user."""
    op = layer.op
    unfinished = isinstance(op, ConvTranspose) or (isinstance(op, Activated) and not op.activation)
    return unfinished and alone(layer) and (layer.shape, layer.dtype) == (user.shape, user.dtype)


def _vector(operand: Node, layer: Node) -> Node | None:
    axis = layer.op.channel_axis(layer.rank) if isinstance(layer.op, Activated) else 1
    return channel_vector(operand, layer, axis)


def _is_one(vector: Node) -> bool:
    """Within float32's rounding."""
    values = values_of(vector)
    return values is not None and bool(np.all(np.abs(values - 1) < 2**-25))


def join_weight(node: Node, alone: Alone) -> Node | None:
    for norm, factor in either_way(node, "mul"):
        if not isinstance(norm.op, Norm) or "residual" in norm.inputs:
            continue
        if not _is_open(norm, node, alone) or not (vector := _vector(factor, norm)):
            continue
        own = {role: norm.inputs[role] for role in ("weight", "bias") if role in norm.inputs}
        if own.keys() == {"weight"} and _is_one(own["weight"]):  # as `normalize(x) * √C` leaves
            own = {}
        # Multiplying two vectors costs less than a pass over the image.
        scaled = {role: build.apply("mul", own[role], vector, dtype="float32") for role in own}
        return norm.with_inputs(**{"weight": vector} | scaled)
    return None


def join_bias(node: Node, alone: Alone) -> Node | None:
    for layer, term in either_way(node, "add"):
        if isinstance(layer.op, Conv) and max(layer.op.depth_to_space) > 1:
            continue
        if not _is_open(layer, node, alone) or not (vector := _vector(term, layer)):
            continue
        if "bias" not in layer.inputs:
            return layer.with_inputs(bias=vector)
        # Adding two vectors costs less than a pass over the image.
        total = build.apply("add", layer.inputs["bias"], vector, dtype="float32")
        return layer.with_inputs(bias=total)
    return None


def keep_bias_wide(node: Node, alone: Alone) -> Node | None:
    """A layer adds its bias in float32, so autocast's conversion would only cost a launch."""
    bias = node.inputs.get("bias")
    if not isinstance(node.op, Conv | ConvTranspose | MatMul) or bias is None:
        return None
    is_rounded = function_of(bias) == "copy" and bias.x.dtype == "float32"
    return node.with_inputs(bias=bias.x) if is_rounded else None


def join_residual(node: Node, alone: Alone) -> Node | None:
    for layer, term in either_way(node, "add"):
        vacant = "residual" in layer.op.roles and "residual" not in layer.inputs
        fits = (term.shape, term.dtype) == (node.shape, node.dtype)
        if vacant and fits and _is_open(layer, node, alone):
            return layer.with_inputs(residual=term)
    return None


def _activation(node: Node) -> Activation:
    if function_of(node) == "leaky_relu" and (slope := number(node.operands[1])) is not None:
        return ("leaky_relu", slope) if math.isfinite(slope) else None
    if isinstance(node.op, Hardswish):
        return "hardswish"
    return function_of(node) if function_of(node) in ACTIVATIONS else None


def join_activation(node: Node, alone: Alone) -> Node | None:
    for layer, bound in either_way(node, "min"):
        rectifies = isinstance(layer.op, Activated) and layer.op.activation == "relu"
        if rectifies and number(bound) == 6 and alone(layer) and layer.dtype == node.dtype:
            return layer.with_options(activation="relu6")
    if not (activation := _activation(node)) or not isinstance(node.x.op, Activated):
        return None
    return node.x.with_options(activation=activation) if _is_open(node.x, node, alone) else None


def spell_hardswish(node: Node, alone: Alone) -> Node | None:
    """One that no layer took."""
    if not isinstance(node.op, Hardswish):
        return None
    return build.apply("mul", node.x, compound.hardsigmoid(node.x), dtype=node.dtype)


def join_statistics(node: Node, alone: Alone) -> Node | None:
    op = node.op
    if isinstance(op, GroupNorm) and isinstance(node.x.op, Conv) and "stats" not in node.inputs:
        return node.with_inputs(stats=Statistics(op.eps, op.num_groups)(node.x))
    return None


def sink_permutes(node: Node, alone: Alone) -> Node | None:
    """Applies a function before the permutation that parts it from a layer, so that it can join."""
    widens = function_of(node) == "copy" and node.dtype == "float32"  # which goes the other way
    if not isinstance(node.op, Elementwise) or widens:
        return None
    for view in node.operands:
        if not isinstance(view.op, Permute) or view.shape != node.shape or not alone(view):
            continue
        if isinstance(view.x.op, Activated) and _is_open(view.x, view.x, alone):
            back = inverse(view.op.axes)
            operands = (
                build.permute(build.with_rank(operand, node.rank), back)
                if operand.rank and operand is not view
                else (view.x if operand is view else operand)
                for operand in node.operands
            )
            return view.op(node.op(*operands))
    return None


def unpermute_norm(node: Node, alone: Alone) -> Node | None:
    """A norm between a permutation and its inverse runs along the original axis."""
    if not isinstance(node.op, Permute) or not isinstance(norm := node.x.op, AxisNorm):
        return None
    if node.x.x.op != Permute(inverse(node.op.axes)) or not alone(node.x):
        return None
    inputs = {**node.x.inputs, "x": node.x.x.x}
    return replace(norm, axis=node.op.axes.index(norm.axis))(**inputs).labelled(node.x.label)


def _ends_in_layers(x: Node, alone: Alone) -> bool:
    """Whether all of x comes from layers that could take an activation."""
    if isinstance(x.op, Permute | Reshape | Concat):
        return alone(x) and all(_ends_in_layers(part, alone) for part in x.operands)
    return isinstance(x.op, Activated) and _is_open(x, x, alone)


def sink_activation(node: Node, alone: Alone) -> Node | None:
    """Applies it before the views and concatenations that part it from its layers."""
    if not _activation(node) or not isinstance((moved := node.x).op, Permute | Reshape | Concat):
        return None
    if moved.dtype != node.dtype or not _ends_in_layers(moved, alone):
        return None
    if moved.x.rank > MAX_RANK:
        return None
    return moved.op(*(node.op(part, *node.operands[1:]) for part in moved.operands))


def apply_before_reshaping(node: Node, alone: Alone) -> Node | None:
    """So that a function of one tensor joins the function that computes the values."""
    if not isinstance(node.op, Pointwise) or not isinstance((view := node.x).op, Reshape):
        return None
    if not isinstance(view.x.op, Pointwise) or not alone(view) or not alone(view.x):
        return None
    widens = function_of(node) == "copy" and node.dtype == "float32"  # which joins its reader
    if widens or any(number(operand) is None for operand in node.operands[1:]):
        return None
    return view.op(node.op(view.x, *node.operands[1:]))
