"""The known answers that jax-mps must give before its calls are used unasked."""

import functools
from collections.abc import Sequence

import jax

from .._backends import mps_choice
from .._backends.backend import REFERENCE
from .._backends.mps import MPS
from .._ops.norm.row_api import layer_norm, rms_norm
from .._ops.norm.row_plugin import fused_norm
from .cases import Case, first_use_cases
from .trial import Trial

_ROWS, _WIDTH, _EPSILON = 6, 64, 0.01


def _of_a_slice(x: jax.Array, gamma: jax.Array, backend: str) -> jax.Array:
    """MLX passes it as an unaligned offset into x."""
    return layer_norm(x[1:].reshape(_ROWS, _WIDTH), gamma, backend=backend)


def _own_norm(
    x: jax.Array, gamma: jax.Array, beta: jax.Array | None = None, *, backend: str
) -> jax.Array:
    if backend != REFERENCE.name:
        return fused_norm(x, gamma, beta, beta is not None, _EPSILON)
    norm = rms_norm if beta is None else layer_norm
    return norm(x, gamma, beta, epsilon=_EPSILON, backend=backend)


def _check(cases: Sequence[Case]) -> None:
    """Against the reference on the same device, as JAX_PLATFORMS may have left no other."""
    device = MPS.jax_devices()[0]
    for case in cases:
        trial = Trial(case)
        found, expected = (trial.compile(b.name, device)() for b in (MPS, REFERENCE))
        if not trial.accepts(error := trial.error(found, expected)):
            raise RuntimeError(f"{case.name} had a relative error of {error:.1e}")


def register() -> None:
    rows, row = (_ROWS, _WIDTH), (_WIDTH,)
    sliced = Case("layer_norm of a slice", _of_a_slice, [(_ROWS * _WIDTH + 1,), row])
    own = [
        Case("layer norm", _own_norm, [rows, row, row]),
        Case("RMS norm", _own_norm, [rows, row]),
    ]
    mps_choice.checks = mps_choice.Checks(
        kernels=functools.partial(_check, [*first_use_cases(), sliced]),
        own_norms=functools.partial(_check, own),
    )
