"""Cuts an ATen graph into programs, and the calls of torch between them.

Nodes are taken in order. One that a program can hold waits in the open program, which closes when
torch needs a result of it. Views and sizes belong to whoever uses them, so no program copies one.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from dlops.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from dlops.graph import Graph, to_program

from .aten import NoProgramError, require
from .importer import MOST_AXES, Importer
from .nodes import Order, aten, first_result, is_size, is_view, mutates, op_of, order_of, value
from .strides import is_tolerant, restrider, shows_strides, torch_target

log = logging.getLogger("dlops")

Run = Callable[[Any], Sequence[Any]]  # from a tuple of inputs to the outputs
_REFUSALS = (InvalidValueError, InvalidTypeError, UnsupportedError, NoProgramError)


@dataclass(frozen=True)
class Policy:
    visible: Collection[Any]  # the outputs whose strides the caller sees
    free_inputs: bool  # whether the inputs may lack the traced strides
    left_to_torch: Mapping[Any, str]  # ops, with the reason
    precision: str | None

    def build(
        self,
        graph: Graph,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
    ) -> Run:
        return to_program(graph, precision=self.precision)._run

    def ends_before(self, node: fx.Node) -> bool:
        """Whether the open program closes here, though it could go on."""
        return False

    def on_refusal(self, nodes: Sequence[fx.Node], error: Exception) -> None:
        """Unless this raises, the program's nodes run on torch."""
        log.warning("%d ops run on torch, as dlops refused them: %s", len(nodes), error)


def partition(graph: fx.Graph, constants: Mapping[fx.Node, Any], policy: Policy) -> Any:
    """A function of the list of inputs, which it empties so that each is freed after its use."""
    return Partition(graph, constants, policy).function()


def _is_lazy(node: fx.Node) -> bool:
    return is_view(node) or is_size(node)


class Partition:
    def __init__(self, graph: fx.Graph, constants: Mapping[fx.Node, Any], policy: Policy) -> None:
        self.constants, self.policy = constants, policy
        self.root, self.new = torch.nn.Module(), fx.Graph()
        self.made: dict[fx.Node, fx.Node] = {}
        self.open, self.added = Importer(constants), list[fx.Node]()
        self.programs, self.on_torch = 0, Counter[str]()

        given = self.new.placeholder("given")
        placeholders = graph.find_nodes(op="placeholder")
        for index, node in enumerate(placeholders):
            if node not in constants:
                self.made[node] = self.new.call_method("__getitem__", (given, index))
        self.new.call_method("clear", (given,))
        for node in placeholders if policy.free_inputs else ():
            self._restride(node)
        for node in graph.nodes:
            if node.op == "output":
                self._close()
                self.new.output(fx.node.map_arg(node.args[0], self._on_torch))
            elif not (node in self.made or node in constants or node in self.open.members):
                self._place(node)

    def function(self) -> Any:
        calls = "".join(f"\n  {count} x {what}" for what, count in self.on_torch.items())
        total = self.on_torch.total()
        log.info("%d programs, and %d ops on torch%s", self.programs, total, calls)
        return fx.GraphModule(self.root, self.new).forward

    def _place(self, node: fx.Node) -> None:
        if _is_lazy(node):
            return
        if self.policy.ends_before(node):
            self._close()
        reason = self._try(node)
        if reason and (mutates(node) or self._waits(node)):
            self._close()
            reason = self._try(node)
        if reason:
            self._on_torch(node)
            if "tolerant" not in node.meta and isinstance(node.target, torch._ops.OperatorBase):
                self.on_torch[f"{op_of(node)}: {reason}"] += 1

    def _try(self, node: fx.Node) -> str | None:
        try:
            is_left = op_of(node) in self.policy.left_to_torch and "translation" not in node.meta
            require(not is_left, self._excuse(node))
            require(op_of(node) is not aten._log_softmax, "torch's takes one pass")
            traced = value(node)
            require(getattr(traced, "ndim", 0) <= MOST_AXES, f"it has over {MOST_AXES} axes")
            if self.added and _device(node) not in (None, _device(self.added[0])):
                self._close()
            self.open.add(node)
        except NoProgramError as error:
            return str(error)
        self.added.append(node)
        return None

    def _excuse(self, node: fx.Node) -> str:
        return self.policy.left_to_torch.get(op_of(node), "")

    def _waits(self, node: fx.Node) -> bool:
        """Whether the node reads something of the open program."""
        return any(
            each in self.open.members or (each not in self.made and self._waits(each))
            for each in node.all_input_nodes
            if each not in self.constants
        )

    def _on_torch(self, node: fx.Node) -> fx.Node:
        if node in self.made:
            return self.made[node]
        if node in self.constants:
            setattr(self.root, node.name, self.constants[node])
            self.made[node] = self.new.get_attr(node.name)
            return self.made[node]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._on_torch)
        self.made[node] = self.new.call_function(torch_target(node), args, kwargs)
        if not is_view(node) and is_tolerant(node) and not mutates(node):
            self._restride(node)
        return self.made[node]

    def _restride(self, node: fx.Node) -> None:
        if node in self.made and self._shows(node):
            self.made[node] = self.new.call_function(restrider(node), (self.made[node],))

    def _shows(self, node: fx.Node) -> bool:
        traced = value(node)
        is_strided = isinstance(traced, torch.Tensor) and traced.layout == torch.strided
        return is_strided and shows_strides(node, self.policy.visible)

    def _close(self) -> None:
        importer, added = self.open, self.added
        self.open, self.added = Importer(self.constants), []
        if not importer.inputs:  # a program runs on the device of its first
            for node in added:
                self._on_torch(node)
            return

        def leaves(node: fx.Node) -> bool:
            outside = (user for user in node.users if user not in importer.members)
            return any(leaves(user) if _is_lazy(user) else True for user in outside)

        results = [n for n in importer.members if isinstance(value(n), torch.Tensor) and leaves(n)]
        orders = [order_of(value(node)) if self._shows(node) else None for node in results]
        if not results:
            return
        step = _Step(added, [*importer.inputs], results, orders, self.constants, self.policy)
        call = self.new.call_function(step.function(), tuple(map(self._on_torch, importer.inputs)))
        for index, node in enumerate(results):
            self.made[node] = self.new.call_method("__getitem__", (call, index))
            self._restride(node)
        self.programs += 1


