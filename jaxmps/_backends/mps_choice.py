"""What a call that names no backend gets on jax-mps's device. Nothing is used there untried."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from .backend import ArrayTypes, apart_from_tracing
from .mps import MPS


class Checks(NamedTuple):
    """Each raises a RuntimeError. They run the operations, so a higher layer supplies them."""

    kernels: Callable[[], None]
    own_norms: Callable[[], None]  # the plugin's fused layer and RMS norm


checks: Checks | None = None


@functools.cache
def _failure(check: Callable[[], None]) -> str | None:
    try:
        apart_from_tracing(check)
    except (RuntimeError, ValueError) as failure:
        return f"the check of its calls failed: {str(failure).removeprefix('jaxmps: ')}"
    return None


def why_no_kernels(arrays: ArrayTypes = ()) -> str | None:
    assert checks
    return MPS.problem(arrays) or MPS.why_unusable() or _failure(checks.kernels)


def why_not_own_norms() -> str | None:
    """Every release has them, so a program that is lowered for another machine gets them."""
    assert checks
    return _failure(checks.own_norms) if MPS.jax_devices() else None
