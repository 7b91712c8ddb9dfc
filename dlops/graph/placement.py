"""Takes a graph's nodes in order, and says which memory each one reads and writes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from dlops.graph import layout, movement
from dlops.graph.layout import base_of, row_major
from dlops.graph.nodes import Constant, Graph, Input, Node, Op, Order, ancestors
from dlops.graph.sizes import Dim
from dlops.graph.writer import Tensor, Weights, Writer

Box = tuple[tuple[Dim, Dim], ...]  # a start and a count for each axis


@dataclass(frozen=True)
class Sequenced:
    """A graph with the order of its steps, and the memory orders that are already chosen."""

    graph: Graph
    steps: Sequence[Node]
    orders: Mapping[Node, Order] = field(default_factory=dict)

    def with_nodes(self, new: Mapping[Node, Node]) -> "Sequenced":
        """`new` has what each node of the graph becomes."""
        return Sequenced(
            replace(self.graph, outputs=tuple(new[node] for node in self.graph.outputs)),
            [new[node] for node in self.steps if node in new],
            {new[node]: order for node, order in self.orders.items() if node in new},
        )


def _whole(node: Node) -> Box:
    return tuple((0, extent) for extent in node.shape)


def _parts(node: Node, box: Box) -> Iterator[tuple[Node, Box]]:
    """The strips of a node that lies in `box`."""
    if not isinstance(node.op, movement.Joined):
        yield node, box
        return
    axis, start = node.op.axis, box[node.op.axis][0]
    for part in node.operands:
        yield from _parts(part, (*box[:axis], (start, part.shape[axis]), *box[axis + 1 :]))
        start += part.shape[axis]


def _box_of(view: Node) -> Box:
    """All of its base that a view may touch."""
    views = []
    while view is not base_of(view):
        views.append(view.op)
        view = view.x
    box = [*_whole(view)]
    for op in reversed(views):
        if not isinstance(op, movement.Slice) or op.step != 1:
            break
        box[op.axis] = box[op.axis][0] + op.start, op.count
    return tuple(box)


def _are_apart(left: Box, right: Box) -> bool:
    pairs = zip(left, right, strict=True)
    gaps = (gap for (a, m), (b, n) in pairs for gap in (b - a - m, a - b - n))
    return any(isinstance(gap, int) and gap >= 0 for gap in gaps)


class Placement:
    def __init__(
        self,
        sequenced: Sequenced,
        weights: Weights,
        precision: str | None,
        in_place: Mapping[int, int],
    ) -> None:
        """`in_place` has the input that an output is written over, from its first element on."""
        graph, self.precision, self.writer = sequenced.graph, precision, Writer(weights)
        self.in_place = in_place
        # An input that nothing reads is written like any result. State waits for its readers.
        state = {i: x for i, n in in_place.items() if graph.users.get(x := graph.inputs[n])}
        self.results = [index for index in range(len(graph.outputs)) if index not in state]
        parts = [
            (part, box, x)
            for index, x in state.items()
            for part, box in _parts(graph.outputs[index], _whole(graph.outputs[index]))
        ]
        saved = {  # from being written over before they are moved
            part: movement.Arrange(row_major(part.rank))(part)
            for part, _, _ in parts
            if base_of(part) in state.values()
        }
        self.updates = [(saved.get(part, part), box, x) for part, box, x in parts]
        if state:
            outputs = (state.get(i, x) for i, x in enumerate(graph.outputs))
            graph = replace(graph, outputs=(*outputs, *(part for part, _, _ in self.updates)))
        self.graph, needed = graph, set(graph.nodes)
        self.steps = ancestors(saved.get(node, node) for node in sequenced.steps if node in needed)
        self.orders = layout.memory_orders(graph, sequenced.orders)
        self.homes = layout.homes(graph, self.orders, self.results)
        self.tensors: dict[Node, Tensor] = {}
        self.targets: dict[Node, Tensor] = {}
        self.weights: dict[tuple[Node, Order], Tensor] = {}
        self.outputs: dict[int, Tensor] = {}

    def lower(self, op: Op, node: Node) -> Tensor:
        raise NotImplementedError

    def written(self, names: Sequence[str]) -> Writer:
        graph, writer, due = self.graph, self.writer, self._due_updates()
        as_output = {number: index for index, number in self.in_place.items()}
        for number, node in enumerate(graph.inputs):
            assert isinstance(node.op, Input)
            index = as_output.get(number)
            self.tensors[node] = writer.input(node.op.label, node.shape, node.dtype, index)
        strips = defaultdict(list)
        for node in self.steps:
            for index, part in enumerate(
                node.operands if isinstance(node.op, movement.Joined) else ()
            ):
                if not self.is_at_home(part, node, index):
                    strips[part].append((node, index))
        results = defaultdict(list)
        for index in self.results:
            if not self.is_at_home(graph.outputs[index], None, index):
                results[graph.outputs[index]].append(index)
        for time, node in enumerate(self.steps):
            if node not in self.tensors and not isinstance(node.op, Constant):
                self.tensors[node] = self.lower(node.op, node)
            for whole, index in strips.get(node, ()):
                self.target(whole)
                writer.copy(self.read(node), self.place_within(whole, index))
            for index in results.get(node, ()):
                writer.copy(self.read(node), self.output(index))
            self._update(due.get(time, ()))
        for index in self.results:
            if index not in self.in_place:
                writer.output(names[index], self.output(index))
        for margin, text in graph.conditions:
            writer.require(margin, text)
        return writer

    def _due_updates(self) -> dict[int, list[tuple[Node, Box, Node]]]:
        """A part of the state is written once it is computed, and the old values have been read."""
        if not self.updates:
            return {}
        times = {node: time for time, node in enumerate(self.steps)}
        readers = [(times[n], x) for n in self.steps if base_of(n) is n for x in n.operands]
        readers += [(times[x], x) for x in map(self.graph.outputs.__getitem__, self.results)]
        reads, due = defaultdict(list), defaultdict(list)
        for time, view in readers:
            if isinstance((base := base_of(view)).op, Input):
                reads[base].append((time, _box_of(view)))
        for part, box, x in self.updates:
            last = (time for time, read in reads[x] if not _are_apart(box, read))
            due[max(times[part], max(last, default=0))].append((part, box, x))
        return due

    def _update(self, updates: Sequence[tuple[Node, Box, Node]]) -> None:
        for part, box, x in updates:
            self.writer.copy(self.read(part), self._within(x, box))

    def _within(self, x: Node, box: Box) -> Tensor:
        tensor = self.tensors[x]
        for axis, (start, count) in enumerate(box):
            if count != x.shape[axis]:
                tensor = self.writer.slice(tensor, axis, start, count)
        return tensor

    def output(self, index: int) -> Tensor:
        if index not in self.outputs:
            node, order = self.graph.outputs[index], layout.output_order(self.graph, index)
            self.outputs[index] = (
                self._within(self.graph.inputs[self.in_place[index]], _whole(node))
                if index in self.in_place
                else self.writer.new(node.shape, node.dtype, order)
            )
        return self.outputs[index]

    def read(self, node: Node, order: Order | None = None) -> Tensor:
        """A constant is stored in the order that its reader wants."""
        if not isinstance(op := node.op, Constant):
            return self.tensors[node]
        key = node, order or row_major(node.rank)
        if key not in self.weights:
            self.weights[key] = self.writer.weight(op.array, node.dtype, key[1], op)
        return self.weights[key]

    def read_all(self, node: Node, **orders: Order) -> dict[str, Tensor]:
        """The node's inputs, and `out`."""
        inputs = {role: self.read(x, orders.get(role)) for role, x in node.inputs.items()}
        return inputs | {"out": self.target(node)}

    def is_at_home(self, node: Node, user: Node | None, index: int) -> bool:
        return node in self.homes and self.homes[node][:2] == (user, index)

    def target(self, node: Node) -> Tensor:
        """The memory that the node is written to."""
        within = [node]  # a dense block nests deeply
        while (last := within[-1]) not in self.targets:
            if last not in self.homes:
                self.targets[last] = self.writer.new(last.shape, last.dtype, self.orders[last])
            elif (user := self.homes[last].user) is None:
                self.targets[last] = self.output(self.homes[last].place)
            else:
                within.append(user)
        for part, whole in reversed([*pairwise(within)]):
            self.targets[part] = self.place_within(whole, self.homes[part].place)
        return self.targets[node]

    def place_within(self, whole: Node, index: int) -> Tensor:
        if isinstance(whole.op, movement.Permute):
            return self.writer.permute(self.targets[whole], movement.inverse(whole.op.axes))
        if isinstance(whole.op, movement.Reshape):
            return self.writer.reshape(self.targets[whole], whole.x.shape)
        if isinstance(whole.op, movement.Pad):
            return self.regions(whole.op, whole)[-1][1]
        assert isinstance(whole.op, movement.Concat)
        extents = [part.shape[whole.op.axis] for part in whole.operands]
        return self.writer.slice(
            self.targets[whole], whole.op.axis, sum(extents[:index]), extents[index]
        )

    def regions(self, op: movement.Pad, node: Node) -> list[tuple[int, Tensor]]:
        """The padded tensor, and what is left of it as each axis in turn loses its border."""
        regions = [(-1, self.target(node))]
        for axis, (before, after) in enumerate(op.amounts):
            if (before, after) != (0, 0):
                regions.append(
                    (axis, self.writer.slice(regions[-1][1], axis, before, node.x.shape[axis]))
                )
        return regions
