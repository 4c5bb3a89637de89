"""Rewrites the docs' tables and charts from the raw results: python -m benchmarks.publish"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .report import column, draw_chart, mean, means_line, table_lines, with_ratios
from .results import PUBLISHED, Results, Row
from .workloads import ARITHMETIC, IMAGE_NORMS, OTHER_LOSSES, ROW_NORMS

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
MACHINES = ("H100", "CPU")
# It has run only the suites that compare plain JAX, and is in no summary.
OTHER_MACHINES = ("AVX-512",)

# Between these two comments stands a table. The first names a summary, or machines and suites.
_TABLE = re.compile(r"(<!-- results: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_FAMILIES = {
    **{name: (name,) for name in IMAGE_NORMS if "frozen" not in name},
    "layer and RMS norm": tuple(ROW_NORMS),
    "cross entropy": ("cross entropy",),
    "other losses": OTHER_LOSSES,
    "arithmetic": ARITHMETIC,
}
_CLEAR_LOSS = 0.9

_ByMachine = Mapping[str, Results]


def _with(rows: Sequence[Row], *operations: str) -> list[Row]:
    pattern = re.compile(rf"\b({'|'.join(operations)})\b")
    return [row for row in rows if pattern.search(str(row["workload"]))]


def _machines(results: _ByMachine) -> list[Row]:
    return [
        {
            "name": name,
            "machine": own.machine,
            "software": own.software,
            "copy rate, GB/s": round(own.copy_rate / 1e9),
        }
        for name, own in results.items()
    ]


def _sweep(results: _ByMachine) -> list[Row]:
    def summary(family: str, operations: Sequence[str]) -> Row:
        row: Row = {"operations": family}
        for name, own in results.items():
            rows = _with(own.suites["sweep"], *operations)
            row[f"{name} shapes"] = len(rows)
            row[f"{name} vs XLA"] = mean(rows, "vs XLA")
            row[f"{name} worst vs XLA"] = min(column(rows, "vs XLA"))
        return row

    together = {"norms and cross entropy together": ("norm", "cross entropy")}
    return [summary(*family) for family in (_FAMILIES | together).items()]


def _losses(results: _ByMachine) -> list[Row]:
    return [
        {"machine": name} | row
        for name, own in results.items()
        for row in map(with_ratios, own.suites["sweep"])
        if float(row["vs XLA"]) < _CLEAR_LOSS
    ]


def _headlines(results: _ByMachine) -> list[Row]:
    def step(suite: str, model: str) -> Callable[[Results], str]:
        def cell(own: Results) -> str:
            row = with_ratios(_with(own.suites[suite], model)[0])
            share = float(row["jaxmps MiB"]) / float(row["XLA MiB"])
            return f"{row['vs XLA']:.2f}, {share:.0%}"

        return cell

    def average(suite: str, *operations: str) -> Callable[[Results], str]:
        return lambda own: f"{mean(_with(own.suites[suite], *operations), 'vs XLA'):.1f}"

    cells = {
        "A ResNet-50 step, and its share of the temporary memory": step("steps", "ResNet50"),
        "A diffusion model's step, likewise": step("steps", "Denoiser"),
        "A GPT-2 step, likewise": step("transformers", "GPT-2"),
        "A Llama-like step, likewise": step("transformers", "Llama"),
        "Batch norm alone, geometric mean": average("layers", "batch norm"),
        "Instance and group norm": average("layers", "instance norm", "group norm"),
        "Layer and RMS norm": average("row-norms", "norm"),
        "Cross entropy": average("layers", "cross entropy"),
        "Norms and cross entropy on random shapes": average("sweep", "norm", "cross entropy"),
    }
    return [
        {"work": work} | {name: cell(own) for name, own in results.items()}
        for work, cell in cells.items()
    ]


_SUMMARIES = {"machines": _machines, "sweep": _sweep, "losses": _losses, "headlines": _headlines}


def _table(request: str, results: _ByMachine) -> str:
    if request in _SUMMARIES:
        own = results if request == "machines" else {name: results[name] for name in MACHINES}
        return "\n".join(table_lines(_SUMMARIES[request](own))) or "None."
    names = [word for word in request.split() if word in results]
    suites = [word for word in request.split() if word not in results]
    rows = [
        ({"machine": name} if len(names) > 1 else {}) | with_ratios(row)
        for name in names
        for suite in suites
        for row in results[name].suites[suite]
    ]
    means = ["", means_line(rows)] if len(names) == 1 and "jaxmps" in rows[0] else []
    return "\n".join([*table_lines(rows), *means])


def with_tables(page: str, results: _ByMachine) -> str:
    return _TABLE.sub(lambda found: f"{found[1]}\n{_table(found[2], results)}\n\n{found[3]}", page)


def published() -> _ByMachine:
    names = (*MACHINES, *OTHER_MACHINES)
    return {name: Results.read(PUBLISHED / f"{name.lower()}.json") for name in names}


def main() -> None:
    results = published()
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8"), results), "utf-8")
    for name in MACHINES:
        own = results[name]
        draw_chart(own.suites["layers"], own.machine, ROOT / f"docs/{name.lower()}.png")


if __name__ == "__main__":
    main()
