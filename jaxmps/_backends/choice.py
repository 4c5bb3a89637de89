"""Which backend runs a call."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import TypeVar

import jax

from . import metal_choice, mps_choice
from .backend import REFERENCE, ArrayTypes, Backend, CompileError, Reference
from .cpu import CPU
from .cuda import CUDA
from .metal import METAL
from .mps import MPS
from .registry import BACKENDS

# What a caller asked for. None leaves the choice until the call is lowered.
Request = Backend | Reference | None

_DEFAULTS: dict[str | None, Backend] = {backend.platform: backend for backend in (CPU, CUDA)}
PLATFORMS = {backend.platform for backend in BACKENDS.values() if not backend.is_plugin}

_Result = TypeVar("_Result")


def usable_backends() -> list[Backend]:
    return [backend for backend in BACKENDS.values() if backend.why_unusable() is None]


def backends() -> list[str]:
    """The names that `backend=` accepts on this machine.

    `cpu`, `simulator` and `metal` run on arrays that are on a CPU device, `cuda` on an NVIDIA GPU,
    `mps` on the device of the jax-mps plugin, and `reference` anywhere.
    """
    return [*(backend.name for backend in usable_backends()), REFERENCE.name]


def requested_backend(function: str, backend: str | None) -> Request:
    """By the argument, or else by JAXMPS_BACKEND."""
    origin = "backend" if backend is not None else "JAXMPS_BACKEND"
    name = backend if backend is not None else os.environ.get("JAXMPS_BACKEND") or None
    if name is None:
        return None
    names = [*BACKENDS, REFERENCE.name]
    if name not in names:
        choices = ", ".join(map(repr, names))
        raise ValueError(f"jaxmps.{function}: {origin} must be one of {choices}; got {name!r}")
    return BACKENDS.get(name, REFERENCE)


def _default_device() -> jax.Device:
    device = jax.default_device.value
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def expects_plugin() -> bool:
    """Whether JAX's default device is jax-mps's."""
    return _default_device() in MPS.jax_devices()


def expected_backend(request: Request) -> Backend | None:
    """The one whose kernels will run on JAX's default device, for choices made while tracing."""
    if request is not None:
        return request if isinstance(request, Backend) else None
    if expects_plugin():
        return None if mps_choice.why_no_kernels() else MPS
    device = _default_device()
    usable = (b for b in _DEFAULTS.values() if device in b.jax_devices() and not b.problem())
    return next(usable, None)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _checked(backend: Backend, platform: str | None, arrays: ArrayTypes) -> Backend:
    if backend.platform != platform:
        raise ValueError(
            f"jaxmps: backend {backend.name!r} runs on JAX's {backend.platform} platform, but this "
            f"computation is for {platform or 'another one'}. Put the arrays on a "
            f"{backend.platform} device, or choose another of {backends()}."
        )
    if problem := backend.problem(arrays):
        raise ValueError(f"jaxmps: backend {backend.name!r} cannot run: {problem}")
    return backend


def choose_backend(request: Request, platform: str | None, arrays: ArrayTypes) -> Backend | None:
    """The backend for an operation that is being lowered, or None for its reference.

    `platform` is None if it has no kernels. `arrays` are the types of the operands and results.
    """
    if isinstance(request, Backend):
        return _checked(request, platform, arrays)
    if request is None and platform == MPS.platform:
        return MPS if arrays and not mps_choice.why_no_kernels(arrays) else None
    if request is REFERENCE or platform not in _DEFAULTS:
        return None
    if platform == METAL.platform and metal_choice.automatic.suits(arrays):
        return METAL
    backend = _DEFAULTS[platform]
    if problem := backend.problem(arrays):
        _warn_once(
            f"jaxmps: using the reference backend, because {backend.name!r} cannot run: {problem}"
        )
        return None
    return backend


def candidates(chosen: Backend) -> list[Backend]:
    """In order, for a backend that was chosen unasked. A shape may suit only a Mac's CPU."""
    return [chosen, CPU] if chosen is METAL else [chosen]


def choose_kernel_backend(
    request: Request, platform: str | None, arrays: ArrayTypes
) -> Backend | None:
    """The same for a call that has no reference. None means that nothing can run it."""
    if request is None and platform == MPS.platform:
        if problem := mps_choice.why_no_kernels(arrays):
            raise ValueError(
                f"jaxmps.metal_kernel cannot run on jax-mps's device: {problem}. On arrays that "
                'are on jax.devices("cpu")[0], it runs with the metal backend.'
            )
        return MPS
    if isinstance(request, Reference) or platform not in (*_DEFAULTS, MPS.platform):
        return None
    # At any size: a Mac need not have a C++ compiler.
    may_take_metal = request is None and platform == METAL.platform
    if may_take_metal and not METAL.dtype_problem(arrays) and metal_choice.automatic.is_trusted():
        return METAL
    return _checked(request or _DEFAULTS[platform], platform, arrays)


def takes_own_norms(request: Request, platform: str | None) -> bool:
    """Whether a call without kernels may use the plugin's fused layer and RMS norm."""
    return request is None and platform == MPS.platform and not mps_choice.why_not_own_norms()


def lower_on_backend(
    operation: str,
    backend: Backend,
    request: Request,
    lower: Callable[[Backend], _Result],
    lower_plainly: Callable[[], _Result] | None = None,
) -> _Result:
    """`lower(backend)`, or the next best if that was chosen unasked and refuses a kernel."""
    try:
        return lower(backend)
    except CompileError as refusal:
        if request is None and backend is METAL:
            lowered = lower(CPU)
            metal_choice.automatic.note_refusal(operation, refusal)
            return lowered
        if request is not None or not lower_plainly:
            raise
        _warn_once(f"jaxmps: using plain JAX for {operation}, because {refusal.reason}")
        return lower_plainly()
