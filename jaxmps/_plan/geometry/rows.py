"""Walks for layer norm and RMS norm. See native/kernels/row_norm/row_norm.h."""

import dataclasses
import enum
import functools
import math
from typing import NamedTuple

from ..._msl.params import Fields
from ..._msl.translate import MAX_THREADS
from ..._msl.variants import Layout, Variant
from ..device import SIMD_WIDTH, Setting, ceil_div, header_constant
from ..plan import Grid
from . import cpu, gpu
from .walk import MAX_CHAIN

# The most packs that a thread holds, as MOST_PACKS in row_norm.h.
_MOST_PACKS = 4
_MOST_FLOAT32_PACKS_ON_CPU = 8
# A larger team would leave a thread too few registers for its packs.
_LARGEST_TEAM = 512
# The threadgroup memory that the kernels' `sum_over_team` needs for each thread.
_SUMMING_REALS = 4
# A CPU prefetches the row that is at least this many elements ahead.
_CPU_PREFETCH_ELEMENTS = 768
_ROW_SLACK = int(header_constant("ROW_SLACK"))
# A CPU lays rows of up to this length end to end. Singly, they would mostly wait for their sums.
_LONGEST_END_TO_END = 64
# A CPU thread takes at least this many steps, or the partial results would rival the array.
_FEWEST_SUMMING_STEPS = 8
# The most rows for a team in a GPU's small threadgroup, unless it sums the parameters' gradients.
_STEPS = 4


class Work(enum.Enum):
    FORWARD = enum.auto()
    ADDING_FORWARD = enum.auto()  # it also adds a residual branch
    BRANCH_FORWARD = enum.auto()  # and that branch has a bias, a scale or a mask
    BACKWARD = enum.auto()
    SUMMING_BACKWARD = enum.auto()  # it also sums the parameters' gradients
    BRANCH_BACKWARD = enum.auto()  # it also goes back through a branch's bias, scale and mask


class _Tuning(NamedTuple):
    """What is fastest for one kind of `Work` on a GPU."""

    elements: int  # in a thread's registers
    threads: int  # in a threadgroup
    # How many threads fit a multiprocessor if each holds 8, 16, 24 or 32 float32 elements.
    # It is 0 if a thread has too few registers for that many.
    resident_threads: tuple[int, ...]


# These were tuned on an H100.
_FORWARD = _Tuning(elements=26, threads=128, resident_threads=(896, 640, 512, 512))
_BACKWARD = _Tuning(elements=10, threads=256, resident_threads=(896, 512, 384, 256))
_TUNING = {
    Work.FORWARD: _FORWARD,
    Work.ADDING_FORWARD: _FORWARD._replace(elements=16),
    Work.BRANCH_FORWARD: _FORWARD._replace(elements=8, threads=256),
    Work.BACKWARD: _BACKWARD,
    Work.SUMMING_BACKWARD: _BACKWARD,
    Work.BRANCH_BACKWARD: _Tuning(elements=8, threads=96, resident_threads=(512, 256, 0, 0)),
}


class Rows(NamedTuple):
    count: int  # type: ignore[assignment]
    length: int
    period: int  # rows after which the parameters repeat


def _lanes(threads: int) -> int:
    """Rounds up to whole SIMD groups, which is what the threads occupy."""
    return ceil_div(threads, SIMD_WIDTH) * SIMD_WIDTH


class Teams(NamedTuple):
    """How a threadgroup holds its rows."""

    variant: Variant
    pack_elements: int
    packs: int  # for each thread
    size: int  # threads in a team
    together: int  # teams in a threadgroup
    resident_threads: int = 0  # as in `Grid`

    @property
    def width(self) -> int:
        return self.pack_elements * self.packs * self.size

    @property
    def threads(self) -> int:
        return self.size * self.together

    @property
    def per_multiprocessor(self) -> int:
        """How many threadgroups a multiprocessor runs at once."""
        return self.resident_threads // _lanes(self.threads)


