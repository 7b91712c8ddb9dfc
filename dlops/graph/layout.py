"""Chooses each tensor's memory order, and lets results be written where they are wanted."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import product as pairs_of
from typing import NamedTuple

from dlops.graph.gradients import ChannelSum, ConvGradient, NormGradient
from dlops.graph.layers import Attention, Conv, ConvTranspose, MatMul, Mean, Norm, Statistics
from dlops.graph.movement import (
    Arrange,
    Broadcast,
    Concat,
    Gathered,
    Pad,
    Permute,
    Reshape,
    Result,
    Slice,
    View,
    inverse,
)
from dlops.graph.nodes import Graph, Input, Node, Order, ancestors
from dlops.graph.pointwise import Elementwise, Expression
from dlops.graph.sizes import Shape, product

_VECTOR_CHANNELS = 8  # thinner images have kernels that read any order
_LONG_AFTER = 8  # steps


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _significant(order: Order, shape: Shape) -> Order:
    return tuple(axis for axis in order if shape[axis] != 1)


def _feeds_conv(node: Node, graph: Graph) -> bool:
    users = filter(None, graph.users[node])
    return any(isinstance(user.op, Conv | ConvTranspose) and user.x is node for user in users)


def arrange_inputs(graph: Graph) -> Graph:
    """Copies an image into channels-last once, where each of several layers would repack it."""
    rebuilt: dict[Node, Node] = {}
    for node in graph.nodes:
        inputs = {role: rebuilt[operand] for role, operand in node.inputs.items()}
        rebuilt[node] = node if inputs == node.inputs else node.with_inputs(**inputs)
        if not isinstance(node.op, Input):
            continue
        if len(graph.users[node]) > 1 and _feeds_conv(node, graph):
            own, wanted = node.op.order or row_major(node.rank), channels_last(node.rank)
            thin = isinstance(node.shape[1], int) and node.shape[1] < _VECTOR_CHANNELS
            if not thin and _significant(own, node.shape) != _significant(wanted, node.shape):
                rebuilt[node] = Arrange(wanted)(node)
    return replace(graph, outputs=tuple(rebuilt[node] for node in graph.outputs))


def base_of(node: Node) -> Node:
    """Whose memory a view lies in."""
    while isinstance(node.op, View):
        node = node.x
    return node


def detach_slices(graph: Graph, state: Collection[int] = ()) -> Graph:
    """Copies a small slice that is read long after the rest, as a causal model's cache is."""
    steps = [
        node for node in schedule(graph, state) if node.inputs and not isinstance(node.op, View)
    ]
    last_read: dict[Node, int] = {}
    unsliced_read: dict[Node, int] = {}  # by way of no slice
    results = tuple(node for index, node in enumerate(graph.outputs) if index not in state)
    for time, readers in [*enumerate(node.operands for node in steps), (len(steps), results)]:
        for node in readers:
            is_sliced = False
            while isinstance(node.op, View):
                last_read[node], is_sliced = time, is_sliced or isinstance(node.op, Slice)
                node = node.x
            if not is_sliced:
                unsliced_read[node] = time

    orders, rebuilt = memory_orders(graph), dict[Node, Node]()
    for node in graph.nodes:
        inputs = {role: rebuilt[operand] for role, operand in node.inputs.items()}
        rebuilt[node] = node if inputs == node.inputs else node.with_inputs(**inputs)
        if not isinstance(op := node.op, Slice) or not (base := base_of(node)).inputs:
            continue
        whole = node.x.shape[op.axis]
        is_small = isinstance(op.count, int) and not (
            isinstance(whole, int) and whole < 2 * op.count
        )
        if is_small and last_read.get(node, 0) > unsliced_read.get(base, len(steps)) + _LONG_AFTER:
            rebuilt[node] = Arrange(orders[node])(rebuilt[node])
    return replace(graph, outputs=tuple(rebuilt[node] for node in graph.outputs))


