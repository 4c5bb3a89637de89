"""What describes a head: its static options, its arrays, and its blocks of rows."""

import dataclasses
import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._plan.device import Device, ceil_div
from .reference import stand_in
from .spec import LossInputs, LossOutputs, LossSpec

# Each block reads and writes the kernel's whole gradient. With this many rows, that takes little
# time beside its products.
_ROWS_ON_CPU = 512
_ROWS_ON_ACCELERATOR = 4096
_FEWEST_ROWS = 128
_FEWEST_SHARDED_BLOCKS = 4
_MOST_BYTES = 5 << 28
# A GPU's wide loads and matrix units need rows of a multiple of the first, and prefer the second.
_NEEDED_ALIGNMENT = 8
_ALIGNMENT = 64


def block_rows(is_on_cpu: bool, row_bytes: int, items: int) -> int:
    """The most in a block of one item. It does not grow with the number of rows."""
    wanted = min(_ROWS_ON_CPU if is_on_cpu else _ROWS_ON_ACCELERATOR, _MOST_BYTES // row_bytes)
    return max(1, wanted // items // _FEWEST_ROWS) * _FEWEST_ROWS


def sharded_block_rows(most: int, rows: int) -> int:
    """Of a device's rows, where XLA also holds a copy or two of each block."""
    return max(1, min(most, rows // _FEWEST_SHARDED_BLOCKS))


def aligned_classes(device: Device, classes: int) -> int:
    if device.is_cpu or classes % _NEEDED_ALIGNMENT == 0:
        return classes
    return classes + -classes % _ALIGNMENT


Precision = str | lax.Precision | lax.DotAlgorithmPreset | None


class MatmulGradients(NamedTuple):
    """Those that follow from the logits' gradient, in the arithmetic's type."""

    hidden: jax.Array | None = None
    kernel: jax.Array | None = None
    bias: jax.Array | None = None


MATMUL_INPUTS = frozenset(MatmulGradients._fields)


class HeadInputs(NamedTuple):
    """Axes before the last two of the kernel, or the last of a vector, have size 1."""

    hidden: jax.Array  # (..., D)
    kernel: jax.Array  # (D, classes)
    bias: jax.Array | None
    labels: jax.Array  # broadcasts to (...), as do the weights
    weights: jax.Array | None
    class_weights: jax.Array | None

    @property
    def positions(self) -> tuple[int, ...]:
        return self.hidden.shape[:-1]

    @property
    def logits_dtype(self) -> np.dtype:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.promote_types(self.hidden.dtype, self.kernel.dtype)

    def real_weights(self, real: np.dtype) -> jax.Array:
        if self.weights is None:
            return jnp.ones((1,) * len(self.positions), real)
        return self.weights.astype(real)

    @property
    def of_loss(self) -> LossInputs[jax.Array]:
        """Those of the cross entropy, with a stand-in for the logits."""
        logits = stand_in((*self.positions, self.kernel.shape[-1]))
        labels = jnp.broadcast_to(self.labels, self.positions)
        return LossInputs(logits, labels, self.weights, self.class_weights)


@dataclasses.dataclass(frozen=True)
class HeadSpec:
    loss: LossSpec
    kept_axes: int  # the leading ones of the positions; the terms are summed over the rest
    precision: Precision  # of the matmuls, fixed when the call is traced
    # The inputs whose gradients the forward pass makes, for a cotangent of 1.
    anticipated: frozenset[str] = frozenset()

    @property
    def of_block(self) -> LossSpec:
        """For a matrix of logits."""
        return dataclasses.replace(
            self.loss, summed=False, counts=None, channel_axis=1, returns_logsumexp=True
        )


_Tree = TypeVar("_Tree")

# Matmuls are fastest with a multiple of this many rows.
_ROW_ALIGNMENT = 128


class HeadRows(NamedTuple):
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


def rows_of(spec: HeadSpec, inputs: HeadInputs) -> HeadRows:
    return HeadRows(inputs.hidden, inputs.labels, inputs.real_weights(spec.loss.real))


def reduced(spec: HeadSpec, per_position: LossOutputs[jax.Array]) -> LossOutputs[jax.Array]:
    value = per_position.value.sum(range(spec.kept_axes, per_position.value.ndim))
    return per_position._replace(value=value) if spec.loss.returns_logsumexp else LossOutputs(value)
