"""Exported models in ONNX Runtime's CPU provider, with and without the custom ops."""

import functools
import io
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import dlops

from .machine import Call
from .models import autoencoder, classifier
from .results import DLOPS, Row, Timing
from .session import Session

_LATENT_SIDE, _IMAGE_SIDE = 32, 224


def export(model: nn.Module, x: torch.Tensor, **options: Any) -> Any:
    """With torch's tracing exporter, which is several times quicker than its default one."""
    import onnx

    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (x,), file, input_names=["x"], dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def _call(model: Any, x: torch.Tensor, library: str | None = None) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = dlops.get_num_threads()
    if library:
        options.register_custom_ops_library(library)
    running = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda: running.run(None, {"x": x.numpy()})


@torch.no_grad()
def _fill(
    session: Session, library: str, make: Callable[[], nn.Module], shape: tuple[int, ...], row: Row
) -> None:
    from dlops.onnx import rewrite

    module, x = make(), session.machine.random(shape, "float32")
    model = export(module, x)
    row.peers["ONNX Runtime"], row.ours[DLOPS] = Timing(), Timing()
    entries = [(row.peers["ONNX Runtime"], _call(model, x))]
    rewrite(model)
    entries.append((row.ours[DLOPS], _call(model, x, library)))
    session.race(entries, session.reference(lambda: module(x)), session.options.budget)


def exported_models(session: Session) -> None:
    device = session.machine.device
    if session.machine.kind != "cpu":
        session.report.caveats["onnx section"] = "the onnx section needs --device cpu"
        return
    if not (session.has("onnx") and session.has("onnxruntime")):
        return
    from dlops.onnx import library_path

    try:
        library = library_path()
    except dlops.UnsupportedError as error:
        session.report.caveats["onnx section"] = str(error)
        return
    rows = {
        "decoder": ("diffusers", lambda: autoencoder(device).decoder, (4, _LATENT_SIDE)),
        "resnet50": ("timm", lambda: classifier("resnet50", device), (3, _IMAGE_SIDE)),
    }
    for key, (package, make, (channels, side)) in rows.items():
        if session.wants(f"onnx/{key}") and session.has(package):
            shape = (1, channels, side, side)
            row = Row("onnx", f"onnx/{key}", problem=f"float32, input {shape}", tags=[key])
            session.measure(row, functools.partial(_fill, session, library, make, shape))
