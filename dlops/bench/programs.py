"""Exported programs: the host's time for a call, their memory, and loading one in a new process."""

import functools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import dlops.torch
from dlops.frameworks.torch import view_of
from dlops.schema.views import device_name

from . import zoo
from .decoders import once
from .host import seconds_in_new_process
from .models import sizes
from .results import DLOPS, Row, Timing
from .session import Session

_ROUNDS = 15

_LOAD_AND_RUN = """
import sys, time
import numpy, dlops
path, device, dtype, *shapes = sys.argv[1:]
shapes = [tuple(map(int, shape.split("x"))) for shape in shapes]
inputs = [dlops.asarray(numpy.ones(shape, "float32"), device, dtype=dtype) for shape in shapes]
start = time.perf_counter()
numpy.fromfile(path, numpy.uint8)
read = time.perf_counter()
dlops.load_program(path)(*inputs)
dlops.synchronize(device)
print(max(time.perf_counter() - read - (read - start), 0))
"""


class _Call(nn.Module):
    def __init__(self, model: zoo.Model, module: nn.Module) -> None:
        super().__init__()
        self.run, self.module = model.run, module

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.run(self.module, *inputs)


def _host_seconds(session: Session, call: Any) -> float:
    samples = []
    for _ in range(_ROUNDS):
        session.machine.synchronize()
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


@torch.no_grad()
def _fill(session: Session, model: zoo.Model, row: Row) -> None:
    machine = session.machine
    dtype = "bfloat16" if machine.kind == "gpu" else "float32"
    module, inputs = model.build(machine.device, getattr(torch, dtype))
    inputs = zoo.to_channels_last(module, inputs)
    stock = _Call(model, module)
    program = dlops.torch.export(stock, tuple(inputs))
    ours, theirs = (functools.partial(each, *inputs) for each in (program, stock))
    timing = row.ours[DLOPS] = Timing()
    session.check(timing, [ours()], [each.float() for each in session.reference(theirs)], 0.1)
    timing.seconds = None if timing.failure else _host_seconds(session, ours)
    row.peers["torch"] = Timing(_host_seconds(session, theirs))
    row.scratch_bytes = once(session, ours)[2]
    if peak := once(session, theirs)[2]:
        timing.kernel = f"torch's peak is {peak / 2**20:.1f} MiB"
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder) / "program.safetensors")
        arguments = str(path), device_name(view_of(inputs[0]).device), dtype
        seconds = seconds_in_new_process(_LOAD_AND_RUN, *arguments, *sizes(model).split(", "))
    row.beside["loading and first run"] = Timing(seconds)


def exported(session: Session) -> None:
    for name, model in zoo.MODELS.items():
        is_wanted = name not in zoo.VAES and session.wants(f"programs/{name}")
        if is_wanted and session.has(model.package):
            row = Row("programs", f"programs/{name}", problem=sizes(model))
            session.measure(row, functools.partial(_fill, session, model))
