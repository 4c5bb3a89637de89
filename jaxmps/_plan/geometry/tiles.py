"""Tiles that a GPU holds in threadgroup memory to read twice. See native/kernels/lib/tile.h.

A linear model of their times chooses a tiling, or separate launches with no tiles. Its unit is one
read or write of each byte. benchmarks/tile_model.py fits tile_weights.json to times on an H100.
"""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..._msl.params import Fields
from ..._msl.variants import Layout
from ..device import (
    RESERVED_BYTES,
    SIMD_WIDTH,
    TILE_THREADS,
    TILES_PER_MULTIPROCESSOR,
    Setting,
    ceil_div,
    folds_for,
    power_of_two_above,
    power_of_two_below,
)
from ..plan import Grid
from . import gpu
from .walk import MAX_CHAIN, Extent, Walk

# The number of arrays in `Cells`, in norm_tiles.metal.
_CELL_ARRAYS = 6
# The search tries tiles of up to this many packs in width, and this many steps.
_MOST_ACROSS = 64
_MOST_STEPS = 64
# `sum_cells` first reduces a cell to at most this many partial sums, which one thread then adds.
_MOST_PARTS = 16
# The smallest unit of memory that a GPU fetches.
SECTOR_BYTES = 32
# A thread loads this many entries of the exchange buffer at once.
_ENTRIES_PER_THREAD = 4


class Load(NamedTuple):
    """What a norm's forward or backward pass has to hold in a tile."""

    element_bytes: tuple[int, ...]  # of x, and in the backward pass of dy
    group_size: int  # channels in a statistic
    has_residual: bool = False  # forward: a residual is added, but is not held
    is_shifted: bool = False  # forward: each channel has a shift, and so its own moments

    @property
    def is_forward(self) -> bool:
        return len(self.element_bytes) == 1

    @property
    def moved_bytes(self) -> int:
        """The bytes that are read and written for each element."""
        return sum(self.element_bytes) + self.element_bytes[0]

    @property
    def entry_reals(self) -> int:
        """The size of an entry in the exchange buffer: the kernels' `Moments`, or their `Sums`."""
        return 4 if self.is_forward else 2


def _aligned(reals: int) -> int:
    """Rounds up to a multiple of 4, the alignment that wide accesses need."""
    return ceil_div(reals, 4) * 4


