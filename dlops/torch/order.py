"""Keeps gradients in the memory order of the forward pass.

A backward op's results follow its `dy`. One `dy` in another order, such as an average pool gives,
would so travel through the whole net, and every op on its way would read crossed tensors.
"""

from collections.abc import Sequence
from typing import Any

from dlops import shapes
from dlops.ops.table import Op, Settings


class _Reorder:
    """For tensors of one shape."""

    def __init__(self, axes: Sequence[int] | None) -> None:
        self._axes = axes  # from outermost to innermost
        self._last_accepted = None

    def __call__(self, x: Any) -> Any:
        if x is None or self._axes is None or (strides := x.stride()) == self._last_accepted:
            return x
        steps = [strides[axis] for axis in self._axes if x.shape[axis] > 1]
        if all(outer > inner for outer, inner in zip(steps, [*steps[1:], 0], strict=False)):
            self._last_accepted = strides
            return x
        back = sorted(range(x.ndim), key=self._axes.__getitem__)
        return x.permute(*self._axes).contiguous().permute(*back)


class GradientOrder:
    """`of_result` and `of_input` copy a gradient if its order is not that of the first input.
    `second_shape` is that of a convolution's second input."""

    def __init__(
        self,
        op: Op,
        settings: Settings,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        second_shape: Sequence[int] | None,
    ) -> None:
        layout = settings.get("layout")
        if second_shape is not None:
            ndims = len(shape), len(settings.get("weight_shape", second_shape))
            layout, _ = shapes.conv_layouts(*ndims, layout, settings["weight_layout"])
        axes = None if op.kind == "copy" else shapes.memory_order(shape, strides, layout=layout)
        self.of_result = _Reorder(None if op.kind == "conv_backward_weight" else axes)
        self.of_input = _Reorder(axes)
