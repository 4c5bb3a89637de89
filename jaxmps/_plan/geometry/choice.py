"""Chooses a walk for an array."""

from collections.abc import Iterable

from ..device import Setting
from ..plan import Buffer
from . import cpu, gpu
from .walk import MAX_CHAIN, Extent, Purpose, Walk

# A column walk beats a planar walk for runs shorter than these. The last applies if a run does not
# fill whole packs on a GPU, or whole cache lines on a CPU.
_SHORT_RUN = 64
_SHORT_RUN_ON_CPU = 272
_SHORT_UNALIGNED_RUN = 1024
# But it also needs this many rows, so that its work and partial results for each column stay small.
_ENOUGH_ROWS = 64
_ENOUGH_ROWS_TO_REDUCE_ON_CPU = 96
# A column's index must fit 32 bits, even after rows are folded.
MAX_COLUMNS = 2**28
# Planes that take a GPU's team more steps than this are too few to fill the GPU, and too large to
# stay in its cache for a second read.
_MAX_GPU_PLANE_STEPS = 16


def pack_size_for(buffers: Iterable[Buffer | None]) -> int:
    """Elements in a GPU thread's pack: 16 bytes of the narrowest buffer, and at least 4."""
    return 8 if any(b is not None and b.dtype.itemsize < 4 for b in buffers) else 4


def _suits_columns(setting: Setting, extent: Extent, pack_size: int, purpose: Purpose) -> bool:
    outer, planes, inner, _ = extent
    is_cpu = setting.device.is_cpu
    is_unaligned = inner % (cpu.line_of(pack_size) if is_cpu else pack_size) != 0
    short = _SHORT_UNALIGNED_RUN if is_unaligned else _SHORT_RUN_ON_CPU if is_cpu else _SHORT_RUN
    rows = _ENOUGH_ROWS_TO_REDUCE_ON_CPU if is_cpu and purpose is Purpose.REDUCE else _ENOUGH_ROWS
    return (
        purpose in (Purpose.MAP, Purpose.REDUCE)
        and planes > 1
        and (inner == 1 or (outer >= rows and inner < short))
        and planes * inner < MAX_COLUMNS
    )


def choose_walk(
    setting: Setting, extent: Extent, pack_size: int, purpose: Purpose, may_fold: bool = True
) -> Walk:
    """Without `may_fold`, a column walk joins no rows, so they need not be adjacent in memory."""
    if extent.planes == 1:
        extent = extent._replace(outer=1, inner=extent.outer * extent.inner)
    by_columns = _suits_columns(setting, extent, pack_size, purpose)
    choose = cpu.choose if setting.device.is_cpu else gpu.choose
    return choose(setting, extent, pack_size, purpose, by_columns, may_fold)


def whole_plane_walk(setting: Setting, extent: Extent, pack_size: int) -> Walk | None:
    """The walk in which one team reads a plane twice, if that beats separate launches."""
    if not choose_walk(setting, extent, pack_size, Purpose.REDUCE).planar:
        return None
    walk = choose_walk(setting, extent, pack_size, Purpose.PLANES)
    most = MAX_CHAIN if setting.device.is_cpu else _MAX_GPU_PLANE_STEPS
    return walk if walk.lines == 1 and walk.steps <= most else None
