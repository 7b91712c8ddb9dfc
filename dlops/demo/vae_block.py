"""The residual block of a VAE decoder, with seeded random weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

import dlops

from .. import reference
from .trace import Trace

CHANNELS, SIDE = 128, 128


def _block(ops: Any, run: Callable[..., Any], x: Any, *parameters: Any) -> Any:
    """Twice GroupNorm + SiLU + pad and a 3x3 convolution, then the input added back."""
    hidden = x
    for at, residual in ((1, None), (2, x)):
        gain, shift, weight, bias = parameters[4 * at - 4 : 4 * at]
        fused = {"eps": 1e-6, "activation": "silu", "padding": 1}
        hidden = run(f"norm{at}", ops.group_norm, hidden, 32, gain, shift, **fused)
        hidden = run(f"conv{at}", ops.conv2d, hidden, weight, bias, residual=residual)
    return hidden


def run_block(device: str, dtype: str) -> tuple[Trace, float]:
    """The block's calls, and its relative error against the float64 reference."""
    rng = np.random.default_rng(0)

    def tensor(*shape: int, scale: float = 1.0) -> dlops.Tensor:
        channels_last = rng.standard_normal((*shape[:1], *shape[2:], *shape[1:2]), np.float32)
        values = np.moveaxis(channels_last, -1, 1) if len(shape) > 1 else channels_last
        return dlops.asarray(values * np.float32(scale), device, dtype=dtype)

    inputs = [tensor(1, CHANNELS, SIDE, SIDE)]
    for _ in range(2):
        weight = tensor(CHANNELS, CHANNELS, 3, 3, scale=(9 * CHANNELS) ** -0.5)
        inputs += [tensor(CHANNELS), tensor(CHANNELS), weight, tensor(CHANNELS)]
    trace = Trace()
    actual = np.asarray(_block(dlops, trace.run, *inputs), np.float64)
    expected = _block(reference, Trace().run, *inputs)
    return trace, float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
