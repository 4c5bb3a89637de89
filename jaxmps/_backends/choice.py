"""The backends, and which of them can run a call. _policy.py decides whether their kernels pay.

Importing this registers them with XLA.
"""

import math
import os
import warnings
from collections.abc import Callable
from typing import TypeVar

import jax

from .._msl.translate import Language, host_macros
from .._runtime.encoding import exported_text
from .._runtime.native import extension
from . import first_use
from .backend import REFERENCE, ArrayTypes, Backend, CompileError, Reference, devices_on
from .cuda import CUDA
from .ffi import CPU, METAL, SIMULATOR
from .mps import MPS

BACKENDS: dict[str, Backend] = {b.name: b for b in (CPU, SIMULATOR, METAL, MPS, CUDA)}

_PURPOSE = "running a program that another version of jaxmps exported for the CPU"


def _load_exported_source(name: str, source_id: str, variant: str, carried: str) -> None:
    """The runtime calls this when a program launches a built-in kernel of another release."""
    backend = BACKENDS[name]
    if text := exported_text(backend.language, source_id, carried):
        # For a GPU, the runtime adds the variant's macros itself.
        macros = host_macros(variant) if backend.language is Language.HOST else ""
        backend.load(source_id, macros + text, _PURPOSE)


for _backend in BACKENDS.values():
    _backend.register()
extension.set_source_loader(_load_exported_source)


# What a caller asked for. None leaves the choice until the call is lowered.
Request = Backend | Reference | None

PLATFORMS = {backend.platform for backend in BACKENDS.values() if not backend.is_plugin}

_Result = TypeVar("_Result")

# What has been warned about, so that each subject gets one warning.
_warned: set[str] = set()


def usable_backends() -> list[Backend]:
    return [backend for backend in BACKENDS.values() if backend.why_unusable() is None]


def backends() -> list[str]:
    """The names that `backend=` accepts on this machine.

    `cpu`, `simulator` and `metal` run on arrays that are on a CPU device, `cuda` on an NVIDIA GPU,
    `mps` on the device of the jax-mps plugin, and `reference` anywhere.
    """
    return [*(backend.name for backend in usable_backends()), REFERENCE.name]


def requested_backend(function: str, backend: str | None) -> Request:
    """The backend that the argument names, or else the one that JAXMPS_BACKEND names."""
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
    """The backend that JAX's default device would get, for choices that are made while tracing."""
    if request is not None:
        return request if isinstance(request, Backend) else None
    if expects_plugin():
        return None if why_no_plugin_kernels() else MPS
    device = _default_device()
    usable = (b for b in (CPU, CUDA) if device in b.jax_devices() and not b.problem())
    return next(usable, None)


def _warn_once(subject: str, reason: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(f"jaxmps: {subject}, because {reason}", RuntimeWarning, stacklevel=2)


def check_named(backend: Backend, platform: str | None, arrays: ArrayTypes) -> Backend:
    """Raises an error unless the backend can run a call with these operands and results."""
    if backend.platform != platform:
        raise ValueError(
            f"jaxmps: backend {backend.name!r} runs on JAX's {backend.platform} platform, but this "
            f"computation is for {platform or 'another one'}. Put the arrays on a "
            f"{backend.platform} device, or choose another of {backends()}."
        )
    if problem := backend.problem(arrays):
        raise ValueError(f"jaxmps: backend {backend.name!r} cannot run: {problem}")
    return backend


def _plugin_failure(check: first_use.FirstUseCheck[None]) -> str | None:
    return None if check.passes() else f"the check of its calls failed: {check.failure}"


def why_no_plugin_kernels(arrays: ArrayTypes = ()) -> str | None:
    return MPS.problem(arrays) or MPS.why_unusable() or _plugin_failure(first_use.PLUGIN_KERNELS)


def why_no_plugin_norms() -> str | None:
    """Every release of jax-mps has fused norms, so they are checked only if it is running here."""
    if MPS.jax_devices():
        return _plugin_failure(first_use.PLUGIN_NORMS)
    return MPS.why_unusable() if devices_on(MPS.platform) else None


def _metal_failure() -> str | None:
    return first_use.METAL_CROSSOVER.failure or first_use.METAL_ANSWERS.failure


def metal_passes(check: first_use.FirstUseCheck[_Result]) -> bool:
    """Runs one of Metal's checks. If it fails, Metal is never chosen automatically again."""
    if not check.passes():
        reason = f"'metal' cannot run: {check.failure}. `python -m jaxmps` prints a report."
        _warn_once("using the cpu backend from now on", reason)
    return not _metal_failure()


def candidates(platform: str | None, arrays: ArrayTypes) -> list[Backend]:
    """The backends that a call on this platform may get automatically, the best first."""
    if platform == METAL.platform and first_use.METAL_ANSWERS.task:
        return [CPU] if _metal_failure() or METAL.dtype_problem(arrays) else [METAL, CPU]
    if platform == MPS.platform:
        return [MPS]
    return [backend for backend in (CPU, CUDA) if backend.platform == platform]


def is_ready(backend: Backend, arrays: ArrayTypes) -> bool:
    """Whether a candidate can run the call. This runs its first-use checks."""
    if backend is MPS:
        return not why_no_plugin_kernels(arrays)
    if backend is METAL:
        largest = max(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        return metal_passes(first_use.METAL_ANSWERS) and largest <= METAL.gpu()[1]
    if problem := backend.problem(arrays):
        _warn_once("using the reference backend", f"{backend.name!r} cannot run: {problem}")
    return not problem


def user_kernel_backend(
    request: Request, platform: str | None, arrays: ArrayTypes
) -> Backend | None:
    """The backend for a call that has no reference. None means that nothing can run it."""
    offered = candidates(platform, arrays)
    if isinstance(request, Reference) or not offered:
        return None
    if request is None and MPS in offered:
        if problem := why_no_plugin_kernels(arrays):
            raise ValueError(
                f"jaxmps.metal_kernel cannot run on jax-mps's device: {problem}. On arrays that "
                'are on jax.devices("cpu")[0], it runs with the metal backend.'
            )
        return MPS
    # Metal is chosen at any size, since a Mac need not have a C++ compiler.
    if request is None and METAL in offered and metal_passes(first_use.METAL_ANSWERS):
        return METAL
    return check_named(request or offered[-1], platform, arrays)


def uses_plugin_norms(request: Request, platform: str | None) -> bool:
    """Whether a call without kernels may use the plugin's fused layer and RMS norm."""
    return request is None and platform == MPS.platform and not why_no_plugin_norms()


def lower_on_backend(
    operation: str,
    backend: Backend,
    request: Request,
    lower: Callable[[Backend], _Result],
    lower_plainly: Callable[[], _Result] | None = None,
) -> _Result:
    """`lower(backend)`, or the next best if an automatically chosen backend refuses a kernel."""
    try:
        return lower(backend)
    except CompileError as refusal:
        if request is None and backend is METAL:
            lowered = lower(CPU)
            _warn_once(f"using the cpu backend for {operation}", refusal.reason)
            return lowered
        if request is not None or not lower_plainly:
            raise
        _warn_once(f"using plain JAX for {operation}", refusal.reason)
        return lower_plainly()
