"""The norms of training: batch statistics, and gradients.

A norm's backward op takes over the derivative of the activation after it, and calculates its own
statistics. The forward pass then has less to save, and its programs can fuse. Each rewrite puts a
function of this module in the place of an ATen op, with the same results.
"""

import operator
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import fx

import dlops
from dlops.schema.options import Activation
from dlops.torch.dropin.slower import WIDEST_ROW

from . import gradients
from .nodes import aten, converts, is_served, op_of, results, source, value

Tensor = torch.Tensor
_LAST_AXIS = {2: "NC", 3: "NWC", 4: "NHWC", 5: "NDHWC"}
_BATCH_STATISTICS = aten._native_batch_norm_legit_functional


def batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Tensor,
    var: Tensor,
    *,
    in_place: bool = False,
    **options: Any,
) -> tuple[Tensor, ...]:
    if not in_place:
        mean, var = mean.clone(), var.clone()
    found = dlops.batch_norm_training(
        x, weight, bias, running_mean=mean, running_var=var, **options
    )
    return *found, mean, var


def _as_traced(found: Sequence[Tensor], types: Sequence[Any]) -> tuple[Tensor, ...]:
    """A type is None for a gradient that nobody wants."""
    pairs = zip_longest(found, types)
    return tuple(x if dtype in (None, x.dtype) else x.to(dtype) for x, dtype in pairs)


def batch_norm_backward(
    dy: Tensor, x: Tensor, weight: Any, bias: Any, *, types: Any, var: Any = None, **options: Any
) -> tuple[Tensor, ...]:
    """`var` stands for running statistics."""
    if var is not None:
        rstd = (var.float() + options["eps"]).rsqrt_()
        options |= {"mean": options["mean"].float(), "rstd": rstd, "frozen_stats": True}
    out = [torch.empty_like(x), None, None]
    out += [] if options["residual"] is None else [torch.empty_like(x)]
    found = dlops.batch_norm_backward(dy, x, weight, bias, out=(*out,), **options)
    return _as_traced(found, types)


def group_norm_backward(
    dy: Tensor, x: Tensor, weight: Any, bias: Any, *, types: Any, groups: int, **options: Any
) -> tuple[Tensor, ...]:
    out = torch.empty_like(x), None, None
    found = dlops.group_norm_backward(dy, x, groups, weight, bias, out=out, **options)
    return _as_traced(found, types)


def layer_norm_backward(
    dy: Tensor, x: Tensor, weight: Any, bias: Any, *, types: Any, **options: Any
) -> tuple[Tensor, ...]:
    out, layout = (torch.empty_like(x), None, None), _LAST_AXIS[x.ndim]
    found = dlops.layer_norm_backward(dy, x, weight, bias, layout=layout, out=out, **options)
    return _as_traced(found, types)


# Each with its translation. The function itself runs where no program can hold it.
GRADIENTS: dict[Any, Any] = {
    batch_norm_backward: gradients.batch_norm,
    group_norm_backward: gradients.group_norm,
    layer_norm_backward: gradients.layer_norm,
}


def rewrite(graph: fx.Graph) -> None:
    """For the graph of both passes, or for one of a forward pass alone."""
    for node in [*graph.nodes]:
        if op_of(node) is aten.convolution_backward:
            node.meta["translation"] = gradients.convolution
        elif op_of(node) in _NORMS and _is_served_norm(node):
            _NORMS[op_of(node)](node)
    graph.eliminate_dead_code()


def update_in_place(graph: fx.Graph) -> None:
    """Writes the BatchNorms' buffers directly, where nothing else reads them."""
    _count_batches_at_once(graph)
    for node in [node for node in graph.nodes if node.target is batch_norm]:
        news = [results(node).get(index) for index in (3, 4)]
        copies = [user for new in news if new is not None for user in new.users]
        buffers: Any = node.args[3:5]
        if [(op_of(copy), *copy.args) for copy in copies] != [
            (aten.copy_, *pair) for pair in zip(buffers, news, strict=True)
        ]:
            continue
        if all(len(buffer.users) == 2 for buffer in buffers) and not any(c.users for c in copies):
            node.update_kwarg("in_place", True)
            for each in (*copies, *news):
                graph.erase_node(each)  # type: ignore[arg-type]


