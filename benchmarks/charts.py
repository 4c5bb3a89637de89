"""Draws rows of results as charts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .report import TORCH_MODES
from .results import PLAIN_JAX, Row

_BASELINE = {"color": "black", "linestyle": "--", "linewidth": 1}


def draw_steps(
    speedups: Mapping[str, Sequence[float]],
    memory_shares: Mapping[str, Sequence[float]],
    models: Sequence[str],
    path: Path,
) -> None:
    """Draws speed beside memory. Both mappings give each machine one value for each model."""
    figure = Figure(figsize=(9.5, 1.5 + 0.5 * len(models)), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    height = 0.8 / len(speedups)
    for axes, values, form in [(speed, speedups, "{:.2f}"), (memory, memory_shares, "{:.0%}")]:
        for index, (machine, own) in enumerate(values.items()):
            places = np.arange(len(models)) - 0.4 + (index + 0.5) * height
            bars = axes.barh(places, own, height, label=machine)
            labels = axes.bar_label(bars, fmt=form, padding=3, fontsize=9)
            for label in labels:
                label.set_bbox({"color": "white", "pad": 0.5})
        line = axes.axvline(1, label="without accelerate", **_BASELINE)
        axes.margins(x=0.14)
        axes.spines[["top", "right"]].set_visible(False)
    speed.set(title="Speed (higher is better)", xlabel="speed-up of a training step")
    speed.set_yticks(range(len(models)), models)
    speed.invert_yaxis()
    memory.set(title="Memory (lower is better)", xlabel="share of the original temporary memory")
    memory.xaxis.set_major_formatter("{x:.0%}")
    figure.legend(
        handles=[*memory.containers, line], loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=100)


def draw_operations(rows: Sequence[Row], title: str, path: Path) -> None:
    """Draws the time of each other library as a multiple of jaxmps's."""
    names = [name for name in ("XLA", *TORCH_MODES) if all(name in row for row in rows)]
    figure = Figure(figsize=(9, 1.5 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{r['workload']}{' (plain JAX)' * (r.get('ran') == PLAIN_JAX)}" for r in rows]
    axes.axvline(1, label="jaxmps", **_BASELINE)
    for name, marker in zip(names, "ov^", strict=False):
        ratios = [float(row[name]) / float(row["jaxmps"]) for row in rows]
        axes.scatter(ratios, labels, label=name, marker=marker, zorder=5 - names.index(name))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title(f"Forward plus backward on {title}")
    axes.set_xlabel(
        "time as a multiple of jaxmps's time (log scale)\nright of the line, jaxmps is faster"
    )
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(names) + 1, frameon=False)
    figure.savefig(path, dpi=100)
