"""The project's performance targets, and a report's figure for each."""

import operator
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .results import CUPY, DLOPS, PORTABLE, Report, Row, ratio

Figure = Callable[[Row], float | None]

_SUMMARIES: dict[str, Callable[[Sequence[float]], float]] = {
    "geomean": statistics.geometric_mean,
    "lowest": min,
    "highest": max,
    "count": sum,
}
_RELATIONS = {">=": operator.ge, "<=": operator.le}


@dataclass(frozen=True)
class Target:
    work: str
    section: str
    classes: str  # a row counts if it has all of these as a tag, suite or variant
    summary: str
    relation: str
    bound: float
    figure: Figure = Row.speedup
    # Whether the run asked for this figure of the row; if so, a missing one is a failure.
    asked: Callable[[Row], bool] = lambda row: bool(row.peers)
    caveats: tuple[str, ...] = ()  # the report's caveats that weaken it, besides a partial run


@dataclass(frozen=True)
class Outcome:
    work: str
    summary: str
    target: str
    figure: float | None
    verdict: str
    rows: int
    worst_row: str | None
    worst_figure: float | None


def _error_ratio(row: Row) -> float | None:
    return ratio(row.ours[DLOPS].error, row.best_peer().error)


def _copies_an_image(row: Row) -> float:
    return float(any(not copy.startswith("weight") for copy in row.copies))


def _wide(direction: str, geomean: float) -> list[Target]:
    work, classes = f"{direction}, wide 16-bit: speed-up", f"wide 16-bit {direction}"
    return [
        Target(work, "conv", classes, "geomean", ">=", geomean),
        Target(work, "conv", classes, "lowest", ">=", 0.8),
    ]


def _host(framework: str, contender: str) -> Target:
    return Target(
        f"host time from {framework} / torch's conv2d",
        *("host", "", "highest", "<=", 0.6),
        figure=lambda row: ratio(row.seconds(contender), row.best_peer().seconds),
        asked=lambda row: contender in row.ours,
    )


def _choice(section: str, rows: str) -> Target:
    return Target(
        f"default choice / best instance, {rows}",
        *(section, "", "geomean", "<=", 1.05),
        figure=Row.regret,
        asked=lambda row: bool(row.instances),
    )


def _is_thin_or_grouped(row: Row) -> bool:
    thin = row.name.endswith(("/to_rgb", "/from_rgb", "/stem"))
    return bool(row.peers) and (thin or row.name.startswith("grouped/"))


def _slowdown(row: Row) -> float | None:
    return ratio(row.seconds(), row.best_peer().seconds)


def _under_budget(name: str, gib: float, slowdown: float | None) -> list[Target]:
    def peak(row: Row) -> float | None:
        return None if row.failures() else ratio(row.scratch_bytes, 1 << 30)

    work, rows = (
        f"Flux {name} within {gib:g} GiB",
        ("decoder-budget", f"{gib:g}GiB", "highest", "<="),
    )
    targets = [Target(f"{work}: peak GiB", *rows, gib, peak)]
    if slowdown:
        targets.append(Target(f"{work}: time / whole", *rows, slowdown, _slowdown))
    return targets


def _per_element(summary: str, relation: str, bound: float) -> Target:
    return Target(
        "time per element at 10 times the size",
        *("scaling", "", summary, relation, bound),
        figure=lambda row: ratio(_slowdown(row), 10),
    )


