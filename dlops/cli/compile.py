"""Check and compile the kernel sets that a TOML file declares. It needs no GPU.

  dlops compile sets.toml --arch gfx1201
  dlops compile sets.toml --arch gfx942 --output kernels/
  dlops compile --knobs

`dlops profile` and `dlops tune` take the same file as --kernel-sets.
"""

import argparse
import dataclasses
from pathlib import Path

import dlops

from .output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("file", nargs="?", help="TOML with [[kernel_set]] tables")
    what.add_argument("--knobs", action="store_true", help="list each algorithm's knobs")
    parser.add_argument("--arch", help="targets or families (default: the file's, else the GPUs')")
    parser.add_argument("--compiler", help="hiprtc, ziglang, nvrtc or nvcc")
    parser.add_argument(
        "--output", type=Path, help="a folder for manifest.txt and images.bin, for C"
    )


def _knobs() -> dict[str, dict[str, int | None]]:
    from ..codegen.declaration import algorithms

    return {
        name: {
            field.name: None if field.default is dataclasses.MISSING else field.default
            for field in dataclasses.fields(kind)
        }
        for name, kind in algorithms().items()
    }


def run(args: argparse.Namespace) -> int:
    report: object
    if args.knobs:
        report = knobs = _knobs()
        lines = [
            f"{name}: " + " ".join(k if v is None else f"{k}={v}".lower() for k, v in row.items())
            for name, row in knobs.items()
        ]
    else:
        compiled = dlops.jit.compile(args.file, targets=args.arch, compiler=args.compiler)
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)
            (args.output / "manifest.txt").write_text(compiled.manifest)
            (args.output / "images.bin").write_bytes(compiled.images)
        report = {"kernels": compiled.kernels, "targets": compiled.targets}
        lines = [*compiled.kernels, f"compiled for {', '.join(compiled.targets)}"]
    if args.json:
        print_json(report)
    else:
        print("\n".join(lines))
    return 0
