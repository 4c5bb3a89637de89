"""The shapes that an operation's own kernels do not suit. docs/backends.md lists them."""

import math
from collections.abc import Sequence

from .broadcast import axis_blocks
from .setting import Setting, folds_for, pack_size_of
from .walk import Extent

# Below this many elements in all, no choice makes much difference.
_LARGE = 1 << 20
# Under `vmap`, items of up to this many elements are better taken as one array.
_SMALL_ITEM = 1 << 14

_ENOUGH_IMAGES = 64
_FEW_PIXELS = 56
# An image of so few elements does not fill a threadgroup.
_SMALL_IMAGE = 1024
# Planes that cannot have wide loads, up to these sizes.
_UNALIGNED_PIXELS, _UNALIGNED_GROUP = 2048, 8192
# A group norm takes in a shift by going over the whole group for each channel.
LARGEST_SHIFTED_GROUP = 64


def is_small_item(shape: Sequence[object]) -> bool:
    return all(isinstance(size, int) for size in shape) and 0 < math.prod(shape) <= _SMALL_ITEM  # type: ignore[arg-type]


def suits_rows(images: int, pixels: int, channels: int, group_size: int) -> bool:
    """Whether the row norms' kernels are faster, if each group's elements are adjacent."""
    is_unaligned = pixels % 4 != 0 and pixels <= _UNALIGNED_PIXELS
    is_small = (
        pixels <= _FEW_PIXELS
        or pixels * channels <= _SMALL_IMAGE
        or (is_unaligned and pixels * group_size <= _UNALIGNED_GROUP)
    )
    return images >= _ENOUGH_IMAGES and pixels * group_size > 1 and is_small


def aligns_as_rows(images: int, pixels: int, group_size: int) -> bool:
    """Whether a GPU can have wide loads of whole groups, though not of their planes.

    Gamma and beta grow to an image's size, so there must be enough images to outweigh them.
    """
    return images >= 32 and pixels % 4 != 0 and pixels * group_size % 4 == 0


def has_short_planes(images: int, pixels: int, channels: int) -> bool:
    """Whether rows are faster on a CPU, where the image kernels set up each plane by itself."""
    return images >= 4 and 1 < pixels <= 512 and images * pixels * channels >= 1 << 16


def is_worth_transposing(
    images: int, pixels: int, channels: int, group_size: int, element_bytes: int, on_gpu: bool
) -> bool:
    """Whether the row norms' kernels are faster, even with XLA making each group a row for them."""
    is_tiny = channels <= 8 and (pixels <= 36 or pixels * channels <= 256)
    if on_gpu:
        is_tiny |= _is_slight(pixels * channels, element_bytes, most_unaligned_bytes=3072)
        # Pixels are joined until their channels fill whole packs, and each column has statistics.
        folds = folds_for(channels, pack_size_of(element_bytes))
        has_more_statistics_than_data = pixels * element_bytes <= 8 * folds
    else:
        has_more_statistics_than_data = pixels <= 4 and group_size >= 4
    return images >= _ENOUGH_IMAGES and (is_tiny or has_more_statistics_than_data)


def _is_slight(elements: int, element_bytes: int, most_unaligned_bytes: int) -> bool:
    """Whether an image is too little for a GPU's threadgroup. An unaligned one takes several."""
    return elements * element_bytes <= (most_unaligned_bytes if elements % 4 else 512)


def _is_large(setting: Setting, elements: int) -> bool:
    return elements * setting.items >= _LARGE


def has_tiny_images(setting: Setting, extent: Extent, element_bytes: int, group_size: int) -> bool:
    """Whether a GPU would spend more on each image's threadgroup and statistics than on it."""
    elements, pixels = math.prod(extent), extent.outer * extent.inner
    has_tiny_groups = pixels * group_size <= 4 and pixels * element_bytes < 16
    is_tiny = has_tiny_groups or _is_slight(elements, element_bytes, most_unaligned_bytes=1280)
    return is_tiny and not setting.device.is_cpu and _is_large(setting, elements)


def is_plain_product(setting: Setting, extent: Extent, element_bytes: int) -> bool:
    """Whether XLA is faster at the dot products of rows. On a GPU it sums them all as one."""
    is_faster = not setting.device.is_cpu or (extent.planes >= 256 and element_bytes == 4)
    return extent.inner == 1 and is_faster and _is_large(setting, math.prod(extent))


def is_mostly_conversion(setting: Setting, shape: Sequence[int], element_bytes: int) -> bool:
    """Whether XLA is faster at a trivial loss, by converting 16-bit types in the same loop.

    Its loops are slow over a short last axis.
    """
    is_wide = bool(shape) and shape[-1] >= 32 and _is_large(setting, math.prod(shape))
    return setting.device.is_cpu and element_bytes == 2 and is_wide


def is_cheaper_fused(setting: Setting, elements: int, is_piecewise: bool) -> bool:
    """Whether XLA is faster on a GPU at a loss that is bound by memory.

    Only very large items hide the cost of the kernels' launches and sums. Even then, a formula with
    many comparisons falls behind where XLA loads pairs of elements and the kernel single ones.
    """
    has_pairs = elements % 4 != 0 and elements * setting.items % 2 == 0
    is_slower = elements < 1 << 24 or (is_piecewise and has_pairs)
    return not setting.device.is_cpu and is_slower and _is_large(setting, elements)


def has_cheap_broadcast(setting: Setting, shapes: Sequence[Sequence[int]]) -> bool:
    """Whether a CPU would spend more on expanding an operand than on a trivial formula."""
    sizes = [math.prod(shape) for shape in shapes]
    return setting.device.is_cpu and min(sizes) < max(sizes) and _is_large(setting, max(sizes))


def has_few_positions(setting: Setting, extent: Extent) -> bool:
    """Whether each class has so short a run that making rows of the classes repays a transpose."""
    is_short = 1 < extent.inner <= (32 if setting.device.is_cpu else 15)
    return is_short and math.prod(extent) * setting.items >= 1 << 16


def has_tiny_items(setting: Setting, elements: int) -> bool:
    """Each item has at least a threadgroup to itself, which must be worth starting."""
    least = 64 if setting.device.is_cpu else 1024
    return elements < least and _is_large(setting, elements)


def has_slow_broadcast(
    setting: Setting, shape: Sequence[int], full: Sequence[int], is_cheap: bool
) -> bool:
    """Whether an operand of that shape stands for runs too short to fill a pack, or a team.

    A cheap formula needs longer runs, to repay the set-up of each: on a GPU, if they cannot have
    wide loads. There it is also slow to repeat a long run without wide loads, though XLA is no
    faster on an odd number of elements.
    """
    blocks = axis_blocks(shape, full)
    if len(blocks) < 2 or not _is_large(setting, math.prod(full)):
        return False
    has_run, run = blocks[0]
    if setting.device.is_cpu:
        return not has_run and run < (256 if is_cheap else 48)
    if has_run:
        return is_cheap and run >= 80 and run % 4 != 0 and math.prod(full) % 2 == 0
    return run < (8192 if is_cheap and run % 4 else 32)
