"""Chooses among a norm's tilings, or split launches, by a model of their times.

Times are multiples of what moving each byte once would take. The weights are a least-squares fit
to 2000 launches on an H100, on which the chosen tiling is 3% slower than the best, on average.
"""

import functools
import math

from .setting import Setting
from .tiles import Load, Tiling, tilings
from .walk import Extent

# No multiprocessor runs more threadgroups at once.
_MOST_RESIDENT = 32
_FULL_WIDTH_BYTES = 64


def _tiled_time(tiling: Tiling) -> float:
    walk, load, meets = tiling.walk, tiling.load, tiling.members > 1
    threadgroups = walk.grid.threadgroups * tiling.setting.items
    moved = math.prod(walk.extent) * load.moved_bytes / walk.grid.threadgroups
    in_flight = moved * min(tiling.per_multiprocessor, _MOST_RESIDENT)
    width = walk.tile_size * load.element_bytes[0]
    is_part = walk.tile_size < (walk.extent.inner if walk.planar else walk.row)
    crowding = tiling.members / tiling.resident
    board_bytes = math.prod(tiling.board_shape[1:]) * tiling.setting.real.itemsize
    waves = threadgroups / tiling.resident
    return (
        (0.92 if load.is_forward else 0.79)
        # A threadgroup loads nothing while it starts, and while it works on its cells.
        + (63e3 + 54e3 * tiling.tile_cells / walk.threads) / in_flight
        # Narrow pieces of rows waste memory's bursts, the more so if far apart in time.
        + is_part * ((not walk.planar) * 9.4 / width + (width < _FULL_WIDTH_BYTES) * 2.3 * crowding)
        # Members wait for the last to start, read the whole board, and need it blanked first.
        + 0.78 * crowding
        + meets * (0.31 * board_bytes / moved + 0.006 * tiling.chain + 23e6 / moved / threadgroups)
        # The last wave leaves multiprocessors idle.
        + 0.32 * (math.ceil(waves) / waves - 1)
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
