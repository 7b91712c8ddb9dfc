"""The `device`, `gpu` and `model` fixtures, which run a test on each device of their kind.

`-m gpu` selects the runs on a real GPU, and `-m model` those on the host model.
"""

import ctypes
import gc
import os
import subprocess
import sys
from pathlib import Path

import host_model
import pytest
from support import Device, cached_info, require_targets, unavailable

import dlops
from dlops.kernelsets import TARGETS

MODELLED = ("gfx1030", "gfx1100", "gfx1201", "gfx90a", "gfx942", "gfx950", "sm_80")
RUNTIMES = {"nvidia": "cuda", "amd": "rocm"}


def _has_real_gpu(vendor):
    """Found without libdlops, which keeps the first runtime that it opens."""
    if vendor == "amd":
        return Path("/dev/kfd").exists()
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


REAL_VENDORS = [vendor for vendor in RUNTIMES if _has_real_gpu(vendor)]
_MODELS = [pytest.param(arch, marks=pytest.mark.model) for arch in MODELLED]
REAL = [pytest.param(RUNTIMES[vendor], marks=pytest.mark.gpu) for vendor in REAL_VENDORS]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a real GPU")
    config.addinivalue_line("markers", "model: runs on the host model")
    # A process holds one runtime of a vendor, and a real GPU has the better claim.
    if config.option.markexpr != "gpu" and host_model.obstacle() is None:
        for vendor in RUNTIMES.keys() - REAL_VENDORS:
            host_model.install(vendor)


def pytest_collection_finish():
    # The frameworks and the tests' items stay to the end, so no collection need look at them again.
    gc.freeze()


def open_device(name):
    """The Device of "cpu", "cuda", "rocm", or of any target that the model has a GPU for."""
    if name == "cpu":
        return Device("cpu", "cpu")
    if name in RUNTIMES.values():
        runtime = next(runtime for runtime in cached_info()["runtimes"] if runtime["name"] == name)
        if not runtime["devices"]:
            pytest.skip(runtime.get("error", f"{name} reports no device"))
        first = runtime["devices"][0]
        if not first["target"]:
            unavailable(f"the build has no kernels for {first['architecture']}")
        return Device(f"{name}:0", first["target"])
    vendor = TARGETS[name].family.vendor
    require_targets(name)
    if vendor in REAL_VENDORS:
        pytest.skip(f"a real {vendor} GPU takes the place of the host model")
    if vendor not in host_model.stand_ins:
        unavailable(host_model.obstacle())
    stand_in = host_model.stand_ins[vendor]
    return Device(stand_in.device_name(name), name, stand_in)


@pytest.fixture(params=["cpu", *_MODELS, *REAL])
def device(request):
    return open_device(request.param)


@pytest.fixture(params=[*_MODELS, *REAL])
def gpu(request):
    return open_device(request.param)


@pytest.fixture(params=_MODELS)
def model(request):
    return open_device(request.param)


@pytest.fixture(params=[pytest.param("sm_90a", marks=pytest.mark.model), *REAL])
def hopper(request):
    device = open_device(request.param)
    if device.arch != "sm_90a":
        pytest.skip("TMA and wgmma need a Hopper card")
    yield device
    device.forget_uploads()


@pytest.fixture(params=["cpu", *REAL])
def place(request):
    """Each real device, by torch's name for it."""
    return request.param.replace("rocm", "cuda")


@pytest.fixture(autouse=True)
def _seed_torch():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def run_python():
    """Runs source text in a new interpreter that sees this dlops and tests/. It must succeed."""

    def run(source, **environment):
        folders = [Path(dlops.__file__).parents[1], Path(__file__).parent, *sys.path]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            **environment,
        }
        subprocess.run([sys.executable, "-c", source], env=environment, check=True, timeout=300)

    return run
