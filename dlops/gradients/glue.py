"""What a gradient rule works with: one step of a backward pass, and a framework's plain ops."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from dlops import dispatch
from dlops.dispatch import Array
from dlops.ops.table import Op, Settings

Saved = dict[str, Array]
Gradients = dict[str, Array]


class Glue(Protocol):
    def float32(self, x: Array) -> Array: ...
    def cast(self, x: Array, like: Array) -> Array: ...
    def sum(self, x: Array, axes: Sequence[int]) -> Array:
        """In float32, without the axes."""

    def constant(self, x: Array) -> Array:
        """The same values, through which no gradient flows."""

    def exp(self, x: Array) -> Array: ...
    def sigmoid(self, x: Array) -> Array: ...
    def broadcast(self, x: Array, like: Array) -> Array: ...
    def permute(self, x: Array, axes: Sequence[int]) -> Array: ...
    def concatenate(self, parts: Sequence[Array], axis: int) -> Array: ...
    def flip(self, x: Array, axis: int) -> Array: ...
    def repeat(self, x: Array, count: int, axis: int) -> Array: ...
    def zero_pad(self, x: Array, before: int, after: int, axis: int) -> Array: ...
    def activation_backward(self, dy: Array, z: Array, activation: str) -> Array:
        """`z` is the activation's input. For "relu" its result does as well."""


class Step(NamedTuple):
    settings: Settings  # of the forward op
    saved: Saved
    dy: Array
    wanted: Collection[str]  # the inputs that were given and need a gradient
    glue: Glue
    weight_out: Array | None = None  # receives a conv's weight gradient, in its own type
    call: Callable[..., Any] = dispatch.call
    others: Sequence[Array | None] = ()  # like dy, for the later results. None is zero

    def run(self, op: Op, *inputs: Array | None, out: Array | None = None, **changes: Any) -> Any:
        """Calls an op with the forward op's settings. `kernel=` named a forward kernel, so it
        carries over only if it is "reference"."""
        kernel = "reference" if self.settings["kernel"] == "reference" else None
        settings = {**_PLAIN_CONV, **self.settings, "kernel": kernel, **changes}
        absent = (None,) * (len(op.inputs) - len(inputs))
        return self.call(op, inputs + absent, op.pack(settings), out, None)


_PLAIN_CONV = {"padding_mode": "zeros", "upsample": 1, "activation": None}


def window(x: Array, start: Any, stop: Any, axis: int) -> Array:
    return x[(slice(None),) * axis + (slice(start, stop),)]


@dataclass(frozen=True)
class Pad:
    """Padding of one axis, as a linear map with its transpose."""

    glue: Glue
    axis: int
    before: int
    after: int
    mode: str

    def apply(self, x: Array) -> Array:
        glue, axis, size = self.glue, self.axis, x.shape[self.axis]
        if self.mode == "reflect":
            front = glue.flip(window(x, 1, 1 + self.before, axis), axis)
            back = glue.flip(window(x, size - 1 - self.after, size - 1, axis), axis)
        else:
            front = glue.repeat(window(x, 0, 1, axis), self.before, axis)
            back = glue.repeat(window(x, size - 1, size, axis), self.after, axis)
        return glue.concatenate([front, x, back], axis)

    def transpose(self, dy: Array) -> Array:
        size = dy.shape[self.axis] - self.before - self.after
        dx = window(dy, self.before, self.before + size, self.axis)
        if self.mode == "zeros":
            return dx
        skipped = int(self.mode == "reflect")  # a reflection does not repeat the edge
        if self.before:
            front = self._fold(window(dy, 0, self.before, self.axis))
            rest = size - skipped - front.shape[self.axis]
            dx = dx + self.glue.zero_pad(front, skipped, rest, self.axis)
        if self.after:
            back = self._fold(window(dy, self.before + size, None, self.axis))
            rest = size - skipped - back.shape[self.axis]
            dx = dx + self.glue.zero_pad(back, rest, skipped, self.axis)
        return dx

    def _fold(self, border: Array) -> Array:
        if self.mode == "reflect":
            return self.glue.flip(border, self.axis)
        total = self.glue.cast(self.glue.sum(border, [self.axis]), border)
        return total[(slice(None),) * self.axis + (None,)]


@dataclass(frozen=True)
class Upsample:
    """Nearest-neighbour upsampling of one axis, as a linear map with its transpose."""

    glue: Glue
    axis: int
    factor: int

    def apply(self, x: Array) -> Array:
        return self.glue.repeat(x, self.factor, self.axis)

    def transpose(self, dy: Array) -> Array:
        shape, axis = tuple(dy.shape), self.axis
        split = (*shape[:axis], shape[axis] // self.factor, self.factor, *shape[axis + 1 :])
        return self.glue.cast(self.glue.sum(dy.reshape(split), [axis + 1]), dy)
