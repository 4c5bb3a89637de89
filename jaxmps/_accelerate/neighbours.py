"""Finds the steps that follow a value, such as an activation, for a site to fuse."""

import itertools
import math
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array, lax

from .graph import JaxprNode, JaxprValue, in_order, reachable
from .patterns import Match, Pattern, either, gelu, matches, relu, relu6
from .terms import ELEMENTWISE
from .views import Access, is_view


def _gelu(y: Array) -> Array:
    factor = math.sqrt(2 / math.pi)
    inner = either(factor * (y + 0.044715 * y**3), factor * y * (1 + 0.044715 * y * y))
    return either(y * (0.5 * (1 + jnp.tanh(inner))), gelu(y))


def _exact_gelu(y: Array) -> Array:
    twice_below = 1 + lax.erf(either(y / math.sqrt(2), y * math.sqrt(0.5)))
    return either(
        0.5 * y * lax.erfc(-y * math.sqrt(0.5)), 0.5 * y * twice_below, y * twice_below / 2
    )


SMOOTH_ACTIVATIONS: dict[str, Pattern] = {
    "silu": lambda y: y * lax.logistic(y),
    "gelu": _gelu,
    "gelu_exact": _exact_gelu,
    "hard_swish": lambda y: y * (relu6(y + 3) / 6),
}
ACTIVATIONS: dict[str, Pattern] = {
    "relu": lambda y: relu(y),
    "relu6": lambda y: relu6(y),
    "leaky_relu": lambda y, *, slope: jnp.where(y >= 0, y, slope * y),
    **SMOOTH_ACTIVATIONS,
}
# How many operations to look ahead. Every pattern above has fewer.
_LOOKAHEAD = 16


def following(value: JaxprValue) -> list[JaxprNode]:
    """Returns the next few elementwise operations and views after the value, in order."""

    def fusible(nodes: list[JaxprNode]) -> list[JaxprNode]:
        return [node for node in nodes if node.op in ELEMENTWISE or is_view(node)]

    found = reachable(fusible(value.users), lambda node: fusible(node.users))
    return in_order(itertools.islice(found, _LOOKAHEAD))


def applied_to(value: JaxprValue, pattern: Pattern, node: JaxprNode) -> Iterator[Match]:
    """Yields the matches at the node in which `y` is the value, with its elements in order."""
    whole = Access.whole(value)
    for match in matches(pattern, Access.whole(node.outputs[0]), {value}):
        if all(use.chain[-1] == whole for use in match.all("y")):
            yield match
