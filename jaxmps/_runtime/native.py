"""Loads the compiled extension."""

import importlib
import os
import re

import jaxlib

# Importing this raises a helpful error if the extension is missing or out of date.
from .._msl.installed import DIRECTORY

HOST_KERNELS = DIRECTORY / "host-kernels"


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


extension = importlib.import_module("jaxmps._native")
# Registering a handler that is newer than jaxlib would stop its whole backend from starting.
if _release(jaxlib.__version__) < _release(extension.jaxlib_version):
    raise ImportError(
        f"jaxmps was built against jaxlib {extension.jaxlib_version} and cannot run on the older "
        f"jaxlib {jaxlib.__version__}. Upgrade jax and jaxlib, or build jaxmps again."
    )


def instruction_set() -> str:
    """Returns the instruction set that the CPU's kernels use."""
    return os.environ.get("JAXMPS_CPU_ISA") or extension.instruction_sets()[0]
