"""Each main row's speed-up over its fastest rival. The only part of the benchmark that needs matplotlib."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from bench.results import MAIN, MODELS, Results

_MET, _MISSED = "#2a78b5", "#c8452d"


def save(results: Results, path: Path) -> None:
    rows = [row for row in results.rows if row.group in (MAIN, MODELS)]
    figure = Figure(figsize=(11, 1.4 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        speedup, rival = row.speedup, row.fastest_rival
        label = "no comparison"
        if speedup and rival:
            axes.barh(place, speedup - 1, left=1, color=_MET if row.meets_target else _MISSED)
            label = f"{speedup:.2f}x {rival.name}"
        axes.text(max(speedup or 1, 1), place, f" {label}", va="center", fontsize=8)
    speedups = [1, *(row.speedup or 1 for row in rows)]
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set(xlim=(min(speedups) / 1.2, max(speedups) * 3), ylim=(len(rows), -1))
    axes.set_xlabel("the fastest rival's time over meshattn's; red misses its target")
    labels = [f"{row.op}, {row.size}, {row.passes}" for row in rows]
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{results.hardware}, threads: {results.threads}", fontsize=10)
    figure.savefig(path, dpi=110)
