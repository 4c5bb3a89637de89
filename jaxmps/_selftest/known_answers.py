"""The quick checks that Metal and jax-mps must pass before they are chosen automatically."""

from collections.abc import Sequence

import jax

from .._backends import first_use
from .._backends.backend import REFERENCE, Backend, CompileError
from .._backends.metal import METAL
from .._backends.mps import MPS
from .._ops.norm.row_norms import layer_norm, rms_norm
from .._ops.norm.row_reference import fused_norm
from . import crossover
from .cases import Case, first_use_cases
from .trial import Trial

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
        return fused_norm(x, gamma, beta, beta is not None, _EPSILON)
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
    first_use.METAL_CROSSOVER.install(lambda: crossover.saved_or_measured().min_bytes)
