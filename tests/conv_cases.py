"""Convolutions to test: their shapes, random operands, memory layouts and float64 results."""

import dataclasses
import zlib
from dataclasses import dataclass

import numpy as np
from support import DTYPES, assert_close, canaried

import dlops
from dlops import reference

DIRECTIONS = ("conv", "conv_backward_data", "conv_backward_weight")


def _channels_last(array):
    return [0, *range(2, array.ndim), 1]


def _margins(array, channels):
    return [1, channels, *[1] * (array.ndim - 2)]


def _reversed(array):
    axes = (0, *range(2, array.ndim))
    return np.flip(canaried(np.flip(array, axes), _channels_last(array), 0), axes)


def _alternate_rows(array):
    doubled = np.full(array.repeat(2, axis=2).shape, np.nan, array.dtype)
    view = canaried(doubled, _channels_last(array), 0)[:, :, 1::2]
    view[...] = array
    return view


# Each makes a copy of an array that lies differently in memory, with NaN in every gap.
VIEWS = {
    "channels_last": lambda array: canaried(array, _channels_last(array), 0),
    "channels_first": lambda array: canaried(array, None, 0),
    "crop": lambda array: canaried(array, _channels_last(array), _margins(array, 8)),
    "unaligned": lambda array: canaried(array, _channels_last(array), _margins(array, 1)),
    "alternate_rows": _alternate_rows,
    "reversed": _reversed,
    "reversed_channels": lambda array: canaried(array[:, ::-1], _channels_last(array), 0)[:, ::-1],
    "samples_innermost": lambda array: canaried(array, range(array.ndim - 1, -1, -1), 1),
}


@dataclass(frozen=True)
class Case:
    """A convolution. `channels` and `filters` are those of one group."""

    size: tuple = (7, 9)
    taps: tuple = (3, 3)
    batch: int = 2
    channels: int = 16
    filters: int = 24
    groups: int = 1
    stride: object = 1
    padding: object = 1
    dilation: object = 1
    # Forward only:
    padding_mode: object = "zeros"
    upsample: object = 1
    history: int = 0  # frames
    bias: bool = False
    residual: bool = False
    activation: object = None

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def geometry(self):
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}


class Call:
    """One direction of a case: its arguments as NumPy arrays, and the result they must give."""

    def __init__(self, case, op="conv", dtype="float16"):
        self.case, self.op, self.dtype = case, op, DTYPES[dtype]
        self._random = np.random.default_rng(zlib.crc32(repr(case).encode()))
        planes = (case.batch, case.channels * case.groups)
        x = self._draw(*planes, *case.size)
        weight = self._draw(case.filters * case.groups, case.channels, *case.taps)
        if case.upsample != 1:  # few bits, so that folding the upsample into it rounds nothing
            weight = (np.round(weight * 8) / 8).astype(weight.dtype)
        self.options = case.geometry
        if op == "conv":
            self.options |= {"padding_mode": case.padding_mode, "upsample": case.upsample}
            self.tensors = {"x": x, "weight": weight}
            if case.history:
                self.tensors["history"] = self._draw(*planes, case.history, *case.size[1:])
            self._add_epilogue()
        else:
            dy = self._draw(*reference.conv(x, weight, **self.options).shape)
            if op == "conv_backward_data":
                self.tensors = {"dy": dy, "weight": weight}
                self.options["input_shape"] = x.shape
            else:
                self.tensors = {"x": x, "dy": dy}
                self.options["weight_shape"] = weight.shape
        self._compute_expected()

    def _draw(self, *shape):
        values = self._random.standard_normal(shape, np.float32)
        # The matrix cores of gfx90a take a subnormal float16 for zero.
        values[np.abs(values) < np.finfo(np.float16).smallest_normal] = 0
        return values.astype(self.dtype)

    def _add_epilogue(self):
        if self.case.residual:
            shape = reference.conv(**self.tensors, **self.options).shape
            self.tensors["residual"] = self._draw(*shape)
        if self.case.bias:
            self.tensors["bias"] = self._draw(self.case.filters * self.case.groups)
        self.options["activation"] = self.case.activation

    def _compute_expected(self):
        oracle = getattr(reference, self.op)
        self.expected = oracle(**self.tensors, **self.options)
        linear = {name: value for name, value in self.options.items() if name != "activation"}
        sizes = {name: np.abs(value.astype(np.float64)) for name, value in self.tensors.items()}
        self.magnitude = oracle(**sizes, **linear)

    def replace(self, **tensors):
        self.tensors |= tensors
        self._compute_expected()
        return self

    def arguments(self, device, view="channels_last", out_dtype=None, **views):
        """Keywords for the op, on the device. `views` names those that differ from `view`."""
        out = np.full(self.expected.shape, np.nan, DTYPES[out_dtype] if out_dtype else self.dtype)
        placed = {
            name: device.put(VIEWS[views.get(name, view)](array) if array.ndim > 1 else array)
            for name, array in (self.tensors | {"out": out}).items()
        }
        return placed | self.options | ({"out_dtype": out_dtype} if out_dtype else {})

    def run(self, device, arguments=None, **extra):
        """Runs the op, checks every element and the gaps of `out`, and returns the result."""
        arguments = (arguments or self.arguments(device)) | extra
        getattr(dlops, self.op)(**arguments)
        result = device.get(arguments["out"])
        try:
            assert_close(result, self.expected, magnitude=self.magnitude)
        except AssertionError as error:
            kernel = dlops.explain(self.op, **arguments).kernel
            raise AssertionError(f"{kernel}, {self.op} of {self.case}: {error}") from None
        return result

    def kernels(self, arguments):
        """The instances that accept these arguments."""
        found = dlops.candidates(self.op, **arguments)
        return [candidate.kernel for candidate in found if candidate.declined is None]

    def run_every_kernel(self, device, **views):
        """Runs each instance that accepts the call, on a fresh `out`, and returns their names."""
        kernels = self.kernels(self.arguments(device, **views))
        assert kernels
        for kernel in kernels:
            self.run(device, self.arguments(device, **views), kernel=kernel)
        return kernels
