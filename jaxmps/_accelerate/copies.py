"""Finds where an array is only a copy of another's elements, upsampled or padded.

`jnp.pad`, `jnp.repeat` and a nearest `jax.image.resize` are made of slices, reversals,
concatenations, broadcasts and gathers. Each of those acts on the axes separately. So we follow, for
each axis of the result, the index in the source of each position, and see what that looks like.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._ops.resample import PAD_MODES, Replication
from .constants import evaluated
from .graph import JaxprNode, JaxprValue
from .views import Access, chain, row_major

# For each axis, the index in the source of each position.
Indices = tuple[np.ndarray, ...]

# `jnp.pad` takes a step for each time that its padding spans the image.
_MOST_STEPS = 48


class _Selection(NamedTuple):
    source: JaxprValue
    indices: Indices


def _unmoved(value: JaxprValue) -> list[np.ndarray]:
    return [np.arange(size) for size in value.shape]


def _gathered(node: JaxprNode) -> _Selection | None:
    """For a gather of whole slices along one axis, with known indices."""
    (source, starts), numbers = node.inputs, node.params["dimension_numbers"]
    if len(numbers.start_index_map) != 1 or len(starts.shape) != 2:
        return None
    (axis,), others = numbers.start_index_map, numbers.offset_dims
    sizes = tuple(size if i in others else 1 for i, size in enumerate(source.shape))
    is_in_place = sorted((*others, axis)) == [*range(len(source.shape))]
    if not is_in_place or numbers.collapsed_slice_dims != (axis,):
        return None
    found = evaluated(starts) if node.params["slice_sizes"] == sizes else None
    if found is None or not ((found >= 0) & (found < source.shape[axis])).all():
        return None
    indices = _unmoved(source)
    indices[axis] = found[:, 0]
    return _Selection(source, tuple(indices))


def _repeated(value: JaxprValue) -> _Selection | None:
    """For views that repeat each element along some axes, and move nothing."""
    views = chain(Access.whole(value), exact=True)[1:]
    views = tuple(itertools.takewhile(lambda view: view.value.dtype == value.dtype, views))
    source = next((view for view in views if len(view.value.shape) == len(value.shape)), None)
    if source is None or (axes := source.axes) is None:
        return None
    indices = []
    for own, whole, size in zip(axes, row_major(value.shape), value.shape, strict=True):
        # The source must be read at the leading digit of the axis, or not vary along it.
        if own and not (len(own) == len(whole) == 1 and own[0].end == whole[0].end):
            return None
        if size % (count := own[0].size if own else 1):
            return None
        indices.append(np.arange(count).repeat(size // count))
    return _Selection(source.value, tuple(indices))


def _selection_of(value: JaxprValue) -> _Selection | None:
    """How a value copies the elements of one other value."""
    if (node := value.producer) is None:
        return None
    if node.op == "gather":
        return _gathered(node)
    if node.op == "slice":
        strides = node.params["strides"] or [1] * len(value.shape)
        ranges = map(np.arange, node.params["start_indices"], node.params["limit_indices"], strides)
        return _Selection(node.inputs[0], tuple(ranges))
    if node.op == "rev":
        axes, flipped = enumerate(_unmoved(value)), node.params["dimensions"]
        return _Selection(
            node.inputs[0], tuple(own[::-1] if i in flipped else own for i, own in axes)
        )
    return _repeated(value)


def _indices_in(source: JaxprValue, result: JaxprValue, depth: int) -> Indices | None:
    @functools.cache
    def of(value: JaxprValue, depth: int) -> Indices | None:
        if value is source:
            return tuple(_unmoved(source))
        if depth == 0:
            return None
        if node := value.made_by("concatenate"):
            found = [of(part, depth - 1) for part in node.inputs if part.size]
            parts = [part for part in found if part is not None]
            return _joined(parts, node.params["dimension"]) if len(parts) == len(found) else None
        if (step := _selection_of(value)) is None or (before := of(step.source, depth - 1)) is None:
            return None
        return tuple(map(np.take, before, step.indices))

    return of(result, depth)


def _joined(parts: list[Indices], along: int) -> Indices | None:
    axes = [*enumerate(zip(*parts, strict=True))]
    if any(not np.array_equal(own[0], other) for i, own in axes if i != along for other in own):
        return None
    return tuple(np.concatenate(own) if i == along else own[0] for i, own in axes)


def _replication(indices: np.ndarray, size: int, mode: str) -> Replication | None:
    """Returns the way with the least padding to make these indices, if there is one."""
    # Away from the ends, each pixel comes `factor` times in a row.
    starts = np.flatnonzero(np.diff(indices, prepend=-1, append=-1))
    for factor in sorted({*np.diff(starts).tolist()}, reverse=True):
        image, padding = np.arange(size).repeat(factor), len(indices) - size * factor
        if padding < 0:
            continue
        ends = np.flatnonzero(indices[len(image) - 1 :] == size - 1)
        for before in ends[indices[ends] == 0][:_MOST_STEPS].tolist():
            if np.array_equal(np.pad(image, (before, padding - before), mode), indices):  # type: ignore[call-overload]
                return Replication(factor, before, padding - before)
    return None


class Copy(NamedTuple):
    source: JaxprValue
    axes: tuple[Replication, ...]  # one for each axis
    mode: str


def copies_in(result: JaxprValue) -> Iterator[Copy]:
    """Yields each way to see the value as a larger copy of another, the longest first."""
    sources: list[JaxprValue] = []
    value = result
    while len(sources) < _MOST_STEPS:
        if node := value.made_by("concatenate"):
            value = max(node.inputs, key=lambda part: part.size)
        elif step := _selection_of(value):
            value = step.source
        else:
            break
        sources.append(value)
    for source in reversed(sources):
        growth = np.subtract(result.shape, source.shape)
        if growth.min() < 0 or np.count_nonzero(growth) not in (1, 2):
            continue
        # The edges that are mirrored take a few more steps than the image itself.
        indices = _indices_in(source, result, 4 * len(sources) + 4)
        for mode in PAD_MODES if indices else ():
            found = [*map(_replication, indices or (), source.shape, itertools.repeat(mode))]
            if None not in found:
                yield Copy(source, tuple(filter(None, found)), mode)
                break
