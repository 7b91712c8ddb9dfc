"""Says which sums and products of a backward pass its programs hold, and where those end."""

import math
import operator
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from dlops.graph import build
from dlops.schema.options import Activation

from . import gradients, training
from .nodes import aten, converts, fixed, hint, is_served, op_of, readers, source, value
from .partition import Policy

# Multiplications. In a larger product, torch's kernel gains more than its call costs the host.
_LARGEST_PRODUCT = {"cuda": 1 << 35, "cpu": 1 << 22}
# A program holds all its inputs until it ends, so a pass is cut to free the saved tensors early.
_PARTS = 6
_LEAST_PART_BYTES = 1 << 26


def claim(graph: fx.Graph) -> None:
    """Gives a node a translation of its own where a program is the faster place for it."""
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        _join_scale(total)
    for node in filter(_is_served, graph.nodes):
        if node.target is aten.mm.default and _is_small_product(node):
            is_of_weight = op_of(source(node)) is aten.t and _is_row_major(node.args[1])
            node.meta["translation"] = gradients.linear_weight if is_of_weight else build.matmul
        elif (axis := _kept_axis(node)) is not None:
            node.meta["translation"] = partial(gradients.channel_sum, axis)
        elif (kind := _derived_activation(node)) and (axis := _bias_axis(node)) is not None:
            node.meta["translation"] = partial(gradients.activation, kind, axis)


def _is_served(node: fx.Node) -> bool:
    return all(is_served(value(each)) for each in (node, *node.all_input_nodes))


def _extents(node: fx.Node) -> tuple[int, ...]:
    """Those of the traced call. They show what broadcasts in every call: a free one is never 1."""
    return tuple(map(hint, value(node).shape))


def scale_backward(
    dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, axis: int, dtype: Any
) -> Any:
    """The gradients of `x * weight`, where the weight varies along one axis."""
    others = [other for other in range(x.ndim) if other != axis]
    return (dy * weight).to(x.dtype), (dy * x).sum(others, keepdim=True, dtype=dtype)


def _is_product(node: fx.Node) -> bool:
    return node.target is aten.mul.Tensor and len(node.all_input_nodes) == 2 and _is_served(node)


def _join_scale(total: fx.Node) -> None:
    """Both gradients of a scale for each channel, in one pass over dy."""
    terms, axis = source(total), _kept_axis(total)
    if axis is None or not _is_product(terms) or len(terms.users) != 1:
        return
    (dy, x), wide = terms.all_input_nodes, torch.float32
    dtype, shape = value(x).dtype, _extents(x)
    is_plain = 2 <= len(shape) <= 5 and value(total).ndim == len(shape) and _extents(dy) == shape
    if not is_plain or value(dy).dtype not in (dtype, wide):
        return
    for scaled in dy.users:
        if not _is_product(scaled) or source(scaled) is not dy or scaled is terms:
            continue
        weight, dx = scaled.all_input_nodes[1], scaled
        if len(scaled.users) == 1 and converts(user := next(iter(scaled.users)), wide, dtype):
            dx = user
        is_vector = (1,) * (len(shape) - value(weight).ndim) + _extents(weight) == _extents(total)
        if not is_vector or value(dx).dtype != dtype or value(weight).dtype not in (dtype, wide):
            continue
        if (first := min(dx, total)) < max(terms, scaled):  # its operands may come too late
            continue
        with dx.graph.inserting_before(first):
            both = dx.graph.call_function(scale_backward, (dy, x, weight, axis, value(total).dtype))
        both.meta = {"val": (value(dx), value(total)), "translation": gradients.scale}
        both.meta["tolerant"] = True
        for index, node in enumerate((dx, total)):
            node.target, node.args, node.kwargs = operator.getitem, (both, index), {}
        for node in {terms, scaled} - {dx}:
            dx.graph.erase_node(node)
        return


def _is_small_product(node: fx.Node) -> bool:
    result, products = value(node), math.prod(_extents(node)) * _extents(source(node))[1]
    return result.itemsize == 2 and products <= _LARGEST_PRODUCT[result.device.type]


def _is_row_major(matrix: Any) -> bool:
    return hint(value(matrix).stride(1)) == 1


def _kept_axis(node: fx.Node) -> int | None:
    """The channels' axis, if the node sums over all others."""
    if node.target is not aten.sum.dim_IntList or not node.args[1]:
        return None
    if node.kwargs.get("dtype") not in (None, torch.float32):  # which a GPU's autocast asks for
        return None
    dims: Any = node.args[1]
    shape = value(source(node)).shape
    summed = {dim % max(len(shape), 1) for dim in dims}
    kept = [axis for axis, n in enumerate(shape) if axis not in summed and hint(n) > 1]
    return kept[0] if len(kept) == 1 and fixed(shape)[kept[0]] else None


def _derived_activation(node: fx.Node) -> Activation:
    settings = node.args[2:]
    if op_of(node) is aten.gelu_backward:
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    if op_of(node) is aten.threshold_backward:
        return "relu" if settings == (0,) else None
    if op_of(node) is aten.leaky_relu_backward:
        slope = settings[0]
        return ("leaky_relu", slope) if isinstance(slope, float) and 0 < slope < 1 else None
    return "silu" if op_of(node) is aten.silu_backward else None


def _bias_axis(node: fx.Node) -> int | None:
    """The axis along which a bias's gradient is summed from this node, if one is."""
    shape = _extents(node)
    for reader in readers(node) if 2 <= len(shape) <= 5 else ():
        if op_of(reader) is aten.convolution_backward and source(reader) is node:
            if reader.args[-1][2]:  # type: ignore[index]
                return 1
        elif (axis := _kept_axis(reader)) is not None:
            rows = _extents(source(reader))
            if axis == len(rows) - 1 and rows[axis] == shape[-1]:
                return len(shape) - 1
    return None


@dataclass(frozen=True)
class BackwardPolicy(Policy):
    cuts: Collection[fx.Node]

    def ends_before(self, node: fx.Node) -> bool:
        return node in self.cuts


def cuts(graph: fx.Graph) -> set[fx.Node]:
    """Layers that read their operands from memory anyway, so that no fusion is lost."""
    saved = {
        node: math.prod(_extents(node)) * x.itemsize
        for node in graph.find_nodes(op="placeholder")
        if is_served(x := value(node))
    }
    most, held, found = max(sum(saved.values()) // _PARTS, _LEAST_PART_BYTES), 0, set()
    for node in graph.nodes:
        is_layer = op_of(node) is aten.convolution_backward or node.target in training.GRADIENTS
        if is_layer and held > most:
            found.add(node)
            held = 0
        held += sum(saved.pop(each, 0) for each in node.all_input_nodes)
    return found
