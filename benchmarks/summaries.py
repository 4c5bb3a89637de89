"""The short tables and sentences of the README and the performance page."""

import re
from collections.abc import Callable, Mapping, Sequence

from .blocks import ACTIVATIONS
from .report import NO_FIGURE, column, mean, table, with_ratios
from .resizing import PADDING, POOLS, UPSAMPLINGS
from .results import KERNELS, WITH_UPDATE, Results, Row
from .workloads import ARITHMETIC, DEPTHWISE, OTHER_LOSSES, ROW_NORMS

ByMachine = Mapping[str, Results]

# The summaries cover these machines. Any other file of results appears only in the full tables.
MACHINES = ("H100", "CPU")
# The name that readers see, and a pattern for the row's label.
MODELS = {
    "ResNet-50": "^ResNet50",
    "MobileNetV2": "^MobileNetV2",
    "EfficientNet-B0": "^EfficientNetB0",
    "ConvNeXt-T": "^ConvNeXtT",
    "U-Net": "^UNet",
    "U-Net with max pooling": "^PoolingUNet",
    "Style transfer": "^StyleTransfer",
    "Diffusion denoiser": "^Denoiser",
    "GPT-2": "^GPT-2$",
    "GPT-2, padded vocabulary": "^GPT-2, padded",
    "Llama-like": "^Llama",
    "BERT-base": "^BERT",
    "Qwen3-0.6B, half its layers": "^Qwen3",
    "DiT-B/2": "^DiT",
}
_FAMILIES = {
    **{name: (name,) for name in ("batch norm", "instance norm", "group norm")},
    "layer and RMS norm": tuple(ROW_NORMS),
    "activations": tuple(ACTIVATIONS),
    "cross entropy": ("cross entropy",),
    "head": ("head",),
    "depthwise convolution": (DEPTHWISE,),
    "pooling": POOLS,
    "upsampling": UPSAMPLINGS,
    "padding": (PADDING,),
    "other losses": OTHER_LOSSES,
    "arithmetic": ARITHMETIC,
}
_TYPICAL_SUITES = ("layers", "row-norms", "activations", "depthwise", "resizing", "head", "others")
# These time what a user gets without naming a backend.
_DEFAULT_SUITES = (
    *_TYPICAL_SUITES,
    *("steps", "transformers", "shapes", "row-shapes", "depthwise-shapes"),
    *("resizing-shapes", "activation-shapes", "branches", "cliffs", "sweep", "small"),
)
_CLEARLY_SLOWER = 0.9


def _rows(own: Results, suites: Sequence[str], pattern: str = "") -> list[Row]:
    rows = (row for suite in suites for row in own.suites[suite])
    return [with_ratios(row) for row in rows if re.search(pattern, str(row["workload"]))]


def _step(own: Results, model: str) -> Row:
    (row,) = _rows(own, ("steps", "transformers"), MODELS[model])
    return row


def speedup(own: Results, model: str) -> float:
    return float(_step(own, model)["vs XLA"])


def memory_share(own: Results, model: str) -> float:
    row = _step(own, model)
    return float(row["jaxmps MiB"]) / float(row["XLA MiB"])


def machine_table(results: ByMachine) -> str:
    return table(
        [{"name": n, "processor": r.machine, "software": r.software} for n, r in results.items()]
    )


def _headlines(results: ByMachine) -> str:
    return table(
        [
            {"Training step": model}
            | {f"{name} speed-up": f"{speedup(results[name], model):.2f}" for name in MACHINES}
            | {f"{name} memory": f"{memory_share(results[name], model):.0%}" for name in MACHINES}
            for model in MODELS
        ]
    )


def _conditions(results: ByMachine) -> str:
    gpu, cpu = (results[name] for name in MACHINES)
    return (
        f"The H100 runs bfloat16 matmuls. The CPU ({cpu.machine}) runs smaller models and batches "
        "in float32.\nGPT-2's gain on the H100 includes padding its 50257 classes to a multiple "
        "of 64, which you can do yourself. Against a model that is already padded, the gain is "
        f"{speedup(gpu, 'GPT-2, padded vocabulary'):.2f} instead of {speedup(gpu, 'GPT-2'):.2f}."
    )


def _steps(results: ByMachine) -> str:
    def line(name: str, model: str) -> Row:
        row = _step(results[name], model)
        figures = (
            "XLA",
            "jaxmps",
            "vs XLA",
            f"vs XLA{WITH_UPDATE}",
            "vs PyTorch",
            "XLA MiB",
            "jaxmps MiB",
        )
        cells = {n: row.get(n, NO_FIGURE) for n in figures}
        return {"machine": name, "model": model, "ran": row["ran"]} | cells

    return table([line(name, model) for name in MACHINES for model in MODELS])


def _operations(results: ByMachine) -> str:
    def average(rows: Sequence[Row], name: str) -> str:
        return f"{mean(rows, name):.2f}" if rows and all(name in r for r in rows) else NO_FIGURE

    def line(name: str, family: str) -> Row:
        pattern = rf"\b({'|'.join(_FAMILIES[family])})\b"
        suites = (
            _TYPICAL_SUITES,
            ("sweep", "activation-shapes", "depthwise-shapes", "resizing-shapes"),
        )
        typical, other = (_rows(results[name], some, pattern) for some in suites)
        paths = [row["ran"] for row in typical + other]
        return {
            "machine": name,
            "operation": family,
            "typical": average(typical, "vs XLA"),
            "other": average(other, "vs XLA"),
            "worst": f"{min(column(typical + other, 'vs XLA')):.2f}",
            "vs PyTorch": average(typical, "vs PyTorch"),
            "ran kernels": f"{paths.count(KERNELS)}/{len(paths)}",
        }

    return table([line(name, family) for name in MACHINES for family in _FAMILIES])


def _slower(results: ByMachine) -> str:
    rows = [
        {"machine": name, "workload": row["workload"], "ran": row["ran"], "vs XLA": row["vs XLA"]}
        for name in MACHINES
        for row in _rows(results[name], _DEFAULT_SUITES)
        if float(row["vs XLA"]) < _CLEARLY_SLOWER
    ]
    if not rows:
        return f"No measured workload is below {_CLEARLY_SLOWER} times XLA's speed."
    return f"These workloads are below {_CLEARLY_SLOWER} times XLA's speed:\n\n{table(rows)}"


SUMMARIES: dict[str, Callable[[ByMachine], str]] = {
    "machines": lambda results: machine_table({name: results[name] for name in MACHINES}),
    "headlines": _headlines,
    "conditions": _conditions,
    "steps": _steps,
    "operations": _operations,
    "slower": _slower,
}
