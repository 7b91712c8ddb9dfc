"""Rules that let a convolution read or write where a copy would have."""

from dataclasses import replace
from math import prod

from dlops.graph import build
from dlops.graph.layers import Conv
from dlops.graph.movement import Concat, Pad, Permute, Reshape, Upsample, View
from dlops.graph.nodes import Node
from dlops.graph.rules.rewriting import Alone
from dlops.graph.sizes import product

_MOST_CELLS = 1024  # that `fused_conv` spreads filters over
_VECTOR, _THIN, _WIDE = 8, 32, 64  # channels
_LONG_SUM, _RESULTS_OF_A_WAVE = 4096, 1 << 21


def _plain_reader(node: Node) -> Conv | None:
    """A convolution that does nothing to its input but pad it."""
    op = node.op
    plain = isinstance(op, Conv) and max(op.upsample) == 1 and "history" not in node.inputs
    return op if plain and isinstance(op, Conv) else None


def _is_better_written_in_place(x: Node, conv: Node) -> bool:
    """The fastest kernels for 16-bit layers with a wide input pad with zeros alone. So a step that
    computes x writes it into the padded or joined tensor, and only the border is copied."""
    while isinstance(x.op, Permute):
        x = x.x
    is_wide = isinstance(channels := conv.inputs["weight"].shape[1], int) and channels >= _WIDE
    is_computed = bool(x.inputs) and not isinstance(x.op, View | Upsample)
    return is_wide and is_computed and conv.dtype != "float32"


def absorb_pad(node: Node, alone: Alone) -> Node | None:
    if not (absorbed := with_pad(node)) or not isinstance(pad := node.x.op, Pad):
        return None
    stays = pad.mode != "constant" and _is_better_written_in_place(absorbed.x, node)
    return None if stays else absorbed


def with_pad(node: Node) -> Node | None:
    if not (conv := _plain_reader(node)) or not isinstance(pad := node.x.op, Pad):
        return None
    if pad.amounts[:2] != ((0, 0), (0, 0)) or (pad.mode == "constant" and pad.value != 0):
        return None
    if pad.mode == "circular":
        return None
    mode = "zeros" if pad.mode == "constant" else pad.mode
    padding, modes = [*conv.padding], [*conv.padding_mode]
    for axis, (before, after) in enumerate(pad.amounts[2:]):
        if not isinstance(before, int) or not isinstance(after, int):
            return None
        if before == after == 0:
            continue
        # Reflecting twice is not reflecting further.
        if any(padding[axis]) and (modes[axis] != mode or mode == "reflect"):
            return None
        padding[axis], modes[axis] = (padding[axis][0] + before, padding[axis][1] + after), mode
    return _changed(node, {"x": node.x.x}, padding=tuple(padding), padding_mode=tuple(modes))


def absorb_upsample(node: Node, alone: Alone) -> Node | None:
    if not _plain_reader(node) or not isinstance(upsample := node.x.op, Upsample):
        return None
    if upsample.factors[:2] != (1, 1) or upsample.stays:
        return None
    return _changed(node, {"x": node.x.x}, upsample=upsample.factors[2:])


def absorb_history(node: Node, alone: Alone) -> Node | None:
    if not (absorbed := with_history(node)) or node.x.op != Concat(2) or not alone(node.x):
        return None
    is_repacked = node.dtype != "float32" and absorbed.x.shape[1] % _VECTOR != 0
    return None if is_repacked or _is_better_written_in_place(absorbed.x, node) else absorbed


def with_history(node: Node) -> Node | None:
    """A causal layer's earlier frames, which the model puts before the new ones."""
    if not (conv := _plain_reader(node)) or not isinstance(joined := node.x.op, Concat):
        return None
    if (node.rank, joined.axis, len(node.x.operands)) != (5, 2, 2) or conv.padding[0] != (0, 0):
        return None
    history, x = node.x.operands
    if not isinstance(frames := history.shape[2], int):
        return None
    padding, modes = ((frames, 0), *conv.padding[1:]), ("zeros", *conv.padding_mode[1:])
    return _changed(node, {"x": x, "history": history}, padding=padding, padding_mode=modes)


def _is_too_small_for_cells(layer: Node, cells: int) -> bool:
    """Each cell is a launch. Where its sums are long and few, a copy costs less than idle cores."""
    depth, results = product(layer.inputs["weight"].shape[1:]), product(layer.shape)
    if not isinstance(depth, int) or not isinstance(results, int):
        return False
    return depth >= _LONG_SUM and results < cells * _RESULTS_OF_A_WAVE


def absorb_pixel_shuffle(node: Node, alone: Alone) -> Node | None:
    if not isinstance(node.op, Reshape) or node.x.op != Permute(build.shuffle_axes(node.rank - 2)):
        return None
    split = node.x.x
    if not isinstance(split.op, Reshape) or not isinstance(conv := split.x.op, Conv):
        return None
    layer, spatial = split.x, node.rank - 2
    if not all(map(alone, (node.x, split, layer))) or "residual" in layer.inputs:
        return None
    if conv.groups != 1 or max(conv.depth_to_space) > 1 or layer.rank != node.rank:
        return None
    cell = tuple(n for n in split.shape[2 : 2 + spatial] if isinstance(n, int))
    if split.shape != (layer.shape[0], split.shape[1], *cell, *layer.shape[2:]):
        return None
    if not 1 <= prod(cell) <= _MOST_CELLS:
        return None
    channels, filters = layer.x.shape[1], split.shape[1]
    if isinstance(channels, int) and isinstance(filters, int) and filters < _THIN <= channels:
        return None  # each cell's few filters would take a pass over x
    if _is_too_small_for_cells(layer, prod(cell)):
        return None
    shuffled = layer.with_options(depth_to_space=cell)
    return shuffled if shuffled.shape == node.shape else None


def _changed(node: Node, inputs: dict[str, Node], **options: object) -> Node:
    """Inputs and options change together, since neither fits the other's old value."""
    return replace(node, inputs={**node.inputs, **inputs}).with_options(**options)
