"""A report's speed-ups as a picture."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from .results import Report


def save_plot(report: Report, path: Path) -> None:
    """One line for each workload and one dot for each variant, on a logarithmic scale."""
    rows = [row for row in report.rows if row.speedup() and row.section != "host"]
    if not rows:
        raise ValueError("there is nothing to plot: no row was timed beside a peer")
    names = list(dict.fromkeys(row.name for row in rows))
    figure = Figure(figsize=(9, 1.8 + 0.22 * len(names)), layout="constrained")
    axes = figure.subplots()
    for label in dict.fromkeys(row.variant or row.section for row in rows):
        chosen = [row for row in rows if (row.variant or row.section) == label]
        lines = [names.index(row.name) for row in chosen]
        speedups = [row.speedup() or 0.0 for row in chosen]
        axes.scatter(speedups, lines, s=22, zorder=3, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(alpha=0.3)
    peers = ", ".join(dict.fromkeys(peer for row in rows for peer in row.peers))
    axes.set_xlabel(f"speed-up over the row's fastest peer ({peers})")
    axes.set_title(f"dlops on {report.machine['name']}")
    figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    figure.savefig(path, dpi=130)
