"""Measures and merges means and variances in plain JAX, over a float's whole range.

A variance can overflow although its elements do not. Between the steps of a norm it is then stored
as minus the standard deviation, which always fits, as in native/kernels/lib/moments.h.

Summing several devices' moments would be inaccurate, unless they first agreed on a pivot. So each
device fills its own row of a table of zeros, one psum completes it, and each merges the rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax
from jax.typing import DTypeLike

from ..._backends.backend import REFERENCE
from ..._jax.derivatives import apply
from ..._jax.operation import Gradients, Operation, Target
from ..._jax.partition import Partition, Split
from ..._jax.pieces import Pieces
from ..._jax.primitive import reduce_over
from ..._jax.sharding import call_with_auto_axes, spec_of
from ..._jax.workarounds import simplification_barrier
from ..._plan.device import header_constant

# A stored variance below this is minus a standard deviation.
OVERFLOW_MARK = float(header_constant("OVERFLOW_MARK"))
# In case a sum of squares overflows, `merge` also sums them with the numbers scaled by this.
_SHRINK = float(header_constant("SHRINK"))
# Elements that reach a key's magnitude are measured in the unit that it maps to, so that float32
# can hold their squares. Dividing by a power of two is exact.
_UNITS = {2.0**30: 2.0**48, 2.0**70: 2.0**96}
# A variance below this fraction of the mean square about the pivot is rounding error, so it is 0.
_NOISE = 2.0**-16

# The keywords of JAX's collectives, for a statistic that spans named axes.
Across = Mapping[str, Hashable] | None


class Moments(NamedTuple):
    """Statistics per channel. `variance` is biased, and `count` is an integer."""

    mean: jax.Array
    variance: jax.Array
    count: jax.Array  # type: ignore[assignment]


export.register_namedtuple_serialization(Moments, serialized_name="jaxmps.Moments")


def finite_or_nan(statistic: jax.Array) -> jax.Array:
    """Turns infinity into NaN: an infinite variance would silently normalise everything to 0."""
    # A constant NaN would stop a healthy program under `jax.debug_nans` and `jax.disable_jit`.
    return statistic + lax.stop_gradient(statistic - statistic)


def stored_variance(variance: jax.Array, deviation: jax.Array) -> jax.Array:
    """The variance, or if that has overflowed, minus the standard deviation."""
    return finite_or_nan(jnp.where(jnp.isfinite(variance), variance, -deviation))


class VarianceOptions(NamedTuple):
    epsilon: float
    overflow_mark: float  # -inf for a caller's own variance, which is never a standard deviation


def standard_deviation(stored: jax.Array, options: VarianceOptions) -> jax.Array:
    """Returns sqrt(variance + epsilon), given a `stored_variance`."""
    return jnp.where(stored < options.overflow_mark, -stored, jnp.sqrt(stored + options.epsilon))


def reported(stored: Moments) -> Moments:
    """Returns the moments as users see them: a variance that has overflowed is NaN."""
    nan_or_zero = jnp.sqrt(jnp.minimum(lax.stop_gradient(stored.variance), 0))
    return stored._replace(variance=stored.variance + nan_or_zero)


def merge(
    parts: Moments,
    total: Callable[[jax.Array], jax.Array],
    largest: Callable[[jax.Array], jax.Array],
) -> Moments:
    """The moments of the union of the parts, given a sum and a maximum over them."""
    count = total(parts.count)
    share = parts.count.astype(parts.mean.dtype) / jnp.maximum(count, 1).astype(parts.mean.dtype)
    # One part's mean is the pivot, so that equal means merge exactly and large ones stay accurate.
    pivot = largest(lax.stop_gradient(jnp.where(parts.count > 0, parts.mean, -jnp.inf)))
    pivot = jnp.where(jnp.isfinite(pivot), pivot, 0)
    gap = jnp.where(parts.count > 0, parts.mean - pivot, 0)
    offset = total(share * gap)
    # Multiply by the share first, since the square alone may overflow for a small part.
    plain = share * parts.variance + share * (gap - offset) * (gap - offset)
    has_overflowed = parts.variance < OVERFLOW_MARK
    own = jnp.where(has_overflowed, parts.variance, jnp.sqrt(jnp.abs(parts.variance)))
    shrunk = share * sum(
        jnp.square(simplification_barrier(x * _SHRINK)) for x in (own, gap - offset)
    )
    terms = [jnp.where(has_overflowed, jnp.inf, plain), lax.stop_gradient(shrunk)]
    plain, shrunk = jnp.unstack(total(jnp.stack(terms, -1)), axis=-1)
    variance = stored_variance(plain, jnp.sqrt(lax.stop_gradient(shrunk)) / _SHRINK)
    return Moments(pivot + offset, variance, count)


def merge_named(part: Moments, axis_name: tuple[Hashable, ...]) -> Moments:
    """Merges over named axes in four collectives, whose size does not grow with the devices."""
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


def masked(values: jax.Array, mask: jax.Array | None, other: float = 0) -> jax.Array:
    return values if mask is None else jnp.where(mask, values, other)


def pooled(
    values: jax.Array, group_size: int, reduce: Callable[..., jax.Array] = jnp.sum
) -> jax.Array:
    """Replaces each channel's number by the sum, or another reduction, over its group."""
    if group_size == 1:
        return values
    groups = reduce(values.reshape(values.size // group_size, group_size), 1)
    return jnp.repeat(groups.astype(values.dtype), group_size).reshape(values.shape)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StatisticAxes:
    """Reduces over the elements that one statistic covers, keeping the array's rank."""

    axes: tuple[int, ...]
    group_size: int = 1  # adjacent entries of the one remaining axis
    across: Across = dataclasses.field(default=None, hash=False)  # if it also spans named axes

    @property
    def is_row(self) -> bool:
        """Only a row norm has a negative axis: the channel norms count theirs from the front."""
        return self.axes == (-1,)

    def sum(self, values: jax.Array, mask: jax.Array | None) -> jax.Array:
        own = masked(values, mask).sum(self.axes, values.dtype, keepdims=True)
        return pooled(lax.psum(own, **self.across) if self.across else own, self.group_size)

    def max(self, values: jax.Array, mask: jax.Array | None) -> jax.Array:
        own = masked(values, mask, -jnp.inf).max(self.axes, keepdims=True, initial=-jnp.inf)
        whole = lax.pmax(own, **self.across) if self.across else own
        return pooled(whole, self.group_size, jnp.max)

    def count(self, x: jax.Array, mask: jax.Array | None, dtype: DTypeLike) -> jax.Array:
        if mask is not None or self.across:
            return self.sum(jnp.ones_like(x, dtype), mask)
        size = math.prod(x.shape[axis] for axis in self.axes) * self.group_size
        return jnp.full((1,) * x.ndim, size, dtype)


class Measurement(NamedTuple):
    mean: jax.Array
    in_units: jax.Array  # the variance, divided by the square of the unit
    unit: jax.Array

    @property
    def variance(self) -> jax.Array:
        return self.in_units * self.unit * self.unit

    @property
    def stored_variance(self) -> jax.Array:
        return stored_variance(self.variance, jnp.sqrt(self.in_units) * self.unit)

    def rstd(self, epsilon: float | jax.Array) -> jax.Array:
        """1 / sqrt(variance + epsilon). Epsilon is negligible if the variance overflows."""
        beyond_range = lax.rsqrt(self.in_units) / self.unit
        return jnp.where(
            jnp.isfinite(self.variance), lax.rsqrt(self.variance + epsilon), beyond_range
        )


def _unit_for(size: jax.Array) -> jax.Array:
    unit = jnp.ones_like(size)
    for least, larger in _UNITS.items():
        unit = jnp.where(size < least, unit, larger)
    return unit


def measure_variance(
    over: StatisticAxes,
    x: jax.Array,
    mask: jax.Array | None,
    count: jax.Array,
    centred: bool = True,
) -> Measurement:
    """Measures the mean and variance. Unless `centred`, the mean is taken to be 0, as in RMS norm.

    A first round of reductions finds the unit, and a rough mean to use as the pivot. The second
    measures the distances from the pivot, which also corrects the mean's rounding error.
    """
    divisor = jnp.maximum(count, 1).astype(x.dtype)

    def average(values: jax.Array) -> jax.Array:
        return over.sum(values, mask) / divisor

    if not centred:
        unit = _unit_for(over.max(jnp.abs(x), mask))
        square = average(jnp.square(x * (1 / unit)))
        return Measurement(jnp.zeros_like(unit), finite_or_nan(square), unit)
    rough, top = average(x), over.max(x, mask)
    # If the sum overflows, the variance below is NaN, unless all the elements are equal.
    pivot = jnp.where(jnp.isfinite(rough), rough, top)
    # No element is further from 0 than 2 * count times this size.
    unit = _unit_for(jnp.maximum(jnp.abs(pivot), top))
    gap = (x - pivot) * (1 / unit)
    offset, square = average(gap), average(gap * gap)
    variance = square - offset * offset
    variance = jnp.where(jnp.isfinite(rough) | (square == 0), variance, jnp.nan)
    variance = jnp.where(variance < _NOISE * square, 0, variance)
    return Measurement(finite_or_nan(pivot + offset * unit), finite_or_nan(variance), unit)


# The table holds a count as two floats of this many bits each, so that it stays exact.
_HALF_BITS = 16


def _own_table(part: Moments, index: jax.Array, rows: int) -> jax.Array:
    # With jnp.divmod here, the partitioner of jaxlib 0.11.2 crashes on GPUs.
    halves = part.count >> _HALF_BITS, part.count & (2**_HALF_BITS - 1)
    row = jnp.stack([part.mean, part.variance, *(h.astype(part.mean.dtype) for h in halves)])
    is_own = jnp.arange(rows, dtype=index.dtype) == index
    return jnp.where(jnp.expand_dims(is_own, range(1, 1 + row.ndim)), row[None], 0)


def _merge_table(table: jax.Array, count_dtype: np.dtype) -> Moments:
    mean, variance, *halves = jnp.moveaxis(table, 1, 0)
    high, low = (half.astype(count_dtype) for half in halves)
    return merge_stacked(Moments(mean, variance, high << _HALF_BITS | low))


def merge_devices(
    part: Moments, axis_name: tuple[Hashable, ...], groups: Sequence[Sequence[int]] | None = None
) -> Moments:
    """Merges over axes of a shard_map."""
    if not axis_name:
        return part
    own = _own_table(part, lax.axis_index(axis_name), lax.axis_size(axis_name))
    return _merge_table(lax.psum(own, axis_name, axis_index_groups=groups), part.count.dtype)


def merge_pieces(parts: Moments) -> Moments:
    """Merges along an axis 0 that XLA may have sharded."""
    count = parts.mean.shape[0]
    if not isinstance(count, int) or count == 1:
        return merge_stacked(parts)
    tables = jax.vmap(functools.partial(_own_table, rows=count))(parts, jnp.arange(count))
    return _merge_table(tables.sum(0), parts.count.dtype)


@dataclasses.dataclass(frozen=True)
class _Merge(Operation[Moments, Moments, Moments]):
    """Merges along axis 0. As an operation, it learns at lowering how that axis may be sharded."""

    name = "batch norm"
    IS_COMPOSITE = True

    def partition(self, inputs: Moments) -> Partition:
        spec = spec_of(inputs.mean)
        return Partition(Split(*spec), Split(*spec[1:]), Split(*spec[1:]), across=spec[0])

    def reference(self, inputs: Moments) -> tuple[Moments, Moments]:
        merged = merge_stacked(inputs)
        return merged, merged

    def forward(self, target: Target, inputs: Moments, save: bool) -> tuple[Moments, Moments]:
        pieces = Pieces.along_axis_0(target, inputs.mean.shape)
        parts = pieces.map(lambda _, piece: merge_stacked(piece), inputs)
        merged = merge_devices(merge_pieces(parts), target.across)
        return merged, merged

    def backward(
        self, target: Target, inputs: Moments, saved: Moments, cotangents: Moments, wanted: Set[str]
    ) -> Gradients:
        share = inputs.count / jnp.maximum(saved.count, 1)[None]
        dmean, dvariance = (0 if part is None else part[None] for part in cotangents[:2])
        gap = jnp.where(share == 0, 0, inputs.mean - saved.mean[None])
        return dict(mean=share * (dmean + 2 * gap * dvariance), variance=share * dvariance)


def _merge_examples(*stacked: jax.Array) -> Moments:
    return apply(_Merge(), Moments(*stacked), REFERENCE)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def merge_mapped(axis_name: Hashable, part: Moments) -> Moments:
    """Merges over an axis of a vmap, which may itself be sharded."""
    return Moments(*reduce_over(axis_name, _merge_examples, *part))


@merge_mapped.defjvp
def _merge_mapped_jvp(
    axis_name: Hashable, primals: tuple[Moments], tangents: tuple[Moments]
) -> tuple[Moments, Moments]:
    def derivative(operands: tuple[tuple[Moments], tuple[Moments]]) -> list[jax.Array]:
        return list(jax.jvp(lambda part: merge_named(part, (axis_name,)), *operands)[1][:2])

    merged = merge_mapped(axis_name, *primals)
    dmean, dvariance = call_with_auto_axes(derivative, (primals, tangents), merged[:2])
    return merged, tangents[0]._replace(mean=dmean, variance=dvariance)
