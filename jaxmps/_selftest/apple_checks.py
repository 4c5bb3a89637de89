"""The checks that Metal and jax-mps must pass before they are chosen automatically.

Both must give known answers. Metal must also beat the cpu backend: it works on XLA's CPU arrays,
so each call pays for mapping their pages and for a wait. The array size from which that is repaid
depends on the chip, so it is measured once and kept on disk.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from .. import _policy
from .._backends import first_use
from .._backends.backend import REFERENCE, Backend, CompileError
from .._backends.ffi import METAL
from .._backends.first_use import MetalSizes
from .._backends.mps import MPS
from .._msl.installed import SOURCES
from .._ops.arithmetic import add
from .._ops.depthwise import depthwise_conv
from .._ops.norm.channel_api import batch_norm
from .._ops.norm.plugin_norms import fused_norm
from .._ops.norm.row_norms import layer_norm, rms_norm
from .._plan.device import power_of_two_below
from .._runtime import native
from .._runtime.cache import cache_directory, store
from .cases import Case, Trial, cpu_device, first_use_cases, run_times

# A search for Metal's smallest winning size starts no further size after this many seconds.
_LAST_START = 1.5
_SECONDS_PER_TIMING = 0.03
# Metal must take at most this fraction of the CPU's time: between real calls the GPU goes idle.
_MARGIN = 0.8
# A Metal that is this many times slower on the smallest size is not tried on the others.
_HOPELESS = 10
_SIDE, _CHANNELS = 32, 64


def _batch_norm(x: jax.Array, cotangent: jax.Array, backend: str) -> tuple[jax.Array, ...]:
    y, pullback = jax.vjp(lambda x: batch_norm(x, activation="relu", backend=backend)[0], x)
    return y, *pullback(cotangent)


def _depthwise(x: jax.Array, cotangent: jax.Array, backend: str) -> tuple[jax.Array, ...]:
    """A 3x3 window is the commonest, and the least work."""
    side = min(_SIDE, power_of_two_below(math.isqrt(len(x))))
    images, weights = x.reshape(-1, side, side, _CHANNELS), x[:9].reshape(3, 3, 1, _CHANNELS)
    y, pullback = jax.vjp(functools.partial(depthwise_conv, backend=backend), images, weights)
    return y, *pullback(cotangent.reshape(y.shape))


_PROBES: dict[str, Callable] = {"add": add, "batch_norm": _batch_norm, "depthwise": _depthwise}


class Timing(NamedTuple):
    probe: str
    array_bytes: int
    metal_seconds: float
    cpu_seconds: float


class Crossover(NamedTuple):
    min_bytes: MetalSizes
    timings: list[Timing]


def _time(probe: str, array_bytes: int) -> Timing:
    """Compares the CPU's best time with Metal's median, so that load does not favour Metal."""
    block = np.random.default_rng(0).normal(size=(16, _CHANNELS)).astype(np.float32)
    tiles = (array_bytes // block.nbytes, 1)
    arrays = jax.device_put([np.tile(rows, tiles) for rows in (block, block[::-1])], cpu_device())

    def times_on(backend: str) -> list[float]:
        function = jax.jit(functools.partial(_PROBES[probe], backend=backend))
        compiled = function.lower(*arrays).compile()
        jax.block_until_ready(compiled(*arrays))
        return run_times(lambda: jax.block_until_ready(compiled(*arrays)), _SECONDS_PER_TIMING)

    return Timing(probe, array_bytes, statistics.median(times_on("metal")), min(times_on("cpu")))


def _smallest_win(
    probes: list[str], timer: Callable[[str, int], Timing]
) -> tuple[int | None, list[Timing]]:
    """Works down from the largest size, so Metal has won at the returned size and all above it."""
    start = time.perf_counter()
    timings: dict[tuple[str, int], Timing] = {}

    def ratio(probe: str, size: int) -> float:
        """Metal's time over the CPU's. A probe that Metal refuses is dropped, and gives 0."""
        try:
            timing = timings[probe, size] = timings.get((probe, size)) or timer(probe, size)
        except CompileError:
            probes.remove(probe)
            if not probes:
                raise
            return 0
        return timing.metal_seconds / timing.cpu_seconds

    min_bytes = None
    while not timings:
        pilot = ratio(probes[0], _policy.METAL_SIZES[0])
    for size in reversed(_policy.METAL_SIZES if pilot < _HOPELESS else []):
        is_late = min_bytes is not None and time.perf_counter() - start > _LAST_START
        if is_late or any(ratio(probe, size) > _MARGIN for probe in list(probes)):
            break
        min_bytes = size
    return min_bytes, sorted(timings.values())


def measure(timer: Callable[[str, int], Timing] = _time) -> Crossover:
    # Metal must win both: `add` does the least work per byte, and the norm has several launches.
    usual, timings = _smallest_win(["add", "batch_norm"], timer)
    try:
        depthwise, more = _smallest_win(["depthwise"], timer)
    except CompileError:
        depthwise, more = None, []
    return Crossover(MetalSizes(usual, depthwise), timings + more)


def crossover_path() -> Path:
    """The file's name hashes all that could change the answer, such as Metal's validation flags."""
    conditions = [
        METAL.gpu()[0],
        platform.platform(),
        os.cpu_count(),
        native.instruction_set(),
        [source.id for source in SOURCES],
        sorted(item for item in os.environ.items() if item[0].startswith("MTL_")),
    ]
    digest = hashlib.sha256(json.dumps(conditions).encode()).hexdigest()[:16]
    return cache_directory("measurements") / f"metal-{digest}.json"


def _read(path: Path) -> Crossover | None:
    """None for a file that is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads(path.read_bytes())
        min_bytes = MetalSizes(*saved["min_bytes"])
        if {*min_bytes} <= {None, *_policy.METAL_SIZES}:
            return Crossover(min_bytes, [Timing(*row) for row in saved["timings"]])
    return None


