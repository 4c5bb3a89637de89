"""How threads cover images with a sliding window. native/kernels/image/window.h has the terms."""

import dataclasses
import functools
import math
from typing import NamedTuple

from ..._msl.params import Fields
from ..._msl.variants import Layout
from ..device import Setting, ceil_div
from ..plan import Grid
from . import cpu
from .walk import MAX_CHAIN

# Four SIMD groups, one for each of a multiprocessor's schedulers.
_THREADS = 128
# Rows of threads share their patches' edges, and one set of partial sums.
_FEWEST_ROWS = 4
# A CPU reads memory best if a threadgroup takes all the channels. It also needs about one block for
# every two taps, within these bounds, to repay its set of partial sums.
_FEWEST_CPU_STEPS, _ENOUGH_CPU_STEPS = 4, 16
# With fewer blocks than that, the channels are split too, into parts of about this many or more.
_CPU_CHANNELS = 128
_SECTOR_BYTES, _WIDEST_ACCESS = 32, 16


class Slide(NamedTuple):
    """How a window slides along one axis. Padding may be negative, which crops the input."""

    window: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """The pixels from the window's first tap to its last."""
        return (self.window - 1) * self.dilation + 1

    def output_size(self, size: int) -> int:
        return max(0, (size + self.before + self.after - self.reach) // self.stride + 1)

    @property
    def fits_one_section(self) -> bool:
        """Whether the patch of a whole window is evenly spaced, in both passes."""
        return self.stride == 1 or (self.dilation == 1 and self.window > 1)


def taps_of(slides: tuple[Slide, ...]) -> int:
    return math.prod(slide.window for slide in slides)


class Unrolled(NamedTuple):
    pixels: int = 1
    taps: int = 1  # 0 for a kernel that does not go by sections
    stride: int = 1

    @classmethod
    def whole(cls, pixels: int, slide: Slide) -> "Unrolled":
        return cls(pixels, slide.window, slide.stride)

    def patch_size(self, is_transposed: bool) -> int:
        if is_transposed:
            return (self.taps - 1) // self.stride + (self.pixels - 1) // self.stride + 1
        return (self.pixels - 1) * self.stride + self.taps


class Block(NamedTuple):
    rows: Unrolled
    columns: Unrolled
    lanes: int = 1  # the channels of a GPU's thread

    @property
    def pixels(self) -> int:
        return self.rows.pixels * self.columns.pixels

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps


class Images(NamedTuple):
    """A window over channels-last images, in one pass."""

    shape: tuple[int, ...]  # of the input: images, rows, columns and channels
    slides: tuple[Slide, ...]  # for rows and columns
    is_transposed: bool = False
    element_bytes: int = 4

    def axis(self, index: int, unrolled: Unrolled) -> dict[str, int]:
        """The kernel's `WindowAxis`, for rows (0) or columns (1)."""
        size, slide = self.shape[1 + index], self.slides[index]
        stride, dilation = slide.stride, slide.dilation
        source, target, tap_step, source_step = size, slide.output_size(size), 1, dilation
        start, target_spacing, source_spacing = 0, dilation, dilation
        if unrolled.taps == 1:
            target_spacing, source_spacing = (stride, 1) if self.is_transposed else (1, stride)
        if self.is_transposed:
            source, target = target, source
            common = math.gcd(stride, dilation)
            tap_step, source_step = stride // common, -dilation // common
            # Every block must start at the same phase of the stride.
            start = -(slide.before % unrolled.stride)
        target_spacing = min(target_spacing, target) if unrolled.pixels > 1 else 1
        return dict(
            source_size=source,
            target_size=target,
            window=slide.window,
            stride=stride,
            dilation=dilation,
            before=slide.before,
            start=start,
            target_spacing=target_spacing,
            source_spacing=source_spacing,
            tap_step=tap_step,
            source_step=source_step,
            blocks=target_spacing * ceil_div(target - start, target_spacing * unrolled.pixels),
        )

    @property
    def output_shape(self) -> tuple[int, ...]:
        *batch, rows, columns, channels = self.shape
        sizes = map(Slide.output_size, self.slides, (rows, columns))
        return (*batch, *sizes, channels)

    @property
    def target_elements(self) -> int:
        return math.prod(self.shape if self.is_transposed else self.output_shape)

    def patch_pixels(self, block: Block) -> int:
        return math.prod(
            axis.patch_size(self.is_transposed) for axis in (block.rows, block.columns)
        )

    def blocks(self, block: Block) -> int:
        rows, columns = self.axis(0, block.rows), self.axis(1, block.columns)
        return self.shape[0] * rows["blocks"] * columns["blocks"]


@dataclasses.dataclass(frozen=True)
class Cover:
    images: Images
    block: Block
    thread_channels: int
    across: int
    down: int
    steps: int
    streams: bool = False
    flat_threads: int = 0

    @property
    def channel_parts(self) -> int:
        return ceil_div(self.images.shape[3], self.across * self.thread_channels)

    @property
    def slices(self) -> int:
        """How many threadgroups share the same channels."""
        return ceil_div(self.images.blocks(self.block), self.down * self.steps)

    @property
    def shape(self) -> Fields:
        """The kernel's `BlockShape`."""
        rows, columns = (axis._asdict() for axis in self.block[:2])
        return dict(rows=rows, columns=columns, is_transposed=self.images.is_transposed)

    @property
    def params(self) -> Fields:
        if (blocks := self.slices * self.down * self.steps) >= 2**32:
            raise ValueError(f"jaxmps: the array is too large: it has {blocks} blocks of pixels")
        return dict(
            rows=self.images.axis(0, self.block.rows),
            columns=self.images.axis(1, self.block.columns),
            images=self.images.shape[0],
            channels=self.images.shape[3],
            thread_channels=self.thread_channels,
            across=self.across,
            down=self.down,
            steps=self.steps,
            slices=self.slices,
            channel_parts=self.channel_parts,
            flat_threads=self.flat_threads,
            streams=self.streams,
        )

    def with_steps(self, steps: int) -> "Cover":
        """Gives each thread at most that many steps, as evenly as it can."""
        turns = ceil_div(self.images.blocks(self.block), self.down)
        return dataclasses.replace(self, steps=ceil_div(turns, ceil_div(turns, max(1, steps))))

    def grid(self, setting: Setting, cost: int) -> Grid:
        threads, threadgroups = self.across * self.down, self.slices * self.channel_parts
        if self.flat_threads:
            threadgroups = ceil_div(threads * threadgroups, self.flat_threads)
            threads = self.flat_threads
        lanes = self.block.lanes
        variant = setting.variant(lanes, Layout.ALIGNED if lanes > 2 else Layout.STRIDED)
        return Grid(variant, threadgroups, threads, cost)


def widest_lanes(setting: Setting, channels: int, element_bytes: int) -> int:
    """The most channels that a GPU's thread can move with one aligned access."""
    return math.gcd(channels, _WIDEST_ACCESS // element_bytes) if setting.real.itemsize == 4 else 1


@functools.cache
def _threadgroup(groups: int, group_bytes: int, most: int) -> tuple[int, int]:
    """`across` and `down` for that many groups of channels, wasting the least lanes and sectors."""

    def merit(across: int) -> tuple[float, int]:
        threads, run = most // across * across, across * group_bytes
        busy = groups / (ceil_div(groups, across) * across)
        busy *= threads / most
        if across < groups:
            # Adjacent bytes cost the memory sectors that they touch, plus a small fixed overhead.
            busy *= run / (ceil_div(run, _SECTOR_BYTES) * _SECTOR_BYTES + _SECTOR_BYTES / 4)
        return busy, -across

    across = max(range(1, min(groups, most // _FEWEST_ROWS) + 1), key=merit)
    return across, most // across


def _cpu_cover(setting: Setting, images: Images, block: Block) -> Cover:
    channels, blocks = images.shape[3], images.blocks(block) * setting.items
    steps = min(max(taps_of(images.slides) // 2, _FEWEST_CPU_STEPS), _ENOUGH_CPU_STEPS)
    most = max(_CPU_CHANNELS, channels * ceil_div(blocks, steps) // cpu.THREADGROUPS)
    streams = cpu.streams(setting, images.target_elements, channels, cpu.line_of(4), False)
    cover = Cover(images, block, cpu.even_pack(channels, most), 1, 1, 1, streams)
    return cover.with_steps(min(MAX_CHAIN, blocks * cover.channel_parts // cpu.THREADGROUPS))


def cover_of(
    setting: Setting, images: Images, block: Block, most_steps: int = 1, reals: int = 1
) -> Cover:
    """Spreads the blocks over threads.

    A GPU's thread takes one block. If it keeps sums, it may take `most_steps`, and it needs `reals`
    numbers of threadgroup memory.
    """
    if setting.device.is_cpu:
        return _cpu_cover(setting, images, block)
    groups, threads = images.shape[3] // block.lanes, min(_THREADS, setting.threads_with(reals))
    across, down = _threadgroup(groups, block.lanes * images.element_bytes, threads)
    cover = Cover(images, block, block.lanes, across, min(down, images.blocks(block)), 1)
    threadgroups = cover.slices * cover.channel_parts * setting.items
    # A threadgroup ends with a reduction, so use only enough of them to fill the GPU once.
    fills = round(threadgroups / setting.device.resident_threadgroups)
    return cover.with_steps(min(most_steps, fills))


def cover_without_sums(setting: Setting, images: Images, block: Block) -> Cover:
    """For a kernel whose threads share nothing. It is flat if a pixel ends within a sector."""
    channels, cover = images.shape[3], cover_of(setting, images, block)
    groups, threads = channels // block.lanes, min(_THREADS, setting.threads)
    is_ragged = channels * images.element_bytes % _SECTOR_BYTES != 0
    # The kernel numbers the threads of a flat cover in 32 bits.
    if setting.device.is_cpu or not is_ragged or groups * images.blocks(block) >= 2**31:
        return cover
    return dataclasses.replace(cover, across=groups, down=1, flat_threads=threads)