def schedule(graph: Graph, state: Collection[int] = ()) -> tuple[Node, ...]:
    """The graph's order, except that what lets a tensor go follows it at once: a copy of it, its
    statistics, and all that serves only the outputs in `state`."""
    results = [node for index, node in enumerate(graph.outputs) if index not in state]
    main = ancestors(results or graph.outputs[:1])
    nodes = ancestors((*main, *graph.outputs))
    places: dict[Node, float] = {}
    for index, node in enumerate(nodes):
        is_prompt = index >= len(main) or isinstance(node.op, Arrange | Statistics | Result)
        follows = is_prompt or isinstance(node.op, View)
        places[node] = max((places[x] for x in node.operands), default=-1) if follows else index
        places[node] = places[node] if node.inputs else -1
    late = {
        node: index
        for index, node in enumerate(nodes)
        if places[node] < 0 or (isinstance(node.op, View) and index < len(main))
    }
    return ancestors(sorted(nodes, key=(places | late).__getitem__))


def memory_orders(graph: Graph, given: Mapping[Node, Order] | None = None) -> dict[Node, Order]:
    """Convolutions work channels-last, and everything else follows what it reads."""
    orders: dict[Node, Order] = {}
    settled: set[Node] = set()  # whose order comes from a layer, and so suits the next one
    for node in graph.nodes:
        leader = node.x if node.inputs else None
        match node.op:
            case _ if given and node in given:
                orders[node], leader = given[node], node
            case Input(order=order):
                orders[node] = order or row_major(node.rank)
            case Conv() | ConvTranspose() | ConvGradient():
                orders[node], leader = channels_last(node.rank), node
            case NormGradient(is_vector=is_vector):
                orders[node], leader = (0,) if is_vector else orders[node.x], node
            case Concat() | Pad() if _feeds_conv(node, graph):  # its copies transpose for free
                orders[node], leader = channels_last(node.rank), node
            case Arrange(order):
                orders[node], leader = order, node
            case MatMul():
                orders[node], leader = row_major(node.rank), node
            case Attention():  # as its queries, so that the heads join again without a copy
                like_q = node.x.rank == node.rank and orders[node.x][-1] == node.rank - 1
                orders[node], leader = orders[node.x] if like_q else row_major(node.rank), node
            case Permute(axes):
                orders[node] = tuple(inverse(axes)[axis] for axis in orders[node.x])
            case Reshape():
                orders[node] = reshaped(orders[node.x], node) or _copied(
                    node, orders[node.x], graph
                )
            case Elementwise() | Concat() | Broadcast():
                leader = max(node.operands, key=lambda x: (_extents(x), x in settled))
                added = node.rank - leader.rank
                orders[node] = (*range(added), *(added + axis for axis in orders[leader]))
            case _ if leader is None or isinstance(node.op, Statistics | ChannelSum):
                orders[node] = row_major(node.rank)
            case _:
                orders[node] = orders[node.x]
        if leader is node or leader in settled:
            settled.add(node)
    return orders


def _extents(node: Node) -> int:
    """How many axes have a say in the node's order."""
    source = node.x if isinstance(node.op, Broadcast) else node
    return sum(extent != 1 for extent in source.shape)


def reshaped(order: Order, node: Node) -> Order | None:
    """The order of a reshape whose input has `order`, or None if it must copy."""
    source, target = node.x.shape, node.shape
    order = _significant(order, source)
    old, new = sorted(order), [axis for axis, extent in enumerate(target) if extent != 1]
    groups: list[tuple[int, list[int]]] = []  # the new axes, by their place in memory
    while old or new:
        matches = (
            (taken, made)
            for taken, made in pairs_of(range(1, len(old) + 1), range(1, len(new) + 1))
            if product(source[a] for a in old[:taken]) == product(target[a] for a in new[:made])
        )
        taken, made = next(matches, (0, 0))
        start = order.index(old[0]) if taken else 0
        if not taken or [*order[start : start + taken]] != old[:taken]:
            return None
        groups.append((start, new[:made]))
        old, new = old[taken:], new[made:]
    ones = (axis for axis, extent in enumerate(target) if extent == 1)
    return (*ones, *(axis for _, axes in sorted(groups) for axis in axes))


