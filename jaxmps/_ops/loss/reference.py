"""The losses in plain JAX: their specification, and the source of higher derivatives.

First derivatives are written out as in the kernels, so that the two agree at infinities and NaN.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from ..._jax.arrays import total
from ..._jax.pointwise import known_as, pointwise, times, with_derivatives
from ..._jax.workarounds import cse_barrier, simplification_barrier
from .spec import COSINE, Inputs, LossOutputs, LossSpec, Outputs, Statistics, has_indices

# A term, and its derivatives with respect to the prediction y and the label t.
_Term = tuple[jax.Array, jax.Array, jax.Array]


def _of_difference(value: jax.Array, derivative: jax.Array) -> _Term:
    return value, derivative, -derivative


def _sigmoid_cross_entropy(spec: LossSpec, y: jax.Array, t: jax.Array) -> _Term:
    # Each branch is the whole function, so that derivatives at 0 are right to any order.
    positive = y >= 0
    small = jnp.exp(jnp.where(positive, -y, y))
    lesser = small / (1 + small)
    wrong = jnp.where(positive, 1 - t, t) * (1 - spec.smoothing) + spec.smoothing / 2
    linear = jnp.where(positive, wrong, -wrong)
    dy = linear + jnp.where(positive, -lesser, lesser)
    return times(linear, y) + jnp.log1p(small), dy, (spec.smoothing - 1) * y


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
    return _of_difference(derivative * (gap - derivative / 2), derivative)


def _log_near_one(value: jax.Array, excess: jax.Array) -> jax.Array:
    """`excess` is value - 1, which still has the low bits that `value` lost to rounding."""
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
    "mean_absolute_error": lambda spec, y, t: _of_difference(jnp.abs(y - t), jnp.sign(y - t)),
    "mean_squared_error": lambda spec, y, t: _of_difference(jnp.square(y - t), 2 * (y - t)),
    "sigmoid_cross_entropy": _sigmoid_cross_entropy,
    "categorical_cross_entropy": _categorical_cross_entropy,
    "hinge": _hinge,
    "huber": _huber,
    "log": _log,
    "kl_divergence": _kl_divergence,
}


def conclude(spec: LossSpec, terms: jax.Array, counted: ArrayLike) -> Outputs:
    """Sums the weighted terms, if the spec asks for that, and counts the divisor of their mean."""
    if not spec.summed:
        return LossOutputs(terms)
    divisor = jnp.broadcast_to(counted, terms.shape).astype(spec.real).sum()
    return LossOutputs(terms.sum(), divisor if spec.counts else None)


def elementwise(spec: LossSpec, inputs: Inputs) -> Outputs:
    def formula(y: jax.Array, t: jax.Array) -> _Term:
        return _ELEMENTWISE[spec.kind](spec, simplification_barrier(y), simplification_barrier(t))

    terms = with_derivatives(formula, *(x.astype(spec.real) for x in inputs[:2]))
    if inputs.weights is None:
        return conclude(spec, terms, True)
    w = inputs.weights.astype(spec.real)
    return conclude(spec, times(w, terms), w != 0)


class _Softmax(NamedTuple):
    """Logits and their saved statistics. All three keep the axis of the classes."""

    y: jax.Array
    maximum: jax.Array
    other_exps: jax.Array


def _statistics(
    spec: LossSpec, y: jax.Array, one_hot: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the maximum and `other_exps`, which must stay accurate when it is far below 1."""
    y, axis = lax.stop_gradient(y), spec.channel_axis
    maximum = y.max(axis, initial=jnp.finfo(y.dtype).min)
    e = jnp.exp(y - jnp.expand_dims(maximum, axis))
    if one_hot is not None:
        # Subtract the 1 at the label. That is accurate, because the term can only be small when the
        # label has the largest logit.
        return maximum, (e - one_hot.astype(e.dtype)).sum(axis)
    # `exact` drops the 1 of each largest logit, and `rough` shows whether there was just one. There
    # may be ties, or none: XLA may recompute y for each use, with different rounding.
    rough = e.sum(axis) - 1
    exact = (e - jnp.floor(e)).sum(axis)
    return maximum, jnp.where(jnp.abs(exact - rough) < 0.5, exact, rough)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _maximum(axis: int, y: jax.Array, known: jax.Array) -> jax.Array:
    return known


