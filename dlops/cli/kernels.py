"""List the registry's kernel instances.

With a GPU's --arch, present or not, each one's registers, LDS, scratch and occupancy are read from
the embedded code object.
"""

import argparse
from dataclasses import asdict
from typing import Any

import dlops

from .. import resources
from ..kernelsets import TARGETS
from ..kernelsets.declare import SHORT_DTYPE
from .output import print_json, print_table
from .problem import add_dtype_argument

_FIGURES = ("vgprs", "sgprs", "lds_bytes", "scratch_bytes", "occupancy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", help="such as conv, conv_backward_weight or group_norm")
    parser.add_argument("--arch", type=str.lower, help="a target such as gfx1200, sm_90a or cpu")
    add_dtype_argument(parser, None, "list only the instances of this type")


def _families(targets: list[str]) -> str:
    """Twenty targets would not fit a line."""
    return " ".join(dict.fromkeys(TARGETS[t].family.name if t in TARGETS else t for t in targets))


def _row(kernel: dict[str, Any], figures: tuple[str, ...]) -> list[object]:
    dtypes = " ".join(SHORT_DTYPE[dtype] for dtype in kernel["dtypes"])
    ops = " ".join(kernel["ops"]) if len(kernel["ops"]) <= 4 else f"{len(kernel['ops'])} ops"
    middle = [kernel[name] for name in figures] or [_families(kernel["targets"])]
    return [kernel["name"], dtypes, *middle, ops]


def run(args: argparse.Namespace) -> int:
    listed = dlops.kernels(args.op, args.arch)
    kernels = [asdict(kernel) for kernel in listed if args.dtype in (None, *kernel.dtypes)]
    # The CPU's instances and PTX have no machine code to read.
    figures = _FIGURES if args.arch in TARGETS and not args.arch.startswith("compute_") else ()
    if figures:
        kernels = [kernel | resources.summary(kernel["name"], args.arch) for kernel in kernels]
    if args.json:
        print_json(kernels)
    else:
        header = ("name", "types", *(figures or ["families"]), "ops")
        print_table(header, [_row(kernel, figures) for kernel in kernels])
    return 0
