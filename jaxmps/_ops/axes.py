"""Merges any number of an array's axes into the one channel, row or class axis of a kernel."""

import dataclasses
import itertools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh

from .._checks import Checker
from .._jax.sharding import (
    Names,
    Spec,
    mesh_of,
    names_in,
    reshaped,
    resharded,
    shard_count,
    spec_of,
    without,
)

_Axis = tuple[int, Names]  # its size, and the mesh axes that shard it


def sorted_axes(check: Checker, name: str, axes: object, shape: tuple[int, ...]) -> tuple[int, ...]:
    axes = axes if isinstance(axes, Iterable) else (axes,)
    return tuple(sorted({check.axis(name, axis, shape) for axis in axes}))


@dataclasses.dataclass(frozen=True)
class Folding:
    """Joins `axes` of `shape` into one axis at `position`. Only non-adjacent axes cost a copy.

    On an explicit mesh, each device's entries stay together on the joined axis. Their order then
    differs from that of a reshape, so every array that must line up has to be folded too.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    position: int
    mesh: AbstractMesh
    spec: Spec

    @classmethod
    def of(cls, x: jax.Array, axes: tuple[int, ...], position: int) -> "Folding":
        return cls(x.shape, axes, position, mesh_of(x), spec_of(x))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def _places(self) -> range:
        return range(self.position, self.position + len(self.axes))

    @property
    def _names(self) -> Spec:
        return tuple(self.spec[axis] for axis in self.axes)

    @property
    def _factors(self) -> list[tuple[_Axis, _Axis]]:
        """Factors each folded axis into two: one counts its shards, and one a shard's entries."""
        counts = [shard_count(self.mesh, names) for names in self._names]
        return [
            ((count, names), (size // count, ()))
            for size, count, names in zip(self.sizes, counts, self._names, strict=True)
        ]

    def _join(self, array: jax.Array, start: int) -> jax.Array:
        """Merges the folded axes, which are adjacent and begin at `start`."""
        count = len(self.axes)
        if count < 2 or not any(spec_of(array) + self._names):
            return lax.collapse(array, start, start + count)
        if math.prod(array.shape[start : start + count]) != self.size:
            return _replace_axes(array, start, count, [(1, ())])
        spec = without(spec_of(array), names_in(self._names))
        array = resharded(array, spec[:start] + self._names + spec[start + count :], self.mesh)
        array = _replace_axes(array, start, count, [*itertools.chain(*self._factors)])
        array = jnp.moveaxis(array, range(start, start + 2 * count, 2), range(start, start + count))
        return _replace_axes(array, start, 2 * count, [(self.size, names_in(self._names))])

    def _split(self, array: jax.Array, start: int) -> jax.Array:
        count = len(self.axes)
        if count < 2 or not any(spec_of(array) + self._names):
            return array.reshape(array.shape[:start] + self.sizes + array.shape[start + 1 :])
        spec, names = without(spec_of(array), names_in(self._names)), names_in(self._names)
        array = resharded(array, (*spec[:start], names, *spec[start + 1 :]), self.mesh)
        array = _replace_axes(
            array, start, 1, [*itertools.chain(*zip(*self._factors, strict=True))]
        )
        array = jnp.moveaxis(array, range(start, start + count), range(start, start + 2 * count, 2))
        return _replace_axes(array, start, 2 * count, [*zip(self.sizes, self._names, strict=True)])

    def fold(self, array: jax.Array) -> jax.Array:
        """The array must have the rank of `shape`, and broadcast to it."""
        if any(array.shape[axis] != 1 for axis in self.axes):
            full = [self.shape[i] if i in self.axes else n for i, n in enumerate(array.shape)]
            array = jnp.broadcast_to(array, full)
        return self._join(jnp.moveaxis(array, self.axes, self._places), self.position)

    def unfold(self, array: jax.Array) -> jax.Array:
        return jnp.moveaxis(self._split(array, self.position), self._places, self.axes)

    def flatten(self, array: jax.Array) -> jax.Array:
        """Folds an array that has only the folded axes, such as a parameter, into a vector."""
        return self._join(array, 0)

    def unflatten(self, vector: jax.Array) -> jax.Array:
        return self._split(vector, 0)


def _replace_axes(array: jax.Array, start: int, count: int, new: list[_Axis]) -> jax.Array:
    axes = list(zip(array.shape, spec_of(array), strict=True))
    axes[start : start + count] = new
    return reshaped(array, *zip(*axes, strict=True))
