"""Which axis of each tensor counts samples. `vmap` and sharding both split a call along it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dlops import shapes
from dlops.ops.table import Op, Settings

# Runs a fixed op on an array or None for each input.
Run = Callable[[Settings, Sequence[Any]], list[Any]]

_IMAGES = ("x", "dy", "residual", "history", "out", "dx", "dresidual")


@dataclass(frozen=True)
class BatchAxes:
    inputs: list[int | None]  # None for an input that all samples share, or that is absent
    results: list[int | None]  # None for a result that is the sum over the samples


def batch_axes(op: Op, settings: Settings, inputs: Sequence[Any]) -> BatchAxes | None:
    """None if the call has no batch axis, or its samples depend on each other."""
    if op.kind == "batch_norm_training" or (
        op.kind == "batch_norm_backward" and not settings["frozen_stats"]
    ):
        return None
    image_axis = _image_axis(op, settings, inputs)
    if image_axis < 0:
        return None
    axes: dict[str, int | None] = {
        **dict.fromkeys(_IMAGES, image_axis),
        "stats": 0,
        "norm_stats": 0,
    }
    if op.kind == "conv_backward_weight":
        out_axis = None
    else:
        out_axis = 0 if op.kind.endswith("_stats") else image_axis
    names = op.input_names(len(inputs))
    return BatchAxes(
        [None if x is None else axes.get(name) for name, x in zip(names, inputs, strict=True)],
        [out_axis if n == "out" else axes.get(n) for n in op.results[: op.result_count(inputs)]],
    )


def resized(settings: Settings, axes: BatchAxes, first: Any) -> Settings:
    """The settings for a call on a part of the batch, or on several batches as one."""
    if "input_shape" not in settings or axes.inputs[0] is None:
        return settings
    shape = list(settings["input_shape"])
    shape[axes.inputs[0]] = first.shape[axes.inputs[0]]
    return {**settings, "input_shape": tuple(shape)}


def _image_axis(op: Op, settings: Settings, inputs: Sequence[Any]) -> int:
    if op.kind in ("copy", "merge_stats"):
        return 0 if inputs[0].ndim else -1
    if "weight_layout" not in settings:
        return shapes.image_layout(inputs[0].ndim, settings["layout"]).find("N")
    weight_ndim = len(settings.get("weight_shape", inputs[1].shape))
    layouts = settings["layout"], settings["weight_layout"]
    return shapes.conv_layouts(inputs[0].ndim, weight_ndim, *layouts)[0].find("N")
