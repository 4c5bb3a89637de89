"""Collects buffers and launches into a plan, and has the launches that many operations share."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from .._msl.installed import SOURCE_OF_KERNEL
from .._msl.params import Fields
from .._msl.source import Source
from .._msl.variants import Layout
from .device import Setting, ceil_div, power_of_two_above
from .geometry import cpu
from .plan import Buffer, Grid, Launch, Plan, Role, UserKernel, frozen

_MAX_THREADGROUPS = 2**31 - 1
_DTYPE_OPTIONS = {
    "float32": "float",
    "float16": "half",
    "bfloat16": "bfloat",
    "float64": "real",
    "bool": "bool",
}


def dtype_option(buffer: Buffer | None) -> str:
    """The buffer's `Dtype` in native/kernels/lib/storage.h."""
    return "absent" if buffer is None else _DTYPE_OPTIONS[buffer.dtype.name]


class PlanBuilder:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self._buffers: dict[str, Buffer] = {}
        self._needed: set[str] = set()
        self._launches: list[Launch] = []

    def _add(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DTypeLike | None,
        role: Role,
        aliases: str | None = None,
    ) -> Buffer:
        while name in self._buffers:
            name += "_"
        dtype = self.setting.real if dtype is None else np.dtype(dtype)
        self._buffers[name] = Buffer(name, tuple(shape), dtype, role, aliases=aliases)
        return self._buffers[name]

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        """An input is left out of the plan unless a launch binds it or it is passed to `keep`."""
        return self._add(name, shape, dtype, Role.INPUT)

    def keep(self, buffer: Buffer) -> None:
        self._needed.add(buffer.name)

    def output(self, name: str, shape: Sequence[int], dtype: DTypeLike | None = None) -> Buffer:
        """The default dtype is that of the arithmetic."""
        return self._add(name, shape, dtype, Role.OUTPUT)

    def scratch(self, name: str, shape: Sequence[int], dtype: DTypeLike | None = None) -> Buffer:
        return self._add(name, shape, dtype, Role.SCRATCH)

    def output_in_place(self, name: str, of: Buffer) -> Buffer:
        """An output that may take an input's memory, if nothing else still needs that input."""
        if of.role is not Role.INPUT or any(b.aliases == of.name for b in self._buffers.values()):
            raise ValueError(f"{name} can alias only an input that nothing else does; got {of}")
        self.keep(of)
        return self._add(name, of.shape, of.dtype, Role.OUTPUT, aliases=of.name)

    def launch(
        self,
        kernel: str,
        grid: Grid,
        params: Fields,
        buffers: Mapping[str, Buffer | None],
        threadgroup_reals: int = 0,
    ) -> None:
        """Adds a launch of a built-in kernel. `buffers` are keyed by its parameters' names."""
        device = self.setting.device
        # Metal wants a multiple of 16 bytes.
        memory = ceil_div(threadgroup_reals * self.setting.real.itemsize, 16) * 16
        memory = 0 if device.is_cpu else memory
        most = device.tile_bytes if "tiling" in params else device.threadgroup_bytes
        if grid.threads > device.max_threads or memory > most:
            raise ValueError(
                f"{kernel} asks for {grid.threads} threads and {memory} bytes, beyond {device}"
            )
        self.launch_from(SOURCE_OF_KERNEL[kernel], kernel, grid, params, buffers, memory)

    def launch_from(
        self,
        source: Source,
        kernel: str,
        grid: Grid,
        params: Fields,
        buffers: Mapping[str, Buffer | None],
        threadgroup_bytes: int = 0,
        user_kernel: UserKernel | None = None,
    ) -> None:
        parameters = {p.name: p for p in source.kernels[kernel].buffers}
        if unknown := buffers.keys() - parameters.keys():
            raise TypeError(f"kernel {kernel} has no buffers named {sorted(unknown)}")
        if grid.threadgroups > _MAX_THREADGROUPS:
            raise ValueError(
                f"jaxmps: the array is too large: it needs {grid.threadgroups} threadgroups"
            )
        bound = {name: buffer.name for name, buffer in buffers.items() if buffer is not None}
        results = {b.name for b in self._buffers.values() if b.role is not Role.INPUT}
        finished = results & {b.name for b in buffers.values() if b and b.role is Role.INPUT}
        reads = tuple(
            (p, b) for p, b in bound.items() if parameters[p].is_read_only or b in finished
        )
        writes = tuple(pair for pair in bound.items() if pair not in reads)
        launch = Launch(
            source, kernel, grid, threadgroup_bytes, frozen(params), reads, writes, user_kernel
        )
        self._check_inputs_are_intact(launch)
        self._needed.update(bound.values())
        self._launches.append(launch)

    def _check_inputs_are_intact(self, launch: Launch) -> None:
        written = [self._buffers[name] for earlier in self._launches for _, name in earlier.writes]
        for _, name in launch.reads:
            if any(buffer.aliases == name for buffer in written):
                raise ValueError(f"{launch.kernel} reads {name}, which may have been overwritten")
        for _, name in launch.writes:
            if self._buffers[name].role is Role.INPUT:
                raise ValueError(f"{launch.kernel} writes {name}, which is an input")

    def build(self) -> Plan:
        buffers = self._buffers.values()
        inputs = [b for b in buffers if b.role is Role.INPUT and b.name in self._needed]
        results = [b for b in buffers if b.role is not Role.INPUT]
        return Plan((*inputs, *results), tuple(self._launches))


