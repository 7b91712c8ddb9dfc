"""Compiles a unit on the user's machine, with whichever compiler is there, into a disk cache."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import InvalidValueError
from ..kernelsets import Target
from . import rtc_child
from .cache import KERNEL_SOURCE, Cache, with_headers
from .compilers import CompileError, MissingCompilerError, assembly, code_object
from .units import Unit

# In order of preference. The run-time compiler comes with the driver stack, so it knows the GPU.
COMPILERS = {"amd": ("hiprtc", "ziglang"), "nvidia": ("nvrtc", "nvcc")}
_INSTALL = {
    "hiprtc": "HipRTC is not installed: pip install hip-python",
    "nvrtc": "NVRTC is not installed: pip install 'nvidia-cuda-nvrtc==13.0.*'",
}
_RTC_OPTIONS = {
    "hiprtc": ("--offload-arch={}", "-O3", "-fno-strict-aliasing"),
    "nvrtc": ("--gpu-architecture={}", "-default-device"),
}
_TIMEOUT_SECONDS = 900


def user_cache() -> Cache:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Cache(Path(os.environ.get("DLOPS_CACHE_DIR") or Path(home, "dlops")))


def compilers_for(target: Target, wanted: str | None) -> Sequence[str]:
    known = COMPILERS[target.family.vendor]
    if wanted is not None and wanted not in known:
        raise InvalidValueError(f"compiler is {wanted!r}; for {target.name} use one of {known}")
    return known if wanted is None else (wanted,)


def image_of(
    unit: Unit, target: Target, compilers: Sequence[str], announce: Callable[[], None]
) -> bytes:
    """The code object of the first compiler that succeeds. A cache miss calls `announce`."""

    def make(output: Path) -> None:
        announce()
        failures: list[CompileError] = []
        for compiler in compilers:
            try:
                return _compile(compiler, unit, target, output)
            except CompileError as error:
                failures.append(error)
        real = [error for error in failures if not isinstance(error, MissingCompilerError)]
        reasons = "\n".join(map(str, real)) or "; or ".join(map(str, failures))
        raise CompileError(f"cannot compile {unit.name} for {target.name}: {reasons}")

    cache = user_cache()
    try:
        inputs = [*compilers, *with_headers(unit.source())]
        return cache.get(f"{unit.name}.{target.name}.co", inputs, make).read_bytes()
    except OSError as error:
        raise CompileError(f"cannot cache kernels: {error}; set DLOPS_CACHE_DIR") from None


def _compile(compiler: str, unit: Unit, target: Target, output: Path) -> None:
    if compiler not in _RTC_OPTIONS:
        steps = Cache(output.with_name(compiler))
        output.write_bytes(
            code_object(unit, target, assembly(unit, target.compiled_as, steps), steps)
        )
        return
    source = output.with_suffix(".hip")
    source.write_text(unit.source())
    options = [option.format(target.name) for option in _RTC_OPTIONS[compiler]]
    command = [sys.executable, "-P", rtc_child.__file__, compiler, str(source), str(output)]
    try:
        done = subprocess.run(
            [*command, *options, "-std=c++20", f"-I{KERNEL_SOURCE}"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise CompileError(f"{compiler} took over {_TIMEOUT_SECONDS} s") from None
    if done.returncode == rtc_child.MISSING:
        raise MissingCompilerError(_INSTALL[compiler])
    if done.returncode < 0:
        raise CompileError(
            f"{compiler} crashed with signal {-done.returncode}; this version may not know "
            f"{target.name}, so upgrade it or use another of {COMPILERS[target.family.vendor]}"
        )
    if done.returncode:
        raise CompileError(f"{compiler}: {done.stderr.strip()[-4000:]}")
