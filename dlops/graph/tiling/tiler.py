"""The tilings of one graph of fixed sizes, by the model's own estimate of their memory."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from dlops.graph import layers, layout, movement
from dlops.graph.blueprint import rebuilt
from dlops.graph.nodes import Graph, Node, Order
from dlops.graph.placement import Sequenced
from dlops.graph.tiling.cuts import extents
from dlops.graph.tiling.flow import flows
from dlops.graph.tiling.passes import Facts
from dlops.graph.tiling.samples import Samples
from dlops.graph.tiling.scratch import Measure, measured
from dlops.graph.tiling.search import Search, Tiling
from dlops.graph.tiling.strips import Strips

# These bound the time that it takes to write and to plan a tiling, and so to name the least budget.
_CALLS, _CALLS_PER_NODE, _CALLS_IN_ALL = 8_000, 24, 50_000
_COARSE = 1.1
_BYTES_PER_CALL = 1 << 16  # a small graph is not worth many


class Route(NamedTuple):
    """One direction through the graph, or through that of one sample."""

    graph: Graph
    orders: dict[Node, Order]
    search: Search
    samples: Samples | None

    @property
    def repeats(self) -> int:
        return self.samples.count if self.samples else 1

    @property
    def most_calls(self) -> int:
        nodes, size = self.search.flow.nodes, self.search.facts.size
        worthwhile = max(sum(size.values()) // _BYTES_PER_CALL, 4 * len(nodes) + 200)
        most = max(_CALLS, _CALLS_PER_NODE * len(nodes))
        return min(worthwhile, most, _CALLS_IN_ALL // self.repeats)

    def within(self, room: int, to_beat: float) -> "Choice | None":
        tiling = self.search.within(room, to_beat / self.repeats)
        if tiling and tiling.calls <= self.most_calls and tiling.seconds * self.repeats < to_beat:
            return Choice(self, tiling)
        return None


class Choice(NamedTuple):
    route: Route
    tiling: Tiling

    @property
    def key(self) -> tuple[object, ...]:
        return tuple((step, *way[:3]) for step, way in self.tiling.passes)

    def sequenced(self) -> Sequenced:
        graph, orders, search, samples = self.route
        strips = Strips(search.flow, orders)
        for step, way in self.tiling.passes:
            strips.run(step, way)
        tiled = replace(graph, outputs=tuple(map(strips.whole, graph.outputs)))
        one = Sequenced(tiled, strips.steps, strips.orders)
        return samples.repeated(one) if samples else one


def with_results(graph: Graph) -> Graph:
    return replace(graph, outputs=tuple(map(movement.Result(), graph.outputs)))


def _only_splits(reshape: Node) -> bool:
    before, after = ({*accumulate(extents(x), mul, initial=1)} for x in (reshape.x, reshape))
    return before <= after


def spelled_out(graph: Graph) -> Graph:
    """With a node for all that takes memory or spans a frame."""
    orders = layout.memory_orders(graph)

    def spelled(node: Node, copy: Node) -> Node:
        match op := node.op:
            case layers.GroupNorm() if "stats" not in node.inputs:
                return copy.with_inputs(stats=layers.Statistics(op.eps, op.num_groups)(copy.x))
            case movement.Reshape():
                repeats = isinstance(node.x.op, movement.Broadcast) and not _only_splits(node)
                if repeats or layout.reshaped(orders[node.x], node) is None:
                    order = layout.unreshaped(orders[node], node) or layout.row_major(node.x.rank)
                    return op(movement.Arrange(order)(copy.x))
        return copy

    return rebuilt(graph, spelled)


def _routes(
    graph: Graph, state: Collection[int], measure: Measure, samples: Samples | None = None
) -> Iterator[Route]:
    plain = spelled_out(graph)
    graph = with_results(plain)
    orders = layout.memory_orders(graph)
    homes = layout.homes(plain, orders, [n for n in range(len(plain.outputs)) if n not in state])
    hidden = [node for node in homes if len(plain.users[node]) == 1]
    for flow in flows(layout.schedule(graph, state)):
        scratch = {node: it.in_strips for node, it in measured(flow, orders, measure).items()}
        yield Route(graph, orders, Search(Facts(flow, hidden, scratch)), samples)


class Tiler:
    def __init__(self, graph: Graph, state: Collection[int], measure: Measure) -> None:
        """`state` has the outputs that are written over inputs."""
        self._routes = [*_routes(graph, state, measure)]
        if samples := Samples.of(graph):
            self._routes += _routes(samples.one, state, measure, samples)

    def within(self, room: int) -> Choice | None:
        """The fastest tiling that should need no more than this, beside the results."""
        best, seconds = None, math.inf
        for route in self._routes:
            if found := route.within(room, seconds):
                best, seconds = found, found.tiling.seconds * route.repeats
        return best

    def leanest(self) -> Choice | None:
        """To within a tenth. The routes of one sample come first, as the likely winners."""
        best = None
        for route in sorted(self._routes, key=lambda route: -route.repeats):
            found = route.within(int(best.tiling.peak / _COARSE) if best else 1 << 62, math.inf)
            too_little = 0
            while found and (peak := (best := found).tiling.peak) > _COARSE * too_little + 1:
                room = int((peak * too_little) ** 0.5) if too_little else peak // 4
                room = min(max(room, too_little + 1), peak - 1)
                leaner = route.within(room, math.inf)
                found, too_little = leaner or found, too_little if leaner else room
        return best
