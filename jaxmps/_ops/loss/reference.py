"""The losses in plain JAX: their specification, and the source of higher derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .spec import COSINE, SOFTMAX, LossInputs, LossOutputs, LossSpec, SoftmaxSaved

_Saved = SoftmaxSaved[jax.Array]


@jax.custom_jvp
def _derivative_only(coefficient: jax.Array, derivative: jax.Array) -> jax.Array:
    """Zero, with the derivative that `coefficient * derivative` has by the coefficient."""
    return jnp.zeros_like(coefficient * derivative)


_derivative_only.defjvps(lambda tangent, _, coefficient, derivative: tangent * derivative, None)


def _times(
    coefficient: jax.Array, function: Callable[..., jax.Array], *args: jax.Array
) -> jax.Array:
    """`coefficient * function(*args)`, in which a zero wins over infinity and NaN.

    Where it does, the function is given harmless arguments, or its derivative would be 0 * NaN.
    """
    raw = function(*map(lax.stop_gradient, args))
    singular = (coefficient == 0) & ~jnp.isfinite(raw)
    value = coefficient * function(*(jnp.where(singular, 0.5, arg) for arg in args))
    return jnp.where(singular, 0, value) + _derivative_only(
        coefficient, jnp.where(singular, raw, 0)
    )


def _sigmoid_cross_entropy(spec: LossSpec, y: jax.Array, t: jax.Array) -> jax.Array:
    t = t * (1 - spec.smoothing) + spec.smoothing / 2
    # Each branch is the whole function, so that derivatives at 0 are right to any order.
    positive = y >= 0
    linear = _times(jnp.where(positive, 1 - t, -t), jnp.positive, y)
    return linear + jnp.log1p(jnp.exp(jnp.where(positive, -y, y)))


def _hinge(spec: LossSpec, y: jax.Array, t: jax.Array) -> jax.Array:
    margin = 1 - (2 * t - 1) * y
    return jnp.where(margin <= 0, 0, margin)


def _huber(spec: LossSpec, y: jax.Array, t: jax.Array) -> jax.Array:
    gap = y - t
    derivative = jnp.where(jnp.abs(gap) > spec.delta, spec.delta * jnp.sign(gap), gap)
    return derivative * (gap - derivative / 2)


def _log(spec: LossSpec, y: jax.Array, t: jax.Array) -> jax.Array:
    return -_times(t, jnp.log, y + spec.epsilon) - _times(1 - t, jnp.log, (1 - y) + spec.epsilon)


_ELEMENTWISE: dict[str, Callable[[LossSpec, jax.Array, jax.Array], jax.Array]] = {
    "mean_absolute_error": lambda spec, y, t: jnp.sign(y - t) * (y - t),
    "mean_squared_error": lambda spec, y, t: jnp.square(y - t),
    "sigmoid_cross_entropy": _sigmoid_cross_entropy,
    "categorical_cross_entropy": lambda spec, y, t: -_times(t, jnp.log, y),
    "hinge": _hinge,
    "huber": _huber,
    "log": _log,
    "kl_divergence": lambda spec, y, t: _times(t, lambda y, t: jnp.log(t) - y, y, t),
}


def _conclude(spec: LossSpec, terms: jax.Array, counted: ArrayLike) -> LossOutputs[jax.Array]:
    if not spec.summed:
        return LossOutputs(terms)
    divisor = jnp.broadcast_to(counted, terms.shape).astype(spec.real).sum()
    return LossOutputs(terms.sum(), divisor if spec.counts else None)


def elementwise(spec: LossSpec, inputs: LossInputs[jax.Array]) -> LossOutputs[jax.Array]:
    y, t = jnp.broadcast_arrays(*(x.astype(spec.real) for x in inputs[:2]))
    if inputs.weights is None:
        return _conclude(spec, _ELEMENTWISE[spec.kind](spec, y, t), True)
    w = jnp.broadcast_to(inputs.weights.astype(spec.real), y.shape)
    return _conclude(
        spec, _times(w, lambda y, t: _ELEMENTWISE[spec.kind](spec, y, t), y, t), w != 0
    )


def _softmax_terms(spec: LossSpec, y: jax.Array, a: jax.Array) -> tuple[jax.Array, _Saved]:
    """The terms for the products `a` of labels and class weights, and what is saved of them."""
    axis = spec.channel_axis
    lowest = jnp.finfo(spec.real).min
    maximum = lax.stop_gradient(y).max(axis, keepdims=True, initial=lowest)
    exponentials = jnp.exp(y - maximum).sum(axis, keepdims=True)
    terms = _times(a, jnp.positive, (maximum - y) + jnp.log(exponentials)).sum(axis)
    mass = a.sum(axis, keepdims=True)
    ratio = jnp.where(mass == 0, 0, mass / exponentials)
    return terms, SoftmaxSaved(maximum.squeeze(axis), ratio.squeeze(axis))


def over_classes(
    spec: LossSpec, inputs: LossInputs[jax.Array]
) -> tuple[LossOutputs[jax.Array], _Saved | None]:
    """Softmax cross entropy or cosine distance, and the two numbers saved for each position."""
    assert spec.kind in (SOFTMAX, COSINE)
    axis, y = spec.channel_axis, inputs.predictions.astype(spec.real)
    shape, classes = spec.terms_shape(y.shape), y.shape[axis]
    ignored = invalid = jnp.zeros(shape, bool)
    if jnp.issubdtype(inputs.labels.dtype, jnp.integer):
        if spec.ignore_index is not None:
            ignored = inputs.labels == spec.ignore_index
        invalid = ~ignored & ((inputs.labels < 0) | (inputs.labels >= classes))
        t = jnp.expand_dims(inputs.labels, axis) == lax.broadcasted_iota("int32", y.shape, axis)
    else:
        t = inputs.labels
    a = t.astype(spec.real) * (1 - spec.smoothing) + spec.smoothing / max(classes, 1)
    w = jnp.ones(shape, spec.real) if inputs.weights is None else inputs.weights.astype(spec.real)
    w = jnp.where(ignored, 0, w)
    counted = ~ignored if spec.counts == "terms" else w != 0
    unused = w == 0
    if inputs.class_weights is not None:
        class_weights = jnp.broadcast_to(inputs.class_weights.astype(spec.real), y.shape)
        a = _times(class_weights, jnp.positive, a)
        weighted = (class_weights != 0).sum(axis)
        invalid &= weighted != 0
        counted = counted if spec.counts == "terms" else jnp.where(ignored, 0, weighted)

    def terms_of(y: jax.Array, a: jax.Array, invalid: jax.Array) -> tuple[jax.Array, _Saved | None]:
        if spec.kind == COSINE:
            return 1 - (y * a).sum(axis), None
        # A product, so that the gradient is NaN too, at every class.
        poison = jnp.where(invalid, jnp.nan, 1).astype(spec.real)
        terms, (maximum, ratio) = _softmax_terms(spec, y, a)
        return terms * poison, SoftmaxSaved(maximum, ratio * poison)

    # A position that counts for nothing may hold anything: give it harmless numbers.
    raw, saved = terms_of(lax.stop_gradient(y), lax.stop_gradient(a), invalid)
    singular = unused & ~jnp.isfinite(raw)
    blank = jnp.expand_dims(singular, axis)
    if spec.kind == SOFTMAX:
        unlabelled = jnp.expand_dims((a == 0).all(axis) & ~invalid, axis)
        y = jnp.where(unlabelled & ~jnp.isfinite(y).all(axis, keepdims=True), 0, y)
    terms, _ = terms_of(jnp.where(blank, 0, y), jnp.where(blank, 0, a), invalid & ~singular)
    terms = jnp.where(singular, 0, w * terms) + _derivative_only(
        w, jnp.where(singular & ~ignored, raw, 0)
    )
    return _conclude(spec, terms, counted), saved
