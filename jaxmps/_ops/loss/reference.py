"""The losses in plain JAX: their specification, and the source of higher derivatives.

First derivatives are written out as in the kernels, so that the two agree at infinities and NaN.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from ..._jax.arrays import total
from ..._jax.pointwise import known_as, pointwise, product_or_zero, times, with_derivatives
from ..._jax.workarounds import cse_barrier, simplification_barrier
from .spec import (
    COSINE,
    SOFTMAX,
    LossInputs,
    LossOutputs,
    LossSpec,
    SoftmaxSaved,
    has_indices,
)

_Saved = SoftmaxSaved[jax.Array]
# A value, and its derivatives by the prediction and the label.
_Term = tuple[jax.Array, jax.Array, jax.Array]


def _of_gap(value: jax.Array, derivative: jax.Array) -> _Term:
    return value, derivative, -derivative


def _sigmoid_cross_entropy(spec: LossSpec, y: jax.Array, t: jax.Array) -> _Term:
    # Each branch is the whole function, so that derivatives at 0 are right to any order.
    positive = y >= 0
    small = jnp.exp(jnp.where(positive, -y, y))
    lesser = small / (1 + small)
    wrong = jnp.where(positive, 1 - t, t) * (1 - spec.smoothing) + spec.smoothing / 2
    linear = jnp.where(positive, wrong, -wrong)
    by_y = linear + jnp.where(positive, -lesser, lesser)
    return times(linear, y) + jnp.log1p(small), by_y, (spec.smoothing - 1) * y


def _categorical_cross_entropy(spec: LossSpec, y: jax.Array, t: jax.Array) -> _Term:
    return times(t, -jnp.log(y)), times(t, -1 / y), -jnp.log(y)


def _hinge(spec: LossSpec, y: jax.Array, t: jax.Array) -> _Term:
    side = 2 * t - 1
    margin = 1 - side * y
    active = jnp.where(margin > 0, 1, jnp.where(margin <= 0, 0, margin))
    return jnp.where(margin < 0, 0, margin), times(active, -side), times(active, -2 * y)


def _huber(spec: LossSpec, y: jax.Array, t: jax.Array) -> _Term:
    gap, delta = y - t, spec.delta
    derivative = jnp.where(gap > delta, delta, jnp.where(gap < -delta, -delta, gap))
    return _of_gap(derivative * (gap - derivative / 2), derivative)


def _log_near_one(value: jax.Array, excess: jax.Array) -> jax.Array:
    """`excess` is value - 1, with the digits that rounding took from a value near 1."""
    lost = excess - (simplification_barrier(value) - 1)
    return jnp.log(value) + jnp.where(jnp.abs(excess) < 0.5, lost, 0)


def _log(spec: LossSpec, y: jax.Array, t: jax.Array) -> _Term:
    rest = simplification_barrier(1 - y)
    yes, no = y + spec.epsilon, rest + spec.epsilon
    log_yes, log_no = _log_near_one(yes, spec.epsilon - rest), _log_near_one(no, spec.epsilon - y)
    value = -times(t, log_yes) - times(1 - t, log_no)
    return value, times(1 - t, 1 / no) - times(t, 1 / yes), log_no - log_yes


def _kl_divergence(spec: LossSpec, y: jax.Array, t: jax.Array) -> _Term:
    gap = jnp.log(t) - y
    return times(t, gap), -t, gap + 1


_ELEMENTWISE: dict[str, Callable[[LossSpec, jax.Array, jax.Array], _Term]] = {
    "mean_absolute_error": lambda spec, y, t: _of_gap(jnp.abs(y - t), jnp.sign(y - t)),
    "mean_squared_error": lambda spec, y, t: _of_gap(jnp.square(y - t), 2 * (y - t)),
    "sigmoid_cross_entropy": _sigmoid_cross_entropy,
    "categorical_cross_entropy": _categorical_cross_entropy,
    "hinge": _hinge,
    "huber": _huber,
    "log": _log,
    "kl_divergence": _kl_divergence,
}


def conclude(spec: LossSpec, terms: jax.Array, counted: ArrayLike) -> LossOutputs[jax.Array]:
    if not spec.summed:
        return LossOutputs(terms)
    divisor = jnp.broadcast_to(counted, terms.shape).astype(spec.real).sum()
    return LossOutputs(terms.sum(), divisor if spec.counts else None)


def elementwise(spec: LossSpec, inputs: LossInputs[jax.Array]) -> LossOutputs[jax.Array]:
    def formula(y: jax.Array, t: jax.Array) -> _Term:
        return _ELEMENTWISE[spec.kind](spec, simplification_barrier(y), simplification_barrier(t))

    terms = with_derivatives(formula, *(x.astype(spec.real) for x in inputs[:2]))
    if inputs.weights is None:
        return conclude(spec, terms, True)
    w = inputs.weights.astype(spec.real)
    return conclude(spec, times(w, terms), w != 0)


class _Softmax(NamedTuple):
    """Logits, and what is saved of them. All keep the axis of the classes."""

    y: jax.Array
    maximum: jax.Array
    other_exps: jax.Array


def _measure(spec: LossSpec, y: jax.Array, one_hot: jax.Array | None) -> _Softmax:
    """Without derivatives. `other_exps` must be exact only beside a confident prediction."""
    y, axis = lax.stop_gradient(y), spec.channel_axis
    maximum = y.max(axis, keepdims=True, initial=jnp.finfo(y.dtype).min)
    e = jnp.exp(y - maximum)
    if one_hot is not None:
        # If the label's logit is not the largest, the term is too large to need them.
        return _Softmax(y, maximum, (e - one_hot.astype(e.dtype)).sum(axis, keepdims=True))
    # This drops the 1 of each largest logit. The rough sum says whether there was just one: XLA may
    # even compute y cse_barrier for each use, with other rounding, so that none equals the maximum.
    rough = e.sum(axis, keepdims=True) - 1
    exact = (e - jnp.floor(e)).sum(axis, keepdims=True)
    return _Softmax(y, maximum, jnp.where(jnp.abs(exact - rough) < 0.5, exact, rough))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _maximum(axis: int, y: jax.Array, known: jax.Array) -> jax.Array:
    return known


@_maximum.defjvp
def _maximum_jvp(
    axis: int, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, object]
) -> tuple[jax.Array, jax.Array]:
    # Any tangent would do, since a softmax ignores shifts. This one keeps a confident row's small
    # second derivatives from cancelling, and unlike JAX's own it is finite beside NaN.
    largest = primals[0] == primals[1]
    count = jnp.maximum(largest.sum(axis, keepdims=True), 1).astype(primals[1].dtype)
    tangent = jnp.where(largest, tangents[0], 0).sum(axis, keepdims=True) / count
    return _maximum(axis, *primals), tangent


def _with_derivatives(axis: int, known: _Softmax) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The logits less their maximum, the exponentials of those, and `other_exps`."""
    gaps = known.y - _maximum(axis, known.y, cse_barrier(known.maximum))
    exponentials = pointwise(jnp.exp, gaps)
    return gaps, exponentials, known_as(known.other_exps, exponentials.sum(axis, keepdims=True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cross_entropy(
    axis: int, known: _Softmax, a: jax.Array, mass: jax.Array | None, index: jax.Array | None
) -> jax.Array:
    """`a` is the labels times the class weights, and `mass` its sum unless that is 1.

    If `a` is one-hot, `index` says where.
    """
    y, maximum, other_exps = known
    if index is None:
        linear = times(a, simplification_barrier(maximum) - y).sum(axis, keepdims=True)
    else:
        linear = maximum - jnp.take_along_axis(y, index, axis, mode="clip")
    logarithm = jnp.log1p(other_exps) if mass is None else times(mass, jnp.log1p(other_exps))
    return (linear + logarithm).squeeze(axis)


def _by_logits(
    e: jax.Array, a: jax.Array, other_exps: jax.Array, mass: jax.Array | None = None
) -> jax.Array:
    if mass is not None:
        # With no label, a row may hold anything.
        e, other_exps = times(mass, e), jnp.where((mass == 0) & ~(other_exps > -1), 0, other_exps)
    return ((e - a) - a * other_exps) / (1 + other_exps)


@functools.partial(_cross_entropy.defjvp, symbolic_zeros=True)
def _cross_entropy_jvp(
    axis: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    (known, a, mass, _), ((dy, *_), da, *_) = primals, tangents
    gaps, exponentials, other_exps = _with_derivatives(axis, known)
    terms = []
    if not isinstance(dy, SymbolicZero):
        masses = [] if mass is None else [known_as(mass, a.sum(axis, keepdims=True))]
        terms.append(times(dy, pointwise(_by_logits, exponentials, a, other_exps, *masses)))
    if not isinstance(da, SymbolicZero):
        terms.append(times(da, pointwise(jnp.log1p, other_exps) - gaps))
    return _cross_entropy(axis, *primals), total(terms).sum(axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _logarithm(axis: int, known: _Softmax) -> jax.Array:
    """The log-sum-exp, less a maximum that counts as a constant."""
    return jnp.log1p(known.other_exps).squeeze(axis)


@_logarithm.defjvp
def _logarithm_jvp(
    axis: int, primals: tuple[_Softmax], tangents: tuple[_Softmax]
) -> tuple[jax.Array, jax.Array]:
    _, exponentials, other_exps = _with_derivatives(axis, *primals)
    softmax = pointwise(lambda e, other_exps: e / (1 + other_exps), exponentials, other_exps)
    return _logarithm(axis, *primals), times(tangents[0].y, softmax).sum(axis)


def _capped(spec: LossSpec, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """And the derivative, in a form that keeps its digits where it is small."""
    cap = spec.soft_cap
    assert cap is not None
    e = jnp.exp(jnp.where(y >= 0, -y, y) * (2 / cap))
    value = jnp.where(y == -jnp.inf, spec.capped_minus_infinity, cap * jnp.tanh(y / cap))
    return value, 4 * e / jnp.square(1 + e)


def stand_in(shape: tuple[int, ...]) -> jax.Array:
    """For predictions that do not exist, where only their shape matters."""
    return cast(jax.Array, jax.ShapeDtypeStruct(shape, "float32"))


def _ignored(spec: LossSpec, inputs: LossInputs[jax.Array]) -> jax.Array:
    if spec.ignore_index is None:
        return jnp.zeros(spec.terms_shape(inputs.predictions.shape), bool)
    return inputs.labels == spec.ignore_index


def position_weights(spec: LossSpec, inputs: LossInputs[jax.Array]) -> jax.Array:
    w = jnp.ones((), spec.real) if inputs.weights is None else inputs.weights.astype(spec.real)
    return jnp.where(_ignored(spec, inputs), 0, w)


def counted(
    spec: LossSpec,
    inputs: LossInputs[jax.Array],
    total: Callable[[jax.Array], jax.Array] = lambda own: own,
) -> jax.Array:
    """Whether each position adds 1 to the divisor. Only the predictions' shape matters.

    `total` sums over the shards of the classes.
    """
    if spec.counts != "weights":
        return ~_ignored(spec, inputs)
    has_weight = position_weights(spec, inputs) != 0
    if inputs.class_weights is None:
        return has_weight
    has_class = total((inputs.class_weights != 0).sum(spec.channel_axis)) != 0
    return has_weight & has_class


def invalid_indices(
    spec: LossSpec,
    inputs: LossInputs[jax.Array],
    all_classes: int | None = None,
    total: Callable[[jax.Array], jax.Array] = lambda own: own,
) -> jax.Array:
    """The positions whose class index is out of range, unless ignored or without class weights.

    If the classes are sharded, there are `all_classes` in all, and `total` sums over the shards.
    """
    classes = all_classes or inputs.predictions.shape[spec.channel_axis]
    ignored = _ignored(spec, inputs)
    if not has_indices(inputs) or not spec.checks_indices:
        return jnp.zeros_like(ignored)
    invalid = ~ignored & ((inputs.labels < 0) | (inputs.labels >= classes))
    if inputs.class_weights is None:
        return invalid
    return invalid & (total((inputs.class_weights != 0).sum(spec.channel_axis)) != 0)


def _one_hot(spec: LossSpec, inputs: LossInputs[jax.Array], indices: jax.Array) -> jax.Array:
    axis, shape = spec.channel_axis, inputs.predictions.shape
    return jnp.expand_dims(indices, axis) == lax.broadcasted_iota("int32", shape, axis)


def targets(spec: LossSpec, inputs: LossInputs[jax.Array]) -> jax.Array:
    """The smoothed labels, of the predictions' shape, times the class weights."""
    axis, shape, t = spec.channel_axis, inputs.predictions.shape, inputs.labels
    if has_indices(inputs):
        t = _one_hot(spec, inputs, cse_barrier(t))
    t = t.astype(spec.real)
    if spec.smoothing:
        floor = spec.smoothed_floor(shape[axis])
        t = pointwise(lambda t: t * (1 - spec.smoothing) + floor, t)
    return t if inputs.class_weights is None else times(inputs.class_weights.astype(spec.real), t)


def gradient_from_saved(
    spec: LossSpec,
    inputs: LossInputs[jax.Array],
    one_hot: jax.Array,
    saved: _Saved,
    cotangents: LossOutputs[jax.Array],
) -> jax.Array:
    """By logits whose classes are last, and are any of those that `saved` covers."""
    y, slopes = inputs.predictions.astype(spec.real), None
    if spec.soft_cap is not None:
        y, slopes = _capped(spec, y)
    factor = product_or_zero(position_weights(spec, inputs), cotangents.value)[..., None]
    maxima, other_exps, masses = jax.tree.map(lambda x: x[..., None], saved)
    exponentials, a = jnp.exp(y - maxima), targets(spec, inputs._replace(labels=one_hot))
    gradient = times(factor, _by_logits(exponentials, a, other_exps, masses))
    of_logsumexp = [] if cotangents.logarithms is None else [cotangents.logarithms[..., None]]
    if spec.z_loss:
        of_logsumexp.append(
            product_or_zero(factor, 2 * spec.z_loss * (maxima + jnp.log1p(other_exps)))
        )
    if of_logsumexp:
        gradient += times(total(of_logsumexp), exponentials / (1 + other_exps))
    gradient = gradient if slopes is None else product_or_zero(gradient, slopes)
    return gradient.astype(inputs.predictions.dtype)


def _logits(spec: LossSpec, inputs: LossInputs[jax.Array]) -> jax.Array:
    y = inputs.predictions.astype(spec.real)
    if spec.soft_cap is None:
        return y
    return with_derivatives(functools.partial(_capped, spec), y)


def measure(spec: LossSpec, inputs: LossInputs[jax.Array]) -> _Saved:
    """What softmax cross entropy saves for each position."""
    axis, has_masses = spec.channel_axis, spec.has_masses(inputs)
    is_by_label = spec.checks_indices and not (has_masses or spec.z_loss or spec.returns_logsumexp)
    one_hot = _one_hot(spec, inputs, inputs.labels) if is_by_label else None
    maxima, other_exps = (
        x.squeeze(axis) for x in _measure(spec, _logits(spec, inputs), one_hot)[1:]
    )
    spoiled = invalid_indices(spec, inputs) & (position_weights(spec, inputs) != 0)
    saved = SoftmaxSaved(maxima, jnp.where(spoiled, jnp.nan, other_exps))
    if not has_masses:
        return saved
    masses = lax.stop_gradient(targets(spec, inputs)).sum(axis)
    return saved._replace(masses=jnp.where(spoiled | jnp.isinf(masses), jnp.nan, masses))


def resume(
    spec: LossSpec, inputs: LossInputs[jax.Array], saved: _Saved | None
) -> LossOutputs[jax.Array]:
    axis, y, a = spec.channel_axis, _logits(spec, inputs), targets(spec, inputs)
    w, counts = position_weights(spec, inputs), counted(spec, inputs)
    if saved is None:
        return conclude(spec, times(w, 1 - pointwise(jnp.multiply, y, a).sum(axis)), counts)

    maximum, other_exps, mass = jax.tree.map(lambda x: jnp.expand_dims(x, axis), saved)
    known = _Softmax(y, maximum, other_exps)
    is_one_hot = mass is None and not spec.smoothing and y.shape[axis] != 0
    index = jnp.expand_dims(inputs.labels, axis) if is_one_hot else None
    terms = _cross_entropy(axis, known, a, mass, index)
    terms += jnp.where(invalid_indices(spec, inputs), jnp.nan, 0)
    if not spec.z_loss and not spec.returns_logsumexp:
        return conclude(spec, times(w, terms), counts)

    logarithms = _logarithm(axis, known)
    if spec.z_loss:
        terms += z_terms(spec, saved.maxima + logarithms)
    outputs = conclude(spec, times(w, terms), counts)
    if spec.returns_logsumexp:
        outputs = outputs._replace(maxima=saved.maxima, logarithms=logarithms)
    return outputs


def over_classes(
    spec: LossSpec, inputs: LossInputs[jax.Array]
) -> tuple[LossOutputs[jax.Array], _Saved | None]:
    """Softmax cross entropy or cosine distance, and what is saved for each position."""
    assert spec.kind in (SOFTMAX, COSINE)
    saved = measure(spec, inputs) if spec.kind == SOFTMAX else None
    return resume(spec, inputs, saved), saved


def z_terms(spec: LossSpec, logsumexp: jax.Array) -> jax.Array:
    return pointwise(lambda value: spec.z_loss * value * value, logsumexp)


def reduced(
    reduction: str, outputs: LossOutputs[jax.Array], terms_shape: Sequence[int]
) -> jax.Array:
    """The loss that the caller gets."""
    if reduction in ("none", "sum"):
        return outputs.value
    divisor = outputs.divisor
    if divisor is None:
        divisor = jnp.asarray(math.prod(terms_shape) * 1.0, outputs.value.dtype)
    return outputs.value / jnp.maximum(lax.stop_gradient(divisor), 1)
