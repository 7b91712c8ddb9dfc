"""Python signatures, command flags and the C ABI may grow, and may not break."""

import public_interface
import pytest
from public_interface import breaks, signature_facts


def test_nothing_recorded_is_broken():
    """After an addition, or a break that is meant, run `python tests/public_interface.py`."""
    for package in ("torch", "onnx"):
        pytest.importorskip(package)
    recorded = public_interface.recorded()
    assert {"dlops.conv", "$ dlops info", "dlops_run", "dlops_tensor"} <= recorded.keys()
    assert breaks(recorded, public_interface.current()) == []


@pytest.mark.parametrize(
    ("changed", "found"),
    [
        (lambda x, y=1, new=0, *, z=2, newer=0: 0, []),
        (lambda x=0, y=1, z=2: 0, []),
        (lambda x, y=1: 0, ["f has lost z", "f has lost z=2"]),
        (lambda x, y=3, *, z=2: 0, ["f has lost y=1"]),
        (lambda x, new=0, y=1, *, z=2: 0, ["f has lost y@1"]),
        (lambda x, y=1, *, z=2, new: 0, ["f now requires new"]),
    ],
)
def test_additions_are_told_from_breaks(changed, found):
    old = {"f": list(signature_facts(lambda x, y=1, *, z=2: 0))}
    assert breaks(old, {"f": list(signature_facts(changed)), "g": ["x!"]}) == found
    assert breaks(old, {}) == ["f is gone"]
