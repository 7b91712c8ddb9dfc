"""Convolution in all three directions."""

from collections.abc import Sequence
from typing import Any, Protocol

from dlops.dispatch import Array, call
from dlops.ops import table
from dlops.options import Padding, PaddingMode, PerAxis
from dlops.views import dtype_name

_CONV_DOC = """{summary}

    Returns `activation(conv(pad(upsample(x))) + bias + residual)`, with the framework, device and
    type of `x`. Like torch's, this convolution is a cross-correlation.

    Args:
        x: The image, [N, C, *spatial] unless `layout` says otherwise. Any view will do.
        weight: [K, C / groups, *filter] unless `weight_layout` says otherwise.
        bias: [K].
        stride, dilation: An int, or one per spatial axis.
        padding: An int, one int or (before, after) pair per axis, "valid", or "same", which gives
            ceil(in / stride) outputs and puts the odd cell at the end.
        groups: Divides both C and K.
        padding_mode: "zeros", "reflect" or "replicate", or one per axis.
        upsample: The nearest-neighbour factor: an int, or one per axis.
        residual: Has the result's shape.
        activation: None, "relu", "silu", "gelu" or "gelu_tanh".
        history: The last frames of the previous chunk's input. They take the place of the front
            padding in time, and must be exactly that many.
        layout: Names the axes, such as "NHWC". It says nothing about memory: strides do.
        weight_layout: Names the weight's axes, such as "HWIO".
        out: A view to write into. It may be exactly `residual`, and overlap no other input.
        stream: A stream object or a raw handle. The default is the current stream of `x`.
        kernel: A name from `dlops.kernels()`, or "reference". By default dlops chooses.
    """


class Conv(Protocol):
    __name__: str

    def __call__(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: PaddingMode = "zeros",
        upsample: PerAxis = 1,
        residual: Array | None = None,
        activation: str | None = None,
        history: Array | None = None,
        layout: str | None = None,
        weight_layout: str | None = None,
        out: Array | None = None,
        stream: Any = None,
        kernel: str | None = None,
    ) -> Array: ...


def _make_conv(op: table.Op, summary: str) -> Conv:
    def conv(
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: PaddingMode = "zeros",
        upsample: PerAxis = 1,
        residual: Array | None = None,
        activation: str | None = None,
        history: Array | None = None,
        layout: str | None = None,
        weight_layout: str | None = None,
        out: Array | None = None,
        stream: Any = None,
        kernel: str | None = None,
    ) -> Array:
        options = (
            layout, kernel, weight_layout, stride, padding, dilation, groups,
            padding_mode, upsample, activation,
        )  # fmt: skip
        return call(op, (x, weight, bias, residual, history), options, out, stream)

    conv.__name__ = conv.__qualname__ = op.name
    conv.__doc__ = _CONV_DOC.format(summary=summary)
    return conv


conv = _make_conv(table.CONV, "Convolves over 1, 2 or 3 spatial axes: as many as `weight` has.")
conv1d = _make_conv(table.CONV1D, "Convolves over one spatial axis.")
conv2d = _make_conv(table.CONV2D, "Convolves over two spatial axes.")
conv3d = _make_conv(table.CONV3D, "Convolves over three spatial axes.")


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    layout: str | None = None,
    weight_layout: str | None = None,
    out: Array | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """The transpose of the convolution that has this weight and geometry, plus `bias`.

    `weight` is that convolution's, [channels of x, channels of the result / groups, *filter], as in
    torch. `output_padding` adds cells at the end of each axis. See `conv` for the other arguments.
    """
    options = (layout, kernel, weight_layout, stride, padding, dilation, groups, output_padding)
    return call(table.CONV_TRANSPOSE, (x, weight, bias), options, out, stream)


def conv_backward_data(
    dy: Array,
    weight: Array,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    out: Array | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """The gradient of a convolution's input, given the gradient `dy` of its result.

    `input_shape` is in the order of `layout`. The geometry is the forward one: see `conv`.
    """
    options = (layout, kernel, weight_layout, stride, padding, dilation, groups, input_shape)
    return call(table.CONV_BACKWARD_DATA, (dy, weight), options, out, stream)


def conv_backward_weight(
    x: Array,
    dy: Array,
    weight_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    split_k: int | None = None,
    out_dtype: Any = None,
    layout: str | None = None,
    weight_layout: str | None = None,
    out: Array | None = None,
    stream: Any = None,
    kernel: str | None = None,
) -> Array:
    """The gradient of a convolution's weight, given the gradient `dy` of its result.

    The geometry is the forward one: see `conv`.

    Args:
        weight_shape: In the order of `weight_layout`.
        split_k: The number of parts that the sum over pixels is cut into. They are float32 and add
            in a fixed order, so results repeat bit for bit. By default dlops chooses.
        out_dtype: The type of `x` (the default) or float32, by name or as any framework spells it.
    """
    out_name = None if out_dtype is None else dtype_name(out_dtype)
    geometry = (layout, kernel, weight_layout, stride, padding, dilation, groups)
    options = (*geometry, weight_shape, split_k, out_name)
    return call(table.CONV_BACKWARD_WEIGHT, (x, dy), options, out, stream)
