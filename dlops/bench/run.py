"""Runs the chosen sections."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from . import (
    autoencoders,
    conv,
    cpu_kinds,
    decoders,
    host,
    jax_grad,
    matrices,
    models,
    norms,
    onnx_runtime,
    programs,
    winograd,
)
from .machine import machine_for
from .options import CPU_SECTIONS, GPU_SECTIONS, Options
from .results import Report
from .session import Session

_RUNNERS: dict[str, Callable[[Session], None]] = {
    "conv": conv.workloads,
    "portable": conv.workloads,
    "instances": conv.workloads,
    "held-out": conv.held_out,
    "layers": conv.layers,
    "special-layers": conv.special,
    "layers-fast": partial(conv.float32_layers, precision="fast"),
    "layers-exact": partial(conv.float32_layers, precision="exact"),
    "winograd": winograd.layers,
    "group-norm": norms.group_norm,
    "group-norm-backward": norms.group_norm_backward,
    "batch-norm": norms.batch_norm,
    "matmul": matrices.matmul,
    "attention": matrices.attention,
    "models": models.inference,
    "compiled": models.compiled,
    "programs": programs.exported,
    "training": models.training,
    "optimized-decode": models.optimized_decode,
    "jax-grad": jax_grad.grouped,
    "decoder": decoders.whole,
    "decoder-budget": decoders.budgeted,
    "video-decoder": decoders.video,
    "wan22-decoder": decoders.long_video,
    "encoder": decoders.encoders,
    "optimized-vae": autoencoders.against_torch,
    "vae-budget": autoencoders.budgeted,
    "scaling": conv.scaling,
    "onnx": onnx_runtime.custom_ops,
    "onnx-programs": onnx_runtime.programs,
    "cpu-kinds": cpu_kinds.every_kind,
    "host": host.call_time,
    "import": host.first_call,
}


def run(
    options: Options, on_start: Callable[[Report], None], on_row: Callable[[Report], None]
) -> Report:
    """Measures, and returns what it has even if the device faults or the user interrupts.

    `on_row` is given the report each time that a row has been added to it.
    """
    machine = machine_for(options.device)
    default = CPU_SECTIONS if machine.kind == "cpu" else GPU_SECTIONS
    options = replace(options, sections=options.sections or default)
    report = Report({})
    if options.rows:
        report.caveats["rows"] = f"only rows that match {' '.join(options.rows)} were measured"
    try:
        with machine.configured():
            report.machine = machine.describe()
            on_start(report)
            session = Session(machine, options, report, on_row)
            for runner in dict.fromkeys(_RUNNERS[section] for section in options.sections):
                runner(session)
    except (RuntimeError, KeyboardInterrupt) as error:
        if not report.rows:
            raise
        report.caveats["stopped"] = f"the run stopped early: {str(error) or 'interrupted'}"
    return report
