"""Chooses a norm's tiling, or separate launches with no tiles, by a linear model of their times.

A time is in units of reading or writing each byte once. benchmarks/tile_model.py measures
launches on an H100, and fits the weights in tile_weights.json to them.
"""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path

from ..device import SIMD_WIDTH, Setting
from .tiles import SECTOR_BYTES, Load, Tiling, tilings
from .walk import Extent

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
