"""The formulas of norms, and of what a norm's kernel can take in after and before it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterator

import jax
import jax.numpy as jnp
from jax import lax

from .digits import size_of
from .graph import JaxprNode, JaxprValue
from .norm_site import SHIFTS, NormSite
from .patterns import Match, Pattern, either, gelu, label, matches, relu, relu6
from .sites import is_view, nodes_between
from .terms import ELEMENTWISE, SUMS
from .views import Access, Chain, chain, is_cast, is_float, rounds, source

Array = jax.Array


def _mean(x: Array) -> Array:
    return jnp.mean(x, -1, keepdims=True)


def _moments(x: Array) -> tuple[Array, Array]:
    mean = label("mean", _mean(x))
    variance = either(_mean(jnp.square(x - mean)), _mean(x * x) - mean * mean)
    return mean, label("variance", either(jnp.maximum(0, variance), variance))


def _scaled(deviations: Array, variance: Array, gamma: Array, epsilon: Array) -> Array:
    """A gamma that comes last is taken in later, as one that follows a norm."""
    standardised = deviations * lax.rsqrt(variance + epsilon)
    return either(standardised, standardised * gamma)


def _centred(x: Array, gamma: Array, *, epsilon: Array) -> Array:
    mean, variance = _moments(x)
    return _scaled(x - mean, variance, gamma, epsilon)


def _root_mean_square(x: Array, gamma: Array, *, epsilon: Array) -> Array:
    return _scaled(x, _mean(x * x), gamma, epsilon)


def _frozen(x: Array, mean: Array, variance: Array, gamma: Array, *, epsilon: Array) -> Array:
    return _scaled(x - mean, variance, gamma, epsilon)


def _blended(x: Array, flag: Array, running: Array, *, new: Array, old: Array) -> Array:
    """The mean by which equinox's batch norm trains in its "ema" mode."""
    mean = _mean(x)
    return jnp.where(flag[:, None], mean, new * mean + old * running)


def _gelu(y: Array) -> Array:
    inner = math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)
    return either(y * (0.5 * (1 + jnp.tanh(inner))), gelu(y))


_ACTIVATIONS: dict[str, Pattern] = {
    "relu": lambda y: relu(y),
    "relu6": lambda y: relu6(y),
    "leaky_relu": lambda y, *, slope: jnp.where(y >= 0, y, slope * y),
    "silu": lambda y: y * lax.logistic(y),
    "gelu": _gelu,
    "gelu_exact": lambda y: 0.5 * y * lax.erfc(-y * math.sqrt(0.5)),
    "hard_swish": lambda y: y * (relu6(y + 3) / 6),
}
# In the order in which a kernel applies them.
_OPERANDS: dict[str, Pattern] = {
    "gamma": lambda y, gamma: y * gamma,
    "beta": lambda y, beta: y + beta,
    "residual": lambda y, residual: y + residual,
}
# The longest of those formulas has fewer operations.
_HORIZON = 16
_OF_STATISTICS = {*ELEMENTWISE, *SUMS, "slice", "stack"}


def statistics_behind(value: JaxprValue) -> list[JaxprNode]:
    """The operations by which a value comes from a sum of many elements, or none if it does not."""
    pending = [value]
    seen: dict[JaxprNode, None] = {}
    while pending and len(seen) < 4 * _HORIZON:
        node = pending.pop().producer
        if node and node not in seen and (node.op in _OF_STATISTICS or is_view(node)):
            seen[node] = None
            if node.op != "reduce_sum":
                pending += node.inputs
    return [*seen] if any(node.op == "reduce_sum" for node in seen) else []


def _arrays(match: Match, *names: str) -> dict[str, Chain]:
    return {name: found for name in names if (found := match.array(name))}


