"""Which backends exist here, and which one runs a call."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from . import metal
from .native import PLATFORMS, extension

REFERENCE = "reference"
NAMES = (*PLATFORMS, REFERENCE)

_Result = TypeVar("_Result")


def _devices(platform: str) -> list[jax.Device]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


@functools.cache
def _cuda_problem() -> str | None:
    try:
        supported = extension.nvrtc_architectures()
    except RuntimeError as error:
        return str(error)
    for device in _devices("cuda"):
        if int(device.compute_capability.replace(".", "")) not in supported:
            return (
                f"the installed NVRTC cannot compile for compute capability "
                f"{device.compute_capability} ({device.device_kind})"
            )
    return None


def _problem(backend: str, arrays: Sequence[Any] = ()) -> str | None:
    """Why a backend cannot run even on its own platform."""
    if backend == "metal":
        return metal.device_problem() or metal.type_problem(arrays)
    return _cuda_problem() if backend == "cuda" else None


def why_unusable(backend: str) -> str | None:
    """None for a backend that this machine can run."""
    if backend == REFERENCE:
        return None
    platform = PLATFORMS[backend][0]
    return _problem(backend) if _devices(platform) else f"JAX has no {platform} device"


def backends() -> list[str]:
    """The names that `backend=` accepts on this machine.

    `cpu`, `simulator` and `metal` run on arrays that are on a CPU device, `cuda` on an NVIDIA GPU,
    and `reference` anywhere.
    """
    return [name for name in NAMES if why_unusable(name) is None]


def requested_backend(function: str, backend: str | None) -> str | None:
    """The argument, else JAXMPS_BACKEND, else None for an automatic choice."""
    origin = "backend" if backend is not None else "JAXMPS_BACKEND"
    name = backend if backend is not None else os.environ.get("JAXMPS_BACKEND") or None
    if name is not None and name not in NAMES:
        names = ", ".join(map(repr, NAMES))
        raise ValueError(f"jaxmps.{function}: {origin} must be one of {names}; got {name!r}")
    return name


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def choose_backend(requested: str | None, platform: str | None, arrays: Sequence[Any] = ()) -> str:
    """The backend for a call that is being lowered.

    `platform` is None if it has no kernels. `arrays` are the types of the operands and results.
    """
    if requested == REFERENCE or (requested is None and platform is None):
        return REFERENCE
    if requested is None and platform == "cpu":
        return "metal" if metal.automatic.suits(arrays) else "cpu"
    backend = requested or str(platform)
    needed = PLATFORMS[backend][0]
    if needed != platform:
        raise ValueError(
            f"jaxmps: backend {backend!r} runs on JAX's {needed} platform, but this computation is "
            f"for {platform or 'another one'}. Put the arrays on a {needed} device, or choose "
            f"another of {backends()}."
        )
    problem = _problem(backend, arrays)
    if problem is None:
        return backend
    if requested is not None:
        raise ValueError(f"jaxmps: backend {backend!r} cannot run: {problem}")
    _warn_once(f"jaxmps: using the reference backend, because {backend!r} cannot run: {problem}")
    return REFERENCE


def lower_on_backend(
    operation: str, backend: str, is_automatic: bool, lower: Callable[[str], _Result]
) -> _Result:
    """`lower(backend)`, or for `cpu` if Metal was chosen unasked and refuses a kernel."""
    try:
        return lower(backend)
    except metal.CompileError as refusal:
        if not is_automatic:
            raise
        lowered = lower("cpu")
        metal.automatic.note_refusal(operation, refusal)
        return lowered


def prepare(backend: str, plan: str) -> None:
    """Called as a plan is traced, which is the last moment at which another backend can take it."""
    if backend == "metal":
        metal.compile_plan(plan)
