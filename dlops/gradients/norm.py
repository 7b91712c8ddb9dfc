"""Gradients of the norms."""

from dlops import shapes
from dlops.dispatch import Array
from dlops.gradients.glue import Gradients, Pad, Step, window
from dlops.ops.table import (
    BATCH_NORM_BACKWARD,
    GROUP_NORM_BACKWARD,
    LAYER_NORM_BACKWARD,
    RMS_NORM_BACKWARD,
)


def group_norm(step: Step) -> Gradients:
    dy, gradients = _unpad(step)
    activation, stats = step.settings["activation"], step.saved.get("stats")
    if step.settings["skip_norm"]:
        dx = step.glue.activation_backward(dy, step.saved["x"], activation) if activation else dy
        return {**gradients, "x": dx}
    results = step.run(
        GROUP_NORM_BACKWARD, dy, *_x_weight_bias(step), stats, frozen_stats=stats is not None
    )
    return gradients | _by_name(results)


def rms_norm(step: Step) -> Gradients:
    dy, gradients = _unpad(step)
    return gradients | _by_name(step.run(RMS_NORM_BACKWARD, dy, *_x_weight_bias(step)))


def layer_norm(step: Step) -> Gradients:
    dy, gradients = _unpad(step)
    return gradients | _by_name(step.run(LAYER_NORM_BACKWARD, dy, *_x_weight_bias(step)))


def softmax(step: Step) -> Gradients:
    y, dy = step.glue.float32(step.saved["out"]), step.glue.float32(step.dy)
    layout = shapes.image_layout(y.ndim, step.settings["layout"])
    channels = [axis for axis, letter in enumerate(layout) if letter in "GC"]
    restored = tuple(None if letter in "GC" else slice(None) for letter in layout)
    mean = step.glue.sum(y * dy, channels)[restored]
    return {"x": step.settings["scale"] * y * (dy - mean)}


def batch_norm(step: Step) -> Gradients:
    mean, var = (step.glue.float32(step.saved[name]) for name in ("mean", "var"))
    return _batch_norm(step, mean, (var + step.settings["eps"]) ** -0.5, frozen_stats=True)


def batch_norm_training(step: Step) -> Gradients:
    return _batch_norm(step, step.saved["mean"], step.saved["rstd"], frozen_stats=False)


def _batch_norm(step: Step, mean: Array, rstd: Array, frozen_stats: bool) -> Gradients:
    # The residual was saved only if an activation follows it. If not, its gradient is dy.
    inputs = (step.dy, *_x_weight_bias(step), mean, rstd, step.saved.get("residual"))
    results = step.run(BATCH_NORM_BACKWARD, *inputs, frozen_stats=frozen_stats)
    return {"residual": step.dy} | _by_name(results)


def _x_weight_bias(step: Step) -> tuple[Array | None, ...]:
    return step.saved["x"], step.saved.get("weight"), step.saved.get("bias")


def _by_name(results: tuple[Array, ...]) -> Gradients:
    return dict(zip(("x", "weight", "bias", "residual"), results, strict=False))


def _unpad(step: Step) -> tuple[Array, Gradients]:
    """The gradient of the unpadded result, and that of the history."""
    dy, gradients = step.dy, {}
    layout = shapes.image_layout(dy.ndim, step.settings["layout"])
    axes = [layout.index(letter) for letter in shapes.spatial_axes(layout)]
    pads = list(zip(axes, step.settings["padding"], step.settings["padding_mode"], strict=True))
    if "history" in step.saved:
        axis, (frames, after), mode = pads[0]
        gradients["history"], dy = window(dy, 0, frames, axis), window(dy, frames, None, axis)
        pads[0] = axis, (0, after), mode
    for axis, (before, after), mode in pads:
        if before or after:
            dy = Pad(step.glue, axis, before, after, mode).transpose(dy)
    return dy, gradients
