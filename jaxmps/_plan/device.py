"""All that planning may ask about a processor."""

import dataclasses

from .._msl.translate import MAX_THREADS

# The least that the geometry can work with on a GPU.
_FEWEST_THREADS = 64
_FEWEST_THREADGROUP_BYTES = 4 << 10


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    max_threads: int  # in a threadgroup
    threadgroup_bytes: int  # the most that one launch may use
    resident_threadgroups: int  # how many of 256 threads run at once
    has_float64: bool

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


CPU = Device("CPU", max_threads=1, threadgroup_bytes=0, resident_threadgroups=1, has_float64=True)

# An H100, whose 132 multiprocessors each hold four threadgroups.
NVIDIA_GPU = Device(
    "NVIDIA GPU",
    max_threads=1024,
    threadgroup_bytes=32 << 10,
    resident_threadgroups=528,
    has_float64=True,
)

# Metal promises a kernel only the threads that it was compiled for, and its validators count
# threadgroup memory twice against 32 KiB. Residency is unmeasured, and taken from the H100.
APPLE_GPU = Device(
    "Apple GPU",
    max_threads=MAX_THREADS,
    threadgroup_bytes=16 << 10,
    resident_threadgroups=528,
    has_float64=False,
)
