"""Turns workloads into rows of milliseconds."""

import functools
import importlib.util
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

from .processes import CONTEXT, in_new_processes
from .results import Row
from .steps import Model, Step, compile_steps, seconds_to_compile
from .suites import SUITES
from .sweep import sweep
from .timing import copy_rate, jax_runner, median_milliseconds, on_gpu
from .workloads import Workload, forward_and_backward

SUITE_NAMES = ("first-call", *SUITES, "sweep", "steps", "transformers", "head", "compile")
_WITH_TORCH = ("layers", "row-norms")
_TORCH_PROCESSES = 8


class Request(NamedTuple):
    with_torch: bool
    only: str  # must be part of a row's label
    seed: int  # of the sweep


class _Programs(NamedTuple):
    arrays: jax.stages.Compiled
    peers: dict[str, jax.stages.Compiled]


def _compile(workload: Workload) -> _Programs:
    with jax.enable_x64(workload.dtype == "float64"):
        arrays, types = jax.jit(workload.arrays).lower(), jax.eval_shape(workload.arrays)
        peers = {"jaxmps": workload.with_jaxmps, "XLA": workload.with_xla}
        lowered = {name: forward_and_backward(f).lower(*types) for name, f in peers.items()}
        return _Programs(arrays.compile(), {name: x.compile() for name, x in lowered.items()})


def _times(workload: Workload, programs: _Programs, with_torch: bool) -> Row:
    with jax.enable_x64(workload.dtype == "float64"):
        arrays = programs.arrays()
        runners = {name: jax_runner(peer, *arrays) for name, peer in programs.peers.items()}
        if with_torch:
            from .torch_peer import torch_runner

            runners["PyTorch"] = torch_runner(workload, compiled=False)
            if on_gpu():
                runners["torch.compile"] = torch_runner(workload, compiled=True)
        return {**median_milliseconds(runners)}


def _workload_rows(workloads: list[Workload], with_torch: bool) -> Iterator[Row]:
    """All is compiled first, so that nothing else runs while a row is timed."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        compiling = threads.map(_compile, workloads)
        if with_torch and on_gpu():
            from .torch_peer import fill_cache

            shares = (workloads[n::_TORCH_PROCESSES] for n in range(_TORCH_PROCESSES))
            in_new_processes(fill_cache, filter(None, shares))
        compiled = list(compiling)
    has_floor = all(workload.floor_bytes for workload in workloads)
    for workload, programs in zip(workloads, compiled, strict=True):
        floor = {"floor": 1e3 * workload.floor_bytes / copy_rate()} if has_floor else {}
        yield {"workload": workload.label, **floor, **_times(workload, programs, with_torch)}


def _compared(label: str, steps: dict[str, Step]) -> Row:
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


def _step_rows(models: list[Model]) -> Iterator[Row]:
    if on_gpu():
        in_new_processes(compile_steps, models)
    return (_compared(model.label, model.steps()) for model in models)


def _compile_rows(models: list[Model]) -> Iterator[Row]:
    """Each in a new process, since XLA remembers its tuning and jaxmps its kernels."""
    tasks = [(model, accelerated) for model in models for accelerated in (True, False)]
    with CONTEXT.Manager() as manager:
        measure = functools.partial(seconds_to_compile, manager.Lock())
        seconds = iter(in_new_processes(measure, tasks, cached=False))
    for model in models:
        yield {"workload": model.label, "jaxmps": 1e3 * next(seconds), "XLA": 1e3 * next(seconds)}


def _head_rows() -> Iterator[Row]:
    from .transformers import head_sizes, head_step

    for sizes, dtype in head_sizes(on_gpu()):
        steps = {name: head_step(*sizes, dtype, name == "jaxmps") for name in ("jaxmps", "XLA")}
        yield _compared(Workload("head", sizes, dtype).label, steps)


def _first_call_row(operation: str) -> Row:
    """Tracing, compiling and one run: of an operation's first layer, then of another size."""
    row: Row = {"workload": operation}
    for name, shape in {"first layer": (8, 32, 32, 64), "next layer": (8, 16, 16, 32)}.items():
        workload = Workload(operation, shape, "float16")
        arrays = jax.block_until_ready(jax.jit(workload.arrays)())
        start = time.perf_counter()
        jax.block_until_ready(forward_and_backward(workload.with_jaxmps)(*arrays))
        row[name] = 1e3 * (time.perf_counter() - start)
    return row


def rows_of(suite: str, request: Request) -> Iterator[Row]:
    if suite in ("steps", "transformers"):
        return _step_rows(_models(suite, request.only))
    if suite == "compile":
        return _compile_rows(_models(suite, request.only))
    if suite == "head":
        return _head_rows()
    if suite == "first-call":
        operations = ("batch norm", "instance norm", "group norm", "cross entropy", "huber")
        return iter(in_new_processes(_first_call_row, operations, cached=False))
    workloads = sweep(on_gpu(), request.seed) if suite == "sweep" else SUITES[suite](on_gpu())
    has_torch = importlib.util.find_spec("torch") is not None
    return _workload_rows(
        [workload for workload in workloads if request.only in workload.label],
        request.with_torch and has_torch and suite in _WITH_TORCH,
    )
