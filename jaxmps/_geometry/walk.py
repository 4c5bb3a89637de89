"""Chooses how threads share an array. native/kernels/walk.h explains the terms."""

import dataclasses
import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._msl.translate import MAX_THREADS
from .._msl.variants import CPU_WIDTH, Variant
from .._runtime.plan import Buffer, Grid, Plan

# A lane adds at most this many numbers in a row, which keeps a float32 sum's first five digits.
MAX_CHAIN = 256

TUNE = dict(
    ahead=1024,
    cpu_row=1024,
    cpu_fold=128,
    stream=2,
    cpu_run=16,
    whole_threads=256,
    cpu_steps=128,
    planar_groups=1056,
    reduce_groups=528,
    reduce_steps=16,
    map_steps=8,
    map_groups=1024,
    across=16,
    reverse=1,
    cpu_lanes=128,
    cpu_whole=512,
    cpu_reverse=0,
    plane_steps=4,
    map_across=32,
    planar_map_steps=8,
    wave=0,
    short=32,
)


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
    WHOLE = enum.auto()  # planar, in one slice: a team sees all of its channel
    ONE_STEP = enum.auto()  # planar, with one step for each thread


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
        return dict(
            size=outer * channels * inner,
            row=self.row,
            inner=inner,
            slice_pitch=step * (1 if self.interleaved else self.slice_steps),
            step_pitch=step * (self.slices // self.lines if self.interleaved else 1),
            ahead=step * ceil_div(TUNE["ahead"], self.width),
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


def _gpu_variant(plan: Plan, width: int, length: int) -> Variant:
    aligned = variant_for(plan, width, "ALIGNED")
    return aligned if length % aligned.width == 0 else variant_for(plan, 8, "INTERLEAVED")


def _even_lanes(length: int, most: int) -> int:
    """Cuts a length into nearly equal CPU packs of whole vectors."""
    return ceil_div(ceil_div(length, ceil_div(length, most)), 16) * 16


def _planar(plan: Plan, extent: Extent, width: int, purpose: Purpose) -> Walk:
    variant = variant_for(plan, 1, "INTERLEAVED")
    if plan.target.is_cpu:
        return Walk(
            extent,
            variant,
            True,
            1,
            1,
            _even_lanes(
                extent.inner, TUNE["cpu_whole" if purpose is Purpose.WHOLE else "cpu_lanes"]
            ),
        )
    if width > 1:
        variant = _gpu_variant(plan, width, extent.inner)
    packs = ceil_div(extent.inner, variant.width)
    across = power_of_two_above(packs)
    if purpose is not Purpose.ONE_STEP:
        # Several steps a thread, as long as a team still reads whole cache lines.
        coalesced = 8 if variant.layout == "ALIGNED" else 32
        across = min(across, max(coalesced, power_of_two_below(packs // TUNE["plane_steps"])))
    across = min(
        across,
        TUNE["whole_threads"] if purpose is Purpose.WHOLE and hasattr(plan, "dy") else MAX_THREADS,
    )
    down = min(max(1, MAX_THREADS // across), power_of_two_above(extent.channels))
    return Walk(extent, variant, True, across, down, variant.width)


def _columns(plan: Plan, extent: Extent, width: int, purpose: Purpose) -> Walk:
    period = extent.channels * extent.inner
    variant = _gpu_variant(plan, width, extent.outer * period)
    if plan.target.is_cpu:
        # Folding fills the lanes but multiplies the set-up, so it leaves at least 8 rows.
        most = max(1, min(TUNE["cpu_fold"] // period, extent.outer // 8))
        folds = max(range(1, most + 1), key=lambda n: (n * period % 16 == 0, n))
        return Walk(
            extent, variant, False, 1, 1, _even_lanes(folds * period, TUNE["cpu_row"]), folds
        )
    if variant.layout == "ALIGNED":
        folds = variant.width // math.gcd(period, variant.width)
        packs = folds * period // variant.width
        widest = TUNE["across"] if purpose is Purpose.REDUCE else TUNE["map_across"]
        whole_lines = [n for n in range(8, widest + 1, 8) if packs % n == 0]
        across = max(whole_lines, default=ceil_div(packs, ceil_div(packs, 2 * widest)))
    else:
        folds = max(1, min(32 * variant.width // period, extent.outer))
        across = min(32, ceil_div(folds * period, variant.width))
    rows = ceil_div(extent.outer, folds)
    down = max(1, min(MAX_THREADS // across, ceil_div(rows, 4)))
    if purpose is Purpose.MAP or down == 1:
        # With few rows, spend the threads on columns.
        across *= max(
            1, min(MAX_THREADS // (across * down), folds * period // (across * variant.width))
        )
    return Walk(extent, variant, False, across, down, variant.width, folds)


def _slice_steps(plan: Plan, walk: Walk, purpose: Purpose) -> int:
    if purpose is Purpose.WHOLE:
        return walk.steps
    if purpose is Purpose.ONE_STEP:
        return 1
    work = walk.lines * walk.steps * walk.tiles * walk.extent.blocks * plan.target.items_per_device
    if plan.target.is_cpu:
        wanted = min(MAX_CHAIN, max(TUNE["cpu_steps"], work // 16))
    elif purpose is Purpose.MAP:
        wanted = min(
            TUNE["planar_map_steps" if walk.planar else "map_steps"],
            max(2, work // TUNE["map_groups"]),
        )
    else:
        fewest = min(TUNE["reduce_steps"], max(4, work // 256))
        wanted = min(
            MAX_CHAIN,
            max(fewest, ceil_div(work, TUNE["planar_groups" if walk.planar else "reduce_groups"])),
        )
    return ceil_div(walk.steps, ceil_div(walk.steps, wanted))


def pack_width(buffers: Iterable[Buffer | None]) -> int:
    """Lanes for a GPU thread: 16 bytes of the narrowest of the large arrays."""
    return 8 if any(b is not None and b.dtype.itemsize < 4 for b in buffers) else 4


def choose_walk(plan: Plan, extent: Extent, width: int, purpose: Purpose) -> Walk:
    outer, channels, inner, blocks = extent
    if channels == 1:
        outer, inner = 1, outer * inner
        extent = Extent(outer, channels, inner, blocks)
    # Short or unaligned runs are better read as columns, if there are enough rows to sum.
    awkward = inner < 64 or (inner % width != 0 and inner < 1024 and not plan.target.is_cpu)
    by_columns = channels > 1 and (inner == 1 or (awkward and outer >= 64))
    if by_columns and purpose in (Purpose.MAP, Purpose.REDUCE) and channels * inner < 2**28:
        walk = _columns(plan, extent, width, purpose)
    else:
        walk = _planar(plan, extent, width, purpose)
        steps = ceil_div(inner, walk.width)
        long_runs = steps >= (TUNE["cpu_run"] if plan.target.is_cpu else outer)
        along_runs = outer == 1 or long_runs
        walk = dataclasses.replace(walk, along_runs=along_runs)
    return dataclasses.replace(
        walk,
        slice_steps=_slice_steps(plan, walk, purpose),
        streams=math.prod(extent) * plan.target.items_per_device >= TUNE["stream"] << 20,
        interleaved=purpose is Purpose.REDUCE and not plan.target.is_cpu,
        reversed=purpose is Purpose.MAP
        and bool(TUNE["cpu_reverse" if plan.target.is_cpu else "reverse"]),
    )
