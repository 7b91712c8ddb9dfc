"""The cells of tests/matrix.py, on the CPU and on a real GPU."""

import matrix
import pytest
from conftest import REAL_VENDORS, RUNTIMES
from frameworks import FRAMEWORKS, NotRun

DEVICES = ["cpu", *(f"{RUNTIMES[vendor]}:0" for vendor in REAL_VENDORS)]
PLACES = [
    pytest.param(name, device, marks=[] if device == "cpu" else pytest.mark.gpu)
    for device in DEVICES
    for name in FRAMEWORKS
    if name != ("cupy" if device == "cpu" else "numpy")
]


def open_framework(name, device):
    try:
        return FRAMEWORKS[name](device)
    except NotRun as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("op", matrix.CALLS)
@pytest.mark.parametrize(("name", "device"), PLACES)
def test_every_type_and_view(name, device, op):
    assert matrix.sweep(op, open_framework(name, device)) >= len(matrix.DTYPES)


@pytest.mark.parametrize("other", FRAMEWORKS)
@pytest.mark.parametrize(("name", "device"), PLACES)
def test_the_result_follows_the_first_of_mixed_frameworks(name, device, other):
    if other == ("cupy" if device == "cpu" else "numpy"):
        other = "dlops"
    matrix.check("conv2d", open_framework(name, device), open_framework(other, device))


def test_a_missing_device_is_not_shown_as_passed(capsys):
    assert not matrix.main(["metal:0"])
    printed = capsys.readouterr().out
    assert "not run" in printed
    assert "passed" not in printed
