"""For `freeze`: what depends on weights alone is computed once, by torch.

The results are inputs of the programs, not constants in them. So all sizes and chunks share one
copy, a new size converts no weight, and an offloaded model leaves nothing on its device.
"""

import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from dlops.graph.layout import channels_last
from dlops.torch.compiler.nodes import aten, base_of, is_view, op_of, outputs, value

from .constants import evaluate


@dataclass(eq=False)
class Recipe:
    """How a trace's further inputs follow from its weights."""

    graph: fx.Graph
    weights: dict[fx.Node, int]  # with their places among the leaves
    results: list[fx.Node]


def split_off_weights(graph: fx.Graph, weights: Collection[int]) -> Recipe:
    """Replaces each value that follows from the weights with a new last input."""
    inputs, recipe = graph.find_nodes(op="placeholder"), Recipe(fx.Graph(), {}, [])
    copies: dict[fx.Node, fx.Node] = {}
    for index in weights:
        copies[inputs[index]] = recipe.graph.node_copy(inputs[index])
        recipe.weights[copies[inputs[index]]] = index
    returned = {*outputs(graph)}  # which the caller may write
    for node in graph.nodes:
        operands = node.all_input_nodes
        follows = operands and all(map(copies.__contains__, operands))
        if follows and not node.is_impure() and node not in returned and not _grows(node):
            copies[node] = recipe.graph.node_copy(node, copies.__getitem__)
    for node, copy in copies.items():
        users = [user for user in node.users if user not in copies]
        is_filter = any(op_of(user) is aten.convolution and user.args[1] is node for user in users)
        if is_filter and not value(node).permute(channels_last(value(node).ndim)).is_contiguous():
            copy = recipe.graph.call_function(_as_filters, (copy,))
        elif not users or base_of(node).op == "placeholder":  # a view would keep a weight alive
            continue
        recipe.results.append(copy)
        with graph.inserting_after(inputs[-1]):
            inputs.append(ready := graph.placeholder(f"prepared{len(recipe.results)}"))
        ready.meta["val"] = value(node)
        node.replace_all_uses_with(ready, users.__contains__)
    for node in reversed([*copies]):
        if node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    return recipe


def _grows(node: fx.Node) -> bool:
    """A weight that is spread over an image is not worth keeping."""
    sizes = [x.numel() for x in map(value, node.all_input_nodes) if isinstance(x, Tensor)]
    is_larger = isinstance(x := value(node), Tensor) and sizes and x.numel() > sum(sizes)
    return bool(is_larger) and (not is_view(node) or op_of(node) is aten.expand)


def _as_filters(weight: Tensor) -> Tensor:
    """In the order that convolutions read."""
    order = channels_last(weight.ndim)
    options: Any = {"dtype": weight.dtype, "device": weight.device}
    return torch.empty_permuted(weight.shape, order, **options).copy_(weight)


class Frozen:
    """The prepared values of one module. They go when a weight is changed, moved or freed."""

    def __init__(self) -> None:
        self._state = _State([], {}, {}, [])

    def values(self, recipe: Recipe, leaves: Sequence[Any]) -> list[Tensor]:
        weights = [*map(leaves.__getitem__, recipe.weights.values())]
        versions = map(attrgetter("_version"), filterfalse(Tensor.is_inference, weights))
        stamp = [*map(Tensor.data_ptr, weights), *versions]
        if (state := self._state).stamp != stamp:
            watches = [weakref.ref(x.untyped_storage(), self._forget) for x in weights]
            state = self._state = _State(stamp, {}, {}, watches)
        if recipe not in state.by_recipe:
            by_node = dict(zip(recipe.weights, weights, strict=True))
            state.by_recipe[recipe] = self._prepare(recipe, by_node, state.by_meaning)
        return state.by_recipe[recipe]

    def _prepare(self, recipe: Recipe, weights: Any, known: dict[Hashable, Any]) -> list[Any]:
        meanings: dict[fx.Node, Hashable] = {
            node: (x.data_ptr(), x.shape, x.stride(), x.dtype) for node, x in weights.items()
        }
        for node in recipe.graph.nodes:
            if node not in meanings:
                meanings[node] = (
                    node.target,
                    repr(map_arg((node.args, node.kwargs), lambda x: str(meanings[x]))),
                )
        for node in recipe.results:
            if meanings[node] not in known:
                known[meanings[node]] = evaluate(node, dict(weights))
        return [known[meanings[node]] for node in recipe.results]

    def _forget(self, _: Any) -> None:
        self._state = _State([], {}, {}, [])


@dataclass
class _State:
    stamp: list[Any]
    by_recipe: dict[Recipe, list[Any]]
    by_meaning: dict[Hashable, Any]
    watches: list[Any]
