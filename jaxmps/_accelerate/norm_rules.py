"""The patterns of norms, and of the operations before and after that a norm's kernel can fuse."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterator

import jax.numpy as jnp
from jax import Array, lax

from .branches import fused_branches
from .graph import JaxprNode, JaxprValue, in_order
from .neighbours import ACTIVATIONS, applied_to, following
from .norm_site import SHIFTS, NormSite
from .patterns import Match, Pattern, either, label, matches
from .sites import nodes_between
from .terms import ELEMENTWISE, SUMS
from .views import Access, Chain, chain, is_cast, is_float, is_view, rounds, size_of, source


def _mean(x: Array) -> Array:
    return jnp.mean(x, -1, keepdims=True)


def _moments(x: Array) -> tuple[Array, Array]:
    mean = label("mean", _mean(x))
    variance = either(_mean(jnp.square(x - mean)), _mean(x * x) - mean * mean)
    return mean, label("variance", either(jnp.maximum(0, variance), variance))


def _scaled(deviations: Array, variance: Array, gamma: Array, epsilon: Array) -> Array:
    """Matches gamma only as a factor of the same product. A later gamma is fused afterwards."""
    standardised = deviations * lax.rsqrt(variance + epsilon)
    return either(standardised, standardised * gamma)


def _centred(x: Array, gamma: Array, epsilon: Array) -> Array:
    mean, variance = _moments(x)
    return _scaled(x - mean, variance, gamma, epsilon)


def _root_mean_square(x: Array, gamma: Array, epsilon: Array) -> Array:
    return _scaled(x, _mean(x * x), gamma, epsilon)


def _frozen(x: Array, mean: Array, variance: Array, gamma: Array, epsilon: Array) -> Array:
    return _scaled(x - mean, variance, gamma, epsilon)


def _folded(
    x: Array, mean: Array, variance: Array, gamma: Array, beta: Array, epsilon: Array
) -> Array:
    """Keras and TensorFlow fold the mean into the bias: `x * k + (beta - mean * k)`."""
    x, shift, negated = (_scaled(y, variance, gamma, epsilon) for y in (x, mean, -mean))
    return either(x + either(beta - shift, negated + beta, negated), x - shift)


def _folded_centred(x: Array, gamma: Array, beta: Array, epsilon: Array) -> Array:
    return _folded(x, *_moments(x), gamma, beta, epsilon)


def _blended(x: Array, flag: Array, running: Array, *, new: Array, old: Array) -> Array:
    """The mean that equinox's batch norm uses for training in its "ema" mode."""
    mean = _mean(x)
    return jnp.where(flag[:, None], mean, new * mean + old * running)


# These are in the order in which a kernel applies them.
_OPERANDS: dict[str, Pattern] = {
    "gamma": lambda y, gamma: y * gamma,
    "beta": lambda y, beta: y + beta,
    "second gamma": lambda y, gamma: y * gamma,
    "second beta": lambda y, beta: y + beta,
    "residual": lambda y, residual: y + residual,
}
# How many operations to look back for a sum. Every norm's statistics take fewer.
_LOOKBACK = 64
_STATISTICS_OPS = {*ELEMENTWISE, *SUMS, "slice", "stack"}


def statistics_behind(value: JaxprValue) -> list[JaxprNode]:
    """Returns the operations that compute a value from a `reduce_sum`, or [] if none do."""
    pending = [value]
    seen: dict[JaxprNode, None] = {}
    while pending and len(seen) < _LOOKBACK:
        node = pending.pop().producer
        if node and node not in seen and (node.op in _STATISTICS_OPS or is_view(node)):
            seen[node] = None
            if node.op != "reduce_sum":
                pending += node.inputs
    return [*seen] if any(node.op == "reduce_sum" for node in seen) else []


def _arrays(match: Match, *names: str) -> dict[str, Chain]:
    return {name: found for name in names if (found := match.array(name))}


def _nodes_of(match: Match, result: JaxprValue, *names: str) -> frozenset[JaxprNode]:
    uses = (use for name in (*names, "epsilon") for use in match.all(name))
    return nodes_between(result, (use.chain for use in uses))


def _is_consistent(match: Match) -> bool:
    """A folded norm has its factor twice. Gamma must be in both or in neither, on the same axes."""
    gammas = match.all("gamma")
    return not gammas or (len(gammas) == len(match.all("epsilon")) and bool(match.array("gamma")))


