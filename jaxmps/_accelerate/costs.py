"""Describes a site and its surroundings to _policy.py, which decides whether a kernel is faster.

XLA fuses elementwise neighbours into its own norms, and nothing into a custom call, so a site's
surroundings count as much as its size.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Set

from .. import _policy
from .._ops.pooling import AveragePool, MaxPool
from .._ops.resample import Replicate
from .._policy import Rules
from .activations import ActivationSite
from .convolutions import DepthwiseSite
from .cross_entropy import LossSite
from .formulas import LOGITS
from .gates import GateSite
from .graph import JaxprNode, JaxprValue, reachable
from .head import HeadSite
from .norm_site import NormSite
from .resizing_site import ResizingSite
from .sites import Site
from .terms import ELEMENTWISE
from .views import is_float, is_returned, source, users_of_views

_MATMULS = ("conv_general_dilated", "dot_general")
# How many operations to search, in each direction, for a neighbouring matmul or convolution.
_SEARCH_LIMIT = 32
# The terms of the sum that a norm may fuse. No decision may depend on their order.
_TERMS = ("x", "branch")
_FUSIBLE = {*ELEMENTWISE, "reduce_sum"}
_TRANSPOSED = "its input would have to be transposed"
_FUSED_BEFORE = "XLA fuses it with the step before"
_FUSED_AFTER = "XLA fuses it with the step after"
_FEWER_PASSES = "on this device the original passes over memory less often"


def _first_matmul(nodes: Iterable[JaxprNode]) -> str | None:
    return next((n.op for n in itertools.islice(nodes, _SEARCH_LIMIT) if n.op in _MATMULS), None)


def _matmuls_around(x: JaxprValue, result: JaxprValue, least: int) -> set[str | None]:
    """Returns the primitives of the nearest matmul or convolution before and after a site.

    The search back from x passes only through arrays of about `least` elements or more.
    """

    def producers(values: Iterable[JaxprValue]) -> list[JaxprNode]:
        return [v.producer for v in values if v.producer and v.size * 2 >= least]

    before = reachable(producers([x]), lambda node: producers(node.inputs))
    after = reachable(result.users, lambda node: node.users)
    return {_first_matmul(before), _first_matmul(after)} - {None}


def _matmuls_around_norm(norm: NormSite) -> set[str | None]:
    terms = (norm.arrays[name][-1].value for name in _TERMS if name in norm.arrays)
    return {op for x in terms for op in _matmuls_around(x, norm.result, norm.result.size)}


def with_best_layout(norm: NormSite) -> NormSite:
    """XLA runs convolutions channels-last, so next to one, a transpose to that layout is free."""
    if norm.is_own or "conv_general_dilated" not in _matmuls_around_norm(norm):
        return norm
    moved = dataclasses.replace(norm, channels_last=True)
    return norm if moved.obstacle() else moved


def _is_elementwise_result(x: JaxprValue) -> bool:
    """A sum does not count, since XLA fuses that into the matmul before it."""
    return x.op in ELEMENTWISE - {"add", "sub"}


def _fuses_with_producer(norm: NormSite) -> bool:
    """Whether XLA would fuse the operations that compute x and any branch, and store neither."""
    terms = (source(norm.arrays[name][-1].value) for name in _TERMS if name in norm.arrays)
    return all(
        _is_elementwise_result(x) and not x.is_result and norm.nodes.issuperset(users_of_views(x))
        for x in terms
    )


def _fuses_with_users(norm: NormSite) -> bool:
    """Whether XLA would fuse the result's users, and so never store the result.

    A sum with no activation before it does not count: another norm fuses that skip connection.
    """
    fusible = ELEMENTWISE if norm.activation else ELEMENTWISE - {"add"}
    users = users_of_views(norm.result)
    return bool(users) and not norm.result.is_result and all(user.op in fusible for user in users)


def _loses_as_plain_jax(norm: NormSite) -> bool:
    """Whether our plain JAX may pass over memory more often than the original on jax-mps.

    An image norm would compute an exact GELU twice. An RMS norm has little to gain, and loses it
    if it is modulated, or if the original multiplies in 16 bits.
    """
    if norm.form.kind != "row":
        return norm.activation == "gelu_exact"
    products = (node.outputs[0] for node in norm.nodes if node.op in ("mul", "div"))
    is_wide = any(y.size == norm.result.size and y.dtype.itemsize > 2 for y in products)
    is_modulated = norm.is_modulated or "second gamma" in norm.arrays
    return not norm.is_centred and (is_modulated or not is_wide)


def _why_norm_is_slower(norm: NormSite, rules: Rules) -> str | None:
    form, x = norm.form, norm.operands["x"].arrangement
    features = math.prod(x.shape[axis] for axis in form.feature_axes)
    if reason := _policy.why_norm_is_slower(rules, form.kind, x.shape, features):
        return reason
    if rules.runs_plain_jax and _loses_as_plain_jax(norm):
        return _FEWER_PASSES
    if x.transposes and not _matmuls_around_norm(norm):
        return _TRANSPOSED
    if rules.fuses_neighbours and _fuses_with_producer(norm):
        return _FUSED_BEFORE
    if rules.fuses_neighbours and form.kind != "row" and _fuses_with_users(norm):
        return _FUSED_AFTER
    return None


def _shares_an_operand(matmul: JaxprNode) -> bool:
    """Whether another matmul reads the same computed array, as in SwiGLU or a parallel block."""
    computed = (x for x in map(source, matmul.inputs) if x.producer)
    users = (user for x in computed for user in users_of_views(x))
    return any(user.op == "dot_general" and user is not matmul for user in users)


def _is_part_of_an_array(x: JaxprValue, rules: Rules) -> bool:
    matmul = x.made_by("dot_general")
    is_merged = rules.merges_matmuls and matmul and _shares_an_operand(matmul)
    return bool(is_merged or x.made_by("slice", "split"))


def _why_activation_is_slower(
    site: ActivationSite, rules: Rules, replaced: Set[JaxprNode]
) -> str | None:
    """The kernel gains only if XLA would store its operands and its result anyway."""
    y, factors = site.result, [source(operand.value) for operand in site.factors]
    if reason := _policy.why_activation_is_slower(rules, site.operation.name, y.size):
        return reason
    unstored = [x for x in factors if x.producer not in replaced and not is_returned(x)]
    if any(_is_part_of_an_array(x, rules) for x in unstored):
        return "its input would have to be copied out of a larger array"
    transposes = any(operand.arrangement.transposes for operand in site.factors)
    if not site.has_channels_last or (transposes and not _matmuls_around(factors[0], y, y.size)):
        return _TRANSPOSED
    if not rules.fuses_neighbours:
        return None
    if any(map(_is_elementwise_result, unstored)):
        return _FUSED_BEFORE
    are_fusible = [user.op in _FUSIBLE and user not in replaced for user in users_of_views(y)]
    return _FUSED_AFTER if not is_returned(y) and all(are_fusible) else None


def _why_resizing_is_slower(
    site: ResizingSite, rules: Rules, replaced: Set[JaxprNode]
) -> str | None:
    operation, x = site.operation, site.x
    sizes = max(x.size, site.result.size), x.shape[site.layout.channel_axis]
    if reason := _policy.why_resizing_is_slower(rules, operation.name, *sizes, site.has_gather):
        return reason
    pixels = site.layout.of_pixels(x.shape, 1)
    if rules.keeps_global_maxima and isinstance(operation, MaxPool) and operation.is_global(pixels):
        return "XLA is faster for the maximum of a whole image"
    # XLA is within a few times of the memory floor on these, so one more pass undoes the gain.
    is_cheap_pool = isinstance(operation, AveragePool) and not operation.overlaps
    if not is_cheap_pool and (site.has_gather or not isinstance(operation, Replicate)):
        return None
    if site.layout.is_channels_first and (
        "conv_general_dilated" not in _matmuls_around(x, site.result, x.size)
    ):
        return _TRANSPOSED
    before = source(x)
    is_fused = _is_elementwise_result(before) and before.producer not in replaced
    return _FUSED_BEFORE if rules.fuses_neighbours and is_cheap_pool and is_fused else None


def _has_other_gradient(loss: LossSite) -> bool:
    """XLA stores only the sum of the logits' gradients, but a kernel's must be stored as well."""
    others = (user for known, user in loss.other_users(True) if known.cases[0] == LOGITS)
    return any(any(map(is_float, user.outputs)) for user in others)


def _is_capped(logits: JaxprValue) -> bool:
    """Whether the elementwise steps that make the logits include the tanh of a soft cap."""

    def steps(values: Iterable[JaxprValue]) -> list[JaxprNode]:
        whole = (source(value) for value in values if value.size >= logits.size)
        return [x.producer for x in whole if x.producer and x.op in ELEMENTWISE]

    return any(node.op == "tanh" for node in reachable(steps([logits]), lambda n: steps(n.inputs)))


def _why_loss_is_slower(loss: LossSite, rules: Rules) -> str | None:
    split = loss.source.operand.split_axes() if loss.source else {}
    shards = split.get((loss.reading.classes,), 1)
    if reason := _policy.why_loss_is_slower(rules, loss.positions, loss.classes, shards):
        return reason
    # A cap's derivative makes the gradient's chain of arithmetic longer than MLX will fuse.
    if rules.runs_plain_jax and _is_capped(loss.reading.start.value):
        return _FEWER_PASSES
    if _has_other_gradient(loss):
        return "another term uses the logits, and their gradient would be stored twice"
    return None


def _why_head_is_slower(head: HeadSite, rules: Rules) -> str | None:
    sizes = head.positions, head.classes, head.width, head.logits_dtype.itemsize
    return _policy.why_head_is_slower(rules, *sizes, recomputes=not head.total)


def needs_gradient(site: Site, rules: Rules) -> bool:
    """Whether the replacement is faster only when it is differentiated, as most norms are."""
    if isinstance(site, GateSite):
        return True
    if isinstance(site, ActivationSite):
        return not site.own_nodes and site.activation not in rules.forward_gains
    if isinstance(site, LossSite) and not isinstance(site, HeadSite):
        return rules.runs_plain_jax
    if not isinstance(site, NormSite) or site.is_own:
        return False
    return site.form.kind not in rules.forward_gains


def why_slower(site: Site, rules: Rules, replaced: Set[JaxprNode]) -> str | None:
    """Returns the reason why the replacement would be slower, or None if it is faster.

    `replaced` has the nodes that other kernels take over, which XLA can no longer fuse.
    """
    match site:
        case NormSite(is_own=False):
            return _why_norm_is_slower(site, rules)
        case ActivationSite() if not site.own_nodes:
            return _why_activation_is_slower(site, rules, replaced)
        case DepthwiseSite():
            return _policy.why_depthwise_is_slower(rules)
        case ResizingSite():
            return _why_resizing_is_slower(site, rules, replaced)
        case HeadSite():
            return _why_head_is_slower(site, rules)
        case LossSite():
            return _why_loss_is_slower(site, rules)
    return None
