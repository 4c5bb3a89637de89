"""Chooses the parts of native/compat/user that a kernel is compiled with for CUDA and CPUs."""

import functools
import re

from .._msl.installed import COMPAT
from .._msl.source import flatten

LIBRARY = COMPAT / "user"

# A macro may build a name with `##`, so the prefix `simdgroup_` matches too.
SIMD_MATRIX_NAME = re.compile(
    r"(make_filled_)?simdgroup_(|matrix|(half|b?float)8x8|load|store|multiply(_accumulate)?)"
)
# These are slow to compile, so each is included only if the kernel mentions one of its names.
_OPTIONAL = {
    "matrices.h": re.compile(r"matrix|(half|float)?[234]x[234]"),
    "simdgroup_matrices.h": SIMD_MATRIX_NAME,
}


@functools.cache
def _flattened(file: str, without: str) -> str:
    unused = {LIBRARY / without} | ({COMPAT / "host_abi.h"} if without == "host.h" else set())
    return flatten(LIBRARY / file, seen=unused)


def library_text(words: set[str], without: str) -> str:
    """Returns the headers for a kernel with these tokens, `without` the other platform's one."""
    optional = [file for file, name in _OPTIONAL.items() if any(map(name.fullmatch, words))]
    return "".join(_flattened(file, without) for file in ["metal_stdlib", *optional])
