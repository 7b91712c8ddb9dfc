"""C99 programs against libdlops: the ABI's contract, and the example."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import unavailable

import dlops

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path(dlops.__file__).resolve().parent
CONTRACT = ROOT / "tests/c_abi/contract.c"
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")


def compiled(source, folder):
    program = folder / source.stem
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-I{PACKAGE}/include/dlops"]
    libraries = [f"-L{PACKAGE}/lib", f"-Wl,-rpath,{PACKAGE}/lib", "-ldlops"]
    counting = f"-DCOUNT_ALLOCATIONS={int(not SANITIZED)}"
    subprocess.run(["cc", *flags, counting, source, *libraries, "-o", program], check=True)
    return program


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def contract(tmp_path_factory):
    return compiled(CONTRACT, tmp_path_factory.mktemp("c"))


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return compiled(ROOT / "examples/vae_block.c", tmp_path_factory.mktemp("c"))


@pytest.mark.parametrize("scenario", re.findall(r"SCENARIO\((\w+)\);", CONTRACT.read_text()))
def test_contract(contract, scenario):
    if SANITIZED and "allocates" in scenario:
        pytest.skip("AddressSanitizer owns malloc")
    run(contract, scenario)


@pytest.mark.parametrize("arch", ["cpu", "gfx942", "sm_80", "sm_90a"])
def test_planning_survives_extreme_numbers(contract, arch):
    if arch not in ["cpu", *dlops.info()["targets"]]:
        unavailable(f"DLOPS_TARGETS of this build lacks {arch}")
    run(contract, "fuzz", arch)


def test_the_example(example, device):
    if device.is_model:
        pytest.skip("the host model serves only this process")
    assert "; 0 elements differ" in run(example, *device.name.split(":")).stdout


def test_c_loads_the_file_that_python_tuned(example, tmp_path):
    if len(dlops.kernels("conv", "cpu")) < 3:
        pytest.skip("this processor has one set of kernels")
    x, weight = np.zeros((1, 12, 12, 32), np.float32), np.zeros((32, 3, 3, 32), np.float32)
    path = tmp_path / "tuning.txt"
    with dlops.tuning(path):
        dlops.conv(x, weight, x[0, 0, 0], padding=1, layout="NHWC", weight_layout="OHWI")
    dlops.clear_tuning()
    path.write_text(re.sub(r"cpu_\w+", "cpu_portable", path.read_text()))
    done = run(example, "cpu", "0", path)
    plans = [json.loads(line) for line in done.stdout.splitlines()[:4]]
    assert [plan["kernel"] == "cpu_portable" for plan in plans] == [False, True, False, False]
    assert not done.stderr
