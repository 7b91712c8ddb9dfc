"""Small problems with ragged edges. Every kernel accepts some of those of its ops."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from dlops import reference
from dlops.schema import shapes, views
from dlops.schema.op import OPS, Op

from .bound import with_rounded_terms

Array = npt.NDArray[Any]
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Problem:
    """The call `op(**arguments)`, with NumPy arrays for its tensors."""

    op: str
    title: str
    dtype: np.dtype[Any]
    channels_last: bool
    arguments: dict[str, Any]

    @functools.cached_property
    def expected(self) -> tuple[Array, ...]:
        if self.op == "copy":
            return (self.arguments["x"].astype(np.float64),)
        results = getattr(reference, self.op)(**self.arguments)
        return results if isinstance(results, tuple) else (results,)

    @functools.cached_property
    def magnitude(self) -> Array | None:
        """For `mismatch`, where its default would not do."""
        if self.op != "attention":
            return None
        terms = reference.attention(**self.arguments | {"v": np.abs(self.arguments["v"])})
        return with_rounded_terms(terms, self.dtype)  # type: ignore[no-any-return]

    def blank_results(self) -> tuple[Array, ...]:
        """NaN, so that a kernel cannot pass with what an earlier one left in the memory."""
        return tuple(
            np.full(result.shape, np.nan, np.float32)
            if result.ndim == 1 or self.op.endswith("_stats") or (index and self.op == "fused_conv")
            else _ordered(np.full(result.shape, np.nan, self.dtype), self.channels_last)
            for index, result in enumerate(self.expected)
        )


def _ordered(array: Array, channels_last: bool) -> Array:
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if channels_last else array


class _Source:
    """Makes one layer's problems, and their random tensors."""

    def __init__(self, title: str, dtype: str, channels_last: bool) -> None:
        self.title = f"{title}, channels-{'last' if channels_last else 'first'}"
        self.dtype = views.numpy_dtype(views.dtype_code(dtype))
        self.channels_last = channels_last
        self.random = np.random.default_rng(0)

    def tensor(self, shape: Sequence[int], scale: float = 1.0, mean: float = 0.0) -> Array:
        values = self.random.standard_normal(shape, np.float32) * scale + mean
        # The matrix cores of gfx90a take a subnormal float16 for zero.
        values[np.abs(values) < np.finfo(np.float16).smallest_normal] = 0
        return _ordered(values.astype(self.dtype), self.channels_last and len(shape) > 2)

    def problem(self, op: str, **arguments: Any) -> Problem:
        return Problem(op, self.title, self.dtype, self.channels_last, arguments)


