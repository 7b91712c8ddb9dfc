"""Images, views and checks that the norms' tests share."""

import math

import numpy as np
from support import DTYPES, assert_close, canaried

import dlops
from dlops import reference

ACTIVATIONS = [None, "relu", "silu", "gelu", "gelu_tanh"]
PADDING_MODES = ["zeros", "reflect", "replicate"]
ORDERS = ["channels_last", "channels_first"]
VIEWS = [*ORDERS, "cropped_last", "cropped_first", "rows_interleaved", "scrambled"]
# Keeps rstd at most 10 for groups of a few elements, so that one bound suits every element.
WIDE_EPS = 1e-2


def as_view(array, kind, rng=None):
    """A copy of an [N, C, ...] array in one of VIEWS. Every cell that is not the view's is NaN."""
    rank = array.ndim
    first, last = list(range(rank)), [0, *range(2, rank), 1]
    if kind in ORDERS:
        return canaried(array, last if kind == "channels_last" else first, 0)
    if kind == "cropped_last":
        return canaried(array, last, [1, 8, 1, 1, 1][:rank])
    if kind == "cropped_first":
        return canaried(array, first, [1] * (rank - 1) + [8])
    if kind == "rows_interleaved":
        rows = max(rank - 2, 0) if rank > 3 else 0
        doubled = canaried(np.repeat(array, 2, rows), last, 0)
        doubled[(slice(None),) * rows + (slice(1, None, 2),)] = np.nan
        return doubled[(slice(None),) * rows + (slice(0, None, 2),)]
    rng = rng or np.random.default_rng(0)
    flips = tuple(np.flatnonzero(rng.random(rank) < 0.3))
    stored = canaried(np.flip(array, flips), rng.permutation(rank), rng.integers(0, 2, rank))
    return np.flip(stored, flips)


def image(rng, shape, dtype="float32", kind="channels_last"):
    """Random values whose mean and spread differ from channel to channel and sample to sample."""
    outer = (*shape[:2], *[1] * (len(shape) - 2))
    values = rng.standard_normal(shape, np.float32) * rng.uniform(0.5, 2, outer)
    return as_view((values + rng.uniform(-1, 1, outer)).astype(DTYPES[dtype]), kind, rng)


def blank(shape, dtype, kind="channels_last", rng=None):
    """For `out`: an element that is not written stays NaN."""
    return as_view(np.full(shape, np.nan, DTYPES.get(dtype, dtype)), kind, rng)


def parameters(rng, channels, dtype="float32"):
    weight = rng.uniform(0.5, 1.5, channels) * rng.choice([-1, 1], channels)
    return weight.astype(DTYPES[dtype]), rng.uniform(-1, 1, channels).astype(DTYPES[dtype])


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


