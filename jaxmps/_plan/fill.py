"""The launch that gives a buffer one value. See native/kernels/lib/fill.metal."""

from .._msl.variants import Layout
from .builder import PlanBuilder
from .geometry.setting import ceil_div
from .plan import Buffer, Grid

# Words of eight bytes that each thread fills.
_WORDS_ON_CPU = 8192
_WORDS_ON_GPU = 4


def add_fill(plan: PlanBuilder, buffer: Buffer, value: bytes) -> None:
    if buffer.size == 0:
        return
    setting = plan.setting
    words = _WORDS_ON_CPU if setting.device.is_cpu else _WORDS_ON_GPU
    threadgroups = ceil_div(buffer.nbytes, 8 * setting.threads * words)
    grid = Grid(setting.variant(8, Layout.ALIGNED), threadgroups, setting.threads, buffer.size)
    pattern = int.from_bytes(value * (8 // len(value)), "little")
    params = dict(bytes=buffer.nbytes, pattern=pattern, threads=setting.threads, words=words)
    plan.launch("fill", grid, params, {"buffer": buffer})
