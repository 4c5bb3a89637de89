"""Runs a case forward and backward, and measures its error and its time."""

import copy
import functools
import math
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .cases import Case

# Of the largest value in an array, on top of one rounding to its stored type.
_TOLERANCE = 2e-5


def cpu_device() -> jax.Device:
    return jax.local_devices(backend="cpu")[0]


class Trial:
    """A case with its data. The expected results are the reference's, in float64 on the CPU."""

    def __init__(self, case: Case) -> None:
        self.case = case
        rng = np.random.default_rng(0)
        arrays = [rng.uniform(0.05, 0.95, s).astype(jnp.dtype(case.dtype)) for s in case.shapes]
        result = jax.eval_shape(functools.partial(case.function, backend="reference"), *arrays)
        self._arguments = [np.asarray(rng.uniform(-0.5, 1.5, result.shape), result.dtype), *arrays]

    def of(self, function: Callable[..., jax.Array]) -> "Trial":
        """Another way to the same results, from the same data."""
        other = copy.copy(self)
        other.case, other._expected = self.case._replace(function=function), self._expected
        return other

    def compile(
        self, backend: str | None, device: jax.Device | None = None
    ) -> Callable[[], Sequence[jax.Array]]:
        """A function that gives the value and every gradient."""
        return self._compile(backend, self._arguments, device or cpu_device())

    def _compile(
        self, backend: str | None, given: Sequence[np.ndarray], device: jax.Device
    ) -> Callable[[], Sequence[jax.Array]]:
        def both_passes(cotangent: jax.Array, *arrays: jax.Array) -> Sequence[jax.Array]:
            function = functools.partial(self.case.function, backend=backend)
            value, pullback = jax.vjp(function, *arrays)
            return value, *pullback(cotangent)

        arguments = jax.device_put(given, device)
        compiled = jax.jit(both_passes).lower(*arguments).compile()
        return lambda: jax.block_until_ready(compiled(*arguments))

    @functools.cached_property
    def _expected(self) -> list[np.ndarray]:
        with jax.enable_x64(True):
            wide = [array.astype(np.float64) for array in self._arguments]
            return [
                np.asarray(result) for result in self._compile("reference", wide, cpu_device())()
            ]

    def error(self, results: Sequence[jax.Array], right: Sequence[jax.Array] = ()) -> float:
        """The largest in any result, relative to that result's largest value."""
        wanted = [np.asarray(result, np.float64) for result in right] or self._expected
        errors = [
            np.abs(np.asarray(result, np.float64) - expected).max() / np.abs(expected).max()
            for result, expected in zip(results, wanted, strict=True)
        ]
        return float(max(errors)) if np.isfinite(errors).all() else math.inf

    def accepts(self, error: float) -> bool:
        return error <= _TOLERANCE + float(jnp.finfo(self.case.dtype).eps) / 2


def run_times(run: Callable[[], object], seconds: float) -> list[float]:
    """Repeats the run for about that long."""
    times: list[float] = []
    while sum(times) < seconds and len(times) < 100:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times
