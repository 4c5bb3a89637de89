"""Arithmetic in plain JAX: its specification, and the source of higher derivatives."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._jax.broadcast import fill_short_last_axes
from ..._jax.pointwise import unfoldable, with_derivatives, with_slopes
from .spec import ArithmeticInputs, ArithmeticSpec

# A value, and its derivatives by the two operands.
_Term = tuple[jax.Array, ArrayLike, ArrayLike]


def _division(a: jax.Array, b: jax.Array, is_broadcast: bool) -> _Term:
    # XLA would multiply by the reciprocal of a broadcast, which can be subnormal.
    divisor = unfoldable(b, beside=a) if is_broadcast else b
    # Dividing twice, since b * b can overflow where the derivative does not. Negating first keeps
    # XLA from reading the stored quotient as well as a.
    return a / divisor, 1 / b, unfoldable(-a / divisor) / divisor


_OPERATORS: dict[str, Callable[[jax.Array, jax.Array], _Term]] = {
    "add": lambda a, b: (a + b, 1.0, 1.0),
    "subtract": lambda a, b: (a - b, 1.0, -1.0),
    "multiply": lambda a, b: (a * b, b, a),
}


def _scaled(x: jax.Array, scale: float, is_hidden: bool) -> jax.Array:
    if scale != 1:
        return unfoldable(scale * unfoldable(x))
    return x if is_hidden else unfoldable(x)


def _formula(
    spec: ArithmeticSpec, are_hidden: tuple[bool, bool], a: jax.Array, b: jax.Array
) -> _Term:
    a = _scaled(a, spec.primary_scale, are_hidden[0])
    b = _scaled(b, spec.secondary_scale, are_hidden[1])
    if spec.name == "divide":
        z, by_a, by_b = _division(a, b, is_broadcast=are_hidden[1])
    else:
        z, by_a, by_b = _OPERATORS[spec.name](a, b)
    z = unfoldable(z) + spec.bias if spec.bias else z
    term = z, by_a * spec.primary_scale, by_b * spec.secondary_scale
    for limit, reaches in (spec.minimum, jnp.less_equal), (spec.maximum, jnp.greater_equal):
        if limit is not None:
            flat = reaches(z, limit)
            value, by_a, by_b = term
            term = jnp.where(flat, limit, value), jnp.where(flat, 0, by_a), jnp.where(flat, 0, by_b)
    return term


def arithmetic(spec: ArithmeticSpec, inputs: ArithmeticInputs) -> jax.Array:
    a, b = (x.astype(spec.real) for x in inputs)
    full = jnp.broadcast_shapes(a.shape, b.shape)
    if spec.name == "subtract" and b.shape != full:
        # b's gradient is then negated after its sum, which a CPU does up to twice as fast.
        spec, b = dataclasses.replace(spec, name="add"), -b
    # A broadcast hides an operand from XLA's algebra. Comparing one for a select would cost a
    # pass for the mask.
    are_hidden = a.shape != full, b.shape != full
    # Without a constant of ours, or a single number, that algebra has nothing to gather.
    is_bare = spec.primary_scale == spec.secondary_scale == 1 and spec.name != "divide"
    if is_bare and a.size != 1 and b.size != 1:
        are_hidden = True, True
    formula = functools.partial(_formula, spec, are_hidden)
    a, b = (fill_short_last_axes(x, full) for x in (a, b))
    if spec.slopes and all(spec.slopes):
        return with_slopes(lambda a, b: formula(a, b)[0], spec.slopes, a, b).astype(spec.dtype)
    return with_derivatives(formula, a, b).astype(spec.dtype)
