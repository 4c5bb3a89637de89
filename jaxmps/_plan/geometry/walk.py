"""Which elements each thread visits, of an array and of the operands that broadcast to it.

This is the Python side of walk.h and broadcast.h, in native/kernels/lib/.
"""

import dataclasses
import enum
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._msl.params import Fields
from ..._msl.variants import Variant
from ..device import ceil_div
from ..plan import Buffer, Grid

# The most numbers added one after another, so that a float32 sum stays accurate to five digits.
MAX_CHAIN = 256
# A CPU prefetches about this many elements ahead, or at least the second if it steps between runs.
_PREFETCH_ELEMENTS = 1024
_PREFETCH_ACROSS_RUNS = 128
# The most blocks that the kernels' `Broadcast` struct can describe.
MAX_BLOCKS = 8


class Extent(NamedTuple):
    """An array seen as (blocks, outer, planes, inner). Reductions are over `outer` and `inner`."""

    outer: int
    planes: int
    inner: int
    blocks: int = 1

    @classmethod
    def around(cls, shape: Sequence[int], axis: int) -> "Extent":
        return cls(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


class Purpose(enum.Enum):
    MAP = enum.auto()  # each element on its own
    REDUCE = enum.auto()  # each slice leaves partial results, for a second launch
    ROWS = enum.auto()  # one team reduces a whole plane, so there is no second launch
    PLANES = enum.auto()  # like ROWS, and the team then reads its plane again
    POSITIONS = enum.auto()  # the walk is over positions, and each step loops over the classes


@dataclasses.dataclass(frozen=True)
class Walk:
    extent: Extent
    variant: Variant
    planar: bool  # or else by columns
    across: int  # threads side by side in memory
    down: int  # planes, or rows, that a threadgroup takes at once
    pack_elements: int
    folds: int = 1  # rows of the array that are joined as one row of the walk
    slice_steps: int = 1
    slices_alternate: bool = False  # they take steps in turn, so the launch sweeps memory once
    reversed: bool = False  # start at the array's end, which the previous launch left in the cache
    along_runs: bool = False  # if planar: steps go along a run, and not from run to run
    streams: bool = False  # a CPU's stores bypass the cache

    @property
    def row(self) -> int:
        return self.extent.planes * self.extent.inner * self.folds

    @property
    def tile_size(self) -> int:
        """Adjacent elements that the threads side by side take in one step."""
        return self.across * self.pack_elements

    @property
    def lines(self) -> int:
        """The runs, or pieces of a run, that are walked separately."""
        if not self.planar:
            return 1
        return self.extent.outer if self.along_runs else ceil_div(self.extent.inner, self.tile_size)

    @property
    def steps(self) -> int:
        """The steps that it takes to cover one line."""
        if self.along_runs:
            return ceil_div(self.extent.inner, self.tile_size)
        return ceil_div(self.extent.outer, 1 if self.planar else self.folds * self.down)

    @property
    def tiles(self) -> int:
        if self.planar:
            return ceil_div(self.extent.planes, self.down)
        return ceil_div(self.row, self.tile_size)

    @property
    def slices(self) -> int:
        return self.lines * ceil_div(self.steps, self.slice_steps)

    @property
    def unsliced_threadgroups(self) -> int:
        return self.extent.blocks * self.tiles * self.lines

    def sliced(self, steps: int) -> "Walk":
        """Cuts the walk into even slices of at most that many steps."""
        even = ceil_div(self.steps, ceil_div(self.steps, max(steps, 1)))
        return dataclasses.replace(self, slice_steps=even)

    @property
    def threads(self) -> int:
        return self.across * self.down

    @property
    def grid(self) -> Grid:
        threadgroups = self.extent.blocks * self.slices * self.tiles
        return Grid(self.variant, threadgroups, self.threads, math.prod(self.extent))

    @property
    def partials_shape(self) -> tuple[int, int, int, int]:
        """(blocks, rows, planes, columns per plane)."""
        columns = 1 if self.planar else self.extent.inner
        return self.extent.blocks, self.slices * self.folds, self.extent.planes, columns

    def threadgroup_reals(self, quantities: int) -> int:
        """The memory for reducing that many numbers per column, or per team, at a time."""
        per_thread = max(quantities, 2) if self.planar else quantities * self.pack_elements
        return self.threads * per_thread

    @property
    def params(self) -> Fields:
        outer, planes, inner, blocks = self.extent
        step = self.tile_size if self.along_runs else self.row * (1 if self.planar else self.down)
        ahead = step * ceil_div(_PREFETCH_ELEMENTS, self.tile_size)
        if self.planar and not self.along_runs:
            # The next threadgroup takes the next plane, whose runs follow this one's.
            ahead = max(inner, _PREFETCH_ACROSS_RUNS)
        return dict(
            size=outer * planes * inner,
            row=self.row,
            inner=inner,
            slice_pitch=step * (1 if self.slices_alternate else self.slice_steps),
            step_pitch=step * (self.slices // self.lines if self.slices_alternate else 1),
            ahead=ahead,
            blocks=blocks,
            planes=planes,
            across=self.across,
            down=self.down,
            pack_elements=self.pack_elements,
            tiles=self.tiles,
            lines=self.lines,
            along_runs=self.along_runs,
            slices=self.slices,
            slice_steps=self.slice_steps,
            reversed=self.reversed,
            streams=self.streams,
        )


def axis_blocks(shape: Sequence[int], full: Sequence[int]) -> list[tuple[bool, int]]:
    """`full` as blocks of adjacent axes, innermost first: (whether `shape` has it, its size)."""
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    axes = [(own != 1, size) for own, size in zip(padded, full, strict=True) if size != 1]
    return [
        (has, math.prod(size for _, size in block))
        for has, block in itertools.groupby(reversed(axes), key=lambda axis: axis[0])
    ]


def describe_broadcast(
    operand: Buffer | None, full: Sequence[int], variant: Variant
) -> tuple[str, Fields]:
    """The operand's `BroadcastKind`, and its `Broadcast` struct."""
    if operand is None:
        return "full", {}
    blocks = axis_blocks(operand.shape, full) or [(True, 1)]
    has_first, run = blocks[0]
    if len(blocks) == 1:
        broadcast_kind = "full" if has_first else "scalar"
    else:
        broadcast_kind = "in_runs" if run % variant.pack_size == 0 else "scattered"
    sizes = tuple(size for _, size in blocks)
    return broadcast_kind, dict(
        size=operand.size, block=sizes, blocks=len(blocks), has_first=has_first
    )


def summing_extent(shape: Sequence[int], full: Sequence[int]) -> Extent:
    """The extent for a walk that sums `full` over the two innermost blocks that `shape` lacks."""
    blocks = axis_blocks(shape, full)
    sizes = [size for _, size in blocks]
    if blocks and blocks[0][0]:
        sizes.insert(0, 1)
    inner, planes, outer = [*sizes, 1, 1, 1][:3]
    return Extent(outer, planes, inner, math.prod(sizes[3:]))
