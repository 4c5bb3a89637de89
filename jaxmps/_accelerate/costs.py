"""Describes a site and its surroundings to _policy.py, which decides whether a replacement pays.

XLA fuses elementwise neighbours into its own norms, and nothing into a custom call, so a site's
surroundings count as much as its size.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable

from .. import _policy
from .._policy import Rules
from .cross_entropy import LossSite
from .graph import JaxprNode, JaxprValue
from .head import HeadSite
from .norm_site import NormSite
from .sites import Site
from .terms import ELEMENTWISE
from .views import is_float, is_view, source

_MATMULS = ("conv_general_dilated", "dot_general")
_HORIZON = 32


def _nearest_matmul(
    start: Iterable[JaxprNode], step: Callable[[JaxprNode], Iterable[JaxprNode]]
) -> str | None:
    nodes = [*start]
    for node in nodes:
        if node.op in _MATMULS:
            return node.op
        if len(nodes) < _HORIZON:
            nodes += (other for other in step(node) if other not in nodes)
    return None


def _matmuls_around(norm: NormSite) -> set[str | None]:
    def producers(values: Iterable[JaxprValue]) -> list[JaxprNode]:
        return [v.producer for v in values if v.producer and v.size * 2 >= norm.result.size]

    before = _nearest_matmul(producers([norm.arrays["x"][-1].value]), lambda n: producers(n.inputs))
    after = _nearest_matmul(norm.result.users, lambda n: (u for v in n.outputs for u in v.users))
    return {before, after} - {None}


def placed(norm: NormSite) -> NormSite:
    """XLA runs convolutions with the channels last, so beside one, moving them there is free."""
    if norm.is_own or "conv_general_dilated" not in _matmuls_around(norm):
        return norm
    moved = dataclasses.replace(norm, channels_last=True)
    return norm if moved.obstacle() else moved


def _users(value: JaxprValue) -> list[JaxprNode]:
    """Of it and of its views."""
    return [
        n for user in value.users for n in (_users(user.outputs[0]) if is_view(user) else [user])
    ]


def _has_step_before(norm: NormSite) -> bool:
    """One whose result XLA would never store. Products take in a sum themselves."""
    x = source(norm.arrays["x"][-1].value)
    is_step = x.op in ELEMENTWISE - {"add", "sub"}
    return is_step and not x.is_result and norm.nodes.issuperset(_users(x))


def _has_step_after(norm: NormSite) -> bool:
    """A sum that follows the bare norm is a skip connection, which another norm takes in."""
    steps = ELEMENTWISE if norm.activation else ELEMENTWISE - {"add"}
    users = _users(norm.result)
    return bool(users) and not norm.result.is_result and all(user.op in steps for user in users)


def _of_norm(norm: NormSite, rules: Rules) -> str | None:
    form, x = norm.form, norm.operands["x"].arrangement
    features = math.prod(x.shape[axis] for axis in form.feature_axes)
    if reason := _policy.why_norm_is_slower(rules, form.kind, x.shape, features):
        return reason
    if x.transposes and not _matmuls_around(norm):
        return "its input would have to be transposed"
    if rules.fuses_neighbours and _has_step_before(norm):
        return "XLA fuses it with the step before"
    if rules.fuses_neighbours and form.kind != "row" and _has_step_after(norm):
        return "XLA fuses it with the step after"
    return None


def _has_other_gradient(loss: LossSite) -> bool:
    """XLA writes the sum of all the logits' gradients as one array, but ours must stand apart."""
    others = (user for user in _users(loss.logits[-1].value) if user not in loss.nodes)
    return any(user.op != "stop_gradient" and any(map(is_float, user.outputs)) for user in others)


def _of_loss(loss: LossSite, rules: Rules) -> str | None:
    logits = loss.logits_operand()
    shards = logits.split_axes().get((loss.classes,), 1) if logits else 1
    if reason := _policy.why_loss_is_slower(rules, loss.losses.size, loss.classes.size, shards):
        return reason
    if _has_other_gradient(loss):
        return "another term uses the logits, and their gradient would be stored twice"
    return None


def _of_head(head: HeadSite, rules: Rules) -> str | None:
    sizes = head.loss.losses.size, head.loss.classes.size, head.width
    return _policy.why_head_is_slower(rules, *sizes, head.matmul.outputs[0].dtype.itemsize)


def needs_gradient(site: Site, rules: Rules) -> bool:
    """Whether it pays only with its backward pass, as most norms do."""
    if not isinstance(site, NormSite) or site.is_own:
        return False
    return site.form.kind not in rules.forward_gains


def why_slower(site: Site, rules: Rules) -> str | None:
    """None if the replacement pays."""
    match site:
        case NormSite(is_own=False):
            return _of_norm(site, rules)
        case LossSite():
            return _of_loss(site, rules)
        case HeadSite():
            return _of_head(site, rules)
    return None
