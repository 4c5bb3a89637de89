"""How threads share an array. native/kernels/walk.h explains the terms."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._msl.variants import CPU_WIDTH, Variant
from .._runtime.plan import Grid, Plan

# A lane adds at most this many numbers in a row, which keeps a float32 sum's first five digits.
MAX_CHAIN = 256
_PREFETCH_ELEMENTS = 1024
_PREFETCH_ACROSS_RUNS = 128


class Extent(NamedTuple):
    outer: int
    channels: int
    inner: int
    blocks: int = 1

    @classmethod
    def around(cls, shape: Sequence[int], axis: int) -> "Extent":
        return cls(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


class Purpose(enum.Enum):
    MAP = enum.auto()  # no partial results, so slices are free
    REDUCE = enum.auto()
    ROWS = enum.auto()  # planar, in one slice: a team reduces a whole run
    PLANES = enum.auto()  # the same, and then walks it again
    POSITIONS = enum.auto()  # planar, with a loop over classes in every step


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def power_of_two_below(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


@dataclasses.dataclass(frozen=True)
class Walk:
    extent: Extent
    variant: Variant
    planar: bool
    across: int
    down: int
    lanes: int
    folds: int = 1  # rows of the array in one row of the walk
    slice_steps: int = 1
    interleaved: bool = False  # slices take turns, so that the launch sweeps memory once
    reversed: bool = False
    along_runs: bool = False
    streams: bool = False

    @property
    def row(self) -> int:
        return self.extent.channels * self.extent.inner * self.folds

    @property
    def width(self) -> int:
        return self.across * self.lanes

    @property
    def lines(self) -> int:
        if not self.planar:
            return 1
        return self.extent.outer if self.along_runs else ceil_div(self.extent.inner, self.width)

    @property
    def steps(self) -> int:
        """In each line."""
        if self.along_runs:
            return ceil_div(self.extent.inner, self.width)
        return ceil_div(self.extent.outer, 1 if self.planar else self.folds * self.down)

    @property
    def tiles(self) -> int:
        if self.planar:
            return ceil_div(self.extent.channels, self.down)
        return ceil_div(self.row, self.width)

    @property
    def slices(self) -> int:
        return self.lines * ceil_div(self.steps, self.slice_steps)

    @property
    def strands(self) -> int:
        """Threadgroups per item, were the steps not sliced."""
        return self.extent.blocks * self.tiles * self.lines

    def sliced(self, steps: int, **changes: Any) -> "Walk":
        """Cut into even slices of at most that many steps."""
        even = ceil_div(self.steps, ceil_div(self.steps, max(steps, 1)))
        return dataclasses.replace(self, slice_steps=even, **changes)

    @property
    def threads(self) -> int:
        return self.across * self.down

    @property
    def grid(self) -> Grid:
        groups = self.extent.blocks * self.slices * self.tiles
        return Grid(self.variant, groups, self.threads, math.prod(self.extent))

    @property
    def partials_shape(self) -> tuple[int, int, int, int]:
        """(blocks, rows, channels, columns per channel)."""
        columns = 1 if self.planar else self.extent.inner
        return self.extent.blocks, self.slices * self.folds, self.extent.channels, columns

    def threadgroup_reals(self, quantities: int) -> int:
        """The memory for reducing that many numbers per column, or per team, at a time."""
        return self.threads * (max(quantities, 2) if self.planar else quantities * self.lanes)

    @property
    def params(self) -> dict[str, Any]:
        outer, channels, inner, blocks = self.extent
        step = self.width if self.along_runs else self.row * (1 if self.planar else self.down)
        ahead = step * ceil_div(_PREFETCH_ELEMENTS, self.width)
        if self.planar and not self.along_runs:
            # The next threadgroups take the next channels, so each step's run goes on there.
            ahead = max(inner, _PREFETCH_ACROSS_RUNS)
        return dict(
            size=outer * channels * inner,
            row=self.row,
            inner=inner,
            slice_pitch=step * (1 if self.interleaved else self.slice_steps),
            step_pitch=step * (self.slices // self.lines if self.interleaved else 1),
            ahead=ahead,
            blocks=blocks,
            channels=channels,
            across=self.across,
            down=self.down,
            lanes=self.lanes,
            tiles=self.tiles,
            lines=self.lines,
            along_runs=self.along_runs,
            slices=self.slices,
            slice_steps=self.slice_steps,
            reversed=self.reversed,
            streams=self.streams,
        )


def variant_for(plan: Plan, width: int, layout: str) -> Variant:
    """The nearest variant that the plan's backend has."""
    real = "double" if plan.real.itemsize == 8 else "float"
    if plan.target.is_cpu:
        return Variant(real, CPU_WIDTH, "SOLO")
    return Variant(real, min(width, 4) if real == "double" else width, layout)
