"""Turns the ATen nodes of one program into a `dlops.graph.Graph`."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from dlops.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from dlops.graph import Graph, Node, build, layout, sizes
from dlops.graph.nodes import Constant
from dlops.graph.pointwise import Pointwise
from dlops.graph.sizes import Dim

from .aten import TRANSLATIONS, NoProgramError, require
from .nodes import (
    TYPES,
    Order,
    aten,
    first_result,
    fixed,
    is_served,
    is_view,
    op_of,
    order_of,
    value,
)

MOST_AXES = 6  # of a program's inputs and outputs

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
_FOLDS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "PythonMod": operator.mod,
    "Mod": operator.mod,
    "Min": sizes.minimum,
    "Max": sizes.maximum,
}


class Importer:
    """A node that it meets without having been given it becomes an input, or a constant.

    `examples` are the real inputs. Without them only the graph's form is true: its inputs have the
    traced memory orders, and its constants are zeros.
    """

    def __init__(
        self,
        constants: Mapping[fx.Node, Any],
        examples: Mapping[fx.Node, torch.Tensor] | None = None,
    ) -> None:
        self.constants, self.examples = constants, examples
        self.members: dict[fx.Node, Any] = {}  # what the program computes
        self.inputs: dict[fx.Node, Node] = {}
        self._read: dict[fx.Node, Any] = {}  # views and constants
        self._sizes: dict[Any, Dim] = {}  # by sympy's expression

    def add(self, node: fx.Node) -> None:
        """Raises `NoProgramError`, and then changes nothing."""
        tables: list[dict[Any, Any]] = [self.members, self.inputs, self._read, self._sizes]
        lengths = [*map(len, tables)]
        try:
            result = self.members[node] = self._translate(node)
            if isinstance(result, list):
                self.members.update({user: result[user.args[1]] for user in node.users})  # type: ignore[index]
        except NoProgramError:
            for table, length in zip(tables, lengths, strict=True):
                while len(table) > length:
                    table.popitem()
            raise

    def graph(self, outputs: Sequence[fx.Node], orders: Sequence[Order | None]) -> Graph:
        """An output without an order gets the one that it is computed in."""
        results = tuple(map(self.operand, outputs))
        inputs = tuple(self.inputs.values())
        natural = layout.memory_orders(Graph(inputs, results))
        pairs = zip(results, orders, strict=True)
        return Graph(inputs, results, tuple(order or natural[node] for node, order in pairs))

    def add_input(self, node: fx.Node, names: Mapping[Any, str | None] | None = None) -> Node:
        """`names` are for the free axes, by sympy's expression."""
        traced = value(node)
        require(is_served(traced), f"it reads {_describe(traced)}")
        require(traced.ndim <= MOST_AXES, f"it reads over {MOST_AXES} axes")
        shape: list[Dim] = []
        for axis, size in enumerate(traced.shape):
            if not isinstance(size, int) and not size.node.expr.is_Integer:
                expression = size.node.expr
                name = (names or {}).get(expression) or f"{node}_{axis}"
                known = self._sizes.get(expression, 0)
                size = known if sizes.name_of(known) else sizes.free(name)
                self._learn(expression, size)
            shape.append(size if isinstance(size, sizes.Size) else int(size))
        order = order_of((self.examples or {}).get(node, traced))
        self.inputs[node] = build.placeholder(node.name, shape, TYPES[traced.dtype], order)
        return self.inputs[node]

    def operand(self, node: fx.Node) -> Any:
        for table in (self.members, self.inputs, self._read):
            if node in table:
                return table[node]
        if isinstance(value(node), torch.SymInt):
            return self._size(node)
        if node in self.constants:
            self._read[node] = self._constant(self.constants[node])
        elif is_view(node) and is_served(first_result(value(node))):
            try:
                self.view(node)
            except NoProgramError:
                if not isinstance(value(node), torch.Tensor) or self._is_inside(node):
                    raise
                return self.add_input(node)
        elif isinstance(value(node), torch.Tensor) and 0 in fixed(value(node).shape):
            self._read[node] = build.constant(np.zeros(0))  # that `cat` leaves out
        else:
            require(not self._is_inside(node), f"it reads {_describe(value(node))}")
            return self.add_input(node)
        return self._read[node]

    def view(self, node: fx.Node) -> None:
        self._read[node] = self._translate(node)

    def _is_inside(self, node: fx.Node) -> bool:
        return self._is_inside(node.all_input_nodes[0]) if is_view(node) else node in self.members

    def _constant(self, given: Any) -> Any:
        if not isinstance(given, torch.Tensor):
            require(isinstance(given, int | float), f"it reads {_describe(given)}")
            return given
        require(not given.is_complex() and given.layout == torch.strided, "of a constant's kind")
        values: Any = np.broadcast_to(np.float32(0), given.shape)
        if not given.is_floating_point():  # indices and masks, whose values decide the form
            values = given.cpu().numpy().copy()
        elif self.examples is not None or given.numel() == 1:
            values = given.detach().float().cpu().resolve_neg().numpy()
        return build.constant(values, TYPES.get(given.dtype, "float32"))

    def _translate(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            return self.operand(node.all_input_nodes[0])[node.args[1]]
        traced, translate = value(node), node.meta.get("translation", TRANSLATIONS.get(op_of(node)))
        require(translate, "dlops has no such op")
        require(is_served(first_result(traced)), f"it gives {_describe(first_result(traced))}")
        for each in node.all_input_nodes:
            if isinstance(x := value(each), torch.Tensor):
                here = x.device == first_result(traced).device or each in self.constants
                require(here, "it reads from another device")
                is_empty = 0 in fixed(x.shape)
                require(not is_empty or op_of(node) is aten.cat, "it reads an empty tensor")
                if here and not isinstance(self.constants.get(each), torch.Tensor):
                    self.operand(each)  # whose sizes the other arguments may need
        given: Any = node.args
        args, kwargs = fx.node.map_arg((given, node.kwargs), self.operand)
        mask = (*given, None)[3] if op_of(node) is aten.scaled_dot_product_attention else None
        if mask is not None and value(mask).dtype == torch.bool:  # a constant, now ones and zeros
            args = (*args[:3], build.apply("log", args[3]), *args[4:])
        try:
            result = translate(*args, **kwargs)  # type: ignore[misc]
        except (InvalidValueError, InvalidTypeError, UnsupportedError, TypeError) as error:
            raise NoProgramError(str(error)) from error
        if isinstance(traced, torch.Tensor):
            return self._finish(result, traced, node)
        used = {user.args[1] for user in node.users}
        require(all(result[index] is not None for index in used), "a further result is used")
        return [
            self._finish(each, like, node) if index in used else None
            for index, (each, like) in enumerate(zip(result, traced, strict=False))
        ]

    def _finish(self, result: Node, traced: torch.Tensor, node: fx.Node) -> Node:
        """Gives the result its type, and learns sizes from it."""
        require(traced.dtype in TYPES, f"it gives {_describe(traced)}")
        if result.dtype != (dtype := TYPES[traced.dtype]):
            result = self._retype(result, dtype, node)
        require(result.rank == traced.ndim, "its shape is not the traced one")
        for own, size in zip(result.shape, traced.shape, strict=True):
            if isinstance(size, int):
                require(not sizes.differ(own, size), "its shape is not the traced one")
            else:
                self._learn(size.node.expr, own)
        # Where torch knows that an extent is fixed, as after a slice, so must the program.
        extents = fixed(traced.shape)
        shape = tuple(own if n is None else n for own, n in zip(result.shape, extents, strict=True))
        return result if shape == result.shape else build.reshape(result, shape)

    def _retype(self, result: Node, dtype: str, node: fx.Node) -> Node:
        is_new = all(result is not self.operand(each) for each in node.all_input_nodes)
        if isinstance(result.op, Pointwise) and is_new:
            return result.with_options(dtype=dtype)
        if result.inputs and isinstance(result.x.op, Constant) and not result.x.rank:
            return result.op(build.convert(result.x, dtype))  # a filled tensor stays one number
        return build.convert(result, dtype)

    def _learn(self, expression: Any, size: Dim) -> None:
        self._sizes.setdefault(expression, size)
        constant, rest = expression.as_coeff_Add()
        factor, core = rest.as_coeff_Mul()
        if constant.is_Integer and factor.is_Integer and factor > 0:
            self._sizes.setdefault(core, (size - int(constant)) // int(factor))

    def _size(self, node: Any) -> Dim:
        if not isinstance(node, fx.Node):
            require(isinstance(node, int), "a size is not whole")
            return node  # type: ignore[no-any-return]
        require(isinstance(value(node), torch.SymInt | int), "a size is not whole")
        if isinstance(value(node), int):
            return value(node)  # type: ignore[no-any-return]
        expression = value(node).node.expr
        if expression not in self._sizes and node.target in _ARITHMETIC:
            return node.target(*map(self._size, node.args))  # type: ignore[no-any-return]
        return self.evaluate(expression)

    def evaluate(self, expression: Any) -> Dim:
        if expression.is_Integer:
            return int(expression)
        if expression in self._sizes:
            return self._sizes[expression]
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return sizes.product([self.evaluate(expression.base)] * int(expression.exp))
        fold = _FOLDS.get(type(expression).__name__)
        require(fold, "a size does not follow from its tensors")
        return functools.reduce(fold, map(self.evaluate, expression.args))  # type: ignore[arg-type]


def _describe(traced: Any) -> str:
    if not isinstance(traced, torch.Tensor):
        return f"a {type(traced).__name__}"
    if traced.dtype not in TYPES:
        return str(traced.dtype)
    return "a tensor that is empty, of unknown size, or not plain memory on the CPU or a GPU"
