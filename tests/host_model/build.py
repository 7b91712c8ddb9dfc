"""Compiles the model's libraries, and kernel instances for it, into the build cache."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dlops.codegen.cache import KERNEL_SOURCE, Cache, with_headers

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parent.parent
CACHE = Cache(Path(os.environ.get("DLOPS_BUILD_CACHE") or REPOSITORY / "build" / "host_model"))
INCLUDES = (HERE.parent, KERNEL_SOURCE, REPOSITORY / "engine")

COMPILER = "g++"
FLAGS = "-std=c++20 -fPIC -shared -pipe -march=x86-64-v3 -fno-strict-aliasing".split()
LIBRARY_FLAGS = "-O2 -Wall -Wextra -Werror".split()
# The model itself handles what these two sanitizers find, and supplies every other symbol too.
KERNEL_FLAGS = (
    "-DDLOPS_HOST_MODEL=1 -O1 -nostdlib -fvisibility=hidden -fno-exceptions -fno-rtti "
    "-fno-math-errno -fno-asynchronous-unwind-tables -fsanitize=alignment,bounds"
).split()
# Arrays on the stack are left to the check of bounds, which is much quicker to compile.
ASAN_FLAGS = "-fsanitize=address --param=asan-stack=0 -Og -g1".split()
# With calls in place of inline checks, one library serves with the sanitizer and without.
ASAN_BY_CALLS = "--param=asan-instrumentation-with-call-threshold=0"
# Only these kernel sets run for longer than they compile, so the plain tests get their own build.
LONG_RUNNING = ("igemm",)
STAND_IN_SOURCES = ("stand_in", "stand_in_streams", "stand_in_tensor_maps")
MACHINE_SOURCES = (
    "scheduler",
    "memory",
    "lds",
    "wave_instructions",
    "matrix_instructions",
    "tensor_copies",
    "warpgroup_multiplies",
)


def under_asan():
    return hasattr(ctypes.CDLL(None), "__asan_init")


def child_environment(asan=False):
    """For a Python process that imports the model, and perhaps runs it under AddressSanitizer."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path])}
    if not asan:
        return environment
    libraries = [_compiler(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    return environment | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}


def _compiler(*arguments, source=None):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = [COMPILER, *arguments]
    done = subprocess.run(command, input=source, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(f"the host model cannot compile:\n{done.stderr}")
    return done.stdout.strip()


@functools.cache
def _version():
    return _compiler("-dumpfullversion")


def _shared_library(name, source, flags, first_includes=()):
    includes = (*first_includes, *INCLUDES)
    command = [*FLAGS, *flags, *(f"-I{folder}" for folder in includes), "-x", "c++", "-"]
    inputs = with_headers(source, includes)

    def digest(output):
        text = _compiler(*command, "-E", "-P", source=source)
        output.write_text(hashlib.sha256(text.encode()).hexdigest())

    def make(output):
        _compiler(*command, "-o", output, source=source)

    settings = [_version(), *FLAGS, *flags]
    if "DLOPS_ENTRY" in source:  # families whose code comes out the same then share one library
        inputs[0] = CACHE.get(f"{name}.digest", [*settings, *inputs], digest).read_text()
    return CACHE.get(name, [*settings, *inputs], make)


def machine_library():
    source = "".join(f'#include "host_model/{name}.cpp"\n' for name in MACHINE_SOURCES)
    return _shared_library("machine.so", source, LIBRARY_FLAGS)


def stand_in_library(vendor):
    """Named as a wheel names its bundled copy, which is what libdlops looks for first."""
    flags = [*LIBRARY_FLAGS, "-O1", f"-DSTAND_IN_CUDA={int(vendor == 'nvidia')}"]
    flags.append("-fno-gnu-unique")  # or the two vendors' would share their inline variables
    source = "".join(f'#include "host_model/{name}.cpp"\n' for name in STAND_IN_SOURCES)
    built = _shared_library("stand_in.so", source, flags)
    stem = "libcuda" if vendor == "nvidia" else "libamdhip64"
    link = built.with_name(f"{stem}-{built.name}")
    with contextlib.suppress(FileExistsError):
        link.symlink_to(built.name)
    return link


def kernel_library(unit, instance, first_includes=()):
    """One instance on its own, since a test seldom runs a whole unit."""
    alone = dataclasses.replace(unit.kernel_set, configs=(instance.config,))
    source = dataclasses.replace(unit, kernel_set=alone).source()
    if unit.kernel_set.name.startswith(LONG_RUNNING):
        flags = KERNEL_FLAGS + ASAN_FLAGS * under_asan()
    else:
        flags = [*KERNEL_FLAGS, *ASAN_FLAGS, ASAN_BY_CALLS]
        source += '#include "host_model/without_asan.h"\n'
    return _shared_library(f"{instance.name}.host.so", source, flags, first_includes)


def compile_ahead(instances):
    """Fills the cache with these (unit, instance) pairs, on every core."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda pair: kernel_library(*pair), instances))
