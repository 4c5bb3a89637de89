"""Lets a reference treat zeros, infinities and NaN as the kernels do.

Autodiff multiplies a zero cotangent by the derivative of an element that was dropped, which may be
NaN. Here zero times anything is zero, in derivatives of every order and in both modes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, mlir
from jax.typing import ArrayLike

from .arrays import total
from .primitive import broadcast_together, define_elementwise_batching, new_primitive

# This is a primitive because JAX cannot transpose a function that compares a tangent with zero.
_times_p = new_primitive("jaxmps_times")


def times(coefficient: ArrayLike, value: ArrayLike) -> jax.Array:
    """A product that is 0 whenever the coefficient is. Pass a tangent as the coefficient."""
    return _times_p.bind(*broadcast_together(coefficient, value), either=False)[0]


def product_or_zero(coefficient: ArrayLike, value: ArrayLike) -> jax.Array:
    """Like `times`, and also 0 whenever the value is."""
    return _times_p.bind(*broadcast_together(coefficient, value), either=True)[0]


def varied(tangents: NamedTuple) -> dict[str, jax.Array]:
    """The tangents that are not known to be zero, by name."""
    return {n: t for n, t in tangents._asdict().items() if not isinstance(t, SymbolicZero | None)}


@_times_p.def_abstract_eval
def _result_types(coefficient: ShapedArray, value: ShapedArray, either: bool) -> list[ShapedArray]:
    return [coefficient.update(weak_type=False)]


def _evaluate(coefficient: jax.Array, value: jax.Array, either: bool) -> list[jax.Array]:
    # Comparing a broadcast cotangent by itself would cost XLA a launch and an array of flags.
    decisive = jnp.where(value == 0, 0, coefficient) if either else coefficient
    return [jnp.where(decisive == 0, 0, coefficient * value)]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], either: bool
) -> tuple[list[jax.Array], list[jax.Array]]:
    pairs = zip(tangents, reversed(primals), strict=True)
    terms = [product_or_zero(t, other) for t, other in pairs if not isinstance(t, ad.Zero)]
    return _times_p.bind(*primals, either=either), [total(terms)]


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], _: ad.UndefinedPrimal, value: jax.Array, either: bool
) -> list[jax.Array | None]:
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    return [*_times_p.bind(cotangent, value, either=either), None]


ad.primitive_jvps[_times_p] = _jvp
ad.primitive_transposes[_times_p] = _transpose
define_elementwise_batching(_times_p)
mlir.register_lowering(_times_p, mlir.lower_fun(_evaluate))


def with_derivatives(formula: Callable[..., Sequence[ArrayLike]], *args: jax.Array) -> jax.Array:
    """Applies an elementwise formula that returns its value and then each partial derivative."""

    def part(index: int, *args: jax.Array) -> jax.Array:
        return broadcast_together(formula(*args)[index], *args)[0]

    def derivative(index: int, *args: jax.Array) -> jax.Array:
        return pointwise(functools.partial(part, index + 1), *args)

    return _chain(functools.partial(part, 0), derivative, args)


def pointwise(function: Callable[..., jax.Array], *args: jax.Array) -> jax.Array:
    """Applies an elementwise function, whose derivatives JAX works out."""

    def by_autodiff(index: int, *args: jax.Array) -> jax.Array:
        def of_one(x: jax.Array) -> jax.Array:
            return function(*args[:index], x, *args[index + 1 :])

        return jax.jvp(of_one, (args[index],), (jnp.ones_like(args[index]),))[1]

    def derivative(index: int, *args: jax.Array) -> jax.Array:
        return pointwise(functools.partial(by_autodiff, index), *args)

    return _chain(function, derivative, args)


def _chain(
    function: Callable[..., jax.Array],
    derivative: Callable[..., ArrayLike],
    args: Sequence[jax.Array],
) -> jax.Array:
    """Applies the function, with `derivative(i, *args)` as its i-th partial derivative."""
    differentiable = jax.custom_jvp(lambda *args: function(*args))

    @functools.partial(differentiable.defjvp, symbolic_zeros=True)
    def chain_rule(
        primals: Sequence[jax.Array], tangents: Sequence[jax.Array | SymbolicZero]
    ) -> tuple[jax.Array, jax.Array]:
        terms = [
            product_or_zero(tangent, derivative(index, *primals))
            for index, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero)
        ]
        return differentiable(*primals), total(terms)

    return differentiable(*broadcast_together(*args))


@jax.custom_jvp
def known_as(known: jax.Array, computed: jax.Array) -> jax.Array:
    """Has the value of `known` and the derivatives of `computed`, which must be equal to it."""
    return known


known_as.defjvp(lambda primals, tangents: (known_as(*primals), tangents[1]))
