"""The copy kernel, which every planner repacks with."""

import random

import numpy as np
import pytest
from support import DTYPES, canaried

import dlops


def values(shape, dtype):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def check(device, source, target):
    out = device.put(target)
    dlops.copy(device.put(source), out=out)
    bits = f"u{target.itemsize}"
    expected = source.astype(np.float32).astype(target.dtype)
    np.testing.assert_array_equal(device.get(out).view(bits), expected.view(bits))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "shape",
    [
        (2, 72, 8, 17),
        (1, 3, 40, 41),
        (3, 136, 7, 7),
        (5, 520, 3, 3),
        (1, 9, 1, 600),
        (2, 264, 14, 14),
        (1, 250, 1, 72),
    ],
)
def test_transposes(device, shape, dtype):
    data = values(shape, dtype)
    first, last = (canaried(data, order, (1, 0, 0, 0)) for order in [(0, 1, 2, 3), (0, 2, 3, 1)])
    check(device, first, canaried(0 * data, (0, 2, 3, 1), (1, 0, 0, 0)))
    check(device, last, canaried(0 * data, None, (1, 0, 0, 0)))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("step", [-1, -2])
def test_backward_data_weights(device, order, step):
    flipped = canaried(values((72, 24, 3, 3), "float16"), order, 0)[:, :, ::step, ::step]
    check(device, flipped, canaried(np.zeros_like(flipped), (1, 2, 3, 0), 0))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize(("width", "margin"), [(24, 0), (12, 4), (12, 2), (6, 4)])
def test_conversions_of_whole_and_broken_vectors(device, half, width, margin):
    for source, target in ((DTYPES[half], np.float32), (np.float32, DTYPES[half])):
        data = canaried(values((3, 130, width), source), None, (0, 1, margin))
        check(device, data, canaried(np.zeros(data.shape, target), None, (0, 1, margin)))


def random_view(rng, data):
    """The same values with a random axis order, gaps, steps and directions."""
    steps = [rng.choice([1, 1, 1, 1, -1, 2]) for _ in data.shape]
    spread = np.zeros(
        [size * abs(step) for size, step in zip(data.shape, steps, strict=True)], data.dtype
    )
    margins = [rng.choice([0, 0, 1, 8]) if size > 7 else 0 for size in data.shape]
    whole = canaried(spread, rng.sample(range(data.ndim), data.ndim), margins)
    view = whole[tuple(slice(None, None, step) for step in steps)]
    view[...] = data
    return view


def test_random_views(device):
    rng = random.Random(0)
    for _ in range(120):
        shape = [rng.choice([1, 2, 3, 8, 16, 24, 70]) for _ in range(rng.randint(1, 6))]
        while np.prod(shape) > 9000:
            shape[rng.randrange(len(shape))] = rng.randint(1, 2)
        dtype = rng.choice(list(DTYPES.values()))
        source = random_view(rng, values(shape, dtype))
        if rng.random() < 0.15:
            source = np.broadcast_to(source[..., :1], shape)
        target = dtype if rng.random() < 0.8 else rng.choice(list(DTYPES.values()))
        check(device, source, random_view(rng, np.zeros(shape, target)))


def test_random_dense_transposes(gpu):
    """Each pairing of element, vector and flat access, with ragged last tiles."""
    rng = random.Random(0)
    sizes = [2, 3, 4, 9, 12, 16, 49, 64, 65, 120, 127, 136, 250, 255, 264, 1000]
    for _ in range(60):
        rows = rng.choice(sizes)
        columns = rng.choice([size for size in sizes if size * rows < 40000])
        data = values((2, rows, columns), rng.choice(["float16", "float32"]))
        check(gpu, data, canaried(0 * data, (0, 2, 1), (1, 0, 0)))


@pytest.mark.parametrize("gap", [2, 4])
def test_interleaved_channels_are_spread_over_cells(device, gap):
    cells = values((3, 5, 1, 24, gap), "bfloat16").transpose(0, 4, 1, 2, 3)
    source = np.broadcast_to(cells, (3, gap, 5, 2, 24))
    check(device, source, canaried(0 * source, None, (1, 0, 0, 0, 0)))


def test_every_bit_pattern_survives(gpu):
    patterns = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    for order in [(0, 1), (1, 0)]:
        out = gpu.put(canaried(np.zeros((256, 256), np.float16), order, 0))
        dlops.copy(gpu.put(patterns.view(np.float16)), out=out)
        np.testing.assert_array_equal(gpu.get(out).view(np.uint16), patterns)


def test_the_result_keeps_the_memory_order():
    x = values((2, 5, 6, 3), "float32").transpose(0, 3, 1, 2)[:, :, ::2]
    assert dlops.copy(x).transpose(0, 2, 3, 1).flags.c_contiguous


def test_a_copy_too_large_for_one_launch(gpu, monkeypatch):
    monkeypatch.setenv("DLOPS_OFFSET_LIMIT", "1000")
    data = values((3, 21, 10, 13), "float16")
    target = canaried(0 * data, (0, 2, 3, 1))
    assert dlops.explain(dlops.copy, gpu.put(data), out=gpu.put(target)).launches > 8
    check(gpu, data, target)
