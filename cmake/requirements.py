"""Prints the requirements of the named extras and dependency groups of pyproject.toml.

`build` includes the build system's own, and those of the package.
"""

import sys
import tomllib
from pathlib import Path

config = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
lists = config["project"]["optional-dependencies"] | config["dependency-groups"]
lists["build"] += config["build-system"]["requires"] + config["project"]["dependencies"]
for name in sys.argv[1:]:
    print(*lists[name], sep="\n")
