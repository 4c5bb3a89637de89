"""Compiles in many processes at once, and then times in one process at a time."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import jax

from .results import Row

_Item = TypeVar("_Item")

# Times what has been compiled.
Timer = Callable[[], Row]

# Workers start from a process that has done the slow imports, but has not opened a device.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["benchmarks.measure", "torch"])

# A worker process keeps its timers here until its turn comes.
_timers: list[Timer] = []


def _prepare_share(prepare: Callable[[_Item], Timer], share: Sequence[_Item], cached: bool) -> None:
    if not cached:
        jax.config.update("jax_compilation_cache_dir", None)
    _timers.extend(map(prepare, share))


def _time_share() -> list[Row]:
    return [timer() for timer in _timers]


def in_batches(
    prepare: Callable[[_Item], Timer], items: Sequence[_Item], size: int, fresh: bool = False
) -> list[Row]:
    """Like `in_turns`, for items of which the device's memory holds only `size` at once."""
    batches = (items[start : start + size] for start in range(0, len(items), size))
    return [row for batch in batches for row in in_turns(prepare, batch, fresh)]


def in_turns(
    prepare: Callable[[_Item], Timer], items: Sequence[_Item], fresh: bool = False
) -> list[Row]:
    """A row for each item, in order. Nothing else runs while one is timed.

    With `fresh`, each item has a process to itself, and no compilation cache.
    """
    count = len(items) if fresh else min(len(items), os.cpu_count() or 1)
    workers = [ProcessPoolExecutor(1, _PROCESSES) for _ in range(count)]
    preparing = [
        worker.submit(_prepare_share, prepare, items[n::count], not fresh)
        for n, worker in enumerate(workers)
    ]
    for future in preparing:
        future.result()
    shares = []
    for worker in workers:
        # The worker ends after its turn, which frees its memory for the next.
        with worker:
            shares.append(worker.submit(_time_share).result())
    return [shares[n % count][n // count] for n in range(len(items))]
