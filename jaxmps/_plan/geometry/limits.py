"""The shapes that an operation's own kernels do not suit. docs/backends.md lists them."""

import math
from collections.abc import Sequence

from .broadcast import axis_blocks
from .setting import Setting

# Below this many elements in all, no choice makes much difference.
_LARGE = 1 << 20
# Under `vmap`, items of up to this many elements are better taken as one array.
_SMALL_ITEM = 1 << 14

_ENOUGH_IMAGES = 64
_FEW_PIXELS = 56
# Planes that cannot have wide loads, up to these sizes.
_UNALIGNED_PIXELS, _UNALIGNED_GROUP = 2048, 8192
# A group norm takes in a shift by going over the whole group for each channel.
LARGEST_SHIFTED_GROUP = 64


def is_small_item(shape: Sequence[object]) -> bool:
    return all(isinstance(size, int) for size in shape) and 0 < math.prod(shape) <= _SMALL_ITEM  # type: ignore[arg-type]


def suits_rows(images: int, pixels: int, group_size: int) -> bool:
    """Whether the row norms' kernels are faster, if each group's elements are adjacent."""
    is_unaligned = pixels % 4 != 0 and pixels <= _UNALIGNED_PIXELS
    is_small = pixels <= _FEW_PIXELS or (is_unaligned and pixels * group_size <= _UNALIGNED_GROUP)
    return images >= _ENOUGH_IMAGES and pixels * group_size > 1 and is_small


def is_worth_transposing(images: int, pixels: int, channels: int, group_size: int) -> bool:
    """Whether the row norms' kernels are faster, even with XLA making each group a row for them."""
    is_tiny = pixels <= 16 and channels <= 8
    has_more_statistics_than_data = pixels <= 4 and group_size >= 4
    return images >= _ENOUGH_IMAGES and (is_tiny or has_more_statistics_than_data)


def has_tiny_items(setting: Setting, elements: int) -> bool:
    """Each item has at least a threadgroup to itself, which must be worth starting."""
    least = 64 if setting.device.is_cpu else 1024
    return elements < least and elements * setting.items >= _LARGE


def has_narrow_broadcast(
    setting: Setting, shape: Sequence[int], full: Sequence[int], is_cheap: bool
) -> bool:
    """Whether an operand of that shape stands for runs too short to fill a pack, or a team.

    A cheap formula needs longer runs on a CPU, to repay the set-up of each.
    """
    blocks = axis_blocks(shape, full)
    if len(blocks) < 2 or math.prod(full) * setting.items < _LARGE:
        return False
    has_run, run = blocks[0]
    least_on_cpu = 256 if is_cheap else 48
    return not has_run and run < (least_on_cpu if setting.device.is_cpu else 32)
