"""Shapes the launches that merge partial results. See native/kernels/lib/partials.h."""

import math

from ..._msl.params import Fields
from ..plan import Grid
from . import cpu
from .setting import Setting, ceil_div, power_of_two_above

_PARTIALS_PER_THREAD = 4
# A partial result costs a CPU as much as this many elements.
_COST = 4
# In the least that a GPU fetches.
_SECTOR_ELEMENTS = 8


def gather(
    setting: Setting, shape: tuple[int, ...], group_size: int = 1, reads_whole_sectors: bool = False
) -> tuple[Grid, Fields]:
    """The grid and `Partials` struct for one output per `group_size` planes.

    `shape` is (blocks, rows, planes, columns per plane). With `reads_whole_sectors` a GPU's
    teams are smaller and more stand side by side, which pays where the partial results are many.
    """
    blocks, rows, planes, plane_columns = shape
    outputs, columns = planes // group_size, plane_columns * group_size
    if setting.device.is_cpu:
        team_size = teams = 1
        team_outputs = min(outputs, cpu.SHORT_PACK)
    else:
        team_outputs = 1
        wanted = power_of_two_above(ceil_div(rows * columns, _PARTIALS_PER_THREAD))
        team_size = min(setting.threads // (_SECTOR_ELEMENTS if reads_whole_sectors else 1), wanted)
        teams = min(setting.threads // team_size, power_of_two_above(blocks * outputs))
    threadgroups = ceil_div(blocks * ceil_div(outputs, team_outputs), teams)
    grid = Grid(setting.variant(), threadgroups, teams * team_size, _COST * math.prod(shape))
    params = dict(
        size=math.prod(shape),
        blocks=blocks,
        outputs=outputs,
        rows=rows,
        columns=columns,
        teams=teams,
        team_size=team_size,
        team_outputs=team_outputs,
    )
    return grid, params
