"""Formats rows of results as Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence

from .results import WITH_UPDATE, Row

NO_FIGURE = "n/a"
TORCH_MODES = ("PyTorch", "torch.compile")


def with_ratios(row: Row) -> Row:
    if "jaxmps" not in row:
        return row
    ours = float(row["jaxmps"])
    ratios = {"vs XLA": float(row["XLA"]) / ours}
    if f"XLA{WITH_UPDATE}" in row:
        theirs, updated = (float(row[f"{name}{WITH_UPDATE}"]) for name in ("XLA", "jaxmps"))
        ratios[f"vs XLA{WITH_UPDATE}"] = theirs / updated
    if row.keys() & TORCH_MODES:
        ratios["vs PyTorch"] = min(float(row[mode]) for mode in TORCH_MODES if mode in row) / ours
    if "copy" in row:
        ratios["vs copy"] = float(row["copy"]) / ours
    return row | ratios


def column(rows: Iterable[Row], name: str) -> list[float]:
    return [float(row[name]) for row in map(with_ratios, rows) if name in row]


def mean(rows: Iterable[Row], name: str) -> float:
    return statistics.geometric_mean(column(rows, name))


def _cell(name: str, value: str | float) -> str:
    if not isinstance(value, float):
        return str(value)
    if name.startswith("vs "):
        return f"{value:.2f}"
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(rows: Sequence[Row]) -> str:
    """The widest row decides the columns. Those with figures are aligned right."""
    names = list(max(rows, key=len))
    cells = [[_cell(name, row.get(name, NO_FIGURE)) for name in names] for row in rows]
    firsts = (
        next((cell for cell in own if cell != NO_FIGURE), NO_FIGURE)
        for own in zip(*cells, strict=True)
    )
    rule = "|" + "".join("--:|" if cell[0].isdigit() else "---|" for cell in firsts)
    heading, *body = (f"| {' | '.join(line)} |" for line in [names, *cells])
    return "\n".join([heading, rule, *body])


def suite_table(rows: Sequence[Row]) -> str:
    """Everything that a suite measured, with the ratios and their geometric means."""
    is_timed = "jaxmps" in rows[0] or "first layer" in rows[0]
    if is_timed:
        rows = [{"workload": row["workload"], "ran": row["ran"]} | with_ratios(row) for row in rows]
    means = ", ".join(f"{mean(rows, n):.2f} {n}" for n in rows[0] if n.startswith("vs "))
    return table(rows) + (f"\n\nGeometric means: {means}." if means else "")
