"""A plan is the buffers and launches of one call, as frozen data.

It describes one item. A backend repeats it over the leading batch axes of the arrays it is given.
"""

import dataclasses
import enum
import math
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Self

import numpy as np

from .._msl.params import Fields
from .._msl.source import Source
from .._msl.variants import Variant


class Role(enum.StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    SCRATCH = "scratch"  # a result that only the plan's own launches read


@dataclasses.dataclass(frozen=True)
class Buffer:
    name: str  # unique in its plan
    shape: tuple[int, ...]  # of one item
    dtype: np.dtype
    role: Role
    shared: bool = False  # an input of which one copy serves every item
    # The input whose memory XLA may reuse for this result. The kernel must work either way, so it
    # writes every element, each after its last read of the input's element in that place.
    aliases: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def view(self, shape: Sequence[int]) -> Self:
        """The same buffer, for a launch that treats it as having another shape."""
        return dataclasses.replace(self, shape=tuple(shape))

    def as_input(self) -> Self:
        """Marks a result as read-only, for a later launch that binds it to a writable pointer."""
        return dataclasses.replace(self, role=Role.INPUT)


@dataclasses.dataclass(frozen=True)
class Grid:
    variant: Variant
    threadgroups: int  # per item
    threads: int  # in a threadgroup
    cost: int  # elements visited per item
    # A hint to a GPU's compiler: leave registers for this many threads on each multiprocessor.
    resident_threads: int = 0


@dataclasses.dataclass(frozen=True)
class UserKernel:
    """The extra settings of a launch of a user's kernel."""

    grid: tuple[int, ...]  # in threads, along x, y and z; threadgroups at its edges may be partial
    threadgroup: tuple[int, ...]
    definition: str  # encoded, so that any process can compile the kernel
    fast_math: bool
    order_dependent: bool  # it uses atomics, so its results may depend on the threads' order


def frozen(fields: Fields) -> Fields:
    """Returns a read-only copy."""
    return MappingProxyType(
        {name: frozen(x) if isinstance(x, Mapping) else x for name, x in fields.items()}
    )


# Pairs of a kernel's parameter and the name of its buffer.
Bindings = tuple[tuple[str, str], ...]


@dataclasses.dataclass(frozen=True)
class Launch:
    source: Source
    kernel: str
    grid: Grid
    threadgroup_bytes: int
    params: Fields = dataclasses.field(hash=False)  # the kernel's parameter struct
    reads: Bindings
    writes: Bindings
    user_kernel: UserKernel | None = None

    @property
    def sharable(self) -> list[str]:
        """The parameters that may take a shared buffer: the fields of the struct's `shared`."""
        structs = self.source.structs
        fields = structs[self.source.kernels[self.kernel].params_type]
        return [flag.name for f in fields if f.name == "shared" for flag in structs[f.type]]


@dataclasses.dataclass(frozen=True)
class Plan:
    buffers: tuple[Buffer, ...]  # inputs first
    launches: tuple[Launch, ...]

    @property
    def inputs(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role is Role.INPUT]

    @property
    def results(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role is not Role.INPUT]

    def shared_parameters(self, launch: Launch) -> list[str]:
        """The parameters to which the launch binds a shared buffer."""
        shared = {buffer.name for buffer in self.buffers if buffer.shared}
        return [parameter for parameter, name in launch.reads if name in shared]

    def sharing(self, inputs: Collection[str]) -> "Plan":
        """Marks each named input as shared, if all the launches that read it support that."""
        needed_per_item = {buffer.aliases for buffer in self.buffers} | {
            name
            for launch in self.launches
            for parameter, name in launch.reads
            if name in inputs and parameter not in launch.sharable
        }
        shared = set(inputs) - needed_per_item
        buffers = [dataclasses.replace(b, shared=b.name in shared) for b in self.buffers]
        return Plan(tuple(buffers), self.launches)
