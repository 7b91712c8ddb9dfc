"""Rules for the ways in which video models treat time, and resample."""

from dataclasses import replace
from math import gcd, prod

from dlops.graph import build
from dlops.graph.layers import Conv
from dlops.graph.movement import (
    Broadcast,
    Concat,
    Pad,
    Permute,
    Reshape,
    Slice,
    Upsample,
    with_extent,
)
from dlops.graph.nodes import Node
from dlops.graph.rules.rewriting import Alone
from dlops.graph.sizes import Dim, Shape

_FRAMES_FIRST = (0, 2, 1, 3, 4)


def trim_taps(node: Node, alone: Alone) -> Node | None:
    """Drops the taps in time that meet only zeros: two of three, where a clip is one picture."""
    op = node.op
    if not isinstance(op, Conv) or node.rank != 5 or "history" in node.inputs:
        return None
    weight, (before, after), gap = node.inputs["weight"], op.padding[0], op.dilation[0]
    frames, taps, results = node.x.shape[2], weight.shape[2], node.shape[2]
    if not (isinstance(frames, int) and isinstance(taps, int) and isinstance(results, int)):
        return None
    if op.padding_mode[0] != "zeros" or op.upsample[0] != 1:
        return None
    last_start = (results // op.depth_to_space[0] - 1) * op.stride[0]
    first = max(-((last_start - before) // gap), 0)
    end = min((before + frames - 1) // gap + 1, taps)
    padding = before - first * gap, after - (taps - end) * gap
    if not 0 < end - first < taps or min(padding) < 0:
        return None
    inputs = {**node.inputs, "weight": build.narrow(weight, 2, first, end - first)}
    return Node(op, inputs, node.shape, node.dtype, node.label).with_options(
        padding=(padding, *op.padding[1:])
    )


def fill_history(node: Node, alone: Alone) -> Node | None:
    """Zeros before a cache that is still short join it, so that it is a layer's whole history."""
    if not isinstance(pad := node.op, Pad) or pad.mode != "constant" or node.rank != 5:
        return None
    before, after = pad.amounts[2]
    if node.x.op != Concat(2) or len(node.x.operands) != 2 or before == 0 or not alone(node.x):
        return None
    history, x = node.x.operands
    filled = build.pad(history, [(before, 0), (0, 0), (0, 0)], value=pad.value)
    amounts = (*pad.amounts[:2], (0, after), *pad.amounts[3:])
    return Pad(amounts, value=pad.value)(node.x.op(filled, x))


def _repeats(part: Node, x: Node, axis: int, at: Dim) -> bool:
    """Whether the part is nothing but copies of one slice of x."""
    while isinstance(part.op, Broadcast | Upsample) and part.x.rank == part.rank:
        part = part.x
    return x.shape[axis] == 1 if part is x else part.op == Slice(axis, at, 1) and part.x is x


def recognise_replication(node: Node, alone: Alone) -> Node | None:
    """A clip between repeats of its first frame and of its last is a padded one."""
    if not isinstance(node.op, Concat) or (axis := node.op.axis) < 2:
        return None
    parts = node.operands
    for at, x in enumerate(parts):
        sides = (parts[:at], 0), (parts[at + 1 :], x.shape[axis] - 1)
        if all(_repeats(part, x, axis, end) for side, end in sides for part in side):
            before, after = (sum(part.shape[axis] for part in side) for side, _ in sides)
            return build.pad(x, [(before, after), *[(0, 0)] * (x.rank - 1 - axis)], "replicate")
    return None


def convolve_frames(node: Node, alone: Alone) -> Node | None:
    """A 2D layer on a clip's frames as a 3D one, which can then take a residual."""
    if node.op != Permute(_FRAMES_FIRST) or not isinstance((split := node.x).op, Reshape):
        return None
    layer = split.x
    if not isinstance(op := layer.op, Conv) or layer.shape[1:] != split.shape[2:]:
        return None
    if "residual" in layer.inputs or not isinstance(layer.x.op, Reshape):
        return None
    if not alone(split) or not alone(layer):
        return None
    frames = build.reshape(layer.x, (*split.shape[:2], *layer.x.shape[1:]))
    weight = layer.inputs["weight"]
    filters = build.reshape(weight, (*weight.shape[:2], 1, *weight.shape[2:]))
    in_time = replace(
        op,
        stride=(1, *op.stride),
        padding=((0, 0), *op.padding),
        dilation=(1, *op.dilation),
        padding_mode=("zeros", *op.padding_mode),
        upsample=(1, *op.upsample),
        depth_to_space=(1, *op.depth_to_space),
    )
    return in_time(node.op(frames), filters, layer.inputs.get("bias")).labelled(layer.label)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent != 1]


def _only_ones_differ(left: Shape, right: Shape) -> bool:
    return [n for n in left if n != 1] == [n for n in right if n != 1]


def restack(node: Node, alone: Alone) -> Node | None:
    """A stack of all the slices along one axis is a permutation."""
    if not isinstance(op := node.op, Concat) or node.shape[op.axis] != len(node.operands):
        return None
    slices = [part.x if isinstance(part.op, Reshape) else part for part in node.operands]
    if not isinstance(first := slices[0].op, Slice):
        return None
    x, axis = slices[0].x, first.axis
    if any(it.op != Slice(axis, n, 1) or it.x is not x for n, it in enumerate(slices)):
        return None
    rest, wanted = with_extent(x.shape, axis, 1), with_extent(node.shape, op.axis, 1)
    if x.shape[axis] != len(slices) or not _only_ones_differ(rest, wanted):
        return None
    axes = _long_axes(rest)
    axes.insert(len(_long_axes(wanted[: op.axis])), axis)
    ones = [other for other in range(x.rank) if other not in axes]
    return build.reshape(build.permute(x, ones + axes), node.shape)


def _as_upsample(node: Node) -> tuple[Node, list[int]] | None:
    """Its input and factors, also where axes of one cell were added afterwards."""
    if isinstance(node.op, Upsample):
        return node.x, [*node.op.factors]
    if not isinstance(node.op, Reshape) or not isinstance(inner := node.x.op, Upsample):
        return None
    if not _only_ones_differ(node.shape, node.x.shape):
        return None
    factors = [1] * node.rank
    for axis, source in zip(_long_axes(node.shape), _long_axes(node.x.shape), strict=True):
        factors[axis] = inner.factors[source]
    shape = [extent // factor for extent, factor in zip(node.shape, factors, strict=True)]
    return build.reshape(node.x.x, shape), factors


def join_upsamples(node: Node, alone: Alone) -> Node | None:
    """Upsamples a clip in space after its first frame has joined the rest, not each on its own."""
    if not isinstance(op := node.op, Concat) or not all(map(alone, node.operands)):
        return None
    parts = [found for part in node.operands if (found := _as_upsample(part))]
    if len(parts) < len(node.operands):
        return None
    common = [gcd(*each) for each in zip(*(factors for _, factors in parts), strict=True)]
    common[op.axis] = 1
    if max(common) == 1:
        return None
    rest = (
        Upsample(tuple(own // shared for own, shared in zip(factors, common, strict=True)))(x)
        for x, factors in parts
    )
    return Upsample(tuple(common))(op(*rest))


def repeat_first_frame(node: Node, alone: Alone) -> Node | None:
    """An upsample that spares the first frame need not, where the padding then repeats that."""
    if not isinstance(pad := node.op, Pad) or pad.mode != "replicate":
        return None
    if not isinstance(outer := node.x.op, Upsample) or not isinstance(join := node.x.x.op, Concat):
        return None
    axis, first, later = join.axis, node.x.x.x, node.x.x.operands[-1]
    if (
        len(node.x.x.operands) != 2
        or first.op != Slice(axis, 0, 1)
        or not isinstance(inner := later.op, Upsample)
    ):
        return None
    x, factor, (before, after) = first.x, inner.factors[axis], pad.amounts[axis]
    if later.x.op != Slice(axis, 1, x.shape[axis] - 1) or later.x.x is not x:
        return None
    if outer.factors[axis] != 1 or prod(inner.factors) != factor:
        return None
    if not isinstance(before, int) or before < factor - 1:
        return None
    amounts = (*pad.amounts[:axis], (before - factor + 1, after), *pad.amounts[axis + 1 :])
    return Pad(amounts, "replicate")(outer(inner(x)))


def pad_before_upsampling(node: Node, alone: Alone) -> Node | None:
    """Repeats the border of the small image. The folded filters then need no padding, which suits
    the fastest 16-bit kernels, and their result has a margin that nobody reads."""
    op, padded = node.op, node.x if node.inputs else node
    if not isinstance(op, Conv) or not isinstance(pad := padded.op, Pad) or pad.mode != "replicate":
        return None
    if not isinstance(upsample := padded.x.op, Upsample) or upsample.stays or not alone(padded):
        return None
    is_plain = max(*op.stride, *op.upsample, *op.depth_to_space) == 1 and not any(
        map(any, op.padding)
    )
    if not is_plain or node.inputs.keys() & {"residual", "history"} or node.dtype == "float32":
        return None
    pairs = [*zip(pad.amounts, upsample.factors, strict=True)]
    amounts = tuple(((a + k - 1) // k, (b + k - 1) // k) for (a, b), k in pairs)
    if upsample.factors[:2] != (1, 1) or pad.amounts[:2] != ((0, 0), (0, 0)):
        return None
    y = node.with_inputs(x=upsample(Pad(amounts, "replicate")(padded.x.x)))
    for axis, ((before, _), factor) in enumerate(pairs):
        y = build.narrow(y, axis, amounts[axis][0] * factor - before, node.shape[axis])
    return y