@_maximum.defjvp
def _maximum_jvp(
    axis: int, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Any tangent would do, since a softmax ignores shifts. This one keeps a confident row's small
    # second derivatives from cancelling, and unlike JAX's own it is finite in a row with NaN.
    largest = primals[0] == primals[1]
    count = jnp.maximum(largest.sum(axis, keepdims=True), 1).astype(primals[1].dtype)
    tangent = jnp.where(largest, tangents[0], 0).sum(axis, keepdims=True) / count
    return _maximum(axis, *primals), tangent


def _with_derivatives(axis: int, known: _Softmax) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns y - maximum, its exponential and `other_exps`, as functions of y for autodiff."""
    shifted = known.y - _maximum(axis, known.y, cse_barrier(known.maximum))
    exponentials = pointwise(jnp.exp, shifted)
    return shifted, exponentials, known_as(known.other_exps, exponentials.sum(axis, keepdims=True))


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


def _dlogits(
    e: jax.Array, a: jax.Array, other_exps: jax.Array, mass: jax.Array | None = None
) -> jax.Array:
    if mass is not None:
        # A row whose labels are all 0 may hold anything, even NaN.
        e, other_exps = times(mass, e), jnp.where((mass == 0) & ~(other_exps > -1), 0, other_exps)
    return ((e - a) - a * other_exps) / (1 + other_exps)


_EntropyArguments = tuple[_Softmax, jax.Array, jax.Array | None, jax.Array | None]


@functools.partial(_cross_entropy.defjvp, symbolic_zeros=True)
def _cross_entropy_jvp(
    axis: int, primals: _EntropyArguments, tangents: _EntropyArguments
) -> tuple[jax.Array, jax.Array]:
    (known, a, mass, _), ((dy, *_), da, *_) = primals, tangents
    shifted, exponentials, other_exps = _with_derivatives(axis, known)
    terms = []
    if not isinstance(dy, SymbolicZero):
        masses = [] if mass is None else [known_as(mass, a.sum(axis, keepdims=True))]
        terms.append(times(dy, pointwise(_dlogits, exponentials, a, other_exps, *masses)))
    if not isinstance(da, SymbolicZero):
        terms.append(times(da, pointwise(jnp.log1p, other_exps) - shifted))
    return _cross_entropy(axis, *primals), total(terms).sum(axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _logarithm(axis: int, known: _Softmax) -> jax.Array:
    """The log-sum-exp minus the maximum, which is treated as a constant."""
    return jnp.log1p(known.other_exps).squeeze(axis)


@_logarithm.defjvp
def _logarithm_jvp(
    axis: int, primals: tuple[_Softmax], tangents: tuple[_Softmax]
) -> tuple[jax.Array, jax.Array]:
    _, exponentials, other_exps = _with_derivatives(axis, *primals)
    softmax = pointwise(lambda e, other_exps: e / (1 + other_exps), exponentials, other_exps)
    return _logarithm(axis, *primals), times(tangents[0].y, softmax).sum(axis)


def _capped(spec: LossSpec, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the capped logits, and their derivative in a form that stays accurate when small."""
    cap = spec.soft_cap
    assert cap is not None
    e = jnp.exp(jnp.where(y >= 0, -y, y) * (2 / cap))
    value = jnp.where(y == -jnp.inf, spec.capped_minus_infinity, cap * jnp.tanh(y / cap))
    return value, 4 * e / jnp.square(1 + e)


def _ignored(spec: LossSpec, inputs: Inputs) -> jax.Array:
    if spec.ignore_index is None:
        return jnp.zeros(spec.terms_shape(inputs.predictions.shape), bool)
    return inputs.labels == spec.ignore_index


def position_weights(spec: LossSpec, inputs: Inputs) -> jax.Array:
    """The weights, with 0 at the positions that are ignored."""
    w = jnp.ones((), spec.real) if inputs.weights is None else inputs.weights.astype(spec.real)
    return jnp.where(_ignored(spec, inputs), 0, w)


def counted(
    spec: LossSpec,
    inputs: Inputs,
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
    inputs: Inputs,
    all_classes: int | None = None,
    total: Callable[[jax.Array], jax.Array] = lambda own: own,
) -> jax.Array:
    """Whether each class index is out of range, unless it is ignored or all class weights are 0.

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


def _one_hot(spec: LossSpec, inputs: Inputs, indices: jax.Array) -> jax.Array:
    axis, shape = spec.channel_axis, inputs.predictions.shape
    return jnp.expand_dims(indices, axis) == lax.broadcasted_iota("int32", shape, axis)


def targets(spec: LossSpec, inputs: Inputs) -> jax.Array:
    """The smoothed labels, of the predictions' shape, times the class weights."""
    axis, shape, t = spec.channel_axis, inputs.predictions.shape, inputs.labels
    if has_indices(inputs):
        t = _one_hot(spec, inputs, cse_barrier(t))
    t = t.astype(spec.real)
    if spec.smoothing:
        floor = spec.smoothed_floor(shape[axis])
        t = pointwise(lambda t: t * (1 - spec.smoothing) + floor, t)
    return t if inputs.class_weights is None else times(inputs.class_weights.astype(spec.real), t)


def _logits(spec: LossSpec, inputs: Inputs) -> jax.Array:
    y = inputs.predictions.astype(spec.real)
    if spec.soft_cap is None:
        return y
    return with_derivatives(functools.partial(_capped, spec), y)


def resume(spec: LossSpec, inputs: Inputs, saved: Statistics | None) -> Outputs:
    """Computes the outputs from what `over_classes` saved, which is None for cosine distance."""
    outputs = _differentiable_outputs(spec, inputs, saved)
    if not spec.returns_argmax:
        return outputs
    logits, axis = lax.stop_gradient(inputs.predictions).astype(spec.real), spec.channel_axis
    # XLA's argmax gathers from a mesh's devices, and its maximum drops a NaN on some CPUs. Here a
    # NaN's index is moved below 0, so that one minimum finds the first NaN, or else the first of
    # the largest logits.
    largest, count = logits.max(axis), logits.shape[axis]
    classes = lax.broadcasted_iota("int32", logits.shape, axis)
    ranks = jnp.where(logits == jnp.expand_dims(largest, axis), classes, np.iinfo(np.int32).max)
    first = jnp.where(jnp.isnan(logits), classes - count, ranks).min(axis)
    tops = jnp.where(first < 0, first + count, first)
    return outputs._replace(tops=tops, top_logits=jnp.where(first < 0, jnp.nan, largest))


def _differentiable_outputs(spec: LossSpec, inputs: Inputs, saved: Statistics | None) -> Outputs:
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


def over_classes(spec: LossSpec, inputs: Inputs) -> tuple[Outputs, Statistics | None]:
    """Softmax cross entropy or cosine distance, and what it saves for each position."""
    if spec.kind == COSINE:
        return resume(spec, inputs, None), None
    has_masses = spec.has_masses(inputs)
    one_hot = None
    has_logsumexp = spec.z_loss or spec.returns_logsumexp
    if not has_masses and (spec.rounds_logsumexp or not has_logsumexp):
        # `other_exps` is the sum of the exponentials minus 1, even for a label out of range.
        # Clipping the label gives such a position a 1 to subtract.
        last = inputs.predictions.shape[spec.channel_axis] - 1
        one_hot = _one_hot(spec, inputs, inputs.labels.clip(0, last))
    maxima, other_exps = _statistics(spec, _logits(spec, inputs), one_hot)
    invalid = invalid_indices(spec, inputs) & (position_weights(spec, inputs) != 0)
    saved = Statistics(maxima, jnp.where(invalid, jnp.nan, other_exps))
    if has_masses:
        masses = lax.stop_gradient(targets(spec, inputs)).sum(spec.channel_axis)
        saved = saved._replace(masses=jnp.where(invalid | jnp.isinf(masses), jnp.nan, masses))
    return resume(spec, inputs, saved), saved


def z_terms(spec: LossSpec, logsumexp: jax.Array) -> jax.Array:
    return pointwise(lambda value: spec.z_loss * value * value, logsumexp)
