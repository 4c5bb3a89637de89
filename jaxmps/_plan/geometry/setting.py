"""What a launch is shaped for, apart from its arrays."""

import dataclasses
import math
import re

import numpy as np

from ..._msl.installed import SOURCES
from ..._msl.translate import MAX_THREADS
from ..._msl.variants import CPU_PACK_SIZE, Layout, Variant
from ..device import Device

# Stands in for a symbolic batch size. Any value gives right results.
TYPICAL_BATCH = 32
# The most numbers that a thread brings to a reduction over its team.
REDUCED_REALS = 5
SIMD_WIDTH = 32


def header_constant(name: str) -> str:
    """The text of one of the kernels' `#define`s, so that Python does not repeat its number."""
    found = (re.search(rf"^#define {name} (.*)", source.text, re.MULTILINE) for source in SOURCES)
    return next(filter(None, found))[1].removeprefix("real").strip("()")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def power_of_two_below(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def pack_size_of(element_bytes: int) -> int:
    """Elements for a GPU thread."""
    return 8 if element_bytes < 4 else 4


def folds_for(row: int, pack_size: int) -> int:
    """The fewest rows of this length that fill whole packs when joined."""
    return pack_size // math.gcd(row, pack_size)


@dataclasses.dataclass(frozen=True)
class Setting:
    device: Device
    real: np.dtype  # of the arithmetic
    items: int = 1  # that run together on the device

    def threads_with(self, reals: int) -> int:
        """The largest threadgroup, a power of two, in which each thread has that much memory."""
        fitting = self.device.threadgroup_bytes // (reals * self.real.itemsize)
        return power_of_two_below(min(self.device.max_threads, fitting))

    @property
    def threads(self) -> int:
        """In a usual threadgroup."""
        return min(MAX_THREADS, self.threads_with(REDUCED_REALS))

    def variant(self, pack_size: int = 1, layout: Layout = Layout.STRIDED) -> Variant:
        """The nearest that the device has."""
        real = "double" if self.real.itemsize == 8 else "float"
        if self.device.is_cpu:
            return Variant(real, CPU_PACK_SIZE, Layout.SOLO)
        return Variant(real, min(pack_size, 4) if real == "double" else pack_size, layout)
