"""Prints rows as Markdown tables, and draws them."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
_PEERS = ("XLA", "PyTorch", "torch.compile")


def with_ratios(row: Row) -> Row:
    ratios = {}
    if "XLA" in row:
        ratios["vs XLA"] = row["XLA"] / row["jaxmps"]
    if "by hand" in row:
        ratios["vs by hand"] = row["by hand"] / row["jaxmps"]
    if "PyTorch" in row:
        ratios["vs best peer"] = min(row[peer] for peer in _PEERS if peer in row) / row["jaxmps"]
    if "floor" in row:
        ratios["over floor"] = row["jaxmps"] / row["floor"]
    return row | ratios


def _cell(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if name.startswith(("vs ", "over ")):
        return f"{value:.2f}"
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def print_table(rows: Iterable[Row]) -> list[Row]:
    """Prints each row as soon as it is measured, and returns them all."""
    printed: list[Row] = []
    columns: list[str] = []

    def line(row: Row) -> None:
        print("|", " | ".join(_cell(name, row.get(name, "")) for name in columns), "|", flush=True)

    for row in rows:
        if not printed:
            columns = list(with_ratios(row))
            line({name: name for name in columns})
            line({name: "---" if name == "workload" else "--:" for name in columns})
        line(with_ratios(row))
        printed.append(row)
    rated = list(map(with_ratios, printed))
    means = {
        name: statistics.geometric_mean(row[name] for row in rated if name in row)
        for name in columns
        if name.startswith(("vs ", "over "))
    }
    if means:
        line({"workload": "geometric mean", **means})
    return printed


def draw_chart(rows: list[Row], title: str, path: Path) -> None:
    """Each peer's time as a multiple of the floor."""
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    names = [name for name in ("jaxmps", *_PEERS) if name in rows[0]]
    figure, axes = pyplot.subplots(figsize=(9, 1.3 + 0.32 * len(rows)), layout="constrained")
    for name, marker in zip(names, "osv^", strict=False):
        ratios = [row[name] / row["floor"] for row in rows]
        axes.scatter(
            ratios,
            [row["workload"] for row in rows],
            label=name,
            marker=marker,
            zorder=5 - names.index(name),
        )
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="time over the memory floor (lower is better)", title=title)
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=100)
