"""Per-channel moments, and how to merge those of several parts."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import export, lax


class Moments(NamedTuple):
    """Statistics per channel. `variance` is biased, and `count` is an integer."""

    mean: jax.Array
    variance: jax.Array
    count: jax.Array  # type: ignore[assignment]


export.register_namedtuple_serialization(Moments, serialized_name="jaxmps.Moments")


def finite_or_nan(statistic: jax.Array) -> jax.Array:
    """An infinite variance would silently normalise everything to 0."""
    return jnp.where(jnp.isinf(statistic), jnp.nan, statistic)


def merge(
    parts: Moments,
    total: Callable[[jax.Array], jax.Array],
    largest: Callable[[jax.Array], jax.Array],
) -> Moments:
    """The moments of the union of the parts, given a sum and a maximum over them."""
    count = total(parts.count)
    share = parts.count.astype(parts.mean.dtype) / jnp.maximum(count, 1).astype(parts.mean.dtype)
    # Relative to one part's mean, so that equal means merge exactly and large ones lose nothing.
    pivot = largest(lax.stop_gradient(jnp.where(parts.count > 0, parts.mean, -jnp.inf)))
    pivot = jnp.where(jnp.isfinite(pivot), pivot, 0)
    gap = jnp.where(parts.count > 0, parts.mean - pivot, 0)
    offset = total(share * gap)
    # The share goes first, since a small part's square alone may overflow.
    variance = total(share * parts.variance + share * (gap - offset) * (gap - offset))
    return Moments(pivot + offset, finite_or_nan(variance), count)


def merge_named(part: Moments, axis_name: tuple[Hashable, ...]) -> Moments:
    """In four collectives, none of them larger than the moments."""
    return merge(part, lambda a: lax.psum(a, axis_name), lambda a: lax.pmax(a, axis_name))


def merge_stacked(parts: Moments) -> Moments:
    """Merges along axis 0."""
    if parts.mean.shape[0] != 1:
        parts = merge(
            parts,
            lambda a: a.sum(0, dtype=a.dtype, keepdims=True),
            lambda a: a.max(0, keepdims=True, initial=-jnp.inf),
        )
    return Moments(*(part[0] for part in parts))
