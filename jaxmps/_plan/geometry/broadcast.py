"""Describes a broadcast operand to native/kernels/lib/broadcast.h."""

import itertools
import math
from collections.abc import Sequence

from ..._msl.params import Fields
from ..._msl.variants import Variant
from ..plan import Buffer
from .walk import Extent

MAX_BLOCKS = 8


def axis_blocks(shape: Sequence[int], full: Sequence[int]) -> list[tuple[bool, int]]:
    """`full` as blocks of adjacent axes, innermost first: (whether `shape` has it, its size)."""
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    axes = [(own != 1, size) for own, size in zip(padded, full, strict=True) if size != 1]
    return [
        (has, math.prod(size for _, size in block))
        for has, block in itertools.groupby(reversed(axes), key=lambda axis: axis[0])
    ]


def describe(operand: Buffer | None, full: Sequence[int], variant: Variant) -> tuple[str, Fields]:
    """The operand's `BroadcastKind`, and its `Broadcast` struct."""
    if operand is None:
        return "full", {}
    blocks = axis_blocks(operand.shape, full) or [(True, 1)]
    has_first, run = blocks[0]
    if len(blocks) == 1:
        broadcast_kind = "full" if has_first else "scalar"
    else:
        broadcast_kind = "in_runs" if run % variant.pack_size == 0 else "scattered"
    sizes = [size for _, size in blocks]
    return broadcast_kind, dict(
        size=operand.size, block=sizes, blocks=len(blocks), has_first=has_first
    )


def summing_extent(shape: Sequence[int], full: Sequence[int]) -> Extent:
    """What one walk can sum of `full` towards `shape`: the two innermost blocks that it lacks."""
    blocks = axis_blocks(shape, full)
    sizes = [size for _, size in blocks]
    if blocks and blocks[0][0]:
        sizes.insert(0, 1)
    inner, planes, outer = [*sizes, 1, 1, 1][:3]
    return Extent(outer, planes, inner, math.prod(sizes[3:]))
