"""Builds the table that `explain` returns, and diagnoses code that almost matches a pattern."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .graph import JaxprNode, JaxprValue, body_in, source_of
from .norm_rules import statistics_behind
from .terms import terms
from .views import Access, source

_LIBRARIES = {"jax", "jaxlib", "jaxtyping", "flax", "equinox", "haiku", "keras", "optax", "jaxmps"}
_HEADINGS = ("source line", "found", "times", "outcome")
_SQUARES = ("square", "mul", "integer_pow", "pow")


class Finding(NamedTuple):
    path: tuple[JaxprNode, ...]  # from the outermost loop or call to the operation itself
    title: str
    outcome: str  # its replacement, or the reason why it is not replaced
    is_replaced: bool = False
    needs_gradient: bool = False  # whether it is replaced only if it is differentiated


def _has_epsilon(root: JaxprNode) -> bool:
    under = source(root.inputs[0]).made_by("add")
    return bool(under and any(v.constant is not None for v in under.inputs))


def _is_root(node: JaxprNode) -> bool:
    is_half_power = node.op == "pow" and node.inputs[1].constant in (0.5, -0.5)
    return is_half_power or node.op in ("sqrt", "rsqrt")


def _producing_ops(value: JaxprValue) -> list[str | None]:
    """Returns the operation that computes the value and, for a select, those of its cases."""
    select = source(value).made_by("select_n")
    masked = select.inputs[1:] if select else []
    return [source(value).op, *(source(case).op for case in masked)]


def near_miss_at(node: JaxprNode) -> tuple[str, str] | None:
    """For code that resembles a norm or a loss but matched none, says what it is and why not."""
    if node.op != "log" and not _is_root(node):
        return None
    steps = statistics_behind(node.inputs[0])
    summed = {
        op for step in steps if step.op == "reduce_sum" for op in _producing_ops(step.inputs[0])
    }
    if node.op == "log":
        return ("log-sum-exp", "it is part of no known cross entropy") if "exp" in summed else None
    # A single number is more likely to be the norm of a gradient.
    if node.outputs[0].size == 1 or summed.isdisjoint(_SQUARES):
        return None
    readings = (term for step in steps for term in terms(Access.whole(step.outputs[0])))
    if "select_n" in summed:
        difference = "it has a mask"
    elif any(step.op == "stop_gradient" for step in steps):
        difference = "it has a stop_gradient"
    elif not any(term.op == "mean" for term in readings):
        difference = "it sums, or divides by a number other than the count"
    elif not _has_epsilon(node):
        difference = "it has no constant epsilon inside the root"
    else:
        difference = "it matches no known formula"
    return "something like a norm", difference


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