class RandomCase:
    """The choices that every norm has. Half of the cases have whole vectors in one memory order."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.dtype = pick(rng, list(DTYPES))
        spatial = [int(size) for size in rng.integers(1, 8, rng.integers(0, 4))]
        channels = int(rng.integers(1, 40))
        self.kinds = pick(rng, [VIEWS, VIEWS, VIEWS[0:6:2], VIEWS[1:4:2]])
        if self.kinds[0] == "channels_first" and spatial:
            spatial[-1] = 8 * int(rng.integers(1, 4))
        elif self.kinds is not VIEWS:
            channels = 8 * int(rng.integers(1, 20))
        self.shape = (int(rng.integers(2, 4)), channels, *spatial)
        self.groups = pick(rng, [size for size in range(1, channels + 1) if channels % size == 0])
        self.options = {"eps": WIDE_EPS, "activation": pick(rng, ACTIVATIONS)}
        self.weight, self.bias = (self.maybe(self.vector(-1.5, 1.5), 0.8) for _ in range(2))

    def maybe(self, value, chance=0.5):
        return value if self.rng.random() < chance else None

    def vector(self, low, high, dtype=None):
        """[C], of float32 or the image's type, with any stride."""
        dtype = DTYPES[dtype or pick(self.rng, ["float32", self.dtype])]
        step = pick(self.rng, [1, 1, 2, -1])
        return self.rng.uniform(low, high, self.shape[1] * abs(step)).astype(dtype)[::step]

    def image(self, shape=None):
        return image(self.rng, shape or self.shape, self.dtype, pick(self.rng, self.kinds))

    def blank(self, shape=None):
        return blank(shape or self.shape, self.dtype, pick(self.rng, self.kinds), self.rng)

    def padding(self):
        """Options for a padded norm, with a history at times, and a blank for the result."""
        sizes = self.shape[2:]
        modes = [pick(self.rng, PADDING_MODES) for _ in sizes]
        limits = [min(size, 3) if self.rng.random() < 0.6 else 1 for size in sizes]
        pairs = [tuple(self.rng.integers(0, limit, 2).tolist()) for limit in limits]
        padded = [size + sum(pair) for size, pair in zip(sizes, pairs, strict=True)]
        options = {"padding": pairs, "padding_mode": modes} if sizes else {}
        if len(sizes) == 3 and pairs[0][0]:
            options["history"] = self.maybe(self.image((*self.shape[:2], pairs[0][0], *padded[1:])))
        return {**options, "out": self.blank((*self.shape[:2], *padded))}


def uploaded(device, value):
    if isinstance(value, np.ndarray):
        return device.put(value)
    return tuple(uploaded(device, item) for item in value) if isinstance(value, tuple) else value


def run(device, op, *args, **kwargs):
    """Calls a dlops op with NumPy arrays on a device, and checks the canaries around `out`."""
    kwargs = {name: uploaded(device, value) for name, value in kwargs.items()}
    results = getattr(dlops, op)(*uploaded(device, args), **kwargs)
    if isinstance(results, tuple):
        return tuple(device.get(result) for result in results)
    return device.get(results)


def expected(op, *args, out=None, kernel=None, **kwargs):
    return getattr(reference, op)(*args, **kwargs)


def check(device, op, *args, **kwargs):
    """Compares a forward op's results with the reference's, and returns them."""
    results, wanted = run(device, op, *args, **kwargs), expected(op, *args, **kwargs)
    pairs = zip(results, wanted, strict=True) if isinstance(wanted, tuple) else [(results, wanted)]
    for result, values in pairs:
        assert_close(result, values, magnitude=np.nanmax(np.abs(values), initial=1.0))
    return results


def check_gradients(device, op, dy, x, *args, before_activation, **kwargs):
    """The same for a backward op. Clears dy where rounding could carry z across ReLU's corner."""
    dy[np.abs(before_activation) < 1e-3] = 0
    results, wanted = run(device, op, dy, x, *args, **kwargs), expected(op, dy, x, *args, **kwargs)
    assert len(results) == len(wanted)
    largest = float(np.abs(dy.astype(np.float32)).max())
    # A parameter's gradient is a random walk: errors grow with the root of its length.
    walk = largest * math.sqrt(x.size / x.shape[1])
    for result, values in zip(results, wanted, strict=True):
        assert result.dtype == (np.float32 if result.ndim == 1 else x.dtype)
        terms = walk if result.ndim == 1 else 8 * largest
        assert_close(result, values, magnitude=terms + np.abs(values))
    return results


def serving(device, op, *args, **kwargs):
    """The names of the instances that accept a call."""
    kwargs = {name: uploaded(device, value) for name, value in kwargs.items()}
    found = dlops.candidates(op, *uploaded(device, args), **kwargs)
    return [candidate.kernel for candidate in found if candidate.declined is None]


def registered(device, op, dtype):
    return {
        kernel.name
        for kernel in dlops.kernels(op, device.arch)
        if dtype in kernel.dtypes and not kernel.algorithm.startswith("reference")
    }


def assert_same_bits(actual, wanted):
    assert actual.dtype == wanted.dtype
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), wanted.view(bits))
