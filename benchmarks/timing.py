"""Interleaved timing, so that drift in the machine's speed reaches every peer alike."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

# Runs the work that many times, and returns once the last run has finished.
Runner = Callable[[int], None]

_SAMPLE_SECONDS = 0.01
_ROUNDS = 15


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def jax_runner(function: Callable[..., Any], *args: Any) -> Runner:
    def run(repeats: int) -> None:
        for _ in range(repeats):
            result = function(*args)
            # A GPU's queue hides the dispatch; a CPU's would only hold on to more results.
            if not on_gpu():
                jax.block_until_ready(result)
                result = None
        jax.block_until_ready(result)

    return run


def _seconds(runner: Runner, repeats: int) -> float:
    start = time.perf_counter()
    runner(repeats)
    return (time.perf_counter() - start) / repeats


def median_milliseconds(runners: Mapping[str, Runner]) -> dict[str, float]:
    repeats = {}
    for name, runner in runners.items():
        runner(2)
        repeats[name] = max(2, round(_SAMPLE_SECONDS / _seconds(runner, 2)))
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(_ROUNDS):
        for name, runner in runners.items():
            samples[name].append(_seconds(runner, repeats[name]))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


@functools.cache
def copy_rate() -> float:
    """Bytes read plus bytes written per second, on an array far larger than any cache."""
    x = jax.random.normal(jax.random.key(0), (2**28 if on_gpu() else 2**26,))
    times = median_milliseconds({"copy": jax_runner(jax.jit(jnp.negative), x)})
    return 2 * x.nbytes / (times["copy"] / 1e3)
