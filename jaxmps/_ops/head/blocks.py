"""Cuts a head's positions into blocks of rows, and joins the blocks' results."""

import dataclasses
import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from ..._plan.geometry.setting import ceil_div
from ..loss.spec import LossOutputs
from .spec import HeadInputs, HeadSpec

_Tree = TypeVar("_Tree")

# Products are fastest with a multiple of this many rows.
_ROW_ALIGNMENT = 128


class Rows(NamedTuple):
    """What a head has for each row."""

    hidden: jax.Array
    labels: jax.Array
    weights: jax.Array  # 0 in the rows that only fill the last block
    cotangent: jax.Array | None = None
    logsumexp_cotangent: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Blocks:
    positions: tuple[int, ...]
    size: int  # in rows

    @classmethod
    def of_at_most(cls, most: int, positions: tuple[int, ...]) -> "Blocks":
        """Even ones, so that the last is nearly full."""
        rows = math.prod(positions)
        if not isinstance(rows, int):
            return cls(positions, most)
        if rows <= most:
            return cls(positions, max(rows, 1))
        size = ceil_div(rows, ceil_div(rows, most))
        return cls(positions, min(most, size + -size % _ROW_ALIGNMENT))

    @property
    def count(self) -> int:
        return (math.prod(self.positions) + self.size - 1) // self.size

    def cut(self, tree: _Tree) -> _Tree:
        """Arrays whose first axes broadcast to the positions become (count, size, ...)."""
        rows = math.prod(self.positions)

        def cut_one(array: jax.Array) -> jax.Array:
            rest = array.shape[len(self.positions) :]
            flat = jnp.broadcast_to(array, self.positions + rest).reshape(rows, *rest)
            padding = [(0, self.count * self.size - rows, 0), *[(0, 0, 0)] * len(rest)]
            filled = jax.lax.pad(flat, jnp.zeros_like(flat, shape=()), padding)
            return filled.reshape(self.count, self.size, *rest)

        return jax.tree.map(cut_one, tree)

    def join(self, tree: _Tree) -> _Tree:
        def join_one(array: jax.Array) -> jax.Array:
            rest = array.shape[2:]
            flat = array.reshape(self.count * self.size, *rest)[: math.prod(self.positions)]
            return flat.reshape(self.positions + rest)

        return jax.tree.map(join_one, tree)


def rows_of(spec: HeadSpec, inputs: HeadInputs) -> Rows:
    return Rows(inputs.hidden, inputs.labels, inputs.real_weights(spec.loss.real))


def reduced(spec: HeadSpec, per_position: LossOutputs[jax.Array]) -> LossOutputs[jax.Array]:
    value = per_position.value.sum(range(spec.kept_axes, per_position.value.ndim))
    return per_position._replace(value=value) if spec.loss.returns_logsumexp else LossOutputs(value)
