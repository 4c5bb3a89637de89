"""Notices what looks like a norm or a cross entropy and is none that is known, for `explain`."""

from .graph import JaxprNode, JaxprValue
from .norm_rules import statistics_behind
from .terms import terms
from .views import Access, source

_SQUARES = ("square", "mul", "integer_pow", "pow")


def _has_epsilon(root: JaxprNode) -> bool:
    under = source(root.inputs[0]).producer
    return bool(under and under.op == "add" and any(v.constant is not None for v in under.inputs))


def _is_root(node: JaxprNode) -> bool:
    return node.op in ("sqrt", "rsqrt") or (
        node.op == "pow" and node.inputs[1].constant in (0.5, -0.5)
    )


def _makers(value: JaxprValue) -> list[str | None]:
    """The operation that makes it, and if that is a mask, those under the mask."""
    node = source(value).producer
    masked = node.inputs[1:] if node and node.op == "select_n" else []
    return [source(value).op, *(source(case).op for case in masked)]


def near_miss_at(node: JaxprNode) -> tuple[str, str] | None:
    """What it resembles, and how it differs."""
    if node.op != "log" and not _is_root(node):
        return None
    steps = statistics_behind(node.inputs[0])
    summed = {op for step in steps if step.op == "reduce_sum" for op in _makers(step.inputs[0])}
    if node.op == "log":
        return ("log-sum-exp", "it is part of no known cross entropy") if "exp" in summed else None
    # One number is more likely the length of a gradient.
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
