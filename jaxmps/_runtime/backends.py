"""Which backends exist here, and which one runs a call."""

import functools
import os
import warnings

import jax

from .native import PLATFORMS, extension

REFERENCE = "reference"
NAMES = (*PLATFORMS, REFERENCE)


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


def _problem(backend: str) -> str | None:
    """Why a backend cannot run even on its own platform."""
    return _cuda_problem() if backend == "cuda" else None


def backends() -> list[str]:
    """The names that `backend=` accepts on this machine.

    `cpu` and `simulator` run on arrays that are on a CPU device, `cuda` on an NVIDIA GPU, and
    `reference` anywhere.
    """
    usable = [n for n, (platform, _) in PLATFORMS.items() if _devices(platform) and not _problem(n)]
    return [*usable, REFERENCE]


def requested_backend(function: str, backend: str | None) -> str | None:
    """The argument, else JAXMPS_BACKEND, else None for an automatic choice."""
    origin = "backend" if backend is not None else "JAXMPS_BACKEND"
    name = backend if backend is not None else os.environ.get("JAXMPS_BACKEND") or None
    if name is not None and name not in NAMES:
        raise ValueError(
            f"jaxmps.{function}: {origin} must be one of {', '.join(map(repr, NAMES))}; got {name!r}"
        )
    return name


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def choose_backend(requested: str | None, platform: str | None) -> str:
    """The backend for a call that is being lowered; `platform` is None if it has no kernels."""
    if requested == REFERENCE or (requested is None and platform is None):
        return REFERENCE
    backend = requested or str(platform)
    needed = PLATFORMS[backend][0]
    if needed != platform:
        raise ValueError(
            f"jaxmps: backend {backend!r} runs on JAX's {needed} platform, but this computation is "
            f"for {platform or 'another one'}. Put the arrays on a {needed} device, or choose "
            f"another of {backends()}."
        )
    problem = _problem(backend)
    if problem is None:
        return backend
    if requested is not None:
        raise ValueError(f"jaxmps: backend {backend!r} cannot run: {problem}")
    _warn_once(f"jaxmps: using the reference backend, because {backend!r} cannot run: {problem}")
    return REFERENCE
