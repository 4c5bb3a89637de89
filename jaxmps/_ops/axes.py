"""Several axes, or none, may play the part that one axis plays in the kernels."""

import dataclasses
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

from .._checks import Checker


def sorted_axes(check: Checker, name: str, axes: object, shape: tuple[int, ...]) -> tuple[int, ...]:
    axes = axes if isinstance(axes, Iterable) else (axes,)
    return tuple(sorted({check.axis(name, axis, shape) for axis in axes}))


@dataclasses.dataclass(frozen=True)
class Folding:
    """Joins `axes` of `shape` into one axis at `position`. Only axes that lie apart cost a copy."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    position: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def _places(self) -> range:
        return range(self.position, self.position + len(self.axes))

    def fold(self, array: jax.Array) -> jax.Array:
        """The array has the rank of `shape`, and may have size 1 where that does not."""
        if any(array.shape[axis] != 1 for axis in self.axes):
            full = [self.shape[i] if i in self.axes else n for i, n in enumerate(array.shape)]
            array = jnp.broadcast_to(array, full)
        array = jnp.moveaxis(array, self.axes, self._places)
        return lax.collapse(array, self._places.start, self._places.stop)

    def unfold(self, array: jax.Array) -> jax.Array:
        before, after = array.shape[: self.position], array.shape[self.position + 1 :]
        return jnp.moveaxis(array.reshape(before + self.sizes + after), self._places, self.axes)
