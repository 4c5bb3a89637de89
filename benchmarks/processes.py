"""Work that needs a process of its own, or that is slow unless several share it."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import jax

from .timing import on_gpu

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

CONTEXT = multiprocessing.get_context("spawn")


def in_new_processes(
    function: Callable[[_Item], _Result], items: Iterable[_Item], cached: bool = True
) -> list[_Result]:
    """One for each item. They run together only beside a GPU, where the cores are free.

    With `cached`, what they compile reaches this process through JAX's compilation cache.
    """
    directory = jax.config.jax_compilation_cache_dir if cached else None
    with ProcessPoolExecutor(
        os.cpu_count() if on_gpu() else 1, CONTEXT, _use_cache, (directory,), max_tasks_per_child=1
    ) as processes:
        return list(processes.map(function, items))


def _use_cache(directory: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", directory)
