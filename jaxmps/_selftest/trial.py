"""Runs a case forward and backward, and measures its error and its time."""

import functools
import math
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .cases import Case

# This is relative to an array's largest value. One rounding to the array's type is added to it.
_TOLERANCE = 2e-5


def cpu_device() -> jax.Device:
    return jax.local_devices(backend="cpu")[0]


def _compile(
    function: Callable[..., jax.Array], given: Sequence[np.ndarray], device: jax.Device
) -> Callable[[], Sequence[jax.Array]]:
    def both_passes(cotangent: jax.Array, *arrays: jax.Array) -> Sequence[jax.Array]:
        value, pullback = jax.vjp(function, *arrays)
        return value, *pullback(cotangent)

    arguments = jax.device_put(given, device)
    compiled = jax.jit(both_passes).lower(*arguments).compile()
    return lambda: jax.block_until_ready(compiled(*arguments))


class Trial:
    """A case with its data. The expected results are the reference's, in float64 on the CPU."""

    def __init__(self, case: Case) -> None:
        self.case = case
        rng = np.random.default_rng(0)
        arrays = [rng.uniform(0.05, 0.95, s).astype(jnp.dtype(case.dtype)) for s in case.shapes]
        result = jax.eval_shape(case.on("reference"), *arrays)
        self._arguments = [np.asarray(rng.uniform(-0.5, 1.5, result.shape), result.dtype), *arrays]

    def compile(
        self, function: Callable[..., jax.Array], device: jax.Device
    ) -> Callable[[], Sequence[jax.Array]]:
        """Returns a function that runs both passes on the trial's data."""
        return _compile(function, self._arguments, device)

    @functools.cached_property
    def _expected(self) -> list[np.ndarray]:
        with jax.enable_x64(True):
            wide = [array.astype(np.float64) for array in self._arguments]
            return [*map(np.asarray, _compile(self.case.on("reference"), wide, cpu_device())())]

    def error(self, results: Sequence[jax.Array], right: Sequence[jax.Array] = ()) -> float:
        """The largest error in any result, relative to that result's largest value."""
        wanted = [np.asarray(result, np.float64) for result in right] or self._expected
        errors = [
            np.abs(np.asarray(result, np.float64) - expected).max() / np.abs(expected).max()
            for result, expected in zip(results, wanted, strict=True)
        ]
        return float(max(errors)) if np.isfinite(errors).all() else math.inf

    def accepts(self, error: float) -> bool:
        return error <= _TOLERANCE + float(jnp.finfo(self.case.dtype).eps) / 2


def run_times(run: Callable[[], Sequence[jax.Array]], seconds: float) -> list[float]:
    """Repeats the run for about that long, and returns the time of each."""
    times: list[float] = []
    while sum(times) < seconds and len(times) < 100:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times
