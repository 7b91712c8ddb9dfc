"""Joins a norm to the wide convolution that reads it, so that Winograd transforms unrounded values.

It applies last, to steps that are already in order, so no other rule and no tiling meets its op.
"""

from dataclasses import replace

from dlops.graph.layers import AxisNorm, Conv, GroupNorm, NormalisedConv, Statistics
from dlops.graph.layout import channels_last
from dlops.graph.movement import Arrange, Concat, Pad, Slice
from dlops.graph.nodes import Graph, Node, ancestors
from dlops.graph.rules import absorb

# The products for each element of input and output, below which the transforms cost more than they
# save on every GPU.
_LEAST_INTENSITY = 64
_TIME = 2
_CACHED_FRAMES = 2  # that a causal layer keeps for its next chunk


def _is_wide(node: Node) -> bool:
    if type(op := node.op) is not Conv or node.rank < 4 or op.groups != 1:
        return False
    shape = node.inputs["weight"].shape
    sizes = [size for size in shape if isinstance(size, int)]
    if max(*op.stride, *op.dilation, *op.upsample, *op.depth_to_space) > 1:
        return False
    if len(sizes) < len(shape) or sizes[-2:] != [3, 3]:
        return False
    filters, channels, frames = *sizes[:2], sizes[2] if node.rank == 5 else 1
    return frames * filters * channels >= _LEAST_INTENSITY * (filters + channels)


def _takes_frames(user: Node | None) -> bool:
    return user is not None and isinstance(user.op, Slice) and user.op.axis == _TIME


def _is_cache_only(norm: Node, others: list[Node | None]) -> bool:
    """Whether the other users need a few frames at most, which are then normalised again."""
    if not isinstance(norm.op, AxisNorm) or norm.rank != 5:
        return False
    few = range(_CACHED_FRAMES + 1)
    return all(
        (user if user and _takes_frames(user) else norm).shape[_TIME] in few for user in others
    )


def _reader(conv: Node, graph: Graph) -> Node:
    """What first reads the convolution's input: itself, a pad, or what adds earlier frames."""
    reader = conv
    for kind in (Pad, Pad, Concat):
        if isinstance(reader.x.op, kind) and len(graph.users[reader.x]) == 1:
            reader = reader.x
    return reader


def _norm_of(conv: Node, graph: Graph) -> Node | None:
    reader = _reader(conv, graph)
    x = reader.operands[-1] if isinstance(reader.op, Concat) else reader.x
    op = x.op
    if not isinstance(op, GroupNorm | AxisNorm) or op.activation not in (None, "silu"):
        return None
    if isinstance(op, AxisNorm) and (op.centred or op.axis != 1):
        return None
    others = [user for user in graph.users[x] if user is not reader]
    return x if not others or _is_cache_only(x, others) else None


def _joined(conv: Node, norm: Node) -> Node | None:
    for rule in absorb.with_pad, absorb.with_pad, absorb.with_history:
        conv = (conv.x is not norm and rule(conv)) or conv
    op = norm.op
    if conv.x is not norm or (isinstance(op, GroupNorm) and "history" in conv.inputs):
        return None
    assert isinstance(op, GroupNorm | AxisNorm)
    inputs = {**conv.inputs, **{f"norm_{role}": x for role, x in norm.inputs.items()}}
    inputs["x"] = inputs.pop("norm_x")
    if isinstance(op, GroupNorm) and "stats" not in norm.inputs:
        inputs["norm_stats"] = Statistics(op.eps, op.num_groups)(norm.x)
    return NormalisedConv(**vars(conv.op), norm=op)(**inputs).labelled(conv.label)


def _norms(graph: Graph, dtypes: tuple[str, ...]) -> dict[Node, Node]:
    wide = (node for node in graph.nodes if node.dtype in dtypes and _is_wide(node))
    return {conv: norm for conv in wide if (norm := _norm_of(conv, graph))}


def part_caches(graph: Graph, dtypes: tuple[str, ...]) -> Graph:
    """Before tiling: a cache gets a norm of its own. A norm that two steps read would be held
    from strip to strip, and could not join its convolution."""
    norms = _norms(graph, dtypes)
    readers = {norm: _reader(conv, graph) for conv, norm in norms.items()}
    new: dict[Node, Node] = {}
    spare: dict[Node, Node] = {}
    for node in ancestors((*graph.inputs, *graph.outputs)):
        inputs = {
            role: new[x] if readers.get(x, node) is node else spare[x]
            for role, x in node.inputs.items()
        }
        result = new[node] = node if inputs == node.inputs else replace(node, inputs=inputs)
        if node in readers:
            spare[node] = replace(result)
        elif _takes_frames(node) and node.x in readers:
            new[node] = _normalised_again(result)
        elif _detaches_frames(node) and node.x.x in readers:
            new[node] = result.x
    return replace(graph, outputs=tuple(spare.get(node, new[node]) for node in graph.outputs))


def _normalised_again(frames: Node) -> Node:
    return frames.x.with_inputs(x=frames.op(frames.x.x))


def _detaches_frames(node: Node) -> bool:
    """A copy that frames with a norm of their own, and so with memory of their own, can spare."""
    return node.op == Arrange(channels_last(5)) and _takes_frames(node.x)


def join_norms(graph: Graph, dtypes: tuple[str, ...]) -> dict[Node, Node]:
    """What each node becomes. A convolution of `dtypes` takes over its norm."""
    norms = _norms(graph, dtypes)
    new: dict[Node, Node] = {}
    taken = {*norms.values()}
    for node in ancestors((*graph.inputs, *graph.outputs)):
        inputs = {role: new[x] for role, x in node.inputs.items()}
        result = new[node] = node if inputs == node.inputs else replace(node, inputs=inputs)
        if node in norms:
            new[node] = _joined(result, new[norms[node]]) or result
        elif _takes_frames(node) and node.x in taken:
            new[node] = _normalised_again(result)
        elif _detaches_frames(node) and node.x.x in taken:
            new[node] = result.x
    return new
