"""Per-channel moments, and how to merge those of several parts."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import export, lax

_HALF_COUNT = 2**16
_PIECES = "jaxmps_pieces"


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


def merge_named(
    part: Moments, axis_name: tuple[Hashable, ...], groups: Sequence[Sequence[int]] | None = None
) -> Moments:
    """In four collectives, none of them larger than the moments."""
    return merge(
        part,
        functools.partial(lax.psum, axis_name=axis_name, axis_index_groups=groups),
        functools.partial(lax.pmax, axis_name=axis_name, axis_index_groups=groups),
    )


def merge_stacked(parts: Moments) -> Moments:
    """Merges along axis 0."""
    if parts.mean.shape[0] != 1:
        parts = merge(
            parts,
            lambda a: a.sum(0, dtype=a.dtype, keepdims=True),
            lambda a: a.max(0, keepdims=True),
        )
    return Moments(*(part[0] for part in parts))


def _exchanged(
    part: Moments, index: jax.Array, shards: int, total: Callable[[jax.Array], jax.Array]
) -> Moments:
    """Every shard's moments, stacked, by one sum: each fills its own row of a table of zeros.

    Sums of the moments themselves would need a common pivot first, or would lose digits.
    """
    halves = jnp.divmod(part.count, _HALF_COUNT)  # which a float holds exactly
    row = jnp.stack([part.mean, part.variance, *(h.astype(part.mean.dtype) for h in halves)])
    is_own = jnp.arange(shards, dtype=index.dtype) == index
    table = total(jnp.where(jnp.expand_dims(is_own, range(1, 1 + row.ndim)), row[None], 0))
    mean, variance, high, low = jnp.moveaxis(table, 1, 0)
    dtype = part.count.dtype
    return Moments(mean, variance, high.astype(dtype) * _HALF_COUNT + low.astype(dtype))


def merge_devices(
    part: Moments, axis_name: tuple[Hashable, ...], groups: Sequence[Sequence[int]] | None = None
) -> Moments:
    """Over axes of a shard_map, in one collective."""
    if not axis_name:
        return part
    total = functools.partial(lax.psum, axis_name=axis_name, axis_index_groups=groups)
    return merge_stacked(
        _exchanged(part, lax.axis_index(axis_name), lax.axis_size(axis_name), total)
    )


def merge_pieces(parts: Moments) -> Moments:
    """Along an axis 0 that XLA may have sharded, in one collective."""
    count = parts.mean.shape[0]
    if not isinstance(count, int) or count == 1:
        return merge_stacked(parts)
    total = functools.partial(lax.psum, axis_name=_PIECES)
    exchange = functools.partial(_exchanged, shards=count, total=total)
    return merge_stacked(jax.vmap(exchange, 0, None, _PIECES)(parts, jnp.arange(count)))
