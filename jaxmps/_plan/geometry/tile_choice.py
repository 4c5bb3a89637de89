"""Chooses among a norm's tilings, or split launches, by a model of their times.

Times are multiples of what moving each byte once would take. The weights are a least-squares fit
to some 1400 launches on an H100, on which the chosen tiling is 3% slower than the best, on average.
"""

import functools
import math

from .setting import SIMD_WIDTH, Setting
from .tiles import SECTOR_BYTES, Load, Tiling, tilings
from .walk import Extent

# No multiprocessor runs more threadgroups at once.
_MOST_RESIDENT = 32
_BURST_BYTES = 64


def _tiled_time(tiling: Tiling) -> float:
    walk, load, reduces_across_threadgroups = tiling.walk, tiling.load, tiling.members > 1
    threadgroups = walk.grid.threadgroups * tiling.setting.items
    moved = math.prod(walk.extent) * load.moved_bytes / walk.grid.threadgroups
    in_flight = moved * min(tiling.per_multiprocessor, _MOST_RESIDENT)
    width = walk.tile_size * load.element_bytes[0]
    is_part = walk.tile_size < (walk.extent.inner if walk.planar else walk.row)
    crowding = tiling.members / tiling.resident
    exchange_bytes = math.prod(tiling.exchange_shape[1:]) * tiling.setting.real.itemsize
    waves = threadgroups / tiling.resident
    is_band = is_part and not walk.planar
    run = (walk.extent.inner if walk.planar else walk.row) * load.element_bytes[0]
    splits_sectors, splits_bursts = (
        is_part and math.gcd(width, run) % size != 0 for size in (SECTOR_BYTES, _BURST_BYTES)
    )
    own_work = 33e3 * tiling.tile_cells / walk.threads + 210 * walk.slice_steps * walk.pack_elements
    collecting = (0.28 * exchange_bytes + 17 * tiling.cluster_cells + 17e6 / threadgroups) / moved
    return (
        0.91
        # A threadgroup loads nothing while it starts, and while it works on its cells and packs.
        + (15e3 + own_work) / in_flight
        + 0.22 * (tiling.simd_groups * SIMD_WIDTH / walk.threads - 1)
        # Narrow pieces of rows waste memory's sectors and bursts, the more so if far apart in time.
        + (is_band * (6.4 + 65 * load.has_residual) + 9.7 * splits_sectors + 3.7 * splits_bursts)
        / width
        + (is_part and width < _BURST_BYTES) * 1.7 * crowding
        # Members wait for the last to start, and read the exchange buffer, which is cleared first.
        + 1.05 * crowding
        + reduces_across_threadgroups * (collecting + 0.003 * tiling.chain)
        # The last wave leaves multiprocessors idle.
        + 0.33 * (math.ceil(waves) / waves - 1)
    )


def _split_time(setting: Setting, extent: Extent, load: Load) -> float:
    """The second read, then the costs of the launches, of each channel and of each item."""
    moved = math.prod(extent) * load.moved_bytes
    return 1.66 + (31e6 / setting.items + 140 * extent.planes + 5e3) / moved


@functools.lru_cache(maxsize=1024)
def choose_tiling(setting: Setting, extent: Extent, pack_size: int, load: Load) -> Tiling | None:
    """None if split launches are better."""
    if not setting.device.tile_bytes:
        return None
    best = min(tilings(setting, extent, pack_size, load), key=_tiled_time, default=None)
    return best if best and _tiled_time(best) < _split_time(setting, extent, load) else None
