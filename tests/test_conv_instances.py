"""Every convolution instance of a device, whatever its algorithm, on problems with ragged edges."""

import pytest
from conv_cases import DIRECTIONS, Call, Case
from support import DTYPES

import dlops

FUSED = {"bias": True, "residual": True, "activation": "silu"}
RAGGED = (
    # More than one tile in every direction, and a last step that is not full.
    Case(size=(13, 11), taps=(3, 2), channels=136, filters=136, **FUSED),
    Case(size=(3, 5, 6), taps=(2, 2, 3), channels=40, filters=8, groups=2, stride=(1, 2, 1)),
    Case(size=(19, 8), batch=1, channels=3, filters=5, dilation=(2, 1), **FUSED),
    Case(size=(9, 10), channels=64, filters=64),
    Case(size=(9, 10), channels=128, filters=3),
    Case(size=(9, 10), channels=3, filters=64),
    Case(size=(9, 10), channels=1, filters=1, groups=24, **FUSED),
    Case(size=(3, 9, 10), taps=(3, 3, 3), channels=1, filters=1, groups=16),
    Case(size=(9, 10), channels=4, filters=4, groups=8),
)


@pytest.mark.parametrize("op", DIRECTIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_instance_runs_and_is_right(device, dtype, op):
    ran = set()
    for case in RAGGED:
        ran.update(Call(case, op, dtype).run_every_kernel(device))
    registered = {
        kernel.name
        for kernel in dlops.kernels(op, device.arch)
        if dtype in kernel.dtypes and not kernel.algorithm.startswith("reference")
    }
    assert ran == registered, "add a case that the missing instances accept"
