"""Describes a broadcast operand to native/kernels/broadcast.h."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._msl.variants import Variant
from .._runtime.plan import Buffer

_MAX_BLOCKS = 8


def axis_blocks(shape: Sequence[int], full: Sequence[int]) -> list[tuple[bool, int]]:
    """`full` as blocks of adjacent axes, innermost first: (whether `shape` has it, its size)."""
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    axes = [(own != 1, size) for own, size in zip(padded, full, strict=True) if size != 1]
    return [
        (has, math.prod(size for _, size in block))
        for has, block in itertools.groupby(reversed(axes), key=lambda axis: axis[0])
    ]


def with_rank_of(operand: jax.Array, full: Sequence[int]) -> jax.Array:
    """Adds leading axes of size 1. Only a pattern too intricate to describe is materialised."""
    if len(axis_blocks(operand.shape, full)) > _MAX_BLOCKS:
        return jnp.broadcast_to(operand, full)
    missing = len(full) - operand.ndim
    return jnp.expand_dims(operand, range(missing)) if missing else operand


def describe(
    operand: Buffer | None, full: Sequence[int], variant: Variant
) -> tuple[str, dict[str, Any]]:
    """The operand's `Spread`, and its `Broadcast` struct."""
    if operand is None:
        return "full", {}
    blocks = axis_blocks(operand.shape, full) or [(True, 1)]
    has_first, run = blocks[0]
    if len(blocks) == 1:
        spread = "full" if has_first else "scalar"
    else:
        spread = "in_runs" if run % variant.width == 0 else "scattered"
    sizes = [size for _, size in blocks]
    return spread, dict(size=operand.size, block=sizes, blocks=len(blocks), has_first=has_first)
