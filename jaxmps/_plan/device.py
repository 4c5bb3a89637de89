"""All that planning may ask about a processor."""

import dataclasses

from .._msl.translate import MAX_THREADS

# The least that the geometry can work with on a GPU.
_FEWEST_THREADS = 64
_FEWEST_THREADGROUP_BYTES = 4 << 10
# Of the threadgroups that `Device.resident_threadgroups` counts.
_USUAL_PER_MULTIPROCESSOR = 4
# A multiprocessor has registers for this many threadgroups that hold a tile, of this many threads.
TILES_PER_MULTIPROCESSOR, TILE_THREADS = 3, 256
# Threadgroup memory that an NVIDIA GPU keeps for itself, for each threadgroup.
RESERVED_BYTES = 1 << 10


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    max_threads: int  # in a threadgroup
    threadgroup_bytes: int  # the most that one launch may use
    resident_threadgroups: int  # how many of 256 threads run at once
    has_float64: bool
    tile_bytes: int = 0  # the most for a launch that holds its tiles; with 0 there are none
    can_wait: bool = False  # whether a threadgroup may wait for the others of its launch

    def __post_init__(self) -> None:
        if not self.is_cpu and (
            self.max_threads < _FEWEST_THREADS or self.threadgroup_bytes < _FEWEST_THREADGROUP_BYTES
        ):
            raise ValueError(
                f"a GPU needs threadgroups of at least {_FEWEST_THREADS} threads and "
                f"{_FEWEST_THREADGROUP_BYTES} bytes; got {self}"
            )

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
    )


CPU = Device("CPU", max_threads=1, threadgroup_bytes=0, resident_threadgroups=1, has_float64=True)

# An H100.
NVIDIA_GPU = nvidia_gpu(132, 227 << 10)
# For a program that may run on another GPU than those at hand.
ANY_NVIDIA_GPU = dataclasses.replace(NVIDIA_GPU, tile_bytes=48 << 10, can_wait=False)

# Metal promises a kernel only the threads that it was compiled for, and its validators count
# threadgroup memory twice against 32 KiB. Residency is unmeasured, and taken from the H100.
APPLE_GPU = Device(
    "Apple GPU",
    max_threads=MAX_THREADS,
    threadgroup_bytes=16 << 10,
    resident_threadgroups=528,
    has_float64=False,
)