def metal_crossover() -> Crossover:
    path = crossover_path()
    if saved := _read(path):
        return saved
    measured = measure()
    # Another process may have finished first, and both should choose alike.
    if saved := _read(path):
        return saved
    store(path, json.dumps(measured._asdict()).encode())
    return measured


_ROWS, _WIDTH, _EPSILON = 6, 64, 0.01


def check_known_answers(backend: Backend, cases: Sequence[Case]) -> None:
    """Raises a RuntimeError for a wrong answer, or if no case compiles.

    The reference runs on the backend's own device, since JAX_PLATFORMS may have left no other.
    A kernel that does not compile is no failure: only the calls that need it will fall back.
    """
    device, refusals = backend.jax_devices()[0], []
    for case in cases:
        trial = Trial(case)
        try:
            found = trial.compile(case.on(backend.name), device)()
        except CompileError as refusal:
            refusals.append(refusal)
            continue
        expected = trial.compile(case.on(REFERENCE.name), device)()
        if not trial.accepts(error := trial.error(found, expected)):
            raise RuntimeError(
                f"it gave a wrong answer for {case.name} (relative error {error:.1e})"
            )
    if len(refusals) == len(cases):
        raise refusals[0]


def _norm_of_a_slice(x: jax.Array, gamma: jax.Array, backend: str) -> jax.Array:
    """MLX passes the slice as an unaligned offset into x."""
    return layer_norm(x[1:].reshape(_ROWS, _WIDTH), gamma, backend=backend)


def _plugin_norm(
    x: jax.Array, gamma: jax.Array, beta: jax.Array | None = None, *, backend: str
) -> jax.Array:
    if backend != REFERENCE.name:
        return fused_norm(x, x, gamma, beta, beta is not None, _EPSILON)
    norm = rms_norm if beta is None else layer_norm
    return norm(x, gamma, beta, epsilon=_EPSILON, backend=backend)


def install_plugin_checks() -> None:
    rows, row = (_ROWS, _WIDTH), (_WIDTH,)
    sliced = Case("layer_norm of a slice", _norm_of_a_slice, [(_ROWS * _WIDTH + 1,), row])
    norms = [
        Case("layer norm", _plugin_norm, [rows, row, row]),
        Case("RMS norm", _plugin_norm, [rows, row]),
    ]
    first_use.PLUGIN_KERNELS.install(lambda: check_known_answers(MPS, [*first_use_cases(), sliced]))
    first_use.PLUGIN_NORMS.install(lambda: check_known_answers(MPS, norms))


def install_metal_checks() -> None:
    """From now on, Metal is chosen automatically wherever it passes them."""
    first_use.METAL_ANSWERS.install(lambda: check_known_answers(METAL, first_use_cases()))
    first_use.METAL_CROSSOVER.install(lambda: metal_crossover().min_bytes)