def _measuring(node: JaxprNode, match: Match, is_centred: bool) -> NormSite | None:
    """A norm that computes its statistics."""
    uses, (result,) = match.shared("x"), node.outputs
    x = next(use.chain for use in uses if not use.reduction)
    names = {use.reduction.names for use in uses if use.reduction}
    kept = match.kept("x")
    if kept is None or len(names) > 1 or (not is_centred and _is_centred_otherwise(x[-1].value)):
        return None
    arrays = dict(x=x) | _arrays(match, "gamma")
    chains = [*(use.chain for use in match.all("x")), *arrays.values()]
    site = NormSite(
        origin=node,
        result=result,
        nodes=nodes_between(result, chains),
        arrays=arrays,
        kept=kept,
        epsilon=match.number("epsilon"),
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
    return dataclasses.replace(site, gives={use.chain[-1]: use.name for use in wanted})


def _is_centred_otherwise(x: JaxprValue) -> bool:
    """Then this is half of a layer norm that differs from ours."""
    return x.op == "sub" and bool(x.producer and statistics_behind(source(x.producer.inputs[1])))


def _with_given_statistics(node: JaxprNode, match: Match) -> NormSite | None:
    arrays, (result,) = _arrays(match, "x", "mean", "variance", "gamma"), node.outputs
    mean, variance = arrays["mean"][-1], arrays["variance"][-1]
    if len(mean.digits) != 1 or mean.digits != variance.digits or mean.value.size == result.size:
        return None
    is_measured = statistics_behind(mean.value) or statistics_behind(variance.value)
    if is_measured and not any(matches(_blended, mean)):
        return None
    return NormSite(
        origin=node,
        result=result,
        nodes=nodes_between(result, arrays.values()),
        arrays=arrays,
        kept=mean.digits,
        epsilon=match.number("epsilon"),
    )


def norm_at(node: JaxprNode) -> NormSite | None:
    """The norm whose standardisation ends in this node."""
    if node.op not in ("mul", "div") or not is_float(node.outputs[0]) or is_view(node):
        return None
    rules: dict[Pattern, Callable[[JaxprNode, Match], NormSite | None]] = {
        _centred: functools.partial(_measuring, is_centred=True),
        _root_mean_square: functools.partial(_measuring, is_centred=False),
        _frozen: _with_given_statistics,
    }
    for pattern, rule in rules.items():
        for match in matches(pattern, Access.whole(node.outputs[0])):
            if match.number("epsilon") >= 0 and (site := rule(node, match)):
                return site
    return None


def _following(value: JaxprValue) -> list[JaxprNode]:
    """The next few elementwise operations, in order."""
    found: dict[JaxprNode, None] = {}
    pending = [*value.users]
    while pending and len(found) < _HORIZON:
        node = pending.pop(0)
        if node not in found and (node.op in ELEMENTWISE or is_view(node)):
            found[node] = None
            pending += node.outputs[0].users
    return sorted(found, key=lambda node: node.position)


def _taking(site: NormSite, result: JaxprValue, operand: dict[str, Chain]) -> NormSite:
    ends = [(Access.whole(site.result),), *operand.values()]
    nodes = site.nodes | nodes_between(result, ends)
    arrays = {**site.arrays, **operand}
    return dataclasses.replace(site, result=result, nodes=nodes, arrays=arrays)


def _applied_to(site: NormSite, pattern: Pattern, node: JaxprNode) -> Iterator[Match]:
    """The matches in which `y` is the norm's result, with its elements in the same order."""
    whole = Access.whole(site.result)
    for match in matches(pattern, Access.whole(node.outputs[0]), {site.result}):
        if all(use.chain[-1] == whole for use in match.all("y")):
            yield match


def _steps_after(site: NormSite) -> Iterator[NormSite]:
    """Each way in which the norm could take in one more step."""
    last = max((i for i, name in enumerate(_OPERANDS) if name in site.arrays), default=-1)
    for node in _following(site.result):
        (result,) = node.outputs
        if result.size != site.result.size or not is_float(result):
            continue
        if is_view(node):
            origin, x = chain(Access.whole(result), {site.result})[-1], site.arrays["x"][-1].value
            is_own_result = origin == Access.whole(site.result)
            undoes_groups = node.op == "reshape" and result.shape == x.shape
            if is_own_result and (undoes_groups or (is_cast(node) and rounds(node))):
                yield _taking(site, result, {})
        elif not site.activation:
            for name, pattern in _ACTIVATIONS.items():
                for match in _applied_to(site, pattern, node):
                    activation = (name, match.number("slope")) if match.all("slope") else name
                    yield dataclasses.replace(_taking(site, result, {}), activation=activation)
            for name, pattern in [*_OPERANDS.items()][last + 1 :]:
                for match in _applied_to(site, pattern, node):
                    operand = match.all(name)[0].chain
                    if operand[-1].value is not site.result:
                        yield _taking(site, result, {name: operand})


def _nodes_with_sum(site: NormSite, total: Access, node: JaxprNode) -> frozenset[JaxprNode]:
    """The site's, the one that adds up its x, and the views after that."""
    others = [c for n, c in site.arrays.items() if n != "x"]
    return site.nodes | nodes_between(site.result, [(total,), *others]) | {node}


def _steps_before(site: NormSite) -> Iterator[NormSite]:
    """A row norm can take in the sum that makes its x."""
    total = site.arrays["x"][-1]
    node = total.value.producer
    if node is None or node.op != "add" or site.form.kind != "row" or "branch" in site.arrays:
        return
    x, branch = (chain(Access(value, total.digits), exact=True) for value in node.inputs)
    if any(value.shape != total.value.shape for value in node.inputs):
        return
    # The total must keep its type, so only one term can stay narrower.
    x = x if branch[-1].value.dtype == total.value.dtype else x[:1]
    yield dataclasses.replace(
        site,
        nodes=_nodes_with_sum(site, total, node),
        arrays={**site.arrays, "x": x, "branch": branch},
        gives={total: "total"},
    )


def _shifts_before(site: NormSite) -> Iterator[NormSite]:
    """An image norm can take in a term of x that has a parameter's shape."""
    total, name = site.arrays["x"][-1], next((n for n in SHIFTS if n not in site.arrays), None)
    node = total.value.producer
    if node is None or node.op != "add" or site.form.kind == "row" or not name:
        return
    # A shift could differ along a named axis, and a mask could leave a channel nothing to shift.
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


def _narrowed(site: NormSite) -> Iterator[NormSite]:
    """Several dense layers may each round the result alike."""
    users = sorted(site.result.users, key=lambda node: node.position)
    if users and all(is_cast(user) and rounds(user) for user in users):
        first, *others = (user.outputs[0] for user in users)
        if all(other.dtype == first.dtype for other in others):
            gives = {**site.gives, **{Access.whole(other): "y" for other in others}}
            yield dataclasses.replace(site, result=first, nodes=site.nodes | {*users}, gives=gives)


def grown(site: NormSite, taken: Container[JaxprNode]) -> NormSite:
    """With every step around it that its kernel can do, and that no other site has taken."""

    def best(candidates: Iterator[NormSite]) -> NormSite | None:
        free = (c for c in candidates if not any(node in taken for node in c.nodes - site.nodes))
        return next((candidate for candidate in free if not candidate.obstacle()), None)

    while larger := best(_steps_after(site)):
        site = larger
    while larger := best(_shifts_before(site)):
        site = larger
    site = best(_steps_before(site)) or site
    return best(_narrowed(site)) or site
