"""Brings arrays of any rank into the form that the kernels take, and back."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from .spec import RowInputs


@dataclasses.dataclass(frozen=True)
class Layout:
    """x's leading axes in three blocks: items, which each have their own parameters; axes along
    which the parameters are constant; and a period, along which they vary again."""

    shape: tuple[int, ...]
    items_end: int
    period_start: int

    @classmethod
    def of(cls, inputs: RowInputs) -> "Layout":
        shape = inputs.x.shape
        parameters = [p for p in (inputs.gamma, inputs.beta) if p is not None]
        varies = [any(p.shape[axis] != 1 for p in parameters) for axis in range(len(shape) - 1)]
        start = len(varies)
        while start and (varies[start - 1] or shape[start - 1] == 1):
            start -= 1
        end = start
        while end and not varies[end - 1]:
            end -= 1
        return cls(shape, end, start)

    @property
    def items(self) -> int:
        return math.prod(self.shape[: self.items_end])

    def _joined(self, array: jax.Array, *blocks: tuple[int, ...]) -> jax.Array:
        """Broadcasts to the blocks, and makes each one axis. Items may still share the array."""
        own = array.shape[: self.items_end]
        blocks = (own if math.prod(own) == 1 else self.shape[: self.items_end], *blocks)
        return jnp.broadcast_to(array, sum(blocks, ())).reshape([*map(math.prod, blocks)])

    def elements(self, array: jax.Array) -> jax.Array:
        """As (items, rows, length)."""
        return array.reshape(self.items, -1, self.shape[-1])

    def per_row(self, array: jax.Array) -> jax.Array:
        return array.reshape(self.items, -1)

    @property
    def _parameter_rows(self) -> tuple[int, ...]:
        return (1,) * (self.period_start - self.items_end) + self.shape[self.period_start : -1]

    def parameter(self, array: jax.Array) -> jax.Array:
        """As (items or 1, period, length)."""
        return self._joined(array, self._parameter_rows, self.shape[-1:])

    def mask(self, array: jax.Array) -> jax.Array:
        """As (items or 1, rows or 1, length or 1)."""
        own = array.shape[self.items_end : -1]
        rows = own if math.prod(own) == 1 else self.shape[self.items_end : -1]
        return self._joined(array, rows, array.shape[-1:])

    def parameter_gradient(self, per_item: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        full = per_item.reshape(*self.shape[: self.items_end], *self._parameter_rows, -1)
        axes = [axis for axis, size in enumerate(shape) if size != full.shape[axis]]
        return full.sum(axes, keepdims=True) if axes else full
