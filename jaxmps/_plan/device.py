"""Describes a processor, with everything about it that can affect a plan."""

import dataclasses
import math
import re
from collections.abc import Iterable

import numpy as np

from .._msl.installed import SOURCES
from .._msl.translate import MAX_THREADS
from .._msl.variants import CPU_PACK_SIZE, Layout, Variant

# A multiprocessor usually runs this many threadgroups of 256 threads at once.
_USUAL_PER_MULTIPROCESSOR = 4
# A multiprocessor has registers for this many threadgroups that hold a tile, of this many threads.
TILES_PER_MULTIPROCESSOR, TILE_THREADS = 3, 256
# Threadgroup memory that an NVIDIA GPU keeps for itself, for each threadgroup.
RESERVED_BYTES = 1 << 10


@dataclasses.dataclass(frozen=True)
class Device:
    """The geometry needs a GPU's threadgroups to have at least 64 threads and 4 KiB."""

    name: str
    max_threads: int  # in a threadgroup
    threadgroup_bytes: int  # the most that one launch may use
    resident_threadgroups: int  # how many of 256 threads run at once
    has_float64: bool
    tile_bytes: int = 0  # the same limit for a launch that holds tiles; 0 if none may
    can_wait: bool = False  # whether a threadgroup may wait for the others of its launch
    registers: int = 128  # of 32 bits, that one thread can have

    @property
    def is_cpu(self) -> bool:
        """Whether a threadgroup is one thread, with a pack of hundreds of elements."""
        return self.max_threads == 1

    @property
    def multiprocessors(self) -> int:
        return max(1, self.resident_threadgroups // _USUAL_PER_MULTIPROCESSOR)


def nvidia_gpu(multiprocessors: int, most_threadgroup_bytes: int) -> Device:
    """The arguments are what the driver reports."""
    memory = most_threadgroup_bytes + RESERVED_BYTES
    return Device(
        "NVIDIA GPU",
        max_threads=1024,
        threadgroup_bytes=32 << 10,
        resident_threadgroups=_USUAL_PER_MULTIPROCESSOR * multiprocessors,
        has_float64=True,
        tile_bytes=memory // TILES_PER_MULTIPROCESSOR - RESERVED_BYTES,
        can_wait=True,
        registers=255,
    )


CPU = Device("CPU", max_threads=1, threadgroup_bytes=0, resident_threadgroups=1, has_float64=True)

# An H100.
NVIDIA_GPU = nvidia_gpu(132, 227 << 10)
# For a program that may run on a different GPU from this machine's.
ANY_NVIDIA_GPU = dataclasses.replace(NVIDIA_GPU, tile_bytes=48 << 10, can_wait=False)

# Metal promises a kernel only the threads that it was compiled for, and its validators count
# threadgroup memory twice against 32 KiB. `resident_threadgroups` is the H100's, not measured.
APPLE_GPU = Device(
    "Apple GPU",
    max_threads=MAX_THREADS,
    threadgroup_bytes=16 << 10,
    resident_threadgroups=528,
    has_float64=False,
)


# Plans assume this for a symbolic batch size. It affects only their speed.
TYPICAL_BATCH = 32
# The most numbers that each thread contributes to one reduction over its team.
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


def folds_for(row: int, pack_size: int) -> int:
    """The fewest rows of this length that fill whole packs when joined."""
    return pack_size // math.gcd(row, pack_size)


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a launch's geometry depends on, apart from the shapes."""

    device: Device
    real: np.dtype  # of the arithmetic
    items: int = 1  # how many run together on the device

    def threads_with(self, reals: int) -> int:
        """The largest threadgroup, a power of two, in which each thread has that much memory."""
        fitting = self.device.threadgroup_bytes // (reals * self.real.itemsize)
        return power_of_two_below(min(self.device.max_threads, fitting))

    @property
    def threads(self) -> int:
        """The usual size of a threadgroup."""
        return min(MAX_THREADS, self.threads_with(REDUCED_REALS))

    def variant(self, pack_size: int = 1, layout: Layout = Layout.STRIDED) -> Variant:
        """The closest variant that is compiled for the device."""
        real = "double" if self.real.itemsize == 8 else "float"
        if self.device.is_cpu:
            return Variant(real, CPU_PACK_SIZE, Layout.SOLO)
        return Variant(real, min(pack_size, 4) if real == "double" else pack_size, layout)


def is_static(shape: Iterable[int]) -> bool:
    """Whether no size is symbolic, as it may be under `jax.export`."""
    return all(isinstance(size, int) for size in shape)
