"""What describes a head: its static options, its arrays, and its blocks of rows."""

import dataclasses
import math
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._plan.device import ceil_div
from .spec import Inputs, LossInputs, LossOutputs, LossSpec, Outputs

# Matmuls are fastest with a multiple of this many rows.
ROW_ALIGNMENT = 128

_Tree = TypeVar("_Tree")
Precision = str | lax.Precision | lax.DotAlgorithmPreset | None


class MatmulGradients(NamedTuple):
    """The gradients that follow from dlogits, in the arithmetic's type."""

    hidden: jax.Array | None = None
    kernel: jax.Array | None = None
    bias: jax.Array | None = None


MATMUL_INPUTS = frozenset(MatmulGradients._fields)


class HeadRows(NamedTuple):
    """The arrays that have an entry for each position, which is one row of the logits."""

    hidden: jax.Array
    labels: jax.Array
    weights: jax.Array  # 0 in the rows that pad the last block
    cotangent: jax.Array | None = None
    logsumexp_cotangent: jax.Array | None = None


class HeadInputs(NamedTuple):
    """`kernel`, `bias` and `class_weights` may have extra leading axes of size 1."""

    hidden: jax.Array  # (..., D)
    kernel: jax.Array  # the layer's weights, (D, classes)
    bias: jax.Array | None
    labels: jax.Array  # broadcasts to (...), as do the positions' weights
    weights: jax.Array | None
    class_weights: jax.Array | None

    @property
    def positions(self) -> tuple[int, ...]:
        return self.hidden.shape[:-1]

    @property
    def logits_dtype(self) -> np.dtype:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.promote_types(self.hidden.dtype, self.kernel.dtype)

    def rows(self, real: np.dtype) -> HeadRows:
        weights = (
            jnp.ones((1,) * len(self.positions), real) if self.weights is None else self.weights
        )
        return HeadRows(self.hidden, self.labels, weights.astype(real))

    @property
    def of_loss(self) -> Inputs:
        """The inputs of the cross entropy. The logits are never whole, so they are only a shape."""
        logits = jax.ShapeDtypeStruct((*self.positions, self.kernel.shape[-1]), "float32")
        labels = jnp.broadcast_to(self.labels, self.positions)
        return LossInputs(cast(jax.Array, logits), labels, self.weights, self.class_weights)


@dataclasses.dataclass(frozen=True)
class HeadSpec:
    loss: LossSpec
    kept_axes: int  # how many leading axes of the positions the terms are not summed over
    precision: Precision  # of the matmuls, fixed when the call is traced
    # The inputs whose gradients the forward pass computes, for a cotangent of 1.
    forward_gradients: frozenset[str] = frozenset()

    def block_loss(
        self, logits: jax.Array, rows: HeadRows, class_weights: jax.Array | None
    ) -> tuple[LossSpec, Inputs]:
        """The cross entropy of one block of logits, which gives each row's term and log-sum-exp."""
        axis = logits.ndim - 1
        spec = dataclasses.replace(
            self.loss, summed=False, counts=None, channel_axis=axis, returns_logsumexp=True
        )
        weights = None if class_weights is None else jnp.expand_dims(class_weights, range(axis))
        return spec, LossInputs(logits, rows.labels, rows.weights, weights)

    def reduce(self, per_row: Outputs) -> Outputs:
        value = per_row.value.sum(range(self.kept_axes, per_row.value.ndim))
        return per_row._replace(value=value) if self.loss.returns_logsumexp else LossOutputs(value)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Flattens the positions, and cuts them into equal blocks of rows. The last is padded."""

    positions: tuple[int, ...]
    size: int  # in rows

    @classmethod
    def of_at_most(cls, most: int, positions: tuple[int, ...]) -> "Blocks":
        """Chooses the size so that the last block needs little padding."""
        rows = math.prod(positions)
        if not isinstance(rows, int):
            return cls(positions, most)
        if rows <= most:
            return cls(positions, max(rows, 1))
        size = ceil_div(rows, ceil_div(rows, most))
        return cls(positions, min(most, size + -size % ROW_ALIGNMENT))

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
            padded = lax.pad(flat, jnp.zeros_like(flat, shape=()), padding)
            return padded.reshape(self.count, self.size, *rest)

        return jax.tree.map(cut_one, tree)

    def join(self, tree: _Tree) -> _Tree:
        def join_one(array: jax.Array) -> jax.Array:
            rest = array.shape[2:]
            flat = array.reshape(self.count * self.size, *rest)[: math.prod(self.positions)]
            return flat.reshape(self.positions + rest)

        return jax.tree.map(join_one, tree)
