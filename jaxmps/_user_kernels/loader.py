"""Compiles a user's kernel, adds it to the runtime's registry, and reports compile errors."""

import functools
import re

from .._backends.backend import Backend
from .._backends.registry import BACKENDS
from .._runtime.host_compiler import CompilerRefusal
from .._runtime.native import extension
from . import entries
from .definition import Definition
from .source import source_of

# GCC and Clang write `source:12`, and NVRTC writes `source(12)`.
_LOCATION = re.compile(r"\b(source|header)[:(](\d+)")
# Clang's "in instantiation" notes are kept, since they lead from a template to the user's line.
_NOT_AN_ERROR = re.compile(r"warning|note(?!: in instantiation)")
_MAX_LOG_LINES = 30
_PURPOSE = "jaxmps.metal_kernel: running a kernel on the CPU"


def compile_error(definition: Definition, backend: Backend, log: str) -> ValueError:
    """Builds an error that quotes the user's line that caused the compiler's first error."""
    lines = log.strip().splitlines()
    first = next((i for i, line in enumerate(lines) if re.search(r"\berror\b", line)), 0)
    # For an error inside our headers, the log names the user's line just before or after it.
    nearest = [*lines[first : first + 1], *reversed(lines[:first]), *lines[first:]]
    locations = (_LOCATION.search(line) for line in nearest if not _NOT_AN_ERROR.search(line))
    where = ""
    if location := next(filter(None, locations), None):
        user_lines = getattr(definition, location[1]).split("\n")
        number = min(int(location[2]), len(user_lines))
        where = f" at line {number} of its {location[1]}:\n    {user_lines[number - 1].strip()}"
    shown = "\n".join(lines[max(0, first - 5) :][:_MAX_LOG_LINES])
    return ValueError(
        f"jaxmps.metal_kernel: kernel {definition.name!r} does not compile for the "
        f"{backend.name} backend{where}\n{shown}"
    )


@functools.cache
def load(backend: Backend, encoded: str) -> None:
    source = source_of(encoded)
    try:
        backend.load(source.id, entries.TRANSLATORS[backend.language](source), _PURPOSE)
    except CompilerRefusal as refusal:
        raise compile_error(source.definition, backend, str(refusal)) from None


# The runtime calls this when an exported program needs a kernel that is not yet compiled.
extension.set_definition_loader(lambda name, encoded: load(BACKENDS[name], encoded))