def unreshaped(order: Order, node: Node) -> Order | None:
    """The order in which a reshape's result, in `order`, is a view of its input's shape."""
    return reshaped(order, Reshape(node.x.shape)(node))


def can_fill(node: Node, order: Order) -> bool:
    return unreshaped(order, node) is not None


def _copied(node: Node, order: Order, graph: Graph) -> Order:
    """The order of a reshape that must copy, such as a shuffle's last: that of the next layers."""
    if node.rank in (4, 5) and can_fill(node, wanted := channels_last(node.rank)):
        has_channels_last = _significant(order, node.x.shape)[-1:] == (1,)
        if (has_channels_last and node.shape[1] == node.x.shape[1]) or _reaches_conv(node, graph):
            return wanted
    return row_major(node.rank)


def _reaches_conv(node: Node, graph: Graph) -> bool:
    waiting, seen = [node], {node}
    while waiting:
        for user in filter(None, graph.users[x := waiting.pop()]):
            if isinstance(user.op, Conv | ConvTranspose):
                return user.inputs["weight"] is not x
            if isinstance(user.op, Slice | Expression | Norm | Pad | Concat) and user not in seen:
                seen.add(user)
                waiting.append(user)
    return False


class Home(NamedTuple):
    """Where a node is written: into an output, or into its place within a user's memory."""

    user: Node | None
    place: int  # of the output, or among the user's inputs
    order: Order


def homes(graph: Graph, orders: Mapping[Node, Order], outputs: Collection[int]) -> dict[Node, Home]:
    """The nodes that are computed in place, so that no concatenation or pad copies them, nor any
    of these `outputs`."""
    found: dict[Node, Home] = {}

    def offer(node: Node, home: Home) -> None:
        if node in found or not node.inputs:
            return
        if isinstance(node.op, Permute):
            offer(node.x, Home(node, 0, tuple(node.op.axes[axis] for axis in home.order)))
            if node.x in found and found[node.x].user is node:
                found[node] = home
        elif isinstance(node.op, Reshape) and _is_lone_vector(node, graph) and home.user is None:
            offer(node.x, Home(node, 0, (0,)))
            if node.x in found:
                found[node] = home
        elif _writes_any_view(node) or (isinstance(node.op, Arrange) and home.user is None):
            agrees = _significant(orders[node], node.shape) == _significant(home.order, node.shape)
            # Convolutions and copies transpose as they write. Other readers would suffer for it.
            transposes = isinstance(node.op, Conv | ConvTranspose | ConvGradient | Concat)
            if agrees or (transposes and len(graph.users[node]) == 1):
                found[node] = home

    for index in outputs:
        offer(graph.outputs[index], Home(None, index, output_order(graph, index)))
    for node in reversed(graph.nodes):
        if isinstance(node.op, Concat | Pad):
            order = found[node].order if node in found else orders[node]
            first = node.op.copied if isinstance(node.op, Gathered) else 0
            for index, part in enumerate(node.operands[first:], first):
                offer(part, Home(node, index, order))
    return found


def _is_lone_vector(reshape: Node, graph: Graph) -> bool:
    """Whether it only adds axes of one cell to a vector, as a sum that keeps its axes does."""
    return reshape.x.rank == _extents(reshape) == len(graph.users[reshape.x]) == 1


def output_order(graph: Graph, index: int) -> Order:
    return graph.orders[index] if graph.orders else row_major(graph.outputs[index].rank)


def _writes_any_view(node: Node) -> bool:
    return not isinstance(node.op, View | Arrange | Mean | Statistics)