def _count_batches_at_once(graph: fx.Graph) -> None:
    counters = []
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        counter, new = copy.args[:2]
        adds_one = new.target is aten.add.Tensor and new.args == (counter, 1) and not new.kwargs
        is_alone = (len(counter.users), len(new.users), len(copy.users)) == (2, 1, 0)
        if adds_one and is_alone and value(counter).dtype == torch.int64:
            counters.append(counter)
            graph.erase_node(copy)
            graph.erase_node(new)
    if counters:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(aten._foreach_add_.Scalar, (counters, 1))


def _replace(node: fx.Node, function: Any, args: Sequence[Any], **options: Any) -> None:
    node.target, node.args, node.kwargs = function, (*args,), options
    node.meta["tolerant"] = True


def _is_served_norm(node: fx.Node) -> bool:
    x, *others = (t for t in map(value, node.all_input_nodes) if isinstance(t, Tensor))
    types = {tensor.dtype for tensor in others}
    return is_served(x) and 2 <= x.ndim <= 5 and types <= {x.dtype, torch.float32}


class _Tail(NamedTuple):
    """`activation(y + residual)` after a norm, where the norm's backward op can take it over."""

    dy: Any  # the gradient of the tail's result
    activation: Activation = None
    residual: fx.Node | None = None
    last: fx.Node | None = None  # the activation's node
    derivative: fx.Node | None = None


def _activation(node: fx.Node) -> Activation:
    if op_of(node) is aten.gelu:
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    if op_of(node) is aten.leaky_relu:
        slope = (*node.args, 0.01)[1]
        return ("leaky_relu", slope) if isinstance(slope, float) and 0 < slope < 1 else None
    if op_of(node) is aten.hardtanh:
        return "relu6" if node.args[1:] == (0, 6) else None
    return {aten.relu: "relu", aten.silu: "silu", aten.hardswish: "hardswish"}.get(op_of(node))


def _is_derivative(node: Any, activation: fx.Node) -> bool:
    if op_of(activation) is aten.relu:
        return op_of(node) is aten.threshold_backward and node.args[1:] == (activation, 0)
    if op_of(node) is not getattr(aten, f"{op_of(activation).__name__}_backward"):
        return False
    if op_of(activation) is aten.leaky_relu:  # in place, it reads the result
        read = activation if node.args[3] else source(activation)
        return node.args[1] is read and _activation(activation) == ("leaky_relu", node.args[2])
    return (activation.args, activation.kwargs) == (node.args[1:], node.kwargs)


def _tail(norm: fx.Node, backward: fx.Node | None, takes_residual: bool) -> _Tail:
    dy = None if backward is None else source(backward)
    y, residual = results(norm).get(0), None
    users = [] if y is None else [*y.users]
    if takes_residual and len(users) == 1 and users[0].target is aten.add.Tensor:
        (total,) = users
        others = [each for each in total.all_input_nodes if each is not y]
        if len(others) == 1 and not total.kwargs and _is_alike(others[0], y):
            residual, users = others[0], [*total.users]
    users = [user for user in users if user is not dy]
    if len(users) != 1 or not _activation(users[0]):
        return _Tail(dy)
    if dy is not None and not (_is_derivative(dy, users[0]) and (residual or len(dy.users) == 1)):
        return _Tail(dy)
    return _Tail(dy and source(dy), _activation(users[0]), residual, users[0], dy)


def _is_alike(first: Any, second: Any) -> bool:
    """By the sizes' spelling, since comparing them would add guards."""
    a, b = value(first), value(second)
    return isinstance(a, Tensor) and (a.dtype, str(a.shape)) == (b.dtype, str(b.shape))


def _backward_of(norm: fx.Node, op: Any) -> tuple[bool, fx.Node | None]:
    """Whether nothing but one backward op reads the norm's statistics, and that op."""
    stats = [node for index, node in results(norm).items() if index in (1, 2)]
    users = {user for node in stats for user in node.users}
    found = next(iter(users), None)
    return found is None or (len(users) == 1 and op_of(found) is op), found


def _narrowed(backward: fx.Node, tail: _Tail, x: fx.Node) -> tuple[fx.Node, fx.Node]:
    """dy and x, without the detour through float32 that autocast gives a norm.

    The backward op computes in float32 anyway. The forward pass then saves the narrow x.
    """
    dx, wide = results(backward).get(0), torch.float32
    if dx is None or len(dx.users) != 1 or tail.residual is not None:
        return tail.dy, x
    (rounded,) = dx.users
    for dtype in (torch.bfloat16, torch.float16):
        if converts(rounded, wide, dtype) and all(converts(n, dtype, wide) for n in (tail.dy, x)):
            dx.meta["val"] = value(rounded)
            backward.meta["val"] = (value(rounded), *value(backward)[1:])
            rounded.replace_all_uses_with(dx)
            return source(tail.dy), source(x)
    return tail.dy, x


