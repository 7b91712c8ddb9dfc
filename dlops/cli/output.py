"""How the commands print."""

import json
from collections.abc import Iterable, Sequence
from typing import Any


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of figures are aligned to the right. None prints as a dash."""
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    columns = []
    for title, *column in zip(header, *cells, strict=True):
        width = max(map(len, (title, *column)))
        figures = all(cell[:1] in "0123456789-" for cell in column)
        columns.append([c.rjust(width) if figures else c.ljust(width) for c in (title, *column)])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())


def format_figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.3f} ms" if seconds < 1 else f"{seconds:.2f} s"


def format_bytes(count: int | None) -> str:
    if count is None:
        return "-"
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"
