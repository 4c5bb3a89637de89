"""Interleaved timing, so that drift in the machine's speed reaches every implementation alike."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Runs the work that many times, and returns once the last run has finished.
Runner = Callable[[int], None]

# The length of one sample, by whether it is taken on a GPU.
_SAMPLE_SECONDS = {False: 0.04, True: 0.015}
_ROUNDS = 7
# A run that takes this many seconds is a sample by itself.
_LONG_RUN = 0.2


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def jax_runner(function: Callable[..., Any], *args: Any) -> Runner:
    def run(repeats: int) -> None:
        for _ in range(repeats):
            result = function(*args)
            # On a GPU, queueing calls hides their dispatch. On a CPU it would only hold memory.
            if not on_gpu():
                jax.block_until_ready(result)
                result = None
        jax.block_until_ready(result)

    return run


def seconds(runner: Runner, repeats: int) -> float:
    start = time.perf_counter()
    runner(repeats)
    return time.perf_counter() - start


def _sample(runner: Runner, repeats: int) -> float:
    """Seconds per run. On a GPU, subtracting two runs removes the cost of filling the queue."""
    if on_gpu():
        return (seconds(runner, repeats + 2) - seconds(runner, 2)) / repeats
    return seconds(runner, repeats) / repeats


def median_milliseconds(runners: Mapping[str, Runner], rounds: int = _ROUNDS) -> dict[str, float]:
    repeats = {}
    for name, runner in runners.items():
        runner(2)
        each = seconds(runner, 5) / 5
        repeats[name] = max(5 if each < _LONG_RUN else 1, round(_SAMPLE_SECONDS[on_gpu()] / each))
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            samples[name].append(_sample(runner, repeats[name]))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


@functools.cache
def copy_rate() -> float:
    """Bytes read plus bytes written per second, on an array far larger than any cache."""
    if on_gpu():
        x = jax.random.normal(jax.random.key(0), (2**28,))
        return 2e3 * x.nbytes / median_milliseconds({"": jax_runner(jax.jit(jnp.negative), x)})[""]
    # This uses memcpy on every core, because its stores bypass the cache and XLA's do not.
    cores = os.cpu_count() or 1
    # These are halves of one array, because a copy is far slower if the two addresses have nearly,
    # but not exactly, the same offset within a page.
    sources, copies = np.ones((2, cores, 2**25))
    with ThreadPoolExecutor(cores) as pool:

        def run(repeats: int) -> None:
            for _ in range(repeats):
                list(pool.map(np.copyto, copies, sources))

        return 2e3 * cores * sources[0].nbytes / median_milliseconds({"": run})[""]
