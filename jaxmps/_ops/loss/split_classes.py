"""Cross entropy whose classes are split over a named axis.

Each shard takes the softmax of its own classes. What that leaves out is itself a cross entropy,
over the shards: its logits are their log-sum-exps, and its labels the sums of theirs. So the shards
exchange four numbers for each position, in one collective.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.pointwise import times
from ..._jax.sharding import take
from . import reference
from .spec import LossInputs, LossOutputs, LossSpec, Targets, has_indices


def _masses(spec: LossSpec, own: LossInputs[jax.Array]) -> jax.Array:
    """Each position's smoothed labels, times the class weights, summed over this shard."""
    if not has_indices(own):
        return reference.targets(spec, own).sum(spec.channel_axis)
    classes = own.predictions.shape[spec.channel_axis]
    by_class = jnp.ones(classes, spec.real)
    if own.class_weights is not None:
        by_class = own.class_weights.reshape(classes).astype(spec.real)
    at_label = jnp.where(own.labels >= 0, take(by_class, jnp.maximum(own.labels, 0)), 0)
    return (1 - spec.smoothing) * at_label + times(spec.smoothed_floor(classes), by_class.sum())


def merged(
    measure: Callable[[LossSpec, Targets], LossOutputs[jax.Array]],
    axis_name: tuple[Hashable, ...],
    shape: tuple[int, ...],
    spec: LossSpec,
    targets: Targets,
) -> LossOutputs[jax.Array]:
    """`measure(spec, targets)` as if it had every shard's logits. `shape` is that of its own."""
    shards, index = math.prod(map(lax.axis_size, axis_name)), lax.axis_index(axis_name)
    classes = shape[spec.channel_axis]
    bare = dataclasses.replace(spec, summed=False, counts=None, ignore_index=None, z_loss=0.0)
    sliced = dataclasses.replace(bare, returns_logsumexp=True, all_classes=shards * classes)
    given = LossInputs(reference.stand_in(shape), *targets)

    own, invalid = targets._replace(weights=None), jnp.asarray(False)
    if has_indices(given):
        labels = targets.labels - index * classes
        own = own._replace(labels=jnp.where((labels >= 0) & (labels < classes), labels, -1))
        invalid = (targets.labels < 0) | (targets.labels >= shards * classes)
    if has_indices(given) and spec.smoothing == 0 and own.class_weights is None:
        # The kernels' fastest form serves, with the other shards' positions left out.
        whole = dataclasses.replace(sliced, all_classes=None)
        local = measure(whole, own._replace(weights=own.labels >= 0))
    else:
        local = measure(sliced, own)
    masses = _masses(sliced, LossInputs(given.predictions, *own))

    parts = jnp.stack([local.value, local.maxima, local.logarithms, masses])  # type: ignore[list-item]
    is_own = lax.broadcasted_iota("int32", (4, shards, *masses.shape), 1) == index
    terms, maxima, logarithms, masses = lax.psum(jnp.where(is_own, parts[:, None], 0), axis_name)
    shift = lax.stop_gradient(maxima).max(0, keepdims=True)
    over_shards, _ = reference.over_classes(
        dataclasses.replace(sliced, channel_axis=0, smoothing=0.0, soft_cap=None, all_classes=None),
        LossInputs((maxima - shift) + logarithms, jnp.where(invalid[None], jnp.nan, masses)),
    )
    maxima, logarithms = shift[0], over_shards.maxima + over_shards.logarithms  # type: ignore[operator]
    terms = terms.sum(0) + over_shards.value
    if spec.z_loss:
        terms += reference.z_terms(spec, maxima + logarithms)

    counts = reference.counted(spec, given, lambda own: lax.psum(own, axis_name))
    outputs = reference.conclude(
        spec, times(reference.position_weights(spec, given), terms), counts
    )
    if not spec.returns_logsumexp:
        return outputs
    return outputs._replace(maxima=maxima, logarithms=logarithms)
