"""Asks the engine how much scratch each kind of layer takes, whole and in strips."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from dlops.graph import layers, movement
from dlops.graph.nodes import Graph, Input, Node, Order, ancestors
from dlops.graph.pointwise import MAX_RANK
from dlops.graph.tiling import costs
from dlops.graph.tiling.flow import Flow, bytes_of
from dlops.graph.tiling.strips import Strips

Measure = Callable[[Graph], int]  # the most scratch of any step


class Scratch(NamedTuple):
    """It may shrink with the strip, stay as it is, or shrink only below some size."""

    whole: int
    eighth: int
    least: int  # of a 64th

    def in_strips(self, count: int) -> int:
        if count < 8:
            return (
                min(max(self.whole, self.eighth), self.eighth * 8 // count)
                if count > 1
                else self.whole
            )
        return min(self.eighth, self.least * 64 // min(count, 64))


def _adds_frames(node: Node) -> bool:
    return node.op == movement.Concat(2) and isinstance(node.operands[-1].op, layers.AxisNorm)


def _main_input(node: Node) -> Node:
    return node.operands[-1] if _adds_frames(node) else node.x


def _probe(flow: Flow, orders: Mapping[Node, Order], node: Node, count: int) -> Graph:
    """One strip of the layer, and of the norm before it, which the lowering may fuse with it."""
    rows = flow.rows[node]
    spans = {node: (0, min(flow.cuts[node].boundary(-(-rows // count)), rows))}
    user = node
    while isinstance((x := _main_input(user)).op, layers.Norm | movement.Pad) or _adds_frames(x):
        edge = next(edge for edge in flow.edges[user] if edge.base is x)
        if not edge.links:
            break
        spans[x], user = edge.span(*spans[user]) or (0, 1), x
    strips = Strips(flow, orders)
    for base in {edge.base for each in spans for edge in flow.edges[each]} - spans.keys():
        strips.wholes[base] = Input(base.dtype, "probe", base.shape, orders[base])()
    for each, span in reversed(spans.items()):
        strips.pieces[each] = []
        strips.advance(each, *span, ())
    piece = strips.pieces[node][0].node
    inputs = (x for x in ancestors([piece]) if isinstance(x.op, Input))
    return Graph(tuple(inputs), (piece,), (orders[node],))


def measured(flow: Flow, orders: Mapping[Node, Order], measure: Measure) -> dict[Node, Scratch]:
    kinds: dict[Hashable, Scratch] = {}
    found = {}
    for node in flow.cuts:
        is_large = max(map(bytes_of, (node, node.x))) > 4 * flow.small
        if not (is_large and costs.depth(node)):
            continue
        kind = node.op, type(node.x.op), *((x.shape, x.dtype) for x in node.operands)
        if kind not in kinds:
            graph = _probe(flow, orders, node, 1)
            if not graph.inputs or max(x.rank for x in graph.inputs) > MAX_RANK:
                continue
            whole, eighth = measure(graph), measure(_probe(flow, orders, node, 8))
            least = measure(_probe(flow, orders, node, 64)) if eighth > flow.small else eighth // 8
            kinds[kind] = Scratch(whole, eighth, least)
        found[node] = kinds[kind]
    return found
