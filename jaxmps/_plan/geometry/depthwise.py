"""Chooses the blocks of a depthwise convolution. The kernels are in native/kernels/image/."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..device import Setting, header_constant
from .walk import MAX_CHAIN
from .windows import Block, Cover, Images, Slide, Unrolled, cover_of

_MOST_TAPS = int(header_constant("MOST_TAPS"))
_MOST_PIXELS = int(header_constant("MOST_BLOCK_PIXELS"))
_MOST_PATCH_COLUMNS = int(header_constant("MOST_PATCH_COLUMNS"))
_CPU_PIXELS = int(header_constant("CPU_BLOCK_PIXELS"))
_CPU_SECTIONS = {
    (int(taps), int(stride))
    for taps, stride in re.findall(r"(\d+), (\d+)", header_constant("CPU_SECTIONS"))
}
EXCHANGED_REALS = int(header_constant("EXCHANGED_REALS"))


# The share of a thread's registers that weights, pixels and sums may take.
_REGISTER_SHARE = 0.78
# A GPU's thread spends this many instructions to find a block, and this many on each load or store.
_BLOCK_INSTRUCTIONS, _ACCESS_INSTRUCTIONS = 80, 3
# Fewer threads run at once if each holds more values. This many double the time of an instruction.
_VALUES_THAT_HALVE_SPEED = 600
# With that many registers each, a multiprocessor runs about this many threads at once.
_THREADS_PER_MULTIPROCESSOR = 256
_LONGEST_BLOCK, _LARGEST_UNROLLED_STRIDE = 16, 4


class Work(NamedTuple):
    """What one launch computes."""

    convolves: bool  # y or dx
    correlates: bool = False  # the weights' gradient
    has_bias: bool = False  # adds it or, in the backward pass, computes its gradient


def _unrolled_axes(slides: tuple[Slide, ...]) -> tuple[bool, bool]:
    """Whether a GPU's section spans the window's rows, and its columns."""
    rows, columns = (s.fits_one_section and s.stride <= _LARGEST_UNROLLED_STRIDE for s in slides)
    height, width = (slide.window for slide in slides)
    columns = columns and width <= _MOST_TAPS
    return rows and columns and height * width <= _MOST_TAPS, columns


def holds_window(setting: Setting, slides: tuple[Slide, ...]) -> bool:
    """Whether threads keep the whole window in registers."""
    return not setting.device.is_cpu and all(_unrolled_axes(slides))


def _values_per_thread(setting: Setting) -> int:
    return int(_REGISTER_SHARE * setting.device.registers * 4 / setting.real.itemsize)


def launches(setting: Setting, slides: tuple[Slide, ...], work: Work) -> list[Work]:
    """Splits a backward pass if the weights and their sums would leave no room for a block."""
    taps = math.prod(slide.window for slide in slides)
    is_crowded = holds_window(setting, slides) and 4 * taps > _values_per_thread(setting)
    if work.convolves and work.correlates and is_crowded:
        return [Work(convolves=True), work._replace(convolves=False)]
    return [work]


def _cpu_block(setting: Setting, slide: Slide) -> Block:
    is_compiled = setting.real.itemsize == 4 and (slide.window, slide.stride) in _CPU_SECTIONS
    if is_compiled and slide.fits_one_section:
        return Block(Unrolled(), Unrolled.whole(_CPU_PIXELS, slide))
    return Block(Unrolled(), Unrolled(_CPU_PIXELS))


def _possible_blocks(images: Images) -> Iterator[Block]:
    def sizes(slide: Slide, is_unrolled: bool) -> list[Unrolled]:
        if not is_unrolled:
            return [Unrolled(pixels) for pixels in (1, 2, 4)]
        step = slide.stride if images.is_transposed else 1
        return [Unrolled.whole(pixels, slide) for pixels in range(step, _LONGEST_BLOCK + 1, step)]

    axes = map(sizes, images.slides, _unrolled_axes(images.slides))
    lanes = [count for count in (1, 2, 4) if images.shape[3] % count == 0]
    for block in itertools.starmap(Block, itertools.product(*axes, lanes)):
        width = block.columns.patch_size(images.is_transposed)
        if block.pixels <= _MOST_PIXELS and width <= _MOST_PATCH_COLUMNS:
            yield block


@functools.cache
def _gpu_block(setting: Setting, images: Images, work: Work) -> Block:
    """The block with the fewest instructions in all, among those that fit the registers."""
    sums = work.convolves + work.correlates
    running = setting.device.multiprocessors * _THREADS_PER_MULTIPROCESSOR

    def cost(block: Block) -> tuple[int, float]:
        rows, columns, lanes = block
        values = sums * lanes * (block.taps + block.pixels)
        patch = rows.patch_size(images.is_transposed) * columns.patch_size(images.is_transposed)
        products = block.pixels * block.taps
        products //= rows.stride * columns.stride if images.is_transposed else 1
        # Only a thread that keeps sums takes several blocks with the same weights.
        accesses = patch + sums * block.pixels + (0 if work.correlates else block.taps)
        instructions = sums * lanes * products + accesses * (_ACCESS_INSTRUCTIONS + lanes)
        threads = images.blocks(block) * images.shape[3] // lanes * setting.items
        slowdown = 1 + values / _VALUES_THAT_HALVE_SPEED
        time = max(threads, running) * (instructions + _BLOCK_INSTRUCTIONS) * slowdown
        return max(values, _values_per_thread(setting)), time

    return min(_possible_blocks(images), key=cost)


def cover_for(setting: Setting, images: Images, work: Work, element_bytes: int) -> Cover:
    if setting.device.is_cpu:
        return cover_of(setting, images, _cpu_block(setting, images.slides[1]), element_bytes)
    block = _gpu_block(setting, images, work)
    if not images.is_transposed or not (work.correlates or work.has_bias):
        return cover_of(setting, images, block, element_bytes)
    # A held sum runs through all of a thread's pixels. Others start again in each block.
    chain = block.pixels if holds_window(setting, images.slides) else 1
    return cover_of(setting, images, block, element_bytes, MAX_CHAIN // chain)