@dataclass(frozen=True)
class _Conv:
    title: str
    x: Shape
    filters: int
    window: Shape
    geometry: dict[str, Any] = field(default_factory=dict)
    fusions: dict[str, Any] = field(default_factory=dict)  # of the forward direction
    channels_last: bool = True
    filters_last: bool = False  # the weight is HWIO in memory
    precision: str = "exact"

    def problems(self, dtype: str) -> Iterator[Problem]:
        source = _Source(self.title, dtype, self.channels_last)
        geometry = {"padding": tuple(size // 2 for size in self.window), **self.geometry}
        weight_shape = (self.filters, self.x[1] // geometry.get("groups", 1), *self.window)
        x = source.tensor(self.x)
        weight = source.tensor(weight_shape, float(np.prod(weight_shape[1:])) ** -0.5)
        if self.filters_last:
            weight = np.moveaxis(np.moveaxis(weight, (1, 0), (-2, -1)).copy(), (-2, -1), (1, 0))
        dy = source.tensor(shapes.conv(self.x, weight_shape, **geometry))
        if self.precision == "fast":  # TF32 holds every float16, so the usual bound applies
            x, weight, dy = (t.astype(np.float16).astype(t.dtype) for t in (x, weight, dy))
        forward = {"x": x, "weight": weight, "bias": source.tensor([self.filters]), **geometry}
        if self.fusions.get("activation"):
            forward["residual"] = dy
        yield source.problem("conv", **forward, **self.fusions, precision=self.precision)
        backward = {"dy": dy, "weight": weight, "input_shape": self.x, **geometry}
        yield source.problem("conv_backward_data", **backward, precision=self.precision)
        for split_k in (2, None):
            yield source.problem(
                "conv_backward_weight",
                x=x,
                dy=dy,
                weight_shape=weight_shape,
                split_k=split_k,
                precision=self.precision,
                **geometry,
            )


def _depthwise(x: Shape, window: Shape, stride: int = 1) -> _Conv:
    title = f"depthwise {'x'.join(map(str, window))}, stride {stride}"
    return _Conv(title, x, x[1], window, {"groups": x[1], "stride": stride})


def _grouped(size: int, stride: int = 1) -> _Conv:
    title = f"groups of {size}, stride {stride}"
    return _Conv(title, (2, 64, 9, 11), 64, (3, 3), {"groups": 64 // size, "stride": stride})


_SILU = {"activation": "silu"}
# A kernel is given the first few that it accepts, so neighbours here differ as much as they can.
_CONVS = (
    _Conv("3x3", (2, 40, 9, 15), 136, (3, 3), fusions=_SILU),
    _Conv("3x3x3, stride 2", (1, 64, 3, 7, 9), 24, (3, 3, 3), {"stride": (1, 2, 2)}),
    _Conv(
        "odd channels, dilated",
        (2, 5, 7, 10),
        7,
        (3, 2),
        {"dilation": 2},
        {"upsample": 2, "padding_mode": "reflect"},
        channels_last=False,
    ),
    _Conv("1x1", (3, 128, 5, 9), 72, (1, 1), fusions={"activation": "gelu"}),
    _Conv("3x3, whole tiles", (1, 64, 9, 15), 128, (3, 3), fusions=_SILU),
    _Conv("3x3, HWIO", (2, 72, 9, 15), 136, (3, 3), fusions=_SILU, filters_last=True),
    _Conv("1x3x3, DHWIO", (1, 64, 2, 7, 9), 64, (1, 3, 3), filters_last=True),
    _Conv("three inputs", (2, 3, 13, 18), 40, (3, 3), fusions=_SILU),
    _Conv("three outputs", (2, 32, 13, 18), 3, (3, 3)),
    _Conv("three inputs, stride 2", (2, 3, 13, 18), 32, (3, 3), {"stride": 2}),
    _Conv("three inputs, 3D", (1, 3, 4, 7, 18), 32, (3, 3, 3)),
    _Conv("three outputs, 3D", (1, 32, 4, 7, 18), 3, (3, 3, 3)),
    _Conv("7x7 stem", (1, 3, 21, 26), 64, (7, 7), {"stride": 2}),
    _Conv("4x4 patches", (2, 3, 22, 69), 40, (4, 4), {"stride": 4}),
    _Conv("long strides", (2, 2, 140), 24, (25,), {"stride": 10}),
    _Conv("1D, two groups", (2, 48, 37), 32, (5,), {"groups": 2}),
    *(_depthwise((2, 40, 11, 13), (side, side), s) for side in (3, 5, 7) for s in (1, 2)),
    *(_depthwise((1, 24, 4, 7, 9), (3, 3, 3), stride) for stride in (1, 2)),
    _depthwise((2, 24, 37), (4,)),
    *(_grouped(size, stride) for stride in (1, 2) for size in (2, 4, 8, 16, 32)),
    _Conv("3x3, fast", (2, 40, 9, 15), 72, (3, 3), fusions=_SILU, precision="fast"),
)


def _norms(title: str, shape: Shape, dtype: str, channels_last: bool) -> Iterator[Problem]:
    source = _Source(title, dtype, channels_last)
    x, dy = source.tensor(shape, mean=1.0), source.tensor(shape)
    weight, bias, mean = (source.tensor([shape[1]]) for _ in range(3))
    affine = {"x": x, "weight": weight, "bias": bias, **_SILU}
    grouping = {"num_groups": 5, "per_frame": len(shape) == 5}
    padded = {"padding": 1, "padding_mode": "replicate"}
    for padding in (padded, {}):
        yield source.problem("group_norm", **affine, **grouping, **padding)
        yield source.problem("rms_norm", **affine, **padding)
        yield source.problem("layer_norm", **affine, **padding)
    yield source.problem("group_norm_stats", x=x, **grouping)
    yield source.problem("group_norm_backward", dy=dy, **affine, **grouping)
    yield source.problem("rms_norm_backward", dy=dy, **affine)
    yield source.problem("layer_norm_backward", dy=dy, **affine)
    yield source.problem("batch_norm", **affine, mean=mean, var=np.abs(mean), residual=dy)
    yield source.problem("softmax", x=x, scale=1.5)
    yield source.problem("batch_norm_training", **affine)
    yield source.problem("batch_norm_backward", dy=dy, **affine, residual=x.copy("K"))
    # Channels-first results of channels-last data, and the reverse, move through a transpose.
    flipped = _Source(f"{title} to the other order", dtype, not channels_last)
    yield flipped.problem("group_norm", **affine, **grouping)
    yield flipped.problem("copy", x=x)
    yield source.problem("copy", x=x)


_NORMS = (
    ("image", (2, 40, 9, 16), True),
    ("image", (2, 40, 9, 16), False),
    ("video", (1, 160, 2, 17, 24), True),
    ("video", (1, 160, 2, 17, 24), False),
    ("odd sizes", (3, 15, 7, 5), True),
)


def _fusions(dtype: str) -> Iterator[Problem]:
    """Values have few bits, so that folding the weight and normalising the input round nothing."""
    source = _Source("decoder layer", dtype, channels_last=True)

    def coarse(shape: Shape, scale: float = 1.0) -> Array:
        return (np.round(source.tensor(shape, 4.0)) * (scale / 8)).astype(source.dtype)

    x, weight = coarse((2, 40, 7, 15)), coarse((32, 40, 3, 3), 1 / 8)
    conv = {"x": x, "weight": weight, "padding": 1}
    norm_stats = np.tile(np.array([[0.25, 2], [-0.5, 1]], np.float32), (2, 1, 1))
    yield source.problem("conv", **conv, upsample=2)
    yield source.problem("fused_conv", **conv, norm_stats=norm_stats, norm_bias=coarse((40,)))
    # Statistics are those of the rounded result, so here that too is exact.
    signs = {"x": np.sign(x), "weight": np.sign(weight), "padding": 1}
    yield source.problem("fused_conv", **signs, stats_groups=4)
    yield source.problem("fused_conv", **signs, stats_groups=2, depth_to_space=2)
    yield source.problem("fused_conv", **signs, stats_groups=4, precision="fast")
    yield source.problem("fused_conv", **conv, norm_stats=norm_stats, precision="fast")


def _merge_stats() -> Problem:
    source = _Source("three strips", "float32", channels_last=False)
    parts = [np.abs(source.tensor((3, 29, 2))) + np.float32(0.5) for _ in range(3)]
    return source.problem("merge_stats", parts=parts, counts=[4, 9, 2])


def _resizes(dtype: str) -> Iterator[Problem]:
    for mode, channels_last in itertools.product(("nearest", "linear"), (True, False)):
        source = _Source(mode, dtype, channels_last)
        yield source.problem("resize", x=source.tensor((2, 24, 7, 9)), size=(12, 5), mode=mode)


def _attentions(dtype: str) -> Iterator[Problem]:
    """Queries, keys, and the two head sizes; then the mask's type."""
    for queries, keys, size, width, mask_type in (
        (17, 140, 136, 264, dtype),
        (3, 1100, 8, 8, "bool"),
        (133, 70, 40, 56, "float32"),
        (20, 9, 72, 120, None),
        (200, 270, 40, 24, None),
    ):
        source = _Source(f"{queries} queries, {keys} keys", dtype, channels_last=False)
        q, k, v = (
            source.tensor((2, *shape)) for shape in ((queries, size), (keys, size), (keys, width))
        )
        terms = source.tensor((queries, keys))
        mask = terms > 0 if mask_type == "bool" else mask_type and terms.astype(mask_type)
        yield source.problem("attention", q=q, k=k, v=v, mask=mask)


def _sines(dtype: str) -> Problem:
    source = _Source("sines", dtype, False)
    a, b = source.tensor((2, 8, 5, 6)), source.tensor((8, 1, 1))
    return source.problem("elementwise", a=a, b=b, expression="a=sin(a);b=cos(b);a=mul(a,b)")


def _chain(dtype: str) -> Problem:
    source = _Source("chain", dtype, False)
    a, b, c = source.tensor((3, 37, 40)), source.tensor((3, 1, 40)), source.tensor((3, 37, 40))
    return source.problem("elementwise", a=a, b=b, c=c, expression="a=mul(a,b);a=sub(c,a)")


def _example(op: Op, dtype: str, channels_last: bool) -> Problem:
    source = _Source("its example", dtype, channels_last)
    arguments = {
        name: source.tensor(value) if name in op.inputs else value
        for name, value in op.example.items()
    }
    return source.problem(op.name, **arguments)


@functools.cache
def problems(dtype: str) -> list[Problem]:
    """Those of every op. One that has none above gets the example of its record."""
    written = [
        *(problem for layer in _CONVS for problem in layer.problems(dtype)),
        *(
            problem
            for title, shape, last in _NORMS
            for problem in _norms(title, shape, dtype, last)
        ),
        *_fusions(dtype),
        *_resizes(dtype),
        *_attentions(dtype),
        *([_merge_stats()] if dtype == "float32" else []),
    ]
    covered = {"merge_stats", *(problem.op for problem in written)}
    others = [op for op in OPS.values() if op.name == op.kind and op.name not in covered]
    examples = [_example(op, dtype, last) for op in others for last in (True, False)]
    return [*written, *examples, _sines(dtype), _chain(dtype)]
