"""The blocks of logits that a language-model head holds, one at a time."""

from ..device import Device

# Each block reads and writes the kernel's whole gradient. With this many rows, that takes little
# time beside its products.
_ROWS_ON_CPU = 512
_ROWS_ON_ACCELERATOR = 4096
_FEWEST_ROWS = 128
_FEWEST_SHARDED_BLOCKS = 4
_MOST_BYTES = 5 << 28
# A GPU's wide loads and matrix units need rows of a multiple of the first, and prefer the second.
_NEEDED_ALIGNMENT = 8
_ALIGNMENT = 64


def block_rows(is_on_cpu: bool, row_bytes: int, items: int) -> int:
    """The most in a block of one item. It does not grow with the number of rows."""
    wanted = min(_ROWS_ON_CPU if is_on_cpu else _ROWS_ON_ACCELERATOR, _MOST_BYTES // row_bytes)
    return max(1, wanted // items // _FEWEST_ROWS) * _FEWEST_ROWS


def sharded_block_rows(most: int, rows: int) -> int:
    """Of a device's rows, where XLA also holds a copy or two of each block."""
    return max(1, min(most, rows // _FEWEST_SHARDED_BLOCKS))


def aligned_classes(device: Device, classes: int) -> int:
    if device.is_cpu or classes % _NEEDED_ALIGNMENT == 0:
        return classes
    return classes + -classes % _ALIGNMENT
