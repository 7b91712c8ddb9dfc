"""Run on Linux: writes to a folder what check_wheel.py needs besides the wheel.

Usage: make_kit.py WHEEL FOLDER
"""

import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import launches
import numpy as np
import vae_models

from dlops.codegen.compilers import zig

ROOT = Path(__file__).resolve().parents[2]


def compile_for_windows(language, *arguments):
    command = [zig(), language, "-target", "x86_64-windows-gnu", "-s", *arguments]
    # Started in a folder above its own, zig compiles its runtimes again, under relative paths.
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(command, cwd=folder, check=True)


def main(wheel, kit):
    kit.mkdir(parents=True, exist_ok=True)
    includes = [f"-I{ROOT / folder}" for folder in ("tests", "src_hip", "engine")]
    for name, is_cuda in (("amdhip64_7.dll", 0), ("nvcuda.dll", 1)):
        flags = [
            "-std=c++20",
            "-O2",
            "-shared",
            f"-DSTAND_IN_CUDA={is_cuda}",
            "-DDLOPS_HOST_MODEL=1",
        ]
        source = ROOT / "tests/windows/stand_in_dll.cpp"
        compile_for_windows("c++", *flags, *includes, source, "-o", kit / name)
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        header, library = f"-I{folder}/dlops/include/dlops", f"{folder}/dlops/lib/dlops.lib"
        example = ROOT / "examples/vae_block.c"
        compile_for_windows("cc", "-O2", header, example, library, "-o", kit / "vae_block.exe")

    expected = {vendor: launches.launches_on(vendor) for vendor in launches.CARDS}
    (kit / "launches.json").write_text(json.dumps(expected))
    latent = vae_models.latent("sd", 6, 5)
    vae_models.model("sd").save_pretrained(kit / "vae")
    np.savez(kit / "decoded.npz", latent=latent, image=vae_models.expected("sd", latent))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