@dataclasses.dataclass(frozen=True)
class RowWalk:
    rows: Rows
    teams: Teams
    steps: int
    ahead: int  # how many elements ahead to prefetch
    is_interleaved: bool  # teams take rows in turn, so that the launch sweeps memory once
    reversed: bool = False
    streams: bool = False

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows.length, self.teams.width)

    @property
    def stage(self) -> str:
        """The kernel's `stage` option, in the launch that writes the results."""
        return "whole" if self.tiles == 1 else "apply"

    @property
    def team_count(self) -> int:
        """How many teams share the rows of one tile."""
        return ceil_div(self.rows.count // self.rows.period, self.steps) * self.rows.period

    @property
    def slices(self) -> int:
        return ceil_div(self.team_count, self.teams.together)

    @property
    def grid(self) -> Grid:
        teams, cost = self.teams, self.rows.count * self.rows.length
        return Grid(
            teams.variant, self.slices * self.tiles, teams.threads, cost, teams.resident_threads
        )

    @property
    def is_pooled(self) -> bool:
        """Whether a threadgroup's teams add up their parameter gradients before writing them."""
        return self.rows.period == 1 and self.teams.together > 1

    @property
    def partial_rows(self) -> int:
        """How many partial results each element of a parameter's gradient has."""
        return self.slices if self.is_pooled else self.team_count // self.rows.period

    def threadgroup_reals(self, pooled: bool) -> int:
        return self.teams.threads * max(_SUMMING_REALS, self.teams.pack_elements if pooled else 0)

    @property
    def options(self) -> Fields:
        exact = self.rows.length % self.teams.width == 0
        return dict(packs=self.teams.packs, team_size=self.teams.size, exact=exact)

    @property
    def params(self) -> Fields:
        count, length, period = self.rows
        return dict(
            rows=count,
            team_pitch=period * (1 if self.is_interleaved else self.steps),
            step_pitch=self.team_count if self.is_interleaved else period,
            ahead=self.ahead,
            length=length,
            period=period,
            teams=self.team_count,
            threadgroup_teams=self.teams.together,
            tiles=self.tiles,
            steps=self.steps,
            pack_elements=self.teams.pack_elements,
            reversed=self.reversed,
            streams=self.streams,
        )


class _EndToEndWalk(RowWalk):
    """A pack holds a band of rows. See native/kernels/row_norm/end_to_end.h."""

    @property
    def stage(self) -> str:
        return "end_to_end"

    @property
    def _band(self) -> int:
        return self.teams.pack_elements // self.rows.length

    @property
    def _step_rows(self) -> int:
        return max(self._band, self.rows.period)

    @property
    def partial_rows(self) -> int:
        return ceil_div(self.rows.count, self.steps * self._step_rows)

    @property
    def team_count(self) -> int:
        return self.partial_rows * ceil_div(self._step_rows, self._band)

    @property
    def params(self) -> Fields:
        pitch = self._step_rows
        return {**super().params, "team_pitch": self.steps * pitch, "step_pitch": pitch}


def _end_to_end(setting: Setting, rows: Rows) -> RowWalk:
    most = min((cpu.LARGEST_PACK - _ROW_SLACK) // rows.length, rows.count)
    bands = ceil_div(rows.period, most)
    band = most - most % rows.period if bands == 1 else ceil_div(rows.period, bands)
    per_threadgroup = rows.count * setting.items // (band * cpu.THREADGROUPS)
    steps = min(max(per_threadgroup, _FEWEST_SUMMING_STEPS), MAX_CHAIN, ceil_div(rows.count, band))
    teams = Teams(setting.variant(), band * rows.length, 1, 1, 1)
    return _EndToEndWalk(rows, teams, steps, ahead=0, is_interleaved=False)


def _even_steps(rows: Rows, most: int) -> int:
    cycles = rows.count // rows.period
    return ceil_div(cycles, ceil_div(cycles, max(1, min(most, MAX_CHAIN))))


def _on_cpu(setting: Setting, rows: Rows, line: int) -> RowWalk:
    most = _MOST_FLOAT32_PACKS_ON_CPU if setting.real.itemsize == 4 else _MOST_PACKS
    tiles = ceil_div(rows.length, most * cpu.LARGEST_PACK)
    elements = cpu.even_pack(ceil_div(rows.length, tiles), cpu.LARGEST_PACK, line)
    teams = Teams(setting.variant(), elements, ceil_div(rows.length, tiles * elements), 1, 1)
    per_threadgroup = rows.count * tiles * setting.items // cpu.THREADGROUPS
    pitch, in_order = rows.period * rows.length, rows.period == 1
    return RowWalk(
        rows,
        teams,
        _even_steps(rows, max(per_threadgroup, _FEWEST_SUMMING_STEPS)),
        ahead=pitch * ceil_div(_CPU_PREFETCH_ELEMENTS, rows.length),
        is_interleaved=False,
        streams=cpu.streams(setting, rows.count * rows.length, rows.length, line, in_order),
    )


@functools.lru_cache(maxsize=1024)
def _gpu_teams(setting: Setting, rows: Rows, pack_size: int, tuning: _Tuning) -> Teams:
    largest = min(_LARGEST_TEAM, setting.threads_with(_SUMMING_REALS))
    if rows.length > _MOST_PACKS * pack_size * min(largest, MAX_THREADS):
        pack_size = 8
    variant = gpu.variant_for(setting, pack_size, rows.length)
    needed = ceil_div(rows.length, variant.pack_size)
    most_pooled = min(largest, setting.threads_with(variant.pack_size))

    # Narrow loads take a register each.
    best_elements = min(tuning.elements, 16 if variant.layout is Layout.STRIDED else math.inf)

    def usual_resident(packs: int) -> int:
        held = packs * variant.pack_size * setting.real.itemsize // 4
        return tuning.resident_threads[(held - 1) // 8]

    def teams_with(packs: int, size: int, together: int) -> Teams:
        resident = max(usual_resident(packs), _lanes(size))
        return Teams(variant, variant.pack_size, packs, size, together, resident)

    def cost(teams: Teams) -> float:
        # This counts idle threads first, and then the distance from the tuned sizes.
        useful = teams.per_multiprocessor * teams.together * needed / teams.packs
        elements = abs(math.log2(teams.packs * variant.pack_size / best_elements))
        threads = abs(math.log2(teams.threads / tuning.threads))
        # Narrow loads coalesce only within a team, so a small team wastes bandwidth.
        is_scattered = variant.layout is Layout.STRIDED and teams.size < SIMD_WIDTH // 2
        scattering = is_scattered * teams.packs
        return teams.resident_threads / useful + elements / 8 + threads / 16 + scattering

    fitting = []
    for packs in range(1, _MOST_PACKS + 1):
        size = 1 if needed <= packs else ceil_div(needed, 4 * packs) * 4
        # A team that is somewhat short of registers still beats cutting the row into tiles.
        fits = size <= largest and size <= 1.5 * usual_resident(packs)
        most = max(1, min(most_pooled // size, MAX_CHAIN, rows.count)) if fits else 0
        candidates = (teams_with(packs, size, together + 1) for together in range(most))
        fitting += [teams for teams in candidates if teams.per_multiprocessor]
    return min(fitting, key=cost, default=teams_with(2, min(largest, MAX_THREADS), 1))


def _on_gpu(setting: Setting, rows: Rows, pack_size: int, work: Work) -> RowWalk:
    is_backward = work in (Work.BACKWARD, Work.SUMMING_BACKWARD, Work.BRANCH_BACKWARD)
    teams = _gpu_teams(setting, rows, pack_size, _TUNING[work])
    columns = ceil_div(rows.length, teams.width) * rows.period * setting.items
    multiprocessors = setting.device.multiprocessors
    at_once = max(1, multiprocessors * teams.per_multiprocessor * teams.together // columns)
    steps = ceil_div(rows.count // rows.period, at_once)
    if work in (Work.SUMMING_BACKWARD, Work.BRANCH_BACKWARD):
        # Each threadgroup leaves partial results, so launch only as many as run at once.
        steps = max(steps, 2)
    elif teams.threads <= MAX_THREADS:
        # Several small threadgroups share a multiprocessor, and hide each other's start-up.
        steps = min(steps, _STEPS)
    walk = RowWalk(rows, teams, _even_steps(rows, steps), 0, True, reversed=is_backward)
    # With two arrays to read and two to write, enough loads are in flight without prefetching.
    prefetches = is_backward or work is Work.FORWARD or teams.threads > MAX_THREADS
    return dataclasses.replace(walk, ahead=prefetches * walk.team_count * rows.length)


def row_walk(setting: Setting, rows: Rows, pack_size: int, work: Work, is_masked: bool) -> RowWalk:
    if not setting.device.is_cpu:
        return _on_gpu(setting, rows, pack_size, work)
    if rows.length <= _LONGEST_END_TO_END and not is_masked:
        return _end_to_end(setting, rows)
    return _on_cpu(setting, rows, cpu.line_of(pack_size))
