"""A plan is the buffers and launches of one call, as frozen data.

It describes one item. A backend repeats it over the leading batch axes of the arrays it is given.
"""

import dataclasses
import enum
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from .._msl.params import Fields, Value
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
    # An input whose memory this result may take. The kernel must be right either way: it writes
    # every element, each after the last read of the input's element in that place.
    aliases: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def view(self, shape: Sequence[int]) -> Self:
        """The same buffer, for a launch that takes it to have another shape."""
        return dataclasses.replace(self, shape=tuple(shape))

    def as_input(self) -> Self:
        """An earlier launch's result, for one that only reads it, through a writable pointer."""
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
    """What only the launch of a user's kernel has."""

    grid: tuple[int, ...]  # in threads, along x, y and z; threadgroups at its edges may be partial
    threadgroup: tuple[int, ...]
    definition: str  # encoded, so that any process can compile the kernel
    fast_math: bool
    order_dependent: bool  # by design, through atomics


class Params(Mapping[str, Value]):
    """The fields of a parameter struct, frozen."""

    def __init__(self, fields: Fields) -> None:
        self._fields = {name: _frozen(value) for name, value in fields.items()}

    def __getitem__(self, name: str) -> Value:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __hash__(self) -> int:
        return hash(frozenset(self._fields.items()))

    def __repr__(self) -> str:
        return repr(self._fields)


def _frozen(value: Value) -> Value:
    if isinstance(value, Mapping):
        return Params(value)
    return tuple(value) if isinstance(value, list) else value


# Pairs of a kernel's parameter and the name of its buffer.
Bindings = tuple[tuple[str, str], ...]


@dataclasses.dataclass(frozen=True)
class Launch:
    source: Source
    kernel: str
    grid: Grid
    threadgroup_bytes: int
    params: Params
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
        """Those to which the launch binds a shared buffer."""
        shared = {buffer.name for buffer in self.buffers if buffer.shared}
        return [parameter for parameter, name in launch.reads if name in shared]

    def sharing(self, inputs: Collection[str]) -> "Plan":
        """Marks as shared those of the named inputs that every launch can take so."""
        needed_per_item = {buffer.aliases for buffer in self.buffers} | {
            name
            for launch in self.launches
            for parameter, name in launch.reads
            if name in inputs and parameter not in launch.sharable
        }
        shared = set(inputs) - needed_per_item
        buffers = [dataclasses.replace(b, shared=b.name in shared) for b in self.buffers]
        return Plan(tuple(buffers), self.launches)
