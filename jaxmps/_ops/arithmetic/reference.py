"""Arithmetic in plain JAX: its specification, and the source of higher derivatives."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .spec import ArithmeticInputs, ArithmeticSpec


@jax.custom_jvp
def _quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    return a / b


@functools.partial(_quotient.defjvp, symbolic_zeros=True)
def _quotient_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array | SymbolicZero, ...]
) -> tuple[jax.Array, jax.Array]:
    # JAX's own rule squares b, which overflows where the derivative does not. So does XLA, if it
    # sees two divisions by b.
    (a, b), (da, db) = primals, tangents
    ratio = _quotient(a, b)
    terms = [] if isinstance(da, SymbolicZero) else [da / b]
    terms += [] if isinstance(db, SymbolicZero) else [-ratio * _quotient(jnp.ones_like(b), b) * db]
    return ratio, functools.reduce(operator.add, terms)


_OPERATORS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _quotient,
}


def arithmetic(spec: ArithmeticSpec, inputs: ArithmeticInputs) -> jax.Array:
    a, b = jnp.broadcast_arrays(*(x.astype(spec.real) for x in inputs))
    z = _OPERATORS[spec.name](spec.primary_scale * a, spec.secondary_scale * b) + spec.bias
    if spec.minimum is not None:
        z = jnp.where(z <= spec.minimum, spec.minimum, z)
    if spec.maximum is not None:
        z = jnp.where(z >= spec.maximum, spec.maximum, z)
    return z.astype(spec.dtype)
