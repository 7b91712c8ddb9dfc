"""The direct convolution kernels: every instance against the float64 reference."""

import zlib
from dataclasses import dataclass

import numpy as np
import pytest
from support import DTYPES, assert_close, canaried

import dlops
from dlops import reference, shapes
from dlops.kernelsets import direct
from dlops.kernelsets.declare import SHORT_DTYPE

INSTANCES = [
    pytest.param(kernel_set, config, id=config.label())
    for kernel_set in direct.KERNEL_SETS
    for config in kernel_set.configs
]
ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")
# Groups, and the channels and filters of each.
GROUPINGS = ((18, 4, 4), (3, 8, 8), (5, 16, 16), (3, 32, 32), (3, 24, 24), (6, 4, 12), (4, 6, 2))


@dataclass
class Layer:
    x: tuple
    weight: tuple
    geometry: dict

    @property
    def y(self):
        return shapes.conv(self.x, self.weight, **self.geometry)


def channels_of(config, op, rng):
    if config.algorithm == "depthwise":
        return config.vector * rng.choice([1, 5, 18, 67]), 1, 1
    if config.algorithm == "grouped":
        return GROUPINGS[rng.integers(len(GROUPINGS))]
    few, many = rng.choice([1, 3, 3, 4]), rng.choice([8, 40, 72])
    thin_x = (config.algorithm == "few_inputs") != (op == "conv_backward_data")
    if config.gradient and config.stride == 1:
        thin_x = rng.random() < 0.5
    return (1, few, many) if thin_x else (1, many, few)


def layer_for(config, op, rng):
    """A random layer of the instance's class, with more than one tile along some axis."""
    groups, channels, filters = map(int, channels_of(config, op, rng))
    strided = config.spread == 0 and op != "conv" and rng.random() < 0.5
    stride = 2 if strided else max(config.stride, config.spread)
    depth = config.depth or int(rng.choice([1, 1, 2, 3]))
    sizes = [int(rng.integers(1, 9)), int(rng.integers(17, 38)) * stride + int(rng.integers(2))]
    rng.shuffle(sizes)
    taps, strides = [config.side] * 2, [stride] * 2
    if depth > 1 or rng.random() < 0.2:
        symmetric = config.gradient and filters <= 4
        sizes, taps = [int(rng.integers(1, 5)), *sizes], [depth, *taps]
        strides = [1 if symmetric else int(rng.integers(1, 3)), *strides]
    padding = []
    for size, count in zip(sizes, taps, strict=True):
        before, after = rng.integers(0, count + 1, 2).tolist()
        padding.append((before, max(after, count - size - before)))
    geometry = {"stride": tuple(strides), "padding": padding, "groups": groups}
    return Layer((2, groups * channels, *sizes), (groups * filters, channels, *taps), geometry)


def image(shape, dtype, rng):
    """Channels-last, as a crop with NaN between its rows."""
    values = rng.standard_normal(shape).astype(dtype)
    order = [0, *range(2, len(shape)), 1]
    return canaried(values, order, [0, 0] + [1] * (len(shape) - 2))


def operands(op, layer, dtype, rng):
    """The op's tensors, its other positional arguments, and the shape of its result."""
    x, dy = image(layer.x, dtype, rng), image(layer.y, dtype, rng)
    weight = canaried(rng.standard_normal(layer.weight).astype(dtype))
    if op == "conv":
        return (x, weight), (), layer.y
    if op == "conv_backward_data":
        return (dy, weight), (layer.x,), layer.x
    return (x, dy), (layer.weight,), layer.weight


def check(gpu, op, kernel, tensors, rest, out, geometry, **fused):
    oracle = getattr(reference, op)
    magnitude = oracle(*(np.abs(tensor) for tensor in tensors), *rest, **geometry) + 4
    expected = oracle(*tensors, *rest, **geometry, **fused)
    given = {k: gpu.put(v) if isinstance(v, np.ndarray) else v for k, v in fused.items()}
    result = gpu.put(out)
    getattr(dlops, op)(
        *map(gpu.put, tensors), *rest, **geometry, **given, out=result, kernel=kernel
    )
    assert_close(gpu.get(result), expected, magnitude=magnitude)


def instance_on(gpu, kernel_set, config):
    """The instance's name and type. The model takes one type an instance; a real GPU takes all."""
    if gpu.family not in kernel_set.families:
        pytest.skip(f"{gpu.arch} has no matrix instructions")
    dtypes = kernel_set.dtypes
    if gpu.is_model:
        dtypes = [dtypes[zlib.crc32(f"{config.label()}{gpu.arch}".encode()) % len(dtypes)]]
    return [(f"{config.label()}_{SHORT_DTYPE[dtype]}", DTYPES[dtype]) for dtype in dtypes]


@pytest.mark.parametrize(("kernel_set", "config"), INSTANCES)
def test_random_layers_match_the_reference(gpu, kernel_set, config):
    rng = np.random.default_rng(zlib.crc32(f"{config.label()}{gpu.arch}".encode()))
    for kernel, dtype in instance_on(gpu, kernel_set, config):
        for case in range(4):
            op = config.ops()[case % len(config.ops())]
            layer = layer_for(config, op, rng)
            tensors, rest, shape = operands(op, layer, dtype, rng)
            fused = {}
            if op == "conv" and case > 0:
                bias = rng.standard_normal(shape[1]).astype(rng.choice([dtype, np.float32]))
                activation = ACTIVATIONS[rng.integers(len(ACTIVATIONS))]
                fused = {
                    "bias": bias,
                    "residual": image(shape, dtype, rng),
                    "activation": activation,
                }
            out = image(shape, dtype, rng)
            check(gpu, op, kernel, tensors, rest, out, layer.geometry, **fused)