def _replace_backward(
    backward: fx.Node, function: Any, tail: _Tail, tensors: Sequence[Any], **options: Any
) -> None:
    arguments = *_narrowed(backward, tail, tensors[0]), *tensors[1:]
    types = tuple(getattr(traced, "dtype", None) for traced in value(backward))
    backward.meta["translation"] = GRADIENTS[function]
    _replace(backward, function, arguments, types=types, activation=tail.activation, **options)
    if tail.residual is not None and tail.derivative is not None:
        # The derivative is the residual's gradient, which the backward op now gives.
        tail.derivative.prepend(backward)
        backward.meta["val"] = (*value(backward), value(tail.derivative))
        tail.derivative.target, tail.derivative.args = operator.getitem, (backward, 3)
        tail.derivative.kwargs = {}


def _batch_norm(norm: fx.Node) -> None:
    is_plain, backward = _backward_of(norm, aten.native_batch_norm_backward)
    x, weight, bias, mean, var, *settings = norm.args
    momentum, eps = settings[-2:]
    trains = op_of(norm) is _BATCH_STATISTICS
    if not is_plain or (trains and not settings[0]) or not (trains or backward):
        return
    if not all(isinstance(n, int | float) and n >= 0 for n in (momentum, eps)):
        return
    tail = _tail(norm, backward, takes_residual=True)
    if trains and tail.last is not None and _is_read_before(norm, tail.last):
        tail = _Tail(backward and source(backward))
    if backward is not None:
        stats = {"mean": mean, "var": var}
        if trains:
            stats = {"mean": results(norm)[1], "rstd": results(norm)[2]}
        replace = partial(_replace_backward, backward, batch_norm_backward, tail)
        replace((x, weight, bias), eps=eps, residual=tail.residual, **stats)
    if trains:
        # The statistics have the types that dlops gives them, whatever torch's would be.
        buffers: Any = mean, var
        types = None, torch.float32, torch.float32, *(value(each).dtype for each in buffers)
        for index, node in results(norm).items():
            node.meta["val"] = value(node).to(types[index] or value(node).dtype)
        fused = {"activation": tail.activation, "residual": tail.residual}
        _replace(
            norm, batch_norm, (x, weight, bias, mean, var), momentum=momentum, eps=eps, **fused
        )
        if tail.last is not None:
            y = results(norm)[0]
            for node in (norm, *norm.users):
                tail.last.prepend(node)
            tail.last.replace_all_uses_with(y)
            y.meta["val"] = value(tail.last)
            _erase(tail.last)


def _erase(node: fx.Node) -> None:
    """With the sum before it, which the other operand's norm must not take for its own."""
    before = source(node)
    node.graph.erase_node(node)
    if not before.users and op_of(before) is aten.add:
        node.graph.erase_node(before)


def _is_read_before(norm: fx.Node, last: fx.Node) -> bool:
    """Whether the new running statistics are wanted before `last`, as by a shared BatchNorm."""
    news = [node for index, node in results(norm).items() if index > 2]
    return any(user < last for node in news for user in node.users)


def _group_norm(norm: fx.Node) -> None:
    is_plain, backward = _backward_of(norm, aten.native_group_norm_backward)
    if is_plain and backward is not None:
        tail, (groups, eps) = _tail(norm, backward, takes_residual=False), norm.args[-2:]
        _replace_backward(
            backward, group_norm_backward, tail, norm.args[:3], groups=groups, eps=eps
        )


def _layer_norm(norm: fx.Node) -> None:
    is_plain, backward = _backward_of(norm, aten.native_layer_norm_backward)
    arguments: Any = norm.args
    x, shape, weight, bias, eps = arguments
    fits = len(shape) == 1 and isinstance(shape[0], int) and shape[0] <= WIDEST_ROW
    if is_plain and backward is not None and fits:
        tail = _tail(norm, backward, takes_residual=False)
        _replace_backward(backward, layer_norm_backward, tail, (x, weight, bias), eps=eps)


_NORMS = {
    _BATCH_STATISTICS: _batch_norm,
    aten._native_batch_norm_legit_no_training: _batch_norm,
    aten.native_group_norm: _group_norm,
    aten.native_layer_norm: _layer_norm,
}
