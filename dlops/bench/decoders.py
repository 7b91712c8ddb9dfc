"""`dlops.vae` against diffusers' VAEs under torch.compile, with random weights.

Calls are timed without a graph, so the host's time counts.
"""

import copy
import functools
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import dlops.vae
from dlops.schema.views import device_name

from ..frameworks.torch import view_of
from .host import seconds_in_new_process
from .machine import Call
from .models import autoencoder
from .results import DLOPS, Row, Timing
from .session import Session

# Inputs, by the kind of machine.
_IMAGE = {"gpu": (1, 16, 128, 128), "cpu": (1, 16, 8, 8)}
_VIDEO = {"gpu": (1, 16, 5, 60, 104), "cpu": (1, 16, 2, 4, 4)}
_LONG_VIDEO = {"gpu": (1, 48, 16, 44, 80), "cpu": (1, 48, 2, 1, 2)}  # 704x1280, 61 frames
_PICTURE = {"gpu": (1, 3, 1024, 1024), "cpu": (1, 3, 16, 16)}
_CLIP = {"gpu": (1, 3, 17, 480, 832), "cpu": (1, 3, 5, 16, 16)}
_WAN_WIDTH = 96
_WAN22_WIDTHS = {"base_dim": 160, "decoder_base_dim": 256}
_WAN22 = {"z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
_WAN22_BUDGET = 5  # GiB
# The side as a multiple of the usual picture's, and the budget in GiB.
_BUDGETS = ((1, 0.85), (1, 0.5), (1, 0.25), (4, 8))
_FORMATS = ("channels-last", "channels-first")
# A decode is long, so it gets more than the usual time for its samples.
_SAMPLE_FACTOR = 5
_TOLERANCE = 0.1  # rounding builds up through a model; the report shows both errors
# Wan's layers compile anew for each width and each state of its cache. Past these limits, which are
# low by default, torch would quietly run the rest eagerly.
WHOLLY_COMPILED = {
    "recompile_limit": 1024,
    "accumulated_recompile_limit": 16384,
    "fail_on_recompile_limit_hit": True,
}

_FIRST_CALL = """
import sys, time
import numpy, dlops, dlops.vae
path, device, dtype, *shape = sys.argv[1:]
z = numpy.random.default_rng(0).standard_normal(tuple(map(int, shape)), "float32")
z = dlops.asarray(z, device, dtype=dtype)
decoder = dlops.vae.load_decoder(path, like=z)
start = time.perf_counter()
decoder(z)
dlops.synchronize(device)
print(time.perf_counter() - start)
"""


class _Model:
    """A VAE in the machine's type, an input, and one of its parts as dlops loads it."""

    def __init__(
        self,
        session: Session,
        vae: Any,
        shapes: Mapping[str, tuple[int, ...]],
        part: str = "decoder",
    ) -> None:
        self.session, self.part, machine = session, part, session.machine
        self.dtype = "bfloat16" if machine.kind == "gpu" else "float32"
        self.z = machine.random(shapes[machine.kind], self.dtype)
        self.vae = vae.type(self.z.dtype)
        load = dlops.vae.load_decoder if part == "decoder" else dlops.vae.load_encoder
        self.ours = load(vae.state_dict(), like=self.z)

    def stock(self, vae: Any, x: torch.Tensor) -> Any:
        return vae.decode(x).sample if self.part == "decoder" else vae.encode(x).latent_dist.mean

    @functools.cached_property
    def expected(self) -> list[torch.Tensor]:
        wide = copy.deepcopy(self.vae).type(torch.float32)
        return self.session.reference(lambda: self.stock(wide, self.z.float()))

    def race(self, row: Row, peer: str, theirs: Call, ours: Call, expected: Any) -> None:
        session = self.session
        row.peers[peer], row.ours[DLOPS] = Timing(), Timing()
        session.race(
            [(row.peers[peer], theirs), (row.ours[DLOPS], ours)],
            expected,
            _SAMPLE_FACTOR * session.options.budget,
            functools.partial(session.machine.eager_sampler, calls=1),
            _TOLERANCE,
        )

    def against_eager(self, row: Row) -> None:
        ours = functools.partial(self.ours, self.z)
        row.scratch_bytes = once(self.session, ours)[2]
        self.race(row, "torch", lambda: self.stock(self.vae, self.z), ours, self.expected)

    def against_torch(self, row: Row) -> None:
        session, vae, z = self.session, copy.deepcopy(self.vae), self.z
        if row.name.endswith("channels-last"):
            formats = {4: torch.channels_last, 5: torch.channels_last_3d}
            z = z.contiguous(memory_format=formats[z.ndim])
            for weight in vae.parameters():
                if weight.ndim in formats:
                    weight.data = weight.data.contiguous(memory_format=formats[weight.ndim])
        peer = "torch"
        if session.machine.kind == "gpu" and session.options.compile:
            peer = "torch.compile"
            torch.compiler.reset()  # or each call would check the other row's guards too
            getattr(vae, self.part).compile(dynamic=False)
        elif session.machine.kind == "gpu":
            session.report.caveats["torch.compile"] = "eager torch stands in for torch.compile"
        ours = functools.partial(self.ours, self.z)
        row.scratch_bytes = once(session, ours)[2]
        with torch._dynamo.config.patch(WHOLLY_COMPILED):
            self.race(row, peer, lambda: self.stock(vae, z), ours, self.expected)


def once(session: Session, call: Call) -> tuple[torch.Tensor, float, int | None]:
    """A call's result, its seconds, and on a GPU the most memory that it held."""
    machine = session.machine
    on_gpu = machine.kind == "gpu"
    machine.synchronize()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(machine.device)
    before, start = (
        torch.cuda.memory_allocated(machine.device) if on_gpu else 0,
        time.perf_counter(),
    )
    result = call()
    machine.synchronize()
    seconds = time.perf_counter() - start
    return (
        result,
        seconds,
        torch.cuda.max_memory_allocated(machine.device) - before if on_gpu else None,
    )


def _flux(session: Session) -> _Model:
    torch.manual_seed(0)
    vae = autoencoder(session.machine.device, latent_channels=16, use_post_quant_conv=False)
    return _Model(session, vae, _IMAGE)


def _flux_encoder(session: Session) -> _Model:
    torch.manual_seed(0)
    config = {"latent_channels": 16, "use_quant_conv": False}
    vae = autoencoder(session.machine.device, dropped="decoder", **config)
    return _Model(session, vae, _PICTURE, "encoder")


def _wan_vae(session: Session, **config: Any) -> Any:
    import diffusers

    torch.manual_seed(0)
    with session.machine.device:
        vae: Any = diffusers.AutoencoderKLWan(**config)  # type: ignore[no-untyped-call]
    return vae.eval().requires_grad_(False)


def _wan(session: Session) -> _Model:
    return _Model(session, _wan_vae(session, base_dim=_WAN_WIDTH), _VIDEO)


def _wan_encoder(session: Session) -> _Model:
    return _Model(session, _wan_vae(session, base_dim=_WAN_WIDTH), _CLIP, "encoder")


def _wan22(session: Session) -> _Model:
    return _Model(session, _wan_vae(session, **_WAN22_WIDTHS, **_WAN22), _LONG_VIDEO)


def _first_call(model: _Model, row: Row) -> None:
    from safetensors.torch import save_file

    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "vae.safetensors")
        save_file(model.vae.state_dict(), path)
        arguments = (path, device_name(view_of(model.z).device), model.dtype, *model.z.shape)
        row.ours[DLOPS] = Timing(seconds_in_new_process(_FIRST_CALL, *map(str, arguments)))


