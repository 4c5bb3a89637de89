"""Turns workloads into rows of milliseconds."""

import importlib.util
import time
from collections.abc import Iterator
from typing import Any

import jax

from .steps import Model
from .suites import SUITES
from .timing import copy_rate, jax_runner, median_milliseconds, on_gpu
from .workloads import Workload, forward_and_backward

Row = dict[str, Any]


def _workload_row(workload: Workload, with_torch: bool) -> Row:
    arrays = workload.arrays()
    runners = {
        "jaxmps": jax_runner(forward_and_backward(workload.with_jaxmps), *arrays),
        "XLA": jax_runner(forward_and_backward(workload.with_xla), *arrays),
    }
    if with_torch:
        from .torch_peer import torch_runner

        runners["PyTorch"] = torch_runner(workload, compiled=False)
        if on_gpu():
            runners["torch.compile"] = torch_runner(workload, compiled=True)
    floor = {"floor": 1e3 * workload.floor_bytes / copy_rate()} if workload.floor_bytes else {}
    return {"workload": workload.label, **floor, **median_milliseconds(runners)}


def _compared(label: str, steps: dict[str, tuple[Any, tuple[Any, ...]]]) -> Row:
    """The times and temporary memory of compiled functions, each with its arguments."""
    runners = {name: jax_runner(step, *args) for name, (step, args) in steps.items()}
    memory = {
        f"{name} MiB": step.memory_analysis().temp_size_in_bytes >> 20
        for name, (step, _) in steps.items()
    }
    return {"workload": label, **median_milliseconds(runners), **memory}


def _models(suite: str, only: str) -> list[Model]:
    from .models import image_models
    from .transformers import language_models

    images = image_models(on_gpu()) if suite != "transformers" else []
    languages = language_models(on_gpu()) if suite != "steps" else []
    return [model for model in images + languages if only in model.label]


def _compile_row(model: Model) -> Row:
    ours, theirs = (1e3 * model.seconds_to_compile(accelerated) for accelerated in (True, False))
    return {"workload": model.label, "jaxmps": ours, "XLA": theirs}


def _head_rows() -> Iterator[Row]:
    from .transformers import head_sizes, head_step

    for sizes, dtype in head_sizes(on_gpu()):
        steps = {name: head_step(*sizes, dtype, name == "jaxmps") for name in ("jaxmps", "XLA")}
        yield _compared(Workload("head", sizes, dtype).label, steps)


def _first_call_rows() -> Iterator[Row]:
    """Tracing, compiling and one run: of an operation's first layer, then of another size."""
    for operation in ("batch norm", "instance norm", "group norm", "cross entropy", "huber"):
        row: Row = {"workload": operation}
        for name, shape in {"first layer": (8, 32, 32, 64), "next layer": (8, 16, 16, 32)}.items():
            workload = Workload(operation, shape, "float16")
            arrays = jax.block_until_ready(workload.arrays())
            start = time.perf_counter()
            jax.block_until_ready(forward_and_backward(workload.with_jaxmps)(*arrays))
            row[name] = 1e3 * (time.perf_counter() - start)
        yield row


SUITE_NAMES = ("first-call", *SUITES, "steps", "transformers", "head", "compile")


def rows_of(suite: str, with_torch: bool, only: str) -> Iterator[Row]:
    if suite in ("steps", "transformers"):
        return (_compared(model.label, model.steps()) for model in _models(suite, only))
    if suite == "compile":
        return map(_compile_row, _models(suite, only))
    if suite == "head":
        return _head_rows()
    if suite == "first-call":
        return _first_call_rows()
    with_torch = (
        with_torch
        and suite in ("layers", "row-norms")
        and importlib.util.find_spec("torch") is not None
    )
    return (_workload_row(w, with_torch) for w in SUITES[suite](on_gpu()) if only in w.label)
