"""The gradient of `fused_conv`, from those of the ops that it stands for."""

import math

from dlops import shapes
from dlops.dispatch import Array
from dlops.gradients import conv
from dlops.gradients.glue import Gradients, Step
from dlops.ops.table import FUSED_CONV, GROUP_NORM, GROUP_NORM_BACKWARD

_OF_NORM = ("x", "norm_weight", "norm_bias")


def fused_conv(step: Step) -> Gradients:
    layout, saved = conv.layouts(step)[0], step.saved
    if "norm_stats" not in saved:
        return _after_norm(step, layout)
    inputs = [*map(saved.get, _OF_NORM), saved["norm_stats"]]
    norm = {
        "layout": layout,
        "num_groups": saved["norm_stats"].shape[1],
        "activation": step.settings["norm_activation"],
    }
    image = step.run(GROUP_NORM, *inputs, padding=0, padding_mode="zeros", skip_norm=False, **norm)
    through_norm = any(name in step.wanted for name in _OF_NORM)
    wanted = {*step.wanted, "x"} if through_norm else step.wanted
    gradients = _after_norm(step._replace(saved={**saved, "x": image}, wanted=wanted), layout)
    if through_norm:
        results = step.run(GROUP_NORM_BACKWARD, gradients["x"], *inputs, frozen_stats=True, **norm)
        gradients.update(zip(_OF_NORM, results, strict=True))
    return gradients


def _after_norm(step: Step, layout: str) -> Gradients:
    dz = conv.through_activation(step, FUSED_CONV, norm_activation=None)
    settings = {**step.settings, "activation": None}
    plain = step._replace(settings=settings, dy=_space_to_depth(step, dz, layout))
    return conv.conv(plain) | {"residual": dz}


def _space_to_depth(step: Step, image: Array, layout: str) -> Array:
    space = shapes.spatial_axes(layout)
    factors = dict(zip(space, step.settings["depth_to_space"], strict=True))
    cells = math.prod(factors.values())
    if cells == 1:
        return image
    sizes = {}  # a lower-case letter is the place within a block
    for letter, size in zip(layout, image.shape, strict=True):
        sizes[letter] = size // factors.get(letter, 1)
        if letter in space:
            sizes[letter.lower()] = factors[letter]
    # The copy is made channels-last, which the convolutions read fastest.
    outer = layout.replace("C", "")
    order = [list(sizes).index(letter) for letter in f"{outer}C{space.lower()}"]
    blocks = step.glue.permute(image.reshape(tuple(sizes.values())), order)
    merged = blocks.reshape((*(sizes[letter] for letter in outer), sizes["C"] * cells))
    return step.glue.permute(merged, [f"{outer}C".index(letter) for letter in layout])
