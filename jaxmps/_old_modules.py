"""Lets the pickles of earlier releases load.

A pickle names the module that defined a class or function. Today that is `jaxmps` itself, but
earlier releases wrote these private paths, which have since moved.
"""

import sys
import types

_MOVED = (
    "_arithmetic",
    "_custom.api",
    "_loss.api",
    "_norm.api",
    "_norm.statistics",
    "_ops.arithmetic.api",
    "_ops.head.api",
    "_ops.norm.api",
    "_ops.norm.statistics",
    "_ops.row_norm.api",
    "_runtime.backends",
)


def register() -> None:
    """Makes each old path another name for the package, which has every public name."""
    for path in _MOVED:
        name = f"jaxmps.{path}"
        sys.modules[name] = sys.modules["jaxmps"]
        # Python imports the parent first.
        parent = name.rpartition(".")[0]
        sys.modules.setdefault(parent, types.ModuleType(parent))
