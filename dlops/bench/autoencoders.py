"""diffusers' VAEs through `optimize_vae`, against torch.compile and within memory budgets."""

import copy
import functools
from dataclasses import replace
from typing import Any

import torch

import dlops.torch
import dlops.vae

from . import zoo
from .decoders import WHOLLY_COMPILED, once
from .machine import Call
from .models import build, race, sizes
from .results import DLOPS, Row, Timing
from .session import Entries, Session

_ALSO_LOADED = ("flux_decode", "wan21_decode")  # beside `dlops.vae`
# The latent, and the budget in GiB.
_BUDGETS = {
    "flux_decode": ((1, 16, 128, 128), 0.25),
    "wan22_decode": ((1, 48, 16, 44, 80), 5),  # 704x1280, 61 frames
    "hunyuan_decode": ((1, 16, 9, 90, 160), 6),  # 720x1280, 33 frames
}
_CPU_DIVISOR = 16  # of a picture's sides
_TOLERANCE = 0.1  # rounding builds up through a model; the report shows the error


def _sized(session: Session, model: zoo.Model, shape: tuple[int, ...]) -> zoo.Model:
    if session.machine.kind == "cpu":
        shape = (*shape[:-2], *(max(side // _CPU_DIVISOR, 2) for side in shape[-2:]))
    return replace(model, shapes=(shape,))


class _Contest:
    """The calls of one model, each of which has run once."""

    def __init__(self, session: Session, name: str, model: zoo.Model) -> None:
        stock, (x,), self.expected = build(session, model)
        self.ours = dlops.torch.optimize_vae(copy.deepcopy(stock), freeze=True)
        self.calls: dict[str, Call] = {DLOPS: functools.partial(model.run, self.ours, x)}
        self.first_calls = {"first call": Timing(once(session, self.calls[DLOPS])[1])}
        left = (row for row in dlops.torch.report(self.ours) if not row.on_dlops)
        self.left_on_torch = [f"{row.type}, {row.note}" for row in left]
        wider = functools.partial(model.run, self.ours, torch.cat([x, x[..., :8]], -1))
        self.first_calls["first at a new size"] = Timing(once(session, wider)[1])
        if name in _ALSO_LOADED:
            loaded = dlops.vae.load_decoder(stock.state_dict(), like=x)
            self.calls["dlops.vae"] = functools.partial(loaded, x)
        torch.compiler.reset()
        compiled = torch.compile(model.run, dynamic=False, disable=not session.options.compile)
        self.calls["torch"] = functools.partial(compiled, stock, *zoo.to_channels_last(stock, [x]))


def _against_torch(session: Session, name: str) -> None:
    machine, model = session.machine, zoo.MODELS[name]
    model = _sized(session, model, model.shapes[0])
    prepared = functools.cache(lambda: _Contest(session, name, model))

    @torch.no_grad()
    def fill(row: Row) -> None:
        contest, eager = prepared(), functools.partial(machine.eager_sampler, calls=1)
        sampler: Any = eager if row.variant == "eager" else machine.sampler
        with torch._dynamo.config.patch(WHOLLY_COMPILED):
            race(session, row, contest.calls, contest.expected, sampler)
        row.beside |= contest.first_calls
        left = contest.left_on_torch
        row.ours[DLOPS].kernel = "; ".join([f"{len(left)} kinds of op on torch", *left])

    for variant in ("eager", "graph") if machine.kind == "gpu" else ("eager",):
        session.measure(Row("optimized-vae", f"optimized-vae/{name}", variant, sizes(model)), fill)


def against_torch(session: Session) -> None:
    for name in zoo.VAES:
        if session.wants(f"optimized-vae/{name}") and session.has("diffusers"):
            _against_torch(session, name)


@torch.no_grad()
def _under_budget(session: Session, model: zoo.Model, gib: float, row: Row) -> None:
    dtype = torch.bfloat16 if session.machine.kind == "gpu" else torch.float32
    vae, (z,) = model.build(session.machine.device, dtype)
    whole = functools.partial(model.run, dlops.torch.optimize_vae(vae, freeze=True), z)

    def split() -> Any:
        with dlops.torch.vae_calls(memory_budget=gib * 2**30):
            return whole()

    expected = [whole().float()]
    row.beside["first call"] = Timing(once(session, split)[1])
    row.scratch_bytes = once(session, split)[2]
    row.peers["whole"], row.ours[DLOPS] = Timing(), Timing()
    entries: Entries = [(row.peers["whole"], whole), (row.ours[DLOPS], split)]
    eager = functools.partial(session.machine.eager_sampler, calls=1)
    session.race(entries, expected, session.options.budget, eager, _TOLERANCE)


def budgeted(session: Session) -> None:
    for name, (shape, gib) in _BUDGETS.items():
        if session.wants(label := f"vae-budget/{name}") and session.has("diffusers"):
            model = _sized(session, zoo.MODELS[name], shape)
            row = Row("vae-budget", label, f"{gib:g}GiB", sizes(model))
            session.measure(row, functools.partial(_under_budget, session, model, gib))