def _epsilon(match: Match) -> float | JaxprValue | None:
    """Returns None unless it is one number for the whole array, and not a negative constant."""
    found = match.array("epsilon")
    if not found or (value := found[-1].value).size != 1:
        return None
    if (number := found[0].value.constant) is None:
        return None if statistics_behind(value) else value
    return float(number) if 0 <= number < math.inf else None


def _with_own_statistics(
    node: JaxprNode, match: Match, epsilon: float | JaxprValue, is_centred: bool
) -> NormSite | None:
    """Builds the site of a norm that computes its own statistics."""
    uses, (result,) = match.shared("x"), node.outputs
    x = next(use.chain for use in uses if not use.reduction)
    names = {use.reduction.names for use in uses if use.reduction}
    kept = match.kept("x")
    if kept is None or len(names) > 1 or (not is_centred and _is_centred_otherwise(x[-1].value)):
        return None
    arrays = dict(x=x) | _arrays(match, "gamma", "beta")
    site = NormSite(
        origin=node,
        result=result,
        nodes=_nodes_of(match, result, *arrays),
        arrays=arrays,
        kept=kept,
        epsilon=epsilon,
        is_centred=is_centred,
        axis_names=tuple(sorted(names.pop(), key=str)),
    )
    labelled = [*match.all("mean"), *match.all("variance")]
    wanted = [
        use
        for use in labelled
        if use.chain[-1].value.size == size_of(kept)
        and any(site.is_needed_outside(access.value) for access in use.chain)
    ]
    return dataclasses.replace(site, extras={use.chain[-1]: use.name for use in wanted})


def _is_centred_otherwise(x: JaxprValue) -> bool:
    """Whether x already has a mean subtracted, as in a layer norm that we did not match."""
    node = x.made_by("sub")
    return bool(node and statistics_behind(source(node.inputs[1])))


def _with_given_statistics(
    node: JaxprNode, match: Match, epsilon: float | JaxprValue
) -> NormSite | None:
    arrays, (result,) = _arrays(match, "x", "mean", "variance", "gamma", "beta"), node.outputs
    if not arrays.keys() >= {"mean", "variance"}:
        return None
    mean, variance = arrays["mean"][-1], arrays["variance"][-1]
    if len(mean.digits) != 1 or mean.digits != variance.digits or mean.value.size == result.size:
        return None
    is_measured = statistics_behind(mean.value) or statistics_behind(variance.value)
    if is_measured and not any(matches(_blended, mean)):
        return None
    return NormSite(
        origin=node,
        result=result,
        nodes=_nodes_of(match, result, *arrays),
        arrays=arrays,
        kept=mean.digits,
        epsilon=epsilon,
    )


_Rule = Callable[[JaxprNode, Match, float | JaxprValue], NormSite | None]
_PRODUCTS: dict[Pattern, _Rule] = {
    _centred: functools.partial(_with_own_statistics, is_centred=True),
    _root_mean_square: functools.partial(_with_own_statistics, is_centred=False),
    _frozen: _with_given_statistics,
}
_SUMS: dict[Pattern, _Rule] = {
    _folded_centred: _PRODUCTS[_centred],
    _folded: _with_given_statistics,
}
# The patterns, by their last operation.
_RULES = dict(mul=_PRODUCTS, div=_PRODUCTS, add=_SUMS, sub=_SUMS)


def norm_at(node: JaxprNode) -> NormSite | None:
    """Returns the norm whose standardisation ends at this node, if there is one."""
    if node.op not in _RULES or not is_float(node.outputs[0]) or is_view(node):
        return None
    for pattern, rule in _RULES[node.op].items():
        for match in filter(_is_consistent, matches(pattern, Access.whole(node.outputs[0]))):
            if (epsilon := _epsilon(match)) is not None and (site := rule(node, match, epsilon)):
                return site
    return None


def _fusing(site: NormSite, result: JaxprValue, operand: dict[str, Chain]) -> NormSite:
    ends = [(Access.whole(site.result),), *operand.values()]
    nodes = site.nodes | nodes_between(result, ends)
    arrays = {**site.arrays, **operand}
    return dataclasses.replace(site, result=result, nodes=nodes, arrays=arrays)


