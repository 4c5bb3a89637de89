"""Walks for layer norm and RMS norm. See native/kernels/row_norm/row_norm.h."""

import dataclasses
import math
from typing import NamedTuple

from ..._msl.params import Fields
from ..._msl.translate import MAX_THREADS
from ..._msl.variants import Layout, Variant
from ..plan import Grid
from . import cpu, gpu
from .setting import Setting, ceil_div
from .walk import MAX_CHAIN

# MOST_PACKS in row_norm.h.
_MOST_PACKS = 4
_SIMD_WIDTH = 32
# A larger team would leave a thread too few registers for its packs.
_LARGEST_TEAM = 512
# What `sum_over_team` needs for each thread.
_SUMMING_REALS = 4
_CPU_PACK = 1024
_CPU_PREFETCH_ELEMENTS = 1024
# Fewer steps would leave partial results as large as the array.
_FEWEST_SUMMING_STEPS = 8


class _Tuning(NamedTuple):
    """For one pass on a GPU."""

    elements: int  # that a thread holds, if the row allows
    threads: int  # in a threadgroup of several teams
    steps: int  # unless parameters' gradients are summed
    ahead: int  # steps by which it prefetches


_FORWARD = _Tuning(elements=16, threads=128, steps=4, ahead=1)
_BACKWARD = _Tuning(elements=16, threads=256, steps=4, ahead=1)
# Elements that the registers of one of `Device.resident_threadgroups` hold in the backward pass.
_RESIDENT_ELEMENTS = 2048


class Rows(NamedTuple):
    count: int  # type: ignore[assignment]
    length: int
    period: int  # rows after which the parameters repeat


class Teams(NamedTuple):
    """How a threadgroup holds its rows."""

    variant: Variant
    pack_elements: int
    packs: int  # for each thread
    size: int
    together: int  # in a threadgroup

    @property
    def width(self) -> int:
        return self.pack_elements * self.packs * self.size

    @property
    def threads(self) -> int:
        return self.size * self.together


@dataclasses.dataclass(frozen=True)
class RowWalk:
    rows: Rows
    teams: Teams
    steps: int
    ahead: int  # in elements
    is_interleaved: bool  # teams take rows in turn, so that the launch sweeps memory once
    reversed: bool = False
    streams: bool = False

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows.length, self.teams.width)

    @property
    def team_count(self) -> int:
        """In one tile."""
        return ceil_div(self.rows.count // self.rows.period, self.steps) * self.rows.period

    @property
    def slices(self) -> int:
        return ceil_div(self.team_count, self.teams.together)

    @property
    def grid(self) -> Grid:
        cost = self.rows.count * self.rows.length
        return Grid(self.teams.variant, self.slices * self.tiles, self.teams.threads, cost)

    @property
    def is_pooled(self) -> bool:
        return self.rows.period == 1 and self.teams.together > 1

    @property
    def partial_rows(self) -> int:
        """How many partial results each element of a parameter's gradient has."""
        return self.slices if self.is_pooled else self.team_count // self.rows.period

    def threadgroup_reals(self, sums_parameters: bool) -> int:
        pooled = self.teams.pack_elements if sums_parameters and self.is_pooled else 0
        return self.teams.threads * max(_SUMMING_REALS, pooled)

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


def _even_steps(rows: Rows, most: int) -> int:
    cycles = rows.count // rows.period
    return ceil_div(cycles, ceil_div(cycles, max(1, min(most, MAX_CHAIN))))


def _on_cpu(setting: Setting, rows: Rows) -> RowWalk:
    tiles = ceil_div(rows.length, _MOST_PACKS * _CPU_PACK)
    elements = cpu.even_pack(ceil_div(rows.length, tiles), _CPU_PACK)
    teams = Teams(setting.variant(), elements, ceil_div(rows.length, tiles * elements), 1, 1)
    share = rows.count * tiles * setting.items // cpu.THREADGROUPS
    pitch = rows.period * rows.length
    return RowWalk(
        rows,
        teams,
        _even_steps(rows, max(share, _FEWEST_SUMMING_STEPS)),
        ahead=pitch * ceil_div(_CPU_PREFETCH_ELEMENTS, rows.length),
        is_interleaved=False,
        streams=cpu.streams(setting, rows.count * rows.length),
    )


def _gpu_teams(setting: Setting, rows: Rows, pack_size: int, tuning: _Tuning) -> Teams:
    largest = min(_LARGEST_TEAM, setting.threads_with(_SUMMING_REALS))
    if rows.length > _MOST_PACKS * pack_size * min(largest, MAX_THREADS):
        pack_size = 8
    variant = gpu.variant_for(setting, pack_size, rows.length)
    needed = ceil_div(rows.length, variant.pack_size)
    most_threads = min(tuning.threads, setting.threads_with(max(variant.pack_size, _SUMMING_REALS)))

    def teams_with(packs: int) -> Teams:
        size = ceil_div(needed, packs)
        size = 1 if size == 1 else ceil_div(size, 4) * 4
        together = max(1, min(most_threads // size, rows.count))
        # Whole SIMD groups, if a few teams less give that.
        whole = _SIMD_WIDTH // math.gcd(size, _SIMD_WIDTH)
        together = together // whole * whole or together
        return Teams(variant, variant.pack_size, packs, size, together)

    def cost(teams: Teams) -> float:
        lanes = ceil_div(teams.threads, _SIMD_WIDTH) * _SIMD_WIDTH
        occupied = lanes * teams.packs / (needed * teams.together)
        mismatch = abs(math.log2(teams.packs * variant.pack_size / tuning.elements))
        # Narrow loads are adjacent only across a team.
        is_scattered = variant.layout is Layout.STRIDED and teams.size < _SIMD_WIDTH // 2
        return occupied + mismatch / 8 + is_scattered * teams.packs

    fitting = [t for t in map(teams_with, range(1, _MOST_PACKS + 1)) if t.size <= largest]
    tiled = Teams(variant, variant.pack_size, 2, min(largest, MAX_THREADS), 1)
    return min(fitting, key=cost, default=tiled)


def _on_gpu(
    setting: Setting, rows: Rows, pack_size: int, is_backward: bool, sums_parameters: bool
) -> RowWalk:
    tuning = _BACKWARD if is_backward else _FORWARD
    teams = _gpu_teams(setting, rows, pack_size, tuning)
    # Each launch has enough threadgroups to fill the device. One that sums has no more, since each
    # leaves partial results.
    held = max(teams.width * teams.together, teams.threads * 8)
    resident = max(1, setting.device.resident_threadgroups * _RESIDENT_ELEMENTS // held)
    columns = ceil_div(rows.length, teams.width) * setting.items
    if sums_parameters:
        cycles_at_once = max(1, resident * teams.together // (columns * rows.period))
        steps = max(ceil_div(rows.count // rows.period, cycles_at_once), 2)
    else:
        steps = min(tuning.steps, rows.count * columns // (teams.together * resident))
    walk = RowWalk(rows, teams, _even_steps(rows, steps), 0, True, reversed=is_backward)
    return dataclasses.replace(walk, ahead=tuning.ahead * walk.team_count * rows.length)


def row_walk(
    setting: Setting, rows: Rows, pack_size: int, is_backward: bool, sums_parameters: bool
) -> RowWalk:
    if setting.device.is_cpu:
        return _on_cpu(setting, rows)
    return _on_gpu(setting, rows, pack_size, is_backward, sums_parameters)
