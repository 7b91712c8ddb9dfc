"""Time every kernel for a convolution, and save the fastest in a tuning file.

  dlops tune fwd -n 8 -c 256 -k 256 --size 56x56 --dtype bf16 --file tuning.txt
  dlops tune MIOpenDriver convfp16 -n 1 -c 64 -H 14 -W 14 -k 128 -y 3 -x 3 -p 1 -q 1

Programs use the file through dlops.load_tuning(path), or dlops_tuning_load in C. To tune all the
calls of a program, run it inside `with dlops.tuning(path):`.
"""

import argparse
import sys
import warnings
from typing import Any

import dlops

from .devices import Device, add_device_argument, choose_device
from .output import format_seconds, print_json, print_table
from .problem import Problem, add_problem_arguments, declare_kernel_sets, problems_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_problem_arguments(parser)
    add_device_argument(parser)
    parser.add_argument("--file", default="dlops-tuning.txt", help="default %(default)s")


def _tune(problem: Problem, device: Device) -> dict[str, Any]:
    op, arguments = problem.call(device.id)
    plan = dlops.explain(op, *arguments, **problem.options)
    default = dlops.candidates(op, *arguments, **problem.options)[0].kernel
    seconds = {
        kernel: dlops.measure(op, *arguments, kernel=kernel, repeats=5, **problem.options)
        for kernel in {default, plan.kernel}
    }
    return {
        "problem": str(problem),
        "device": str(device),
        "kernel": plan.kernel,
        "seconds": seconds[plan.kernel],
        "default": default,
        "default_seconds": seconds[default],
        "saved": plan.tuned_seconds is not None,
    }


def run(args: argparse.Namespace) -> int:
    problems, device = problems_from(args), choose_device(args.device)
    declare_kernel_sets(args, device.target)
    with warnings.catch_warnings(record=True) as caught, dlops.tuning(args.file):
        for warning in caught:
            print(f"dlops tune: warning: {warning.message}", file=sys.stderr)
        reports = [_tune(problem, device) for problem in problems]
    if args.json:
        print_json(reports)
        return 0
    for report in reports:
        print(f"{report['problem']}\non {report['device']}\n")
        rows = [
            ("tuned", report["kernel"], format_seconds(report["seconds"])),
            ("default", report["default"], format_seconds(report["default_seconds"])),
        ]
        print_table(("choice", "kernel", "time"), rows)
        saved = f"saved in {args.file}" if report["saved"] else "no other kernel serves it"
        print(f"\n{saved}\n")
    return 0
