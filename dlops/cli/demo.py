"""Classify a photograph with a pretrained ResNet-18 on dlops, then run a VAE residual block.

The weights come from the Hugging Face hub. Where they are out of reach, only the block runs.
"""

import argparse
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from .devices import Device, add_device_argument, choose_device
from .output import format_seconds, print_json, print_table
from .problem import add_dtype_argument

_TOP = 5
_BLOCK_TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("image", nargs="?", type=Path, help="default: the cat that scikit-image ships")
    add("--weights", type=Path, metavar="FILE", help="timm's resnet18, as a local safetensors file")
    add_device_argument(parser)
    add_dtype_argument(parser, None, "default: fp16 on a GPU, fp32 on the CPU")


def _classify(args: argparse.Namespace, device: Device, dtype: str) -> dict[str, Any]:
    from ..demo import assets
    from ..demo.resnet import ResNet18

    path = args.image or assets.sample_photograph()
    image = assets.load_image(path)
    try:
        model = ResNet18(assets.load_weights(args.weights), device.id, dtype)
    except assets.UnavailableError as error:
        return {"skipped": [f"the classification: {error}; --weights takes a local file"]}
    names, skipped = {}, []
    try:
        names = assets.class_names(download=args.weights is None)
    except assets.UnavailableError as error:
        skipped.append(f"the class names: {error}")
    times = []
    for _ in range(2):
        start = time.perf_counter()
        (logits,) = model(image)
        times.append(time.perf_counter() - start)
    odds = np.exp(logits - logits.max())
    return {
        "model": str(args.weights or assets.MODEL),
        "image": str(path),
        "classes": [
            {"index": i, "name": names.get(i), "probability": float(odds[i] / odds.sum())}
            for i in np.argsort(-logits)[:_TOP].tolist()
        ],
        "logits": logits.tolist(),
        "first_seconds": times[0],
        "seconds": times[1],
        "steps": [asdict(step) for step in model.trace.steps()],
        "skipped": skipped,
    }


def _print_steps(steps: list[dict[str, Any]]) -> None:
    rows = [
        (
            s["layer"],
            "x".join(map(str, s["result_shape"])),
            s["kernel"],
            format_seconds(s["seconds"]),
        )
        for s in steps
    ]
    total = format_seconds(sum(step["seconds"] for step in steps))
    print_table(("layer", "result", "kernel", "time"), [*rows, ("all", "", "", total)])


def _print_classification(result: dict[str, Any]) -> None:
    if "classes" in result:
        print(f"\n{result['model']} on {result['image']}")
        for entry in result["classes"]:
            print(f"{entry['probability']:7.1%}  {entry['name'] or 'class ' + str(entry['index'])}")
        print()
        _print_steps(result["steps"])
        first, again = map(format_seconds, (result["first_seconds"], result["seconds"]))
        print(f"with transfers and NumPy's pooling: {first} the first time, then {again}")
    for skipped in result["skipped"]:
        print(f"\nskipped {skipped}")


def run(args: argparse.Namespace) -> int:
    from ..demo.vae_block import run_block

    device = choose_device(args.device)
    dtype = args.dtype or ("float32" if device.id == "cpu" else "float16")
    if not args.json:
        print(f"dlops on {device}, in {dtype}", flush=True)
    resnet = _classify(args, device, dtype)
    trace, error = run_block(device.id, dtype)
    steps, right = [asdict(step) for step in trace.steps()], error <= _BLOCK_TOLERANCE[dtype]
    if args.json:
        block = {"steps": steps, "error": error, "right": right}
        print_json({"device": str(device), "dtype": dtype, "resnet": resnet, "vae_block": block})
    else:
        _print_classification(resnet)
        print("\nA VAE residual block, with random weights")
        _print_steps(steps)
        print(f"relative error against float64: {error:.1e}{'' if right else ', which is WRONG'}")
    return int(not right)