_COMPILED = ("torch.compile",)
_FORWARD = ("conv", "wide 16-bit fwd")
_GPU_TARGETS = [
    *_wide("fwd", 0.95),
    Target("fwd, wide 16-bit: error / peer's", *_FORWARD, "highest", "<=", 1.1, _error_ratio),
    Target(
        "fwd, wide 16-bit, portable loop: speed-up",
        *(*_FORWARD, "geomean", ">=", 0.5),
        figure=lambda row: row.speedup(PORTABLE),
        asked=lambda row: PORTABLE in row.ours,
    ),
    Target("fwd: rows that copy an image", "conv", "fwd", "count", "<=", 0, _copies_an_image),
    *_wide("bwd-data", 1.0),
    *_wide("bwd-weight", 1.0),
    Target("bwd-data, video_vae: speed-up", "conv", "video_vae bwd-data", "geomean", ">=", 1.3),
    Target("float32, three directions: speed-up", "conv", "float32", "geomean", ">=", 1.0),
    Target("all rows, three directions: speed-up", "conv", "", "geomean", ">=", 1.5),
    Target("16-bit, three directions: speed-up", "conv", "16-bit", "lowest", ">=", 0.9),
    Target(
        "thin and grouped, three directions: speed-up",
        *("conv", "", "geomean", ">=", 3),
        asked=_is_thin_or_grouped,
    ),
    _per_element("highest", "<=", 1.1),
    _per_element("lowest", ">=", 0.9),
    _choice("conv", "workloads"),
    _choice("held-out", "held-out shapes"),
    Target(
        "GroupNorm + SiLU + pad: speed-up",
        *("group-norm", "", "lowest", ">=", 1.6),
        caveats=("torch.compile", "comfy-kitchen"),
    ),
    Target(
        "GroupNorm + SiLU backward: speed-up",
        *("group-norm-backward", "", "geomean", ">=", 1.3),
        caveats=("torch.compile",),
    ),
    Target("BatchNorm, channels-last: speed-up", "batch-norm", "channels-last", "lowest", ">=", 1),
    Target(
        "BatchNorm, channels-first: speed-up", "batch-norm", "channels-first", "geomean", ">=", 1.5
    ),
    Target("Flux decoder: speed-up", "decoder", "", "lowest", ">=", 2, caveats=_COMPILED),
    Target("Flux decoder: error / torch's", "decoder", "", "highest", "<=", 1, _error_ratio),
    Target(
        "Flux decoder, first call: seconds",
        *("decoder", "first-call", "highest", "<=", 1),
        figure=Row.seconds,
        asked=lambda row: True,
    ),
    *_under_budget("1024x1024", 0.85, 1.2),
    *_under_budget("1024x1024", 0.5, 1.7),
    *_under_budget("4096x4096", 8, None),
    Target(
        "Wan 2.1 decoder: speed-up", "video-decoder", "", "lowest", ">=", 1.7, caveats=_COMPILED
    ),
    Target("ResNet-50 step: speed-up", "training", "resnet50 eager", "lowest", ">=", 1.1),
    Target("ResNeXt-50 step: speed-up", "training", "resnext50 eager", "lowest", ">=", 1.15),
    Target("ConvNeXt-T step: speed-up", "training", "convnext eager", "lowest", ">=", 1.15),
    Target("AutoencoderKL after optimize: speed-up", "optimized-decode", "", "lowest", ">=", 3),
    Target("JAX jit(grad), grouped: speed-up", "jax-grad", "", "geomean", ">=", 2),
    _host("torch", DLOPS),
    _host("CuPy", CUPY),
    Target(
        "import and first conv: seconds",
        *("import", "", "highest", "<=", 0.3),
        figure=Row.seconds,
        asked=lambda row: True,
    ),
]
_CPU_TARGETS = [
    *(
        Target(
            f"CPU {direction}, dense: speed-up", "conv", f"dense {direction}", "geomean", ">=", b
        )
        for direction, b in (("fwd", 0.8), ("bwd-data", 0.7), ("bwd-weight", 0.7))
    ),
    Target("CPU GroupNorm + SiLU + pad: speed-up", "group-norm", "", "lowest", ">=", 2.0),
    Target("VAE decoder in ONNX Runtime: speed-up", "onnx", "decoder", "lowest", ">=", 1.0),
]


def _judge(target: Target, report: Report) -> Outcome:
    rows = [
        row
        for row in report.rows
        if row.section == target.section
        and set(target.classes.split()) <= {*row.tags, row.name.split("/")[0], row.variant}
        and (row.failure or target.asked(row))
    ]
    figures = {
        row.label: figure
        for row in rows
        if not (row.failure or any(peer.failure for peer in row.peers.values()))
        and (figure := target.figure(row)) is not None
    }
    value = _SUMMARIES[target.summary](list(figures.values())) if figures else None
    if len(figures) < len(rows):
        verdict = f"{len(rows) - len(figures)} FAILED"
    elif value is None:
        verdict = "not measured"
    else:
        verdict = "met" if _RELATIONS[target.relation](value, target.bound) else "MISSED"
        if report.caveats.keys() & {"rows", "stopped", *target.caveats}:
            verdict += " (partial)"
    pick = min if target.relation == ">=" else max
    worst = pick(figures, key=figures.__getitem__) if len(figures) > 1 and value else None
    return Outcome(
        target.work,
        target.summary,
        f"{target.relation} {target.bound:g}",
        value,
        verdict,
        len(figures),
        worst,
        figures.get(worst or ""),
    )


def outcomes(report: Report) -> list[Outcome]:
    targets = _GPU_TARGETS if report.machine["kind"] == "gpu" else _CPU_TARGETS
    return [_judge(target, report) for target in targets]


def suite_speedups(report: Report) -> dict[str, dict[str, float]]:
    """The geometric mean of the convolution rows, by suite and then by direction."""
    found: dict[str, dict[str, list[float]]] = {}
    for row in report.rows:
        if row.section == "conv" and (speedup := row.speedup()):
            for suite in ("all", row.name.split("/")[0]):
                for direction in ("all", row.variant):
                    found.setdefault(suite, {}).setdefault(direction, []).append(speedup)
    return {
        suite: {direction: statistics.geometric_mean(v) for direction, v in directions.items()}
        for suite, directions in found.items()
    }