# A GPU's team gets one thread for this many partial results.
_PARTIALS_PER_THREAD = 4
# A partial result takes a CPU as long as this many elements of an array.
_COST = 4
# float32 elements in a sector, the smallest unit of memory that a GPU fetches.
_SECTOR_ELEMENTS = 8
# Each thread of a fill writes this many words of eight bytes.
_WORDS_ON_CPU = 8192
_WORDS_ON_GPU = 4


def gather(
    setting: Setting, shape: tuple[int, ...], group_size: int = 1, reads_whole_sectors: bool = False
) -> tuple[Grid, Fields]:
    """The grid and `Partials` struct to merge partial results, for each `group_size` planes.

    `shape` is (blocks, rows, planes, columns per plane). With `reads_whole_sectors`, a GPU uses
    more and smaller teams so that its reads coalesce, which is faster for many partial results.
    """
    blocks, rows, planes, plane_columns = shape
    outputs, columns = planes // group_size, plane_columns * group_size
    if setting.device.is_cpu:
        team_size = teams = 1
        team_outputs = min(outputs, cpu.SHORT_PACK)
    else:
        team_outputs = 1
        wanted = power_of_two_above(ceil_div(rows * columns, _PARTIALS_PER_THREAD))
        team_size = min(setting.threads // (_SECTOR_ELEMENTS if reads_whole_sectors else 1), wanted)
        teams = min(setting.threads // team_size, power_of_two_above(blocks * outputs))
    threadgroups = ceil_div(blocks * ceil_div(outputs, team_outputs), teams)
    grid = Grid(setting.variant(), threadgroups, teams * team_size, _COST * math.prod(shape))
    params = dict(
        size=math.prod(shape),
        blocks=blocks,
        outputs=outputs,
        rows=rows,
        columns=columns,
        teams=teams,
        team_size=team_size,
        team_outputs=team_outputs,
    )
    return grid, params


def add_fill(plan: PlanBuilder, buffer: Buffer, value: bytes) -> None:
    if buffer.size == 0:
        return
    setting = plan.setting
    words = _WORDS_ON_CPU if setting.device.is_cpu else _WORDS_ON_GPU
    threadgroups = ceil_div(buffer.nbytes, 8 * setting.threads * words)
    grid = Grid(setting.variant(8, Layout.ALIGNED), threadgroups, setting.threads, buffer.size)
    pattern = int.from_bytes(value * (8 // len(value)), "little")
    params = dict(bytes=buffer.nbytes, pattern=pattern, threads=setting.threads, words=words)
    plan.launch("fill", grid, params, {"buffer": buffer})


def launch_sums(
    plan: PlanBuilder, pairs: Sequence[tuple[Buffer, Buffer]], reads_whole_sectors: bool = False
) -> None:
    """Sums one or two arrays of partial results, of one shape, each into its output."""
    first_partials, first = pairs[0]
    second_partials, second = pairs[1] if len(pairs) > 1 else (None, None)
    grid, partials = gather(plan.setting, first_partials.shape, 1, reads_whole_sectors)
    options = dict(first_dtype=dtype_option(first), second_dtype=dtype_option(second))
    buffers = dict(
        first_partials=first_partials, second_partials=second_partials, first=first, second=second
    )
    params = dict(options=options, partials=partials)
    plan.launch("sum_partials", grid, params, buffers, 2 * grid.threads)
