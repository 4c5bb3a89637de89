"""Loads the compiled extension."""

import importlib
import os
import re
from types import ModuleType

import jaxlib

# First, since it explains an extension that is missing or was built from other sources.
from .._msl.installed import DIRECTORY

HOST_KERNELS = DIRECTORY / "host-kernels"


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def _import_extension() -> ModuleType:
    module = importlib.import_module("jaxmps._native")
    # Registering a handler that is newer than jaxlib would stop its whole backend from starting.
    if _release(jaxlib.__version__) < _release(module.jaxlib_version):
        raise ImportError(
            f"jaxmps was built against jaxlib {module.jaxlib_version} and cannot run on the older "
            f"jaxlib {jaxlib.__version__}. Upgrade jax and jaxlib, or build jaxmps again."
        )
    return module


extension = _import_extension()


def instruction_set() -> str:
    """The one that kernels for the CPU use."""
    return os.environ.get("JAXMPS_CPU_ISA") or extension.instruction_sets()[0]
