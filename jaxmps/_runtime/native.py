"""Loads the compiled extension and its kernels, and registers the custom-call targets."""

import functools
import importlib
import importlib.util
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import jax
import jaxlib

from .._msl.metal import to_metal
from .._msl.source import Source, read_sources
from .._msl.translate import to_cuda, to_host

# For each backend with kernels: the platform as lowering rules name it, and as XLA's FFI does.
PLATFORMS = {
    "cpu": ("cpu", "cpu"),
    "simulator": ("cpu", "cpu"),
    "metal": ("cpu", "cpu"),
    "cuda": ("cuda", "CUDA"),
}


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def _import_extension() -> ModuleType:
    try:
        module = importlib.import_module("jaxmps._native")
    except ModuleNotFoundError as error:
        raise ImportError(
            "jaxmps: the compiled extension is missing. A checkout must be built before it is "
            "imported: run `pip install .` in it."
        ) from error
    # Registering a handler that is newer than jaxlib would stop its whole backend from starting.
    if _release(jaxlib.__version__) < _release(module.jaxlib_version):
        raise ImportError(
            f"jaxmps was built against jaxlib {module.jaxlib_version} and cannot run on the older "
            f"jaxlib {jaxlib.__version__}. Upgrade jax and jaxlib, or build jaxmps again."
        )
    return module


extension = _import_extension()
DIRECTORY = Path(str(extension.__file__)).parent
SOURCES = read_sources(DIRECTORY / "kernels")
SOURCE_OF_KERNEL: dict[str, Source] = {name: s for s in SOURCES for name in s.kernels}
# For each backend: from a source to the self-contained text for its compiler.
TRANSLATORS: dict[str, Callable[[Source], str]] = {
    "cpu": functools.partial(to_host, compat=DIRECTORY / "compat"),
    "simulator": functools.partial(to_host, compat=DIRECTORY / "compat"),
    "metal": to_metal,
    "cuda": functools.partial(to_cuda, compat=DIRECTORY / "compat"),
}


def target_name(backend: str) -> str:
    return f"jaxmps_{backend}"


def use_instruction_set(name: str) -> None:
    """Makes the cpu backend run the kernels built for `name`, in every later call."""
    if name not in extension.instruction_sets():
        raise ValueError(
            f"jaxmps: JAXMPS_CPU_ISA is {name!r}, but this processor runs only "
            f"{', '.join(extension.instruction_sets())}"
        )
    extension.load_host_kernels("cpu", str(DIRECTORY / "host-kernels" / f"{name}.so"))


def instruction_set() -> str:
    """The one that the cpu backend starts with."""
    return os.environ.get("JAXMPS_CPU_ISA") or extension.instruction_sets()[0]


def _nvrtc_candidates() -> list[str]:
    """NVIDIA's wheels come first, since that is where jax[cuda12] and jax[cuda13] put it.

    Before either comes the CUDA version of JAX's plugin: the driver may be too old for another.
    """
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    found = [str(path) for root in roots for path in Path(root).glob("*/lib/libnvrtc.so.*")]
    candidates = [*sorted(found), "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"]
    matching = [
        f"libnvrtc.so.{n}" for n in (12, 13) if importlib.util.find_spec(f"jax_cuda{n}_plugin")
    ]
    return sorted(candidates, key=lambda path: Path(path).name not in matching)


def _register() -> None:
    use_instruction_set(instruction_set())
    extension.load_host_kernels("simulator", str(DIRECTORY / "host-kernels" / "simulator.so"))
    extension.set_nvrtc_candidates(_nvrtc_candidates())
    for source in SOURCES:
        for backend in ("cuda", "metal"):
            extension.register_source(backend, source.id, TRANSLATORS[backend](source))
    for backend, stages in extension.handlers().items():
        jax.ffi.register_ffi_target(target_name(backend), stages, platform=PLATFORMS[backend][1])
        jax.ffi.register_ffi_target_as_batch_partitionable(target_name(backend))


# At import, so that a program loaded from an export finds its targets.
_register()
