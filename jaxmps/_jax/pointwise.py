"""What a reference needs to treat zeros, infinities and NaN as the kernels do.

Autodiff multiplies a zero cotangent by the derivative of an element that was dropped, which may be
NaN. Here a zero wins, in derivatives of every order and in both modes.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, mlir
from jax.typing import ArrayLike

from .primitive import define_batching, new_primitive
from .sharding import vary_together

# A primitive, because JAX cannot transpose a function that compares a tangent with zero.
_times_p = new_primitive("jaxmps_times")


def _alike(*operands: ArrayLike) -> list[jax.Array]:
    dtype = jnp.result_type(*operands)
    return vary_together(jnp.broadcast_arrays(*(jnp.asarray(x, dtype) for x in operands)))


def times(coefficient: ArrayLike, value: ArrayLike) -> jax.Array:
    """A product that is 0 whenever the coefficient is. A tangent may only be the coefficient."""
    return _times_p.bind(*_alike(coefficient, value), either=False)[0]


def product_or_zero(coefficient: ArrayLike, value: ArrayLike) -> jax.Array:
    """Like `times`, and also 0 whenever the value is."""
    return _times_p.bind(*_alike(coefficient, value), either=True)[0]


def total(terms: Sequence[jax.Array]) -> jax.Array:
    """Unlike `sum`, this adds no constant to a tangent."""
    return functools.reduce(operator.add, terms)


def varied(tangents: NamedTuple) -> dict[str, jax.Array]:
    """Those that are not known to be zero, by name."""
    return {n: t for n, t in tangents._asdict().items() if not isinstance(t, SymbolicZero | None)}


@_times_p.def_abstract_eval
def _result_types(coefficient: ShapedArray, value: ShapedArray, either: bool) -> list[ShapedArray]:
    return [coefficient.update(weak_type=False)]


def _evaluate(coefficient: jax.Array, value: jax.Array, either: bool) -> list[jax.Array]:
    # Compared by itself, a broadcast cotangent would cost XLA a launch and an array of flags.
    decisive = jnp.where(value == 0, 0, coefficient) if either else coefficient
    return [jnp.where(decisive == 0, 0, coefficient * value)]


def _evaluate_on_gpu(coefficient: jax.Array, value: jax.Array, either: bool) -> list[jax.Array]:
    """Compares neither factor by itself, as both may be broadcasts. That would slow a CPU."""
    if not either:
        return _evaluate(coefficient, value, either)
    product = coefficient * value
    first, second = (jnp.where(product == product, 1, x) == 0 for x in (coefficient, value))
    return [jnp.where(first | second, 0, product)]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], either: bool
) -> tuple[list[jax.Array], list[jax.Array]]:
    pairs = zip(tangents, reversed(primals), strict=True)
    terms = [product_or_zero(t, other) for t, other in pairs if not isinstance(t, ad.Zero)]
    return _times_p.bind(*primals, either=either), [total(terms)]


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], _: object, value: jax.Array, either: bool
) -> list[jax.Array | None]:
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    return [*_times_p.bind(cotangent, value, either=either), None]


def _batch_first(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    pairs = zip(operands, axes, strict=True)
    return _alike(*(x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs))


ad.primitive_jvps[_times_p] = _jvp
ad.primitive_transposes[_times_p] = _transpose
define_batching(
    _times_p, lambda x, axes, either: _times_p.bind(*_batch_first(x, axes), either=either)
)
mlir.register_lowering(_times_p, mlir.lower_fun(_evaluate))
mlir.register_lowering(_times_p, mlir.lower_fun(_evaluate_on_gpu), platform="cuda")


def with_derivatives(formula: Callable[..., Sequence[ArrayLike]], *args: jax.Array) -> jax.Array:
    """Applies an elementwise formula that gives its value, then its derivative by each argument."""

    def part(index: int, *args: jax.Array) -> jax.Array:
        return _alike(formula(*args)[index], *args)[0]

    def derivative(index: int, *args: jax.Array) -> jax.Array:
        return pointwise(functools.partial(part, index + 1), *args)

    return _chain(functools.partial(part, 0), derivative, args)


def with_slopes(
    function: Callable[..., jax.Array], slopes: Sequence[float], *args: jax.Array
) -> jax.Array:
    """Applies an elementwise function whose derivatives are finite constants other than 0.

    No zero has to win, so XLA can sum a cotangent where it lies.
    """
    return _chain(function, lambda index, *_: slopes[index], args, operator.mul)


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
    multiply: Callable[[jax.Array, ArrayLike], jax.Array] = product_or_zero,
) -> jax.Array:
    differentiable = jax.custom_jvp(lambda *args: function(*args))

    @functools.partial(differentiable.defjvp, symbolic_zeros=True)
    def chain_rule(
        primals: Sequence[jax.Array], tangents: Sequence[jax.Array | SymbolicZero]
    ) -> tuple[jax.Array, jax.Array]:
        terms = [
            multiply(tangent, derivative(index, *primals))
            for index, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero)
        ]
        return differentiable(*primals), total(terms)

    return differentiable(*_alike(*args))


_unfoldable_p = new_primitive("jaxmps_unfoldable")


def unfoldable(x: jax.Array, beside: jax.Array | None = None) -> jax.Array:
    """x, hidden from XLA's algebra.

    That would gather constants, turning (1 - y) + 1e-8 into 1 - y, and would turn (a / b) / b into
    a / (b * b). A broadcast x is hidden more cheaply `beside` a full array of its shape, but is
    then wrong wherever that array is NaN.
    """
    return _unfoldable_p.bind(x, *([] if beside is None else [beside]))[0]


def _hide_by_select(*operands: jax.Array) -> list[jax.Array]:
    x, compared = operands[0], operands[-1]
    return [jnp.where(compared == compared, x, -x)]


def _unfoldable_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero]
) -> tuple[list[jax.Array], list[jax.Array | ad.Zero]]:
    tangent = tangents[0] if isinstance(tangents[0], ad.Zero) else unfoldable(tangents[0])
    return _unfoldable_p.bind(*primals), [tangent]


_unfoldable_p.def_abstract_eval(lambda x, *_: [x])
ad.deflinear2(_unfoldable_p, lambda cotangents, _: _unfoldable_p.bind(*cotangents))
ad.primitive_jvps[_unfoldable_p] = _unfoldable_jvp  # it is not linear in `beside`
define_batching(_unfoldable_p, lambda x, axes: _unfoldable_p.bind(*_batch_first(x, axes)))
# A select is something that every platform has, and that fuses. On a CPU it can slow a loop
# threefold, and there XLA drops barriers after its algebra, in time to fuse.
mlir.register_lowering(_unfoldable_p, mlir.lower_fun(_hide_by_select))
mlir.register_lowering(
    _unfoldable_p, mlir.lower_fun(lambda x, *_: [lax.optimization_barrier(x)]), platform="cpu"
)


def _identity(name: str, hides: Mapping[str | None, bool]) -> Callable[[jax.Array], jax.Array]:
    """One that becomes a select, on some platforms. None stands for all the others."""
    primitive = new_primitive(name)
    primitive.def_abstract_eval(lambda x: [x])
    ad.deflinear2(primitive, lambda cotangents, _: primitive.bind(*cotangents))
    define_batching(primitive, lambda x, axes: primitive.bind(*_batch_first(x, axes)))
    for platform, is_hidden in hides.items():
        rule = mlir.lower_fun(_hide_by_select if is_hidden else lambda x: [x])
        mlir.register_lowering(primitive, rule, platform)
    return lambda x: primitive.bind(x)[0]


# For a tangent that is to be multiplied. Transposed, it parts the product from its sum: on a CPU,
# XLA would fuse the two into chains long enough to lose the fifth digit.
parted = _identity("jaxmps_parted", {"cpu": True, None: False})
_distinct = _identity("jaxmps_distinct", {"cpu": False, None: True})
# For a small operand of work that a GPU should repeat, and other processors share.
again_on_gpu = _identity("jaxmps_again_on_gpu", {"cuda": True, None: False})


def anew(x: jax.Array, uses: int = 1) -> jax.Array:
    """A small x, for work that repeats what that many earlier uses did with it.

    MLX would merge the repeats, and then store their full-size result to share it.
    """
    return anew(_distinct(x), uses - 1) if uses else x


@jax.custom_jvp
def known_as(known: jax.Array, computed: jax.Array) -> jax.Array:
    """The value that is known already. Only its derivatives need the computation."""
    return known


known_as.defjvp(lambda primals, tangents: (known_as(*primals), tangents[1]))