@dataclasses.dataclass(frozen=True)
class Tiling:
    setting: Setting
    walk: Walk
    load: Load

    @property
    def tile_cells(self) -> int:
        return self.walk.down if self.walk.planar else self.walk.tile_size

    @property
    def all_cells(self) -> int:
        return self.walk.extent.planes if self.walk.planar else self.walk.row

    @property
    def channel_cells(self) -> int:
        return 1 if self.walk.planar else self.walk.extent.inner

    @property
    def cluster_cells(self) -> int:
        """The fewest cells that make up both whole tiles and whole statistics."""
        whole = math.lcm(self.tile_cells, self.channel_cells * self.load.group_size)
        divides = whole == self.tile_cells or self.all_cells % whole == 0
        return min(whole, self.all_cells) if divides and self.walk.folds == 1 else self.all_cells

    @property
    def cluster_tiles(self) -> int:
        return ceil_div(self.cluster_cells, self.tile_cells)

    @property
    def clusters(self) -> int:
        return ceil_div(self.all_cells, self.cluster_cells)

    @property
    def members(self) -> int:
        return self.cluster_tiles * self.walk.slices

    @property
    def cluster_channels(self) -> int:
        return self.cluster_cells // (self.walk.folds * self.channel_cells)

    @property
    def exchange_shape(self) -> tuple[int, int, int, int]:
        return self.clusters, self.walk.slices, self.cluster_cells, self.load.entry_reals

    @property
    def _lanes(self) -> int:
        walk = self.walk
        if walk.planar:
            return min(_MOST_PARTS, power_of_two_below(math.isqrt(walk.across) * 2), walk.across)
        return walk.across * max(1, min(_MOST_PARTS, walk.down // walk.pack_elements))

    def _reduction(self, rows: int, outputs: int, run: int) -> dict[str, int]:
        teams = min(outputs, self.walk.threads)
        wanted = power_of_two_above(ceil_div(rows * run, _ENTRIES_PER_THREAD))
        size = min(wanted, power_of_two_below(self.walk.threads // teams))
        return dict(rows=rows, columns=outputs * run, run=run, teams=teams, team_size=size)

    @functools.cached_property
    def reductions(self) -> dict[str, dict[str, int]]:
        rows, size = self.walk.slices * self.walk.folds, self.load.group_size
        groups = self.cluster_channels // size
        channels = self._reduction(rows, self.cluster_channels, self.channel_cells)
        statistics = self._reduction(rows, groups, self.channel_cells * size)
        return dict(
            channels=channels,
            statistics=channels if self.load.is_shifted else statistics,
            groups=self._reduction(1, groups, size),
        )

    @functools.cached_property
    def _regions(self) -> dict[str, int]:
        """The size of each region of threadgroup memory, in the order of `TileMemory`."""
        walk, load = self.walk, self.load
        elements = walk.threads * walk.slice_steps * walk.pack_elements
        held = [ceil_div(elements * n, self.setting.real.itemsize) for n in load.element_bytes]
        rows = walk.down if walk.planar else walk.pack_elements
        matrix = walk.threads * (1 if walk.planar else rows) + rows * self._lanes
        groups = self.cluster_channels // (1 if load.is_shifted else load.group_size)
        sums_groups = not load.is_forward and load.group_size > 1
        sizes = dict(
            first_held=held[0],
            second_held=sum(held[1:]),
            cells=_CELL_ARRAYS * _aligned(self.tile_cells),
            exchange=self.tile_cells * load.entry_reals * (self.members == 1),
            totals=load.entry_reals * (groups + sums_groups * self.cluster_channels),
            missing_entry=2,
            work=max(matrix, walk.threads * load.entry_reals),
        )
        return {name: _aligned(size) for name, size in sizes.items()}

    @property
    def threadgroup_reals(self) -> int:
        return sum(self._regions.values())

    @property
    def grid(self) -> Grid:
        resident = TILES_PER_MULTIPROCESSOR * TILE_THREADS
        return dataclasses.replace(self.walk.grid, resident_threads=resident)

    @property
    def params(self) -> Fields:
        starts = itertools.accumulate(self._regions.values())
        memory = dict(zip([*self._regions][1:], starts, strict=False))
        extent = self.walk.extent
        return dict(
            self.reductions,
            memory=dict(memory, cell_pitch=_aligned(self.tile_cells)),
            tile_cells=self.tile_cells,
            clusters=self.clusters,
            cluster_cells=self.cluster_cells,
            cluster_tiles=self.cluster_tiles,
            all_cells=self.all_cells,
            channel_cells=self.channel_cells,
            group_size=self.load.group_size,
            count=extent.outer * extent.inner * self.load.group_size,
            lanes=self._lanes,
        )

    @property
    def simd_groups(self) -> int:
        return ceil_div(self.walk.threads, SIMD_WIDTH)

    @property
    def per_multiprocessor(self) -> int:
        """How many threadgroups a multiprocessor runs at once."""
        memory = TILES_PER_MULTIPROCESSOR * (self.setting.device.tile_bytes + RESERVED_BYTES)
        own = self.threadgroup_reals * self.setting.real.itemsize + RESERVED_BYTES
        simd_groups = TILES_PER_MULTIPROCESSOR * TILE_THREADS // SIMD_WIDTH
        return min(memory // own, simd_groups // self.simd_groups)

    @property
    def resident(self) -> int:
        return self.per_multiprocessor * self.setting.device.multiprocessors

    @property
    def chain(self) -> int:
        """The most entries that one thread merges."""
        used = ["statistics"] if self.load.is_forward else ["channels", "groups"]
        reductions = (self.reductions[name] for name in used)
        return max(ceil_div(r["rows"] * r["run"], r["team_size"]) for r in reductions)

    @property
    def is_possible(self) -> bool:
        device = self.setting.device
        return (
            self.threadgroup_reals * self.setting.real.itemsize <= device.tile_bytes
            and (self.members == 1 or (device.can_wait and 2 * self.members <= self.resident))
            and self.chain <= MAX_CHAIN
        )


def _column_walks(setting: Setting, extent: Extent, pack_size: int, load: Load) -> Iterator[Walk]:
    row = extent.planes * extent.inner
    variant = gpu.variant_for(setting, pack_size, extent.outer * row)
    size = variant.pack_size
    if variant.layout is Layout.STRIDED:
        return
    folds = folds_for(row, size)
    packs = folds * row // size
    fewest = min(packs, ceil_div(SECTOR_BYTES, size * min(load.element_bytes)))
    widths = {n for n in range(fewest, _MOST_ACROSS + 1) if packs % n == 0}
    widths |= {n for n in (4, 8, 16, 32) if n <= packs}
    # A wider tile pays only if it holds whole groups, and so exchanges nothing with others.
    whole_groups = math.lcm(load.group_size, size) // size
    if extent.inner == folds == 1 and whole_groups > _MOST_ACROSS:
        widths.add(whole_groups)
    for across, threads in itertools.product(sorted(widths), (32, 64, 128, TILE_THREADS)):
        if down := min(threads // across, ceil_div(extent.outer, folds)):
            yield Walk(extent, variant, False, across, down, size, folds)


def _planar_walks(setting: Setting, extent: Extent, pack_size: int, load: Load) -> Iterator[Walk]:
    variant = gpu.variant_for(setting, pack_size, extent.inner)
    packs = ceil_div(extent.inner, variant.pack_size)
    if variant.layout is Layout.STRIDED:
        return
    # The number of planes in a tile is a power of two, or divides a group.
    counts = {1 << n for n in range(8)} | {n for n in range(3, 33) if load.group_size % n == 0}
    for threads in (64, 128, TILE_THREADS):
        for down in sorted(n for n in counts if n <= min(extent.planes, threads // 2)):
            most = threads // down
            across = ceil_div(packs, ceil_div(packs, most))
            walk = Walk(extent, variant, True, across, down, variant.pack_size)
            if extent.outer > 1:
                yield walk
            if extent.outer == 1 or packs > most:
                whole = power_of_two_below(min(most, power_of_two_above(packs)))
                yield dataclasses.replace(walk, across=whole, along_runs=True)


def tilings(setting: Setting, extent: Extent, pack_size: int, load: Load) -> Iterator[Tiling]:
    """Yields the candidates for `choose_tiling`."""
    if not setting.device.tile_bytes:
        return
    walks = [*_planar_walks(setting, extent, pack_size, load)] if extent.inner > 1 else []
    if extent.inner == 1 or (extent.outer > 1 and extent.inner < 1024):
        walks += _column_walks(setting, extent, pack_size, load)
    for walk in dict.fromkeys(walks):
        step_bytes = walk.threads * walk.pack_elements * sum(load.element_bytes)
        most = min(_MOST_STEPS, walk.steps, setting.device.tile_bytes // step_bytes)
        limits = {n for n in (2, 4, 6, 8, 10, 12, 14, 16, 24, 32) if n < most} | {most} - {0}
        for sliced in dict.fromkeys(map(walk.sliced, sorted(limits))):
            if (tiling := Tiling(setting, sliced, load)).is_possible:
                yield tiling


WEIGHTS_FILE = Path(__file__).with_name("tile_weights.json")
WEIGHTS: Mapping[str, float] = json.loads(WEIGHTS_FILE.read_bytes())

# No multiprocessor runs more threadgroups than this at once.
_MOST_RESIDENT = 32
# A GPU's DRAM transfers this many bytes at a time.
_BURST_BYTES = 64


def tiled_features(tiling: Tiling) -> dict[str, float]:
    walk, load = tiling.walk, tiling.load
    threadgroups = walk.grid.threadgroups * tiling.setting.items
    moved = math.prod(walk.extent) * load.moved_bytes / walk.grid.threadgroups
    in_flight = moved * min(tiling.per_multiprocessor, _MOST_RESIDENT)
    run = walk.extent.inner if walk.planar else walk.row
    width, run_bytes = (elements * load.element_bytes[0] for elements in (walk.tile_size, run))
    is_part = width < run_bytes
    is_band = is_part and not walk.planar
    is_cluster, crowding = tiling.members > 1, tiling.members / tiling.resident
    exchange_bytes = math.prod(tiling.exchange_shape[1:]) * tiling.setting.real.itemsize
    waves = threadgroups / tiling.resident
    return dict(
        tiled=1,
        # A threadgroup loads nothing while it starts, and while it works on its cells and packs.
        start=1 / in_flight,
        cells=tiling.tile_cells / walk.threads / in_flight,
        packs=walk.slice_steps * walk.pack_elements / in_flight,
        idle_lanes=tiling.simd_groups * SIMD_WIDTH / walk.threads - 1,
        # Narrow pieces of rows waste memory's sectors and bursts, the more so if far apart in time.
        narrow_band=is_band / width,
        narrow_residual=is_band * load.has_residual / width,
        split_sectors=is_part * bool(math.gcd(width, run_bytes) % SECTOR_BYTES) / width,
        split_bursts=is_part * bool(math.gcd(width, run_bytes) % _BURST_BYTES) / width,
        late_bursts=is_part * (width < _BURST_BYTES) * crowding,
        # A cluster waits for its last member, and reads an exchange buffer that was cleared first.
        waiting=crowding,
        exchange_bytes=is_cluster * exchange_bytes / moved,
        cluster_cells=is_cluster * tiling.cluster_cells / moved,
        clearing=is_cluster / threadgroups / moved,
        merging=is_cluster * tiling.chain,
        # The last wave leaves multiprocessors idle.
        last_wave=math.ceil(waves) / waves - 1,
    )


def split_features(setting: Setting, extent: Extent, load: Load) -> dict[str, float]:
    """Split launches read x twice, and have fixed costs for each launch, channel and item."""
    moved = math.prod(extent) * load.moved_bytes
    return dict(
        split=1, launches=1 / setting.items / moved, channels=extent.planes / moved, items=1 / moved
    )


def predicted_time(features: Mapping[str, float], weights: Mapping[str, float] = WEIGHTS) -> float:
    return sum(weights[name] * value for name, value in features.items())


@functools.lru_cache(maxsize=1024)
def choose_tiling(setting: Setting, extent: Extent, pack_size: int, load: Load) -> Tiling | None:
    """Returns None if split launches, which hold no tiles, are predicted to be faster."""
    options: dict[Tiling | None, dict[str, float]] = {None: split_features(setting, extent, load)}
    options |= {one: tiled_features(one) for one in tilings(setting, extent, pack_size, load)}
    return min(options, key=lambda option: predicted_time(options[option]))