def _fusions_after(site: NormSite) -> Iterator[NormSite]:
    """Yields the site with one more of the following operations fused, in each possible way."""
    last = max((i for i, name in enumerate(_OPERANDS) if name in site.arrays), default=-1)
    for node in following(site.result):
        (result,) = node.outputs
        if result.size != site.result.size or not is_float(result):
            continue
        if is_view(node):
            origin, x = chain(Access.whole(result), {site.result})[-1], site.arrays["x"][-1].value
            is_own_result = origin == Access.whole(site.result)
            undoes_groups = node.op == "reshape" and result.shape == x.shape
            if is_own_result and (undoes_groups or (is_cast(node) and rounds(node))):
                yield _fusing(site, result, {})
        elif not site.activation:
            for name, pattern in ACTIVATIONS.items():
                for match in applied_to(site.result, pattern, node):
                    activation = (name, match.number("slope")) if match.all("slope") else name
                    yield dataclasses.replace(_fusing(site, result, {}), activation=activation)
            for name, pattern in [*_OPERANDS.items()][last + 1 :]:
                for match in applied_to(site.result, pattern, node):
                    operand = match.all(name.removeprefix("second "))[0].chain
                    if operand[-1].value is not site.result:
                        yield _fusing(site, result, {name: operand})


def _nodes_with_sum(site: NormSite, total: Access, node: JaxprNode) -> frozenset[JaxprNode]:
    """Returns the site's nodes, the `add` that computes its x, and the views between them."""
    others = [c for n, c in site.arrays.items() if n != "x"]
    return site.nodes | nodes_between(site.result, [(total,), *others]) | {node}


def _fused_sum(site: NormSite) -> Iterator[NormSite]:
    """A layer or RMS norm can fuse the sum that computes its x."""
    total = site.arrays["x"][-1]
    node = total.value.made_by("add")
    if node is None or site.form.kind != "row" or "branch" in site.arrays:
        return
    x, branch = (chain(Access(value, total.digits), exact=True) for value in node.inputs)
    if any(value.shape != total.value.shape for value in node.inputs):
        return
    # The total must keep its dtype, so only one of the two terms can be read before its upcast.
    x = x if branch[-1].value.dtype == total.value.dtype else x[:1]
    nodes, arrays = _nodes_with_sum(site, total, node), {**site.arrays, "x": x, "branch": branch}
    yield dataclasses.replace(site, nodes=nodes, arrays=arrays, extras={total: "total"})


def _fused_shifts(site: NormSite) -> Iterator[NormSite]:
    """A batch, instance or group norm can fuse an addend of x that has a parameter's shape."""
    total, name = site.arrays["x"][-1], next((n for n in SHIFTS if n not in site.arrays), None)
    node = total.value.made_by("add")
    if node is None or site.form.kind == "row" or not name:
        return
    # A shift could differ along a named axis, and a mask could leave a channel empty.
    if site.axis_names or "mask" in site.arrays:
        return
    terms = [total.of_operand(value) for value in node.inputs]
    nodes = _nodes_with_sum(site, total, node)
    for x, shift in (terms, terms[::-1]):
        if x and shift and x.value.shape == total.value.shape and shift.value.constant is None:
            arrays = {**site.arrays, "x": chain(x, exact=True), name: chain(shift, exact=True)}
            larger = dataclasses.replace(site, nodes=nodes, arrays=arrays)
            if not larger.obstacle() and larger.form == site.form:
                yield larger


def _fused_casts(site: NormSite) -> Iterator[NormSite]:
    """Fuses the casts of the result, if every user casts it to the same narrower dtype."""
    users = in_order(site.result.users)
    if users and all(is_cast(user) and rounds(user) for user in users):
        first, *others = (user.outputs[0] for user in users)
        if all(other.dtype == first.dtype for other in others):
            extras = {**site.extras, **{Access.whole(other): "y" for other in others}}
            nodes = site.nodes | {*users}
            yield dataclasses.replace(site, result=first, nodes=nodes, extras=extras)


def with_neighbours_fused(site: NormSite, taken: Container[JaxprNode]) -> NormSite:
    """Fuses every neighbouring operation that the kernel supports, except those in `taken`."""

    def best(candidates: Iterator[NormSite]) -> NormSite | None:
        free = (c for c in candidates if not any(node in taken for node in c.nodes - site.nodes))
        return next((candidate for candidate in free if not candidate.obstacle()), None)

    while larger := best(_fusions_after(site)):
        site = larger
    while larger := best(_fused_shifts(site)):
        site = larger
    site = best(_fused_sum(site)) or site
    site = best(fused_branches(site)) or site
    return best(_fused_casts(site)) or site
