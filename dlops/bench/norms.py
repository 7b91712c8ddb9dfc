"""GroupNorm and BatchNorm against torch, torch.compile and comfy-kitchen."""

import functools
import importlib
import importlib.metadata
import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import dlops

from .machine import Call
from .results import DLOPS, Row, Timing
from .session import Session, precise

# Channels, frames and side; then channels and side.
_GROUP_NORM_SHAPES = ((128, 5, 256), (512, 5, 128), (512, 1, 128), (256, 1, 512), (128, 1, 1024))
_BATCH_NORM_SHAPES = ((64, 112), (256, 56), (1024, 14), (512, 7))
_GROUPS, _EPS, _PAD = 32, 1e-6, (1, 1, 1, 1, 2)


def _dtype(session: Session) -> str:
    return "float16" if session.machine.kind == "gpu" else "float32"


def _norm_silu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.silu(functional.group_norm(x, _GROUPS, weight, bias, _EPS))


def _norm_silu_pad(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    # By way of NTHWC, so that torch sees the frames as channels-last even if there is only one.
    pixels = x.movedim(1, -1)
    frames = _norm_silu(pixels.flatten(0, 1).movedim(-1, 1), weight, bias)
    clip = frames.movedim(1, -1).reshape(pixels.shape).movedim(-1, 1)
    return functional.pad(clip, (*_PAD, 0)).contiguous(memory_format=torch.channels_last_3d)


def _torch_peer(session: Session, function: Callable[..., Any]) -> tuple[str, Callable[..., Any]]:
    if session.machine.kind == "gpu" and session.options.compile:
        return "torch.compile", torch.compile(function, dynamic=False, fullgraph=True)
    return "torch", function


def _comfy_kitchen() -> Any:
    """The package, or ImportError unless its own GPU kernels would run."""
    version = importlib.metadata.version("comfy-kitchen")
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < (0, 2, 40):
        raise ImportError(f"version {version} is older than 0.2.40")
    package = importlib.import_module("comfy_kitchen")
    backend = package.registry.list_backends().get("hip" if torch.version.hip else "cuda", {})
    if not backend.get("available"):
        raise ImportError(f"it has no kernels for this GPU: {backend.get('unavailable_reason')}")
    return package


def _gradient(function: Callable[..., Any], dy: torch.Tensor, *inputs: torch.Tensor) -> Call:
    """A call that runs only the backward pass. The forward pass runs on its first use."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    forward = functools.cache(lambda: function(*leaves))
    return lambda: torch.autograd.grad(forward(), leaves, dy, retain_graph=True)


def _race(session: Session, row: Row, ours: Call, peers: dict[str, Call], reference: Call) -> None:
    row.ours[DLOPS] = Timing()
    row.peers = {name: Timing() for name in peers}
    entries = [*zip(row.peers.values(), peers.values(), strict=True), (row.ours[DLOPS], ours)]
    session.race(entries, session.reference(reference), session.options.budget)


def _ours(row: Row, op: Callable[..., Any], *arguments: Any, **options: Any) -> Call:
    plan = dlops.explain(op, *arguments, **options)
    row.scratch_bytes, row.copies = plan.workspace_bytes, list(plan.copies)
    return functools.partial(op, *arguments, **options)


def _each_group_norm_row(
    session: Session, section: str, fill: Callable[[tuple[int, int, int], Row], None]
) -> None:
    if session.machine.kind == "gpu" and not session.options.compile:
        session.report.caveats["torch.compile"] = "eager torch stands in for torch.compile"
    for channels, frames, full_side in _GROUP_NORM_SHAPES:
        side = full_side if session.machine.kind == "gpu" else full_side // 4
        name = f"{section}/{channels}x{frames}x{side}"
        if session.wants(name):
            row = Row(section, name, problem=f"{_dtype(session)}, {_GROUPS} groups per frame")
            session.measure(row, functools.partial(fill, (channels, frames, side)))


def group_norm(session: Session) -> None:
    machine, dtype = session.machine, _dtype(session)
    functions = dict([_torch_peer(session, _norm_silu_pad)])
    if machine.kind == "gpu":
        try:
            functions["comfy-kitchen"] = functools.partial(
                _comfy_kitchen().group_norm_silu_pad3d, pad=_PAD, zero_pad=True
            )
        except Exception as error:
            session.report.caveats["comfy-kitchen"] = f"comfy-kitchen was not measured: {error}"

    def fill(shape: tuple[int, int, int], row: Row) -> None:
        channels, frames, side = shape
        x = machine.random((1, channels, frames, side, side), dtype, channels_last=True)
        inputs = (x, machine.random((channels,), dtype), machine.random((channels,), dtype))
        left, right, top, bottom, front = _PAD
        padded = channels * (frames + front) * (side + top + bottom) * (side + left + right)
        # x is read twice: for its statistics, then to be normalised.
        row.floor = machine.floor(2 * x.nbytes + padded * x.element_size())
        ours = functools.partial(dlops.group_norm_silu_pad3d, *inputs, pad=_PAD, zero_pad=True)
        peers: dict[str, Call] = {n: functools.partial(f, *inputs) for n, f in functions.items()}
        _race(session, row, ours, peers, lambda: _norm_silu_pad(*precise(*inputs)))

    _each_group_norm_row(session, "group-norm", fill)


def group_norm_backward(session: Session) -> None:
    machine, dtype = session.machine, _dtype(session)
    peer_name, peer = _torch_peer(session, _norm_silu)

    def fill(shape: tuple[int, int, int], row: Row) -> None:
        channels, frames, side = shape
        dy, x = (machine.random((frames, channels, side, side), dtype, True) for _ in range(2))
        dy /= 8  # keeps the peer's weight gradient within float16
        affine = [machine.random((channels,), dtype) for _ in range(2)]
        row.floor = machine.floor(5 * x.nbytes)  # x and dy twice, dx once
        stats = dlops.group_norm_stats(x, _GROUPS, eps=_EPS)
        options = {"eps": _EPS, "activation": "silu", "stats": stats}
        ours = _ours(row, dlops.group_norm_backward, dy, x, _GROUPS, *affine, **options)
        peers = {peer_name: _gradient(peer, dy, x, *affine)}
        _race(session, row, ours, peers, lambda: _gradient(_norm_silu, *precise(dy, x, *affine))())

    # A compiled backward pass can only be repeated if it leaves its saved tensors alone.
    with importlib.import_module("torch._functorch.config").patch(donated_buffer=False):
        _each_group_norm_row(session, "group-norm-backward", fill)


def _batch_norm(mean: Any, var: Any, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    return functional.batch_norm(x, mean, var, weight, bias, training=True)


def _fill_batch_norm(session: Session, shape: tuple[int, ...], row: Row) -> None:
    machine, channels_last = session.machine, "channels-last" in row.tags
    dy, x = (machine.random(shape, _dtype(session), channels_last) for _ in range(2))
    weight, bias, mean, var = (machine.random(shape[1:2], "float32") for _ in range(4))

    peer = functools.partial(_batch_norm, mean, var)
    reference = functools.partial(_batch_norm, None, None)
    inputs = (x, weight, bias)
    forward = _ours(row, dlops.batch_norm_training, *inputs, running_mean=mean, running_var=var)
    if "forward" in row.tags:
        row.floor = machine.floor(3 * x.nbytes)  # x twice, y once
        peers: dict[str, Call] = {"torch": lambda: peer(*inputs)}
        _race(session, row, lambda: forward()[0], peers, lambda: reference(*precise(*inputs)))
    else:
        row.floor = machine.floor(5 * x.nbytes)
        saved = dict(zip(("mean", "rstd"), forward()[1:], strict=True))
        ours = _ours(row, dlops.batch_norm_backward, dy, *inputs, **saved)
        peers = {"torch": _gradient(peer, dy, *inputs)}
        _race(session, row, ours, peers, lambda: _gradient(reference, *precise(dy, *inputs))())


def batch_norm(session: Session) -> None:
    batch = 128 if session.machine.kind == "gpu" else 8
    for channels, side in _BATCH_NORM_SHAPES:
        name, shape = f"batch-norm/{channels}x{side}", (batch, channels, side, side)
        if not session.wants(name):
            continue
        for tags in itertools.product(("channels-last", "channels-first"), ("forward", "backward")):
            row = Row("batch-norm", name, " ".join(tags), f"{_dtype(session)} N{batch}", list(tags))
            session.measure(row, functools.partial(_fill_batch_norm, session, shape))