def _under_budget(factor: int, gib: float, model: _Model, row: Row) -> None:
    session, (*leading, height, width) = model.session, model.z.shape
    z = session.machine.random((*leading, factor * height, factor * width), model.dtype)
    unsplit = functools.partial(model.ours, z)
    split = functools.partial(unsplit, memory_budget=int(gib * 2**30))
    expected = [unsplit().float()]
    row.beside["first call"] = Timing(once(session, split)[1])
    result, seconds, row.scratch_bytes = once(session, split)
    if factor == 1:
        return model.race(row, "whole", unsplit, split, expected)
    # Too long to repeat.
    row.peers["whole"], row.ours[DLOPS] = Timing(once(session, unsplit)[1]), Timing(seconds)
    session.check(row.ours[DLOPS], [result], expected, _TOLERANCE)


Fill = Callable[[_Model, Row], None]


def _measure(
    session: Session, build: Callable[[Session], _Model], rows: list[tuple[Row, Fill]]
) -> None:
    model = functools.cache(lambda: build(session))

    @torch.no_grad()
    def fill(how: Fill, row: Row) -> None:
        row.problem = f"{model().dtype}; the scratch column is the peak above the weights"
        how(model(), row)

    for row, how in rows:
        if session.wants(row.name) and session.has("diffusers"):
            session.measure(row, functools.partial(fill, how))


def _against_torch(section: str, model: str) -> list[tuple[Row, Fill]]:
    """A row for each memory format of torch's. The lower speed-up is the one that counts."""
    return [(Row(section, f"{section}/{model}-{f}"), _Model.against_torch) for f in _FORMATS]


def whole(session: Session) -> None:
    first = Row("decoder", "decoder/flux-first-call", tags=["first-call"])
    _measure(session, _flux, [(first, _first_call), *_against_torch("decoder", "flux")])


def budgeted(session: Session) -> None:
    rows: list[tuple[Row, Fill]] = []
    for factor, gib in _BUDGETS:
        side = 8 * factor * _IMAGE[session.machine.kind][-1]
        row = Row("decoder-budget", f"decoder-budget/flux-{side}", f"{gib:g}GiB")
        rows.append((row, functools.partial(_under_budget, factor, gib)))
    _measure(session, _flux, rows)


def video(session: Session) -> None:
    _measure(session, _wan, _against_torch("video-decoder", "wan"))


def long_video(session: Session) -> None:
    section, within = "wan22-decoder", functools.partial(_under_budget, 1, _WAN22_BUDGET)
    rows: list[tuple[Row, Fill]] = [
        (Row(section, f"{section}/whole"), _Model.against_eager),
        (Row(section, f"{section}/budget", f"{_WAN22_BUDGET}GiB"), within),
    ]
    _measure(session, _wan22, rows)


def encoders(session: Session) -> None:
    _measure(session, _flux_encoder, _against_torch("encoder", "flux"))
    _measure(session, _wan_encoder, _against_torch("encoder", "wan"))
