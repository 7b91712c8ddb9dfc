"""Compiler outputs on disk, keyed by everything that went into them."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the kernel source inside the package; a checkout has it beside the package.
KERNEL_SOURCE = next(
    (path for path in (_PACKAGE / "src_hip", _PACKAGE.parent / "src_hip") if path.is_dir()),
    _PACKAGE / "src_hip",
)
_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


def with_headers(source: str, roots: Sequence[Path] = (KERNEL_SOURCE,)) -> list[str]:
    """The source and the text of every header under `roots` that it can reach."""
    texts, seen = [source], set()
    for text in texts:
        for name in _INCLUDE.findall(text):
            if name not in seen:
                seen.add(name)
                texts += [(root / name).read_text() for root in roots if (root / name).is_file()]
    return texts


class Cache:
    """Safe for several threads and processes: a file appears whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, name: str, inputs: Sequence[str], make: Callable[[Path], None]) -> Path:
        """The file `name` for these inputs. `make` writes it, into a folder of its own."""
        digest = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:20]
        path = self.folder / f"{digest}-{name}"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as work:
                make(Path(work, name))
                os.replace(Path(work, name), path)
        return path
