"""The table that `explain` returns."""

import collections
from collections.abc import Sequence
from pathlib import Path

from .calls import source_of
from .graph import JaxprNode, body_of_call
from .search import Finding

_LIBRARIES = {"jax", "jaxlib", "jaxtyping", "flax", "equinox", "optax", "jaxmps"}
_HEADINGS = ("source line", "found", "times", "outcome")


def _is_users(file: Path) -> bool:
    packages = [folder.name for folder in file.parents if (folder / "__init__.py").exists()]
    is_python = file.name in ("contextlib.py", "functools.py") or file.name.startswith("<frozen")
    return not is_python and not (packages and packages[-1] in _LIBRARIES)


def _source_line(path: Sequence[JaxprNode]) -> str:
    """The innermost line outside the libraries."""
    for outer, node in zip([None, *path][-2::-1], path[::-1], strict=True):
        # JAX traces a library's jitted function once, for whichever line called it first.
        if outer and outer.op == "jit" and not _is_users(source_of(body_of_call(outer))[1]):
            continue
        if not (traceback := node.equation.source_info.traceback):
            continue
        for frame in traceback.frames:
            if _is_users(file := Path(frame.file_name)):
                return f"{file.name}:{frame.line_num}"
    return "?"


def table(findings: Sequence[Finding]) -> str:
    if not findings:
        return "jaxmps.accelerate finds no norm and no cross entropy in this function."
    counts = collections.Counter(
        (
            _source_line(f.path),
            f.title,
            f.outcome if f.is_replaced else f"not replaced: {f.outcome}",
        )
        for f in findings
    )
    rows = [_HEADINGS, *((line, title, str(n), end) for (line, title, end), n in counts.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    replaced = sum(finding.is_replaced for finding in findings)
    trained = sum(finding.needs_gradient for finding in findings)
    condition = f", {trained} of them only if differentiated" if trained else ""
    return "\n".join([*lines, f"{replaced} of {len(findings)} sites replaced{condition}."])
