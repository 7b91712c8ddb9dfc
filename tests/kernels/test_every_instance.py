"""Every shipped instance runs against the reference. CI runs this file under AddressSanitizer."""

import pytest
from conftest import MODELLED, REAL_VENDORS, RUNTIMES, open_device
from host_model import build

import dlops
from dlops.codegen.units import units_of
from dlops.kernelsets import TARGETS, shipped
from dlops.selftest import check_kernel


def assert_all_pass(kernels, device):
    checks = [check for kernel in kernels for check in check_kernel(kernel, device.name)]
    assert {check.kernel for check in checks} == {kernel.name for kernel in kernels} != set()
    unpassed = [check for check in checks if check.outcome != "passed"]
    assert not unpassed, "\n".join(map(str, unpassed))


# No Python op reaches these entries. graph/test_backward.py and test_winograd.py run them.
FOR_PROGRAMS = ("wide_gradient_sums", "thirds")


@pytest.mark.model
@pytest.mark.parametrize(
    ("arch", "unit"),
    [
        pytest.param(arch, unit, id=f"{arch}-{unit.name}")
        for arch in (*MODELLED, "sm_90a")
        for unit in units_of(shipped(), TARGETS[arch].family)
        # Hopper's other kernels are those of sm_80.
        if arch in MODELLED or unit.kernel_set.families == (TARGETS[arch].family,)
    ],
)
def test_on_the_host_model(arch, unit):
    device, instances = open_device(arch), unit.instances()
    registry = {kernel.name: kernel for kernel in dlops.kernels(arch=arch)}
    build.compile_ahead([(unit, instance) for instance in instances])
    with device.stand_in.launches() as launches:
        assert_all_pass([registry[instance.name] for instance in instances], device)
    symbols = {
        instance.symbol(entry)
        for instance in instances
        for entry in instance.entries
        if entry.role not in FOR_PROGRAMS
    }
    assert symbols - {launch.symbol for launch in launches} == set()


@pytest.mark.parametrize(
    "name", ["cpu", *(pytest.param(RUNTIMES[v], marks=pytest.mark.gpu) for v in REAL_VENDORS)]
)
def test_on_hardware(name):
    device = open_device(name)
    assert_all_pass(dlops.kernels(arch=device.arch), device)


def test_the_model_has_a_gpu_of_every_amd_family():
    amd = {target.family for target in TARGETS.values() if target.family.vendor == "amd"}
    assert amd <= {TARGETS[arch].family for arch in MODELLED}