def _device(node: fx.Node) -> torch.device | None:
    return getattr(first_result(value(node)), "device", None)


@dataclass
class _Step:
    """One program. It is made in its first run, which shows its inputs' memory orders."""

    nodes: Sequence[fx.Node]
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]
    orders: Sequence[Order | None]
    constants: Mapping[fx.Node, Any]
    policy: Policy

    def function(self) -> Callable[..., Sequence[Any]]:
        run: Run | None = None

        def program(*inputs: torch.Tensor) -> Sequence[Any]:
            nonlocal run
            try:
                run = run or self._make(inputs)
                return run(inputs)
            except _REFUSALS as error:
                self.policy.on_refusal(self.nodes, error)
                run = run or self._interpret
                return self._interpret(inputs)

        return program

    def _make(self, inputs: Sequence[torch.Tensor]) -> Run:
        importer = Importer(self.constants, dict(zip(self.inputs, inputs, strict=True)))
        for node in self.inputs:
            importer.add_input(node)
        for node in self.nodes:
            importer.add(node)
        graph = importer.graph(self.outputs, self.orders)
        return self.policy.build(graph, self.nodes, self.inputs, self.outputs)

    def _interpret(self, inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
        values = dict(zip(self.inputs, inputs, strict=True))
        symbols = {
            size.node.expr: extent
            for node, x in values.items()
            for size, extent in zip(value(node).shape, x.shape, strict=True)
            if not isinstance(size, int)
        }

        def compute(node: fx.Node) -> Any:
            if node in self.constants:
                return self.constants[node]
            if isinstance(value(node), torch.SymInt):
                return int(value(node).node.expr.subs(symbols))
            if node not in values:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), compute)
                values[node] = torch_target(node)(*args, **kwargs)
            return values[node]

        for node in self.nodes:
            compute(node)
        return [*map(compute, self.outputs)]
