"""Chooses the blocks of a depthwise convolution. The kernels are in native/kernels/image/."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..device import Setting, ceil_div, header_constant
from .walk import MAX_CHAIN
from .windows import Block, Cover, Images, Slide, Unrolled, cover_of, taps_of

_MOST_TAPS = int(header_constant("MOST_TAPS"))
_MOST_PIXELS = int(header_constant("MOST_BLOCK_PIXELS"))
_MOST_FETCHED_PIXELS = int(header_constant("MOST_FETCHED_PIXELS"))
_CPU_PIXELS = int(header_constant("CPU_BLOCK_PIXELS"))
_CPU_SECTIONS = {
    (int(taps), int(stride))
    for taps, stride in re.findall(r"(\d+), (\d+)", header_constant("CPU_SECTIONS"))
}
EXCHANGED_REALS = int(header_constant("EXCHANGED_REALS"))

# The share of a thread's registers that weights, pixels and sums may take.
_REGISTER_SHARE = 0.8
# A load or a store costs a GPU as much as this many products.
_PRODUCTS_PER_ACCESS = 8
# With up to this many products for each pixel, a launch is bound by memory. Its threads should then
# fetch whole patches, hold at most this many weights and sums, and take at most this many steps.
_MEMORY_BOUND_PRODUCTS, _MEMORY_BOUND_WEIGHTS, _MEMORY_BOUND_STEPS = 9, 64, 8
# Fewer threads run at once if each holds more values. This many double the time of an instruction.
_VALUES_THAT_HALVE_SPEED = 600
# A multiprocessor runs about this many threads at once if each takes nearly all its registers.
_THREADS_PER_MULTIPROCESSOR = 256
# Partial sums may take this much memory, or as much as x if that is more.
_PARTIALS_BYTES = 64 << 20
# Beyond these sizes, unrolled code takes too long to compile.
_LONGEST_BLOCK, _LARGEST_PATCH, _LARGEST_UNROLLED_STRIDE = 16, 13 * 13, 4


class Task(NamedTuple):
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


def launches(setting: Setting, slides: tuple[Slide, ...], task: Task) -> list[Task]:
    """Splits a backward pass if the weights and their sums would leave no room for a block."""
    is_crowded = holds_window(setting, slides) and 4 * taps_of(slides) > _values_per_thread(setting)
    if task.convolves and task.correlates and is_crowded:
        return [Task(convolves=True), task._replace(convolves=False)]
    return [task]


def _cpu_block(setting: Setting, slide: Slide) -> Block:
    is_compiled = setting.real.itemsize == 4 and (slide.window, slide.stride) in _CPU_SECTIONS
    if is_compiled and slide.fits_one_section:
        return Block(Unrolled(), Unrolled.whole(_CPU_PIXELS, slide))
    return Block(Unrolled(), Unrolled(_CPU_PIXELS))


def _possible_blocks(setting: Setting, images: Images) -> Iterator[Block]:
    def sizes(slide: Slide, is_unrolled: bool) -> list[Unrolled]:
        if not is_unrolled:
            return [Unrolled(pixels) for pixels in (1, 2, 4)]
        step = slide.stride if images.is_transposed else 1
        return [Unrolled.whole(pixels, slide) for pixels in range(step, _LONGEST_BLOCK + 1, step)]

    axes = map(sizes, images.slides, _unrolled_axes(images.slides))
    has_pairs = images.shape[3] % 2 == 0 and setting.real.itemsize == 4
    for block in itertools.starmap(Block, itertools.product(*axes, (1, 2) if has_pairs else (1,))):
        width = block.columns.patch_size(images.is_transposed)
        is_small = block.pixels <= _MOST_PIXELS and images.patch_pixels(block) <= _LARGEST_PATCH
        if is_small and width <= _MOST_FETCHED_PIXELS:
            yield block


def _values(block: Block, task: Task) -> int:
    """How many weights, pixels and sums a thread holds."""
    return (task.convolves + task.correlates) * block.lanes * (block.taps + block.pixels)


def fetches_whole_patch(setting: Setting, images: Images, task: Task, block: Block) -> bool:
    """Whether a GPU's thread has the registers to load all of a patch before it starts."""
    pixels = images.patch_pixels(block)
    fetched = pixels * ceil_div(block.lanes * images.element_bytes, setting.real.itemsize)
    fits = fetched + _values(block, task) <= _values_per_thread(setting)
    return fits and pixels <= _MOST_FETCHED_PIXELS


def _is_memory_bound(images: Images) -> bool:
    """In the backward pass, a stride of 2 by 2 leaves each pixel only a quarter of the taps."""
    phases = math.prod(slide.stride for slide in images.slides) if images.is_transposed else 1
    return taps_of(images.slides) <= _MEMORY_BOUND_PRODUCTS * phases


@functools.cache
def _gpu_block(setting: Setting, images: Images, task: Task) -> Block:
    """The block that should take the least time, among those that fit the registers."""
    sums = task.convolves + task.correlates
    running = setting.device.multiprocessors * _THREADS_PER_MULTIPROCESSOR

    def cost(block: Block) -> tuple[int, bool, float]:
        products = sums * block.lanes * block.pixels * block.taps
        products //= block.rows.stride * block.columns.stride if images.is_transposed else 1
        # Only a thread that keeps sums takes several blocks with the same weights.
        weights = 0 if task.correlates else block.taps
        accesses = images.patch_pixels(block) + sums * block.pixels + weights
        threads = images.blocks(block) * images.shape[3] // block.lanes * setting.items
        values = _values(block, task)
        each = products + accesses * _PRODUCTS_PER_ACCESS
        time = max(threads, running) * each * (1 + values / _VALUES_THAT_HALVE_SPEED)
        is_light = sums * block.lanes * block.taps <= _MEMORY_BOUND_WEIGHTS
        hides_latency = is_light and fetches_whole_patch(setting, images, task, block)
        waits = _is_memory_bound(images) and not hides_latency
        return max(values, _values_per_thread(setting)), waits, time

    return min(_possible_blocks(setting, images), key=cost)


def cover_for(setting: Setting, images: Images, task: Task) -> Cover:
    if setting.device.is_cpu:
        return cover_of(setting, images, _cpu_block(setting, images.slides[1]))
    block = _gpu_block(setting, images, task)
    if not images.is_transposed or not (task.correlates or task.has_bias):
        return cover_of(setting, images, block)
    if holds_window(setting, images.slides):
        # A held sum runs through all of a thread's pixels.
        steps = MAX_CHAIN // block.pixels
        steps = min(steps, _MEMORY_BOUND_STEPS) if _is_memory_bound(images) else steps
        return cover_of(setting, images, block, steps, EXCHANGED_REALS)
    # Here each row of threads has its own partial sums, which a large window makes large.
    cover = cover_of(setting, images, block, MAX_CHAIN)
    set_bytes = taps_of(images.slides) * images.shape[3] * setting.real.itemsize
    allowed = max(_PARTIALS_BYTES // setting.items, math.prod(images.shape) * images.element_bytes)
    steps = ceil_div(images.blocks(block) * set_bytes, allowed)
    return cover.with_steps(min(MAX_CHAIN, max(cover.steps, steps)))
