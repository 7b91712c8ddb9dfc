"""Questions about the nodes of a functional ATen graph."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
Order = tuple[int, ...]  # axes in memory, outermost first

TYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
# The views that a program can take for nothing.
VIEWS = frozenset(
    (
        *(aten.view, aten._unsafe_view, aten.reshape, aten.alias, aten.detach, aten.expand),
        *(aten.permute, aten.t, aten.transpose, aten.squeeze, aten.unsqueeze),
        *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind),
    )
)


def op_of(node: fx.Node) -> Any:
    """An ATen op without its overload, or any other target as it is."""
    return getattr(node.target, "overloadpacket", node.target)


def value(node: fx.Node) -> Any:
    """The fake tensor, tuple or size that tracing left on the node."""
    return node.meta.get("val")


def first_result(traced: Any) -> Any:
    """Of a traced value. A backward op gives None for a gradient that nobody wants."""
    if not isinstance(traced, list | tuple):
        return traced
    return next((each for each in traced if each is not None), traced)


def source(node: fx.Node) -> fx.Node:
    first: Any = node.args[0]
    return first  # type: ignore[no-any-return]


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(source(node))
    return op_of(node) in VIEWS and node.target is not aten.view.dtype


def is_size(node: fx.Node) -> bool:
    """Arithmetic on sizes, which has no effect and reads no tensor's values."""
    reads = op_of(node) in (aten._local_scalar_dense, aten.item) or node.target is operator.getitem
    return node.op == "call_function" and isinstance(value(node), torch.SymInt) and not reads


def converts(node: fx.Node, given: torch.dtype, result: torch.dtype) -> bool:
    if op_of(node) not in (aten._to_copy, torch.ops.prims.convert_element_type):
        return False
    old, new = value(source(node)), value(node)
    return (old.dtype, new.dtype, old.device) == (given, result, new.device)


def base_of(node: fx.Node) -> fx.Node:
    """The node whose memory this one shares."""
    while is_view(node) or getattr(node.target, "is_view", False):
        node = source(node)
    return node


def readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that use this one, itself or through views."""
    return [each for user in node.users for each in (readers(user) if is_view(user) else [user])]


def results(node: fx.Node) -> dict[int, fx.Node]:
    """Those of a node's several results that are used."""
    return {user.args[1]: user for user in node.users if user.users}  # type: ignore[misc]


def mutates(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and bool(schema.is_mutable)


def outputs(graph: fx.Graph) -> list[Any]:
    return [*torch.utils._pytree.tree_leaves(graph.output_node().args[0])]


def hint(size: Any) -> int:
    """A size's value in the traced call. Reading it adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 2)


def fixed(shape: Sequence[Any]) -> list[int | None]:
    return [n if isinstance(n, int) else n.node.maybe_as_int() for n in shape]


def order_of(x: torch.Tensor) -> Order:
    return tuple(sorted(range(x.ndim), key=lambda a: (-hint(x.stride(a)), -hint(x.shape[a]))))


def is_static(x: torch.Tensor) -> bool:
    return all(isinstance(n, int) for n in (*x.shape, *x.stride()))


def is_served(x: Any) -> bool:
    """Whether a traced value is a tensor that dlops can read and write."""
    if not isinstance(x, torch.Tensor) or x.dtype not in TYPES or x.layout != torch.strided:
        return False
    has_sizes = all(n > 0 if isinstance(n, int) else n.node.hint is not None for n in x.shape)
    return has_sizes and x.device.type in ("cpu", "cuda") and not x.is_neg()
