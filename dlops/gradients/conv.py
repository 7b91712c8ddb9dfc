"""Gradients of the convolutions. They are convolutions themselves, so any order works."""

from typing import Any

from dlops import shapes
from dlops.dispatch import Array
from dlops.gradients.glue import Gradients, Pad, Step, Upsample, window
from dlops.ops.table import CONV, CONV_BACKWARD_DATA, CONV_BACKWARD_WEIGHT, Op
from dlops.views import dtype_name


class _Prologue:
    """What a conv does to its input that the backward ops do not know of: it upsamples, pads with
    other values than zeros, and puts the history in front. `padding` is what remains for them."""

    def __init__(self, step: Step) -> None:
        settings, x, weight = step.settings, step.saved["x"], step.saved["weight"]
        self.glue, self.history = step.glue, step.saved.get("history")
        # The history joins after the maps of the time axis, and passes through the others.
        self.of_time: list[Pad | Upsample] = []
        self.of_space: list[Pad | Upsample] = []
        self.padding: Any = settings["padding"]
        if self.history is None and {*settings["upsample"], *settings["padding_mode"]} == {
            1,
            "zeros",
        }:
            return
        layout, weight_layout = layouts(step)
        letters = shapes.spatial_axes(layout)
        axes, factors = [layout.index(letter) for letter in letters], settings["upsample"]
        self.time_axis = axes[0]
        self.padding = shapes.pads(
            settings["padding"],
            [x.shape[axis] * factor for axis, factor in zip(axes, factors, strict=True)],
            kernel=[weight.shape[weight_layout.index(letter)] for letter in letters],
            stride=settings["stride"],
            dilation=settings["dilation"],
        )
        if self.history is not None:
            self.padding[0] = (0, self.padding[0][1])
        for index, (axis, mode) in enumerate(zip(axes, settings["padding_mode"], strict=True)):
            maps = self.of_space if index else self.of_time
            if factors[index] > 1:
                maps.append(Upsample(self.glue, axis, factors[index]))
            if mode != "zeros" and any(self.padding[index]):
                before, after = self.padding[index]
                maps.append(Pad(self.glue, axis, before, after, mode))
                self.padding[index] = (0, 0)

    def apply(self, x: Array) -> Array:
        for linear in self.of_time:
            x = linear.apply(x)
        if self.history is not None:
            x = self.glue.concatenate([self.history, x], self.time_axis)
        for linear in self.of_space:
            x = linear.apply(x)
        return x

    def transpose(self, dx: Array) -> Gradients:
        gradients = {}
        for linear in reversed(self.of_space):
            dx = linear.transpose(dx)
        if self.history is not None:
            frames = self.history.shape[self.time_axis]
            gradients["history"] = window(dx, 0, frames, self.time_axis)
            dx = window(dx, frames, None, self.time_axis)
        for linear in reversed(self.of_time):
            dx = linear.transpose(dx)
        return {**gradients, "x": dx}


def conv(step: Step) -> Gradients:
    weight, dz = step.saved["weight"], through_activation(step, CONV)
    gradients = {"residual": dz, **_bias_gradient(step, dz)}
    prologue = _Prologue(step)
    image, padding = prologue.apply(step.saved["x"]), prologue.padding
    if "x" in step.wanted or "history" in step.wanted:
        dimage = step.run(CONV_BACKWARD_DATA, dz, weight, input_shape=image.shape, padding=padding)
        gradients |= prologue.transpose(dimage)
    if "weight" in step.wanted:
        gradients["weight"] = _weight_gradient(step, image, dz, padding=padding)
    return gradients


def conv_transpose(step: Step) -> Gradients:
    x, layout = step.saved["x"], layouts(step)[0]
    gradients = _bias_gradient(step, step.dy)
    # Output padding of a whole stride or more gives the forward conv more cells than x has.
    extras = zip(step.settings["output_padding"], step.settings["stride"], strict=True)
    surplus = [
        (layout.index(letter), extra // stride)
        for letter, (extra, stride) in zip(shapes.spatial_axes(layout), extras, strict=True)
        if extra >= stride
    ]
    if "x" in step.wanted:
        gradients["x"] = step.run(CONV, step.dy, step.saved["weight"])
        for axis, _ in surplus:
            gradients["x"] = window(gradients["x"], 0, x.shape[axis], axis)
    if "weight" in step.wanted:
        for axis, cells in surplus:
            x = step.glue.zero_pad(x, 0, cells, axis)
        gradients["weight"] = _weight_gradient(step, step.dy, x)
    return gradients


def conv_backward_data(step: Step) -> Gradients:
    gradients = {}
    if "dy" in step.wanted:
        gradients["dy"] = step.run(CONV, step.dy, step.saved["weight"])
    if "weight" in step.wanted:
        gradients["weight"] = _weight_gradient(step, step.dy, step.saved["dy"])
    return gradients


def conv_backward_weight(step: Step) -> Gradients:
    x = step.saved["x"]
    weight = step.glue.cast(step.dy, x)
    gradients = {}
    if "x" in step.wanted:
        gradients["x"] = step.run(CONV_BACKWARD_DATA, step.saved["dy"], weight, input_shape=x.shape)
    if "dy" in step.wanted:
        gradients["dy"] = step.run(CONV, x, weight)
    return gradients


def layouts(step: Step) -> tuple[str, str]:
    ndims = step.saved["x"].ndim, step.saved["weight"].ndim
    return shapes.conv_layouts(*ndims, step.settings["layout"], step.settings["weight_layout"])


def through_activation(step: Step, forward: Op, **changes: Any) -> Array:
    """The gradient before the activation. `forward`, with `changes`, recomputes its input."""
    activation = step.settings["activation"]
    if activation is None:
        return step.dy
    z = step.saved.get("out")
    if z is None:  # the fused op never stored its activation's input
        z = step.run(forward, *map(step.saved.get, CONV.inputs), activation=None, **changes)
    return step.glue.activation_backward(step.dy, z, activation)


def _bias_gradient(step: Step, dz: Array) -> Gradients:
    if "bias" not in step.wanted:
        return {}
    layout = layouts(step)[0]
    total = step.glue.sum(dz, [axis for axis, letter in enumerate(layout) if letter not in "GC"])
    if "G" not in layout:
        return {"bias": total}
    return {"bias": (total.T if layout.find("G") > layout.find("C") else total).reshape(-1)}


def _weight_gradient(step: Step, x: Array, dy: Array, **changes: object) -> Array:
    out = step.weight_out
    changes |= {"split_k": None, "out_dtype": None if out is None else dtype_name(out.dtype)}
    shape = step.saved["weight"].shape
    return step.run(CONV_BACKWARD_WEIGHT, x, dy, out=out, weight_shape=shape, **changes)
