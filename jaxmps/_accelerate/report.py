"""Builds the table that `explain` returns, and finds the user's source lines for it."""

import collections
from collections.abc import Sequence, Set
from pathlib import Path
from typing import NamedTuple

from .graph import JaxprNode, body_in, source_of

_LAYER_LIBRARIES = {"flax", "equinox", "haiku", "keras", "penzai"}
_LIBRARIES = {"jax", "jaxlib", "jaxtyping", "optax", "jaxmps", *_LAYER_LIBRARIES}
_HEADINGS = ("source line", "found", "times", "outcome")


class Finding(NamedTuple):
    path: tuple[JaxprNode, ...]  # from the outermost loop or call to the operation itself
    title: str
    outcome: str  # its replacement, or the reason why it is not replaced
    is_replaced: bool = False
    needs_gradient: bool = False  # whether it is replaced only if it is differentiated


def _is_user_code(file: Path) -> bool:
    packages = [folder.name for folder in file.parents if (folder / "__init__.py").exists()]
    is_python = file.name in ("contextlib.py", "functools.py") or file.name.startswith("<frozen")
    return not is_python and not (packages and packages[-1] in _LIBRARIES)


def _source_line(path: Sequence[JaxprNode]) -> str:
    """Returns the innermost source line that is in the user's code, and not in a library."""
    for outer, node in zip([None, *path][-2::-1], path[::-1], strict=True):
        # JAX traces a library's jitted function once, so its traceback shows only the first caller.
        if outer and outer.op == "jit" and not _is_user_code(source_of(body_in(outer.params))[1]):
            continue
        if not (traceback := node.equation.source_info.traceback):
            continue
        for frame in traceback.frames:
            if _is_user_code(file := Path(frame.file_name)):
                return f"{file.name}:{frame.line_num}"
    return "?"


def caller_of(functions: Set[str], path: Sequence[JaxprNode]) -> str | None:
    """Returns the user's line that called one of these functions of JAX to make the node."""
    for node in path[::-1]:
        if not (traceback := node.equation.source_info.traceback):
            continue
        is_outside = False
        for frame in traceback.frames:
            if not _is_user_code(file := Path(frame.file_name)):
                is_outside |= frame.function_name.rpartition(".")[2] in functions
            elif is_outside:
                return f"{file.name}:{frame.line_num}"
    return None


def table(findings: Sequence[Finding]) -> str:
    if not findings:
        return "jaxmps.accelerate finds nothing that it knows in this function."
    counts = collections.Counter(
        (_source_line(f.path), f.title, ("" if f.is_replaced else "not replaced: ") + f.outcome)
        for f in findings
    )
    rows = [_HEADINGS, *((line, title, str(n), end) for (line, title, end), n in counts.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    replaced = sum(finding.is_replaced for finding in findings)
    trained = sum(finding.needs_gradient for finding in findings)
    condition = f", {trained} of them only if differentiated" if trained else ""
    return "\n".join([*lines, f"{replaced} of {len(findings)} sites replaced{condition}."])
