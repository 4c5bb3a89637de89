"""Diagnoses code that resembles a norm or a loss but is no site, so that `explain` can list it."""

import itertools
from typing import NamedTuple

from .graph import JaxprNode, JaxprValue, body_in, in_order, reachable, source_of
from .logits import Reading
from .norm_rules import statistics_behind
from .terms import terms
from .views import Access, is_view, source

_SQUARES = ("square", "mul", "integer_pow", "pow")
_CLIPS = ("max", "min", "clamp", "add")
# How many operations may lie between a probability and its logarithm.
_LOOKAHEAD = 8
_SIGMOID = "sigmoid cross entropy", "accelerate has no rule for it; jaxmps.loss computes it"


def _has_epsilon(root: JaxprNode) -> bool:
    under = source(root.inputs[0]).made_by("add")
    return bool(under and any(source(v).size == 1 for v in under.inputs))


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
    if _is_sigmoid_loss(node):
        return _SIGMOID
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
        difference = "it has no epsilon inside the root"
    else:
        difference = "it matches no known formula"
    return "something like a norm", difference


def _logarithm_after(start: list[JaxprNode]) -> JaxprNode | None:
    def step(node: JaxprNode) -> list[JaxprNode]:
        return node.users if node.op in (*_CLIPS, "sub", "gather") or is_view(node) else []

    nodes = itertools.islice(reachable(start, step), _LOOKAHEAD)
    return next((node for node in nodes if node.op == "log"), None)


def _is_softplus(node: JaxprNode) -> bool:
    """`log_sigmoid(x)` is `-softplus(-x)`, and JAX's softplus is a `logaddexp`."""
    if node.op == "custom_jvp_call":
        return "logaddexp" in source_of(body_in(node.params))[0]
    return node.op == "log1p" and source(node.inputs[0]).op == "exp"


def _behind(value: JaxprValue, *ops: str) -> JaxprValue:
    """Looks through views, and through these operations of one operand."""
    while node := source(value).made_by(*ops):
        value = node.inputs[0]
    return source(value)


class _Part(NamedTuple):
    """A value in a sum of products."""

    value: JaxprValue
    is_in_softplus: bool
    is_weighted: bool  # whether something multiplies it, as a label would


def _parts(value: JaxprValue, depth: int, is_weighted: bool = False) -> set[_Part]:
    """Takes sums and products apart to that depth, and ignores signs."""
    value = _behind(value, "neg")
    node = value.producer
    if node and _is_softplus(node):
        return {_Part(_behind(node.inputs[0], "neg", "exp", "abs"), True, is_weighted)}
    if not node or not depth or node.op not in ("add", "sub", "mul"):
        return {_Part(value, False, is_weighted)}
    is_weighted |= node.op == "mul"
    inner = {part for x in node.inputs for part in _parts(x, depth - 1, is_weighted)}
    return inner | {_Part(value, False, is_weighted)}


def _is_sigmoid_loss(node: JaxprNode) -> bool:
    """Whether it is `y * softplus(-z) + (1 - y) * softplus(z)`, or `softplus(z) - y * z`."""
    if node.op not in ("add", "sub"):
        return False
    sides = [_parts(value, 2) for value in node.inputs]
    # A weighted softplus needs another like it, and a bare one needs the weighted logits.
    return any(
        _Part(part.value, is_in_softplus=part.is_weighted, is_weighted=True) in other_side
        for side, other_side in (sides, sides[::-1])
        for part in side
        if part.is_in_softplus
    )


def softmax_miss(reading: Reading) -> tuple[JaxprNode, str, str] | None:
    """For a softmax that is in no site: a node, what the code is, and why it is not replaced.

    Returns None for a softmax whose logarithm is never taken, such as attention's.
    """
    per_class = [known for known in reading.known.values() if known.is_per_class]
    for known in reading.known.values():
        users = reading.other_users(known.access.value)
        clips = [user for user in users if user.op in _CLIPS and known.cases[0].is_exponential]
        if node := _logarithm_after(clips):
            reason = "it clips or shifts them before the logarithm; compute the loss from logits"
            return node, "cross entropy of probabilities", reason
    if not (logarithms := [node for node in in_order(reading.nodes) if node.op == "log"]):
        return None
    users = [user for known in per_class[::-1] for user in reading.other_users(known.access.value)]
    if users:
        reason = f"no kernel supports what else is done ({users[0].op}) with its classes"
    else:
        reason = "it is part of no cross entropy"
    return logarithms[0], "log-sum-exp", reason
