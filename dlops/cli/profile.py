"""Run every instance that serves one convolution, validate each, and rank them.

  dlops profile fwd -n 8 -c 256 -k 256 --size 56x56 --dtype bf16
  dlops profile bwd-weight --arch gfx1201 --split-k 4
  dlops profile MIOpenDriver convfp16 -n 1 -c 64 -H 14 -W 14 -k 128 -y 3 -x 3 -p 1 -q 1 -F 1

The exit status is 1 if an instance fails or its result differs from the reference kernel's.
"""

import argparse
import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dlops

from .devices import Device, add_device_argument, choose_device, present_devices
from .output import format_figure, format_seconds, print_json, print_table
from .problem import Problem, add_problem_arguments, declare_kernel_sets, problems_from

_EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_SECONDS_PER_INSTANCE, _MOST_REPEATS = 0.02, 100


@dataclass
class Result:
    kernel: str
    estimated_seconds: float | None
    seconds: float | None = None
    tflops: float | None = None
    gigabytes_per_second: float | None = None
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    mismatches: int | None = None
    failure: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_problem_arguments(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--arch", type=str.lower, help="a target such as gfx1201, present or not")
    add_device_argument(where)


def compare(
    actual: NDArray[np.float32], expected: NDArray[np.float32], dtype: str, depth: int
) -> tuple[float | None, float | None, int]:
    """The largest absolute and relative error among finite values, and the count of mismatches.

    Both results are rounded, so they may be a step apart. Sums that cancel keep the rounding error
    of a typical sum, which grows with the number of terms.
    """
    typical = math.sqrt(np.mean(np.square(expected), dtype=np.float64))
    error, size = np.abs(actual - expected), np.abs(expected)
    epsilon = _EPSILON[dtype]
    slack = typical * (epsilon / 4 + 1e-6 * math.sqrt(depth))
    mismatches = error.size - int(np.count_nonzero(error <= 2 * epsilon * size + slack))
    finite = np.isfinite(error)
    if not finite.any():
        return None, None, mismatches
    relative = error / np.maximum(size, typical or 1.0)
    return float(error[finite].max()), float(relative[finite].max()), mismatches


def _measure(
    problem: Problem, device: Device, op: Any, arguments: tuple[Any, ...], results: list[Result]
) -> None:
    def compute(kernel: str) -> NDArray[np.float32]:
        # An element that the kernel leaves unwritten stays NaN, and so counts as a mismatch.
        poison = np.full(math.prod(problem.result_shape), np.nan, np.float32)
        out = problem.tensor(poison, problem.result_shape, device.id)
        op(*arguments, out=out, kernel=kernel, **problem.options)
        return np.asarray(out.numpy(), np.float32)

    def time(kernel: str, repeats: int) -> float:
        return dlops.measure(op, *arguments, kernel=kernel, repeats=repeats, **problem.options)

    expected = compute("reference")
    for result in results:
        try:
            result.max_abs_error, result.max_rel_error, result.mismatches = compare(
                compute(result.kernel), expected, problem.shape.dtype, problem.depth
            )
            repeats = int(_SECONDS_PER_INSTANCE / time(result.kernel, 1))
            result.seconds = time(result.kernel, min(max(repeats, 1), _MOST_REPEATS))
        except dlops.Error as error:
            result.failure = str(error)
        else:
            result.tflops = problem.shape.flops / result.seconds / 1e12
            result.gigabytes_per_second = problem.shape.bytes / result.seconds / 1e9
    results.sort(key=lambda result: (result.mismatches != 0, result.seconds or math.inf))


def _profile(problem: Problem, device: Device | None, arch: str | None) -> dict[str, Any]:
    op, arguments = problem.call(device.id if device else None)
    planned = problem.options | {"arch": None if device else arch}
    candidates = dlops.candidates(op, *arguments, **planned)
    plan = dlops.explain(op, *arguments, **planned)
    results = [Result(c.kernel, c.estimated_seconds) for c in candidates if not c.declined]
    if device:
        _measure(problem, device, op, arguments, results)
    return {
        "problem": str(problem),
        "device": str(device) if device else None,
        "arch": device.target if device else arch,
        "ran": device is not None,
        "default": plan.kernel,
        "workspace_bytes": plan.workspace_bytes,
        "copies": list(plan.copies),
        "instances": [asdict(result) for result in results],
        "declined": [{"kernel": c.kernel, "reason": c.declined} for c in candidates if c.declined],
    }


def _print(report: dict[str, Any]) -> None:
    print(report["problem"])
    if report["ran"]:
        print(f"on {report['device']}, validated against the reference kernel\n")
    else:
        print(f"no {report['arch']} is present, so nothing ran: this is the selection alone\n")
    header = ("instance", "estimate", "time", "TFLOP/s", "GB/s", "abs err", "rel err", "mismatches")
    shown = len(header) if report["ran"] else 2
    rows = [
        (
            item["kernel"] + (" *" if item["kernel"] == report["default"] else ""),
            format_seconds(item["estimated_seconds"]),
            format_seconds(item["seconds"]),
            format_figure(item["tflops"], ".3f"),
            format_figure(item["gigabytes_per_second"], ".1f"),
            format_figure(item["max_abs_error"], ".1e"),
            format_figure(item["max_rel_error"], ".1e"),
            item["mismatches"],
        )
        for item in report["instances"]
    ]
    print_table(header[:shown], [row[:shown] for row in rows])
    print(f"\n* the default choice: {report['default']}, {report['workspace_bytes']} B of scratch")
    for copy in report["copies"]:
        print(f"  it copies {copy}")
    for item in report["declined"]:
        print(f"declined  {item['kernel']}: {item['reason']}")
    for item in report["instances"]:
        if item["failure"] or item["mismatches"]:
            reason = item["failure"] or f"{item['mismatches']} elements differ from the reference"
            print(f"FAILED  {item['kernel']}: {reason}")


def run(args: argparse.Namespace) -> int:
    problems = problems_from(args)
    if args.arch:
        # sm_90 names the same card as sm_90a.
        names = (args.arch, args.arch + "a")
        device = next((d for d in present_devices() if d.target in names), None)
    else:
        device = choose_device(args.device)
    declare_kernel_sets(args, device.target if device else args.arch)
    reports = []
    for problem in problems:
        reports.append(_profile(problem, device, args.arch))
        if not args.json:
            print(end="\n" * (len(reports) > 1))
            _print(reports[-1])
    if args.json:
        print_json(reports)
    return int(any(i["failure"] or i["mismatches"] for r in reports for i in r["instances"]))
